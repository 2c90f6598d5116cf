"""Whether speech says its text, as judged by a recogniser. Needs the `listen` extra."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxaudio.asr import HAN, Transcriber, error_rate, whisper
from jaxaudio.errors import JaxAudioError, check_choice, check_number
from jaxaudio.models.base import Model
from jaxaudio.models.checks import Unavailable
from jaxaudio.models.speech import SpeechModel, only_language, why_no_words
from jaxaudio.study.sentences import SENTENCES

MAX_ERROR_RATE = 0.3  # leaves room for a small recogniser's own mistakes; a broken model is near 1


class CannotListen(JaxAudioError, Unavailable):
    """The model makes no speech to judge."""


@dataclass(frozen=True)
class Hearing:
    texts: list[str]
    transcripts: list[str]
    error_rate: float
    max_error_rate: float = MAX_ERROR_RATE

    @property
    def passed(self) -> bool:
        return self.error_rate <= self.max_error_rate


def languages_of(model: SpeechModel) -> list[str]:
    """The languages that the model is tested in."""
    return [code for code in model.languages if code in SENTENCES] or ["en"]


def check_audible(model: Model, voice: Any) -> None:
    if reason := why_no_words(model):
        raise CannotListen(reason)
    assert isinstance(model, SpeechModel)
    if voice is None and not model.voice_names():
        raise CannotListen(f"{model.name} comes with no voice. Give a recording or a voice file to speak with.")


def judges_for(
    texts: Sequence[str], languages: Sequence[str | None], transcriber: Transcriber | str
) -> list[Transcriber]:
    """Return a transcriber for each text, set to its language."""
    error_rate(texts, texts)  # bad texts and a missing extra are refused before any audio is made
    spoken = [
        code or ("zh" if re.search(f"[{HAN}]", text) else None) for text, code in zip(texts, languages, strict=True)
    ]
    judges = {code: transcriber if callable(transcriber) else whisper(transcriber, code) for code in set(spoken)}
    return [judges[code] for code in spoken]


def listen(
    model: Model,
    transcriber: Transcriber | str,
    texts: Sequence[str] | None = None,
    *,
    language: str | None = None,
    max_error_rate: float = MAX_ERROR_RATE,
    **settings: Any,
) -> Hearing:
    """Speak `texts`, by default a few sentences in the model's language, and judge them. `settings` are a request's."""
    check_audible(model, settings.get("voice"))
    assert isinstance(model, SpeechModel)
    languages: list[str | None]
    if texts is None:
        check_choice("With no texts, language", language, SENTENCES)
        own = [language] if language else languages_of(model)
        texts = [text for code in own for text in SENTENCES[code][1]]
        languages = [code for code in own for _ in SENTENCES[code][1]]
    else:
        languages = [language or only_language(model)] * len(texts)
    check_number("max_error_rate", max_error_rate, 0)
    judges = judges_for(texts, languages, transcriber)
    audios = (model.generate(text, **{"seed": seed, **settings}) for seed, text in enumerate(texts))
    transcripts = [judge(audio) for judge, audio in zip(judges, audios, strict=True)]
    return Hearing(list(texts), transcripts, error_rate(texts, transcripts), max_error_rate)
