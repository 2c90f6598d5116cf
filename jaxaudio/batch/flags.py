"""Cheap signs of a bad take, read from the model's own samples, before any change of loudness hides them."""

import itertools
import re
from dataclasses import dataclass

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.models.base import Model
from jaxaudio.models.cosyvoice3.text import MARKER
from jaxaudio.models.script import Script

CUT_SHORT, SILENT, CLIPPED, TOO_SHORT, TOO_LONG, MISHEARD = FLAGS = (
    "cut_short",
    "silent",
    "clipped",
    "too_short",
    "too_long",
    "misheard",
)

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
    """What a model was told to say: one text for each of the audio's timings, with its numbers spelt."""

    texts: tuple[str, ...] = ()
    has_pauses: bool = False

    @classmethod
    def of(cls, script: Script, model: Model) -> "Passages":
        """Without the model's own tags, such as [breath], and its system text, which are not words."""
        tags = getattr(getattr(model, "tokenizer", None), "tags", None)
        ends = [0, *(last + 1 for last in script.captions)]
        texts = [" ".join(script.chunks[start:end]) for start, end in itertools.pairwise(ends)]
        if tags:
            texts = [tags.sub(" ", text.rpartition(MARKER)[2]) for text in texts]
        return cls(tuple(texts), bool(script.pauses))


def _level_flags(samples: np.ndarray, rate: int, most_clipped: float) -> set[str]:
    """Two passes over good audio, since after each this thread must wait its turn for the interpreter."""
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
    """Lyrics do not tell a song's length. A song that stops at an earlier stage has no audio."""
    found = _level_flags(audio.samples, audio.sample_rate, _MOST_CLIPPED_IN_A_SONG) if audio else set()
    return _in_order(found | {CUT_SHORT} if truncated else found)
