"""A point's word error, and how far it can be trusted."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxaudio import asr
from jaxaudio.audio.sound import Audio
from jaxaudio.models.speech import only_language
from jaxaudio.study import listening
from jaxaudio.study.bench.texts import Texts

_DRAWS = 2000
_TAILS = (0.025, 0.975)


def interval(errors: np.ndarray, words: np.ndarray) -> list[float]:
    """The 95% interval of the error rate, from counts [sentences, seeds].

    A hard sentence is hard with every seed, so the bootstrap draws whole sentences; of a single one, its seeds. It
    cannot see errors that did not happen, and would call a clean run certain. So the interval is widened to the exact
    one for a count of independent errors.
    """
    from scipy.special import gammaincinv

    wrong, spoken = (counts.sum(axis=int(len(counts) > 1)) for counts in (errors, words))
    picks = np.random.default_rng(0).integers(len(wrong), size=(_DRAWS, len(wrong)))
    low, high = np.quantile(wrong[picks].sum(axis=1) / spoken[picks].sum(axis=1), _TAILS)
    count = errors.sum()
    fewest, most = gammaincinv(count, _TAILS[0]) if count else 0, gammaincinv(count + 1, _TAILS[1])
    return [float(min(low, fewest / words.sum())), float(max(high, most / words.sum()))]


class WordErrorMeter:
    """Constructing one loads the recogniser, so that a wrong name costs no sweep."""

    def __init__(self, model: Any, recogniser: str, texts: Texts, seeds: int, language: str | None) -> None:
        listening.check_audible(model, texts.voice)
        self._sentences, self._seeds = texts.sentences, seeds
        languages = [language or only_language(model)] * len(self._sentences)
        self._judges = listening.judges_for(self._sentences, languages, recogniser)
        self._heard: dict[tuple[int, bytes], str] = {}  # points may make the very same samples

    def _transcript(self, sentence: int, audio: Audio) -> str:
        key = sentence, hashlib.sha256(audio.samples.tobytes()).digest()
        if key not in self._heard:
            self._heard[key] = self._judges[sentence](audio)
        return self._heard[key]

    def figures(self, audios: Sequence[Audio]) -> dict[str, Any]:
        """Of `Texts.requests`' audio. What only filled a batch is left out, so every point is judged on the same."""
        shape, misheard = (len(self._sentences), self._seeds), []
        errors, words = np.zeros(shape, int), np.zeros(shape, int)
        for seed, audio in enumerate(audios[: errors.size]):
            turn, sentence = divmod(seed, len(self._sentences))
            text, heard = self._sentences[sentence], self._transcript(sentence, audio)
            words[sentence, turn] = asr.count_words(text)
            errors[sentence, turn] = count = asr.count_errors(text, heard)
            if count:
                misheard.append({"text": text, "seed": seed, "heard": heard, "errors": count})
        return {
            "word_error_rate": float(errors.sum() / words.sum()),
            "word_error_interval": interval(errors, words),
            "word_errors": int(errors.sum()),
            "words": int(words.sum()),
            "misheard": misheard,
        }
