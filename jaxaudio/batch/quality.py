"""Judging takes: their flags, when a row is made again, and which of its takes is kept.

Flags are read from the model's own samples, before any change of loudness hides them.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Attempt, Outcome
from jaxaudio.batch.store import remove
from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.models.script import Script

CUT_SHORT, SILENT, CLIPPED, TOO_SHORT, TOO_LONG, MISHEARD = FLAGS = (
    "cut_short",
    "silent",
    "clipped",
    "too_short",
    "too_long",
    "misheard",
)

DEFAULT_MAX_WER = 0.2
MAX_RETRIES = 100

_FRAME_SECONDS = 0.05
_QUIET = 10 ** (-45 / 20)  # a frame's peak
_LEAST_SOUND = 0.05  # of the frames
_FULL_SCALE = 0.999
_MOST_CLIPPED, _MOST_CLIPPED_IN_A_SONG = 0.001, 0.01  # of the samples; loud music touches full scale on purpose

# The seconds that each takes at an ordinary pace.
_SYLLABLE = re.compile("[\u3041-\u30fa\u3400-\u9fff\uac00-\ud7af]")  # kana, Chinese characters and Hangul
_LETTER, _DIGIT, _MARK = re.compile(r"[^\W\d_]"), re.compile(r"\d"), re.compile(r"[^\w\s'’-]")
_CAPITAL_IN_A_RUN = re.compile(r"[A-Z](?:(?=[A-Z])|(?<=[A-Z]{2}))")
_LETTER_SECONDS, _SYLLABLE_SECONDS, _DIGIT_SECONDS = 0.075, 0.2, 0.3
_SIGN_SECONDS = 0.3  # at most: a mark may be a rest or a word, and a capital may be said by its name
_FASTEST, _SLOWEST = 2.5, 2.0  # times the ordinary pace, and times its length
_EDGE_SECONDS = 1.5  # of silence around the words


@dataclass(frozen=True)
class Passages:
    """The model's input: one passage for each of the audio's timings, with its numbers spelt."""

    texts: tuple[str, ...] = ()
    has_pauses: bool = False

    @classmethod
    def of(cls, script: Script, unspoken: re.Pattern[str] | None) -> "Passages":
        """Without what the model's `unspoken` finds, such as [breath] or a system text."""
        ends = [0, *(last + 1 for last in script.captions)]
        texts = [" ".join(script.chunks[start:end]) for start, end in itertools.pairwise(ends)]
        if unspoken:
            texts = [unspoken.sub(" ", text) for text in texts]
        return cls(tuple(texts), bool(script.pauses))


