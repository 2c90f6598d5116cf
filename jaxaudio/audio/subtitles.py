"""Timings as an SRT or WebVTT file."""

import html
import re
from collections.abc import Iterable
from pathlib import Path

from jaxaudio.audio.sound import Timing
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, write_bytes

FORMATS = ("srt", "vtt")
# SRT has no escapes. A word joiner, which is invisible, keeps players from reading a time, a tag or an entity.
_SRT_MARKUP = re.compile(r"--(?=>)|<(?=\S)|\{(?=\\|\w:)|&(?=#?\w+;)|\\(?=[Nnh])")
_WORD_JOINER = "\u2060"


def format_of(path: PathLike) -> str:
    ending = Path(path).suffix.lower().removeprefix(".")
    if ending not in FORMATS:
        raise JaxAudioError(f"Cannot tell a subtitle format from {Path(path).name!r}. End it in .srt or .vtt.")
    return ending


def _clock(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"


def _cue(number: int, timing: Timing, format: str) -> str:
    line = " ".join(timing.text.split())  # a blank line would end the cue
    if format == "srt":
        mark, line = ",", _SRT_MARKUP.sub(lambda found: found[0] + _WORD_JOINER, line)
    else:
        mark, line = ".", html.escape(line, quote=False)
    return f"{number}\n{_clock(timing.start, mark)} --> {_clock(timing.end, mark)}\n{line}\n\n"


def save_subtitles(segments: Iterable[Timing], path: PathLike) -> None:
    """Write a cue for each of an `Audio`'s segments, as SRT or WebVTT by the extension, whole or not at all."""
    format = format_of(path)
    cues = (_cue(number, timing, format) for number, timing in enumerate(segments, 1))
    write_bytes(path, ("WEBVTT\n\n" * (format == "vtt") + "".join(cues)).encode(errors="replace"))