def _level_flags(samples: np.ndarray, rate: int, most_clipped: float) -> set[str]:
    flat = samples.reshape(-1)
    if not len(flat):
        return {SILENT}
    size = min(len(flat), round(_FRAME_SECONDS * rate) * (len(flat) // len(samples)))
    frames = flat[: len(flat) // size * size].reshape(-1, size)
    highs, lows = frames.max(axis=1), frames.min(axis=1)
    found = set()
    if np.count_nonzero(highs - lows > 2 * _QUIET) < _LEAST_SOUND * len(frames):  # an offset is no sound
        found.add(SILENT)
    if max(highs.max(), -lows.min()) >= _FULL_SCALE and np.mean(np.abs(flat) >= _FULL_SCALE) > most_clipped:
        found.add(CLIPPED)
    return found


def plausible_seconds(text: str) -> tuple[float, float]:
    """The least and the most that a speaker could take over `text`."""
    syllables, letters, digits = (len(kind.findall(text)) for kind in (_SYLLABLE, _LETTER, _DIGIT))
    ordinary = syllables * _SYLLABLE_SECONDS + (letters - syllables) * _LETTER_SECONDS + digits * _DIGIT_SECONDS
    signs = len(_MARK.findall(text)) + len(_CAPITAL_IN_A_RUN.findall(text))
    return ordinary / _FASTEST, ordinary * _SLOWEST + signs * _SIGN_SECONDS + _EDGE_SECONDS


def _in_order(found: set[str]) -> tuple[str, ...]:
    return tuple(flag for flag in FLAGS if flag in found)


def speech_flags(audio: Audio, passages: Passages, speed: float = 1.0, is_forced: bool = False) -> tuple[str, ...]:
    """Each passage is judged alone, so pauses do not count and a long text cannot hide one bad sentence."""
    found, rate = {CUT_SHORT} if audio.truncated else set(), audio.sample_rate
    if not audio.segments and not passages.has_pauses:  # as when a recording is converted
        found |= _level_flags(audio.samples, rate, _MOST_CLIPPED)
    for timing, text in zip(audio.segments, passages.texts, strict=False):
        found |= _level_flags(audio.samples[round(timing.start * rate) : round(timing.end * rate)], rate, _MOST_CLIPPED)
        if not is_forced:
            least, most = plausible_seconds(text)
            seconds = (timing.end - timing.start) * speed
            found |= {TOO_SHORT} if seconds < least else {TOO_LONG} if seconds > most else set()
    return _in_order(found)


def song_flags(audio: Audio | None, truncated: bool) -> tuple[str, ...]:
    """Lyrics do not predict a length, so that gets no flag. A song that stops at an earlier stage has no audio."""
    found = _level_flags(audio.samples, audio.sample_rate, _MOST_CLIPPED_IN_A_SONG) if audio else set()
    return _in_order(found | {CUT_SHORT} if truncated else found)


@dataclass(frozen=True)
class TakeRules:
    """Checked when it is made. With neither `max_wer` nor `retries`, flags only inform."""

    listen: Callable[[Audio], str] | str | None = None
    max_wer: float | None = None
    retries: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.listen, os.PathLike):
            object.__setattr__(self, "listen", os.fspath(self.listen))
        if self.listen == "" or not (isinstance(self.listen, str | None) or callable(self.listen)):
            raise JaxAudioError(
                f"--listen takes a Whisper model, such as openai/whisper-base, not {self.listen!r:.60}."
            )
        check_number("--max-wer, a share of the words such as 0.2,", self.max_wer, 0, 1)
        check_number("--retries", self.retries, 0, MAX_RETRIES, whole=True)
        object.__setattr__(self, "retries", self.retries or 0)
        if self.max_wer is not None and self.listen is None:
            raise JaxAudioError("--max-wer needs a recogniser. Add one, as in --listen openai/whisper-base.")

    @property
    def rejects(self) -> bool:
        return self.retries > 0 or self.max_wer is not None

    @property
    def key(self) -> str:
        """Changes when a rejected row deserves another try."""
        name = (
            getattr(self.listen, "__qualname__", type(self.listen).__name__) if callable(self.listen) else self.listen
        )
        return f"retries={self.retries} max_wer={self._max_wer:g} listen={name or ''}" if self.rejects else ""

    @property
    def _max_wer(self) -> float:
        return DEFAULT_MAX_WER if self.max_wer is None else self.max_wer

    def flags_of(self, flags: Sequence[str], word_error_rate: float | None) -> tuple[str, ...]:
        is_misheard = word_error_rate is not None and word_error_rate > self._max_wer
        return tuple(flag for flag in flags if flag != MISHEARD) + (MISHEARD,) * is_misheard

    def would_reject(self, flags: Sequence[str] | None, word_error_rate: float | None) -> bool:
        return self.rejects and bool(self.flags_of(flags or (), word_error_rate))


def retry_seed(seed: int, retry: int) -> int:
    """Not `seed + retry`, which is the next row's in a manifest that counts its seeds."""
    return int.from_bytes(hashlib.sha256(f"{seed}:retry:{retry}".encode()).digest()[:4], "big")


def _badness(take: Outcome) -> tuple[bool, bool, float, int]:
    return bool(take.flags), SILENT in take.flags, take.word_error_rate or 0.0, len(take.flags)


@dataclass
class _Retried:
    row: Row  # with its own seed
    best: Outcome
    attempts: list[Attempt] = field(default_factory=list)


class Takes:
    """Holds the best take of each row that is being made again, and deletes the others."""

    def __init__(self, rules: TakeRules, staging: Path | None) -> None:
        self._rules, self._staging = rules, staging
        self._retried: dict[int, _Retried] = {}  # by line

    def review(self, row: Row, take: Outcome) -> tuple[Row, Outcome | None]:
        """The manifest's row and its final outcome, or else the row to make next and None."""
        if row.audio is not None:  # an earlier run's take, which was only transcribed
            return row, take
        retried = self._retried.pop(row.line, None)
        if take.error:  # the fault may pass, and an error, unlike a rejection, is tried again by the next run
            if retried:
                self._discard(retried.best)
            return retried.row if retried else row, take
        take = take._replace(flags=self._rules.flags_of(take.flags, take.word_error_rate))
        if retried:
            retried.best, worse = sorted((retried.best, take), key=_badness)
            self._discard(worse)
        elif take.flags and self._rules.rejects:
            retried = _Retried(row, take)
        else:
            return row, take
        retried.attempts.append(Attempt(take.seed, take.flags, take.word_error_rate))
        row, best, made = retried.row, retried.best, len(retried.attempts)
        if not best.flags or made > self._rules.retries:
            return row, best._replace(attempts=tuple(retried.attempts), rejected=bool(best.flags))
        self._retried[row.line] = retried
        return replace(row, request=replace(row.request, seed=retry_seed(row.request.seed, made))), None

    def _discard(self, take: Outcome) -> None:
        if self._staging and take.staged:
            with suppress(OSError):  # the staging folder is cleared when the job ends
                remove(self._staging / take.staged)
