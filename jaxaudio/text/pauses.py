"""Pauses, which a text asks for with SSML's `<break>` tag."""

import re
from dataclasses import dataclass

from jaxaudio.errors import JaxAudioError

MAX_SECONDS = 10
STRENGTHS = {"none": 0.0, "x-weak": 0.1, "weak": 0.25, "medium": 0.5, "strong": 0.75, "x-strong": 1.25}

_BREAK = re.compile(r"<break(?=[\s/>])([^<>]*+)(>?)(?:\s*+</break\s*>)?", re.IGNORECASE)
# Word processors curl the quotation marks, and JSON that was escaped twice puts a backslash before them.
_ATTRIBUTE = re.compile(r"""\s*+(time|strength)\s*+=\s*+(?:\\?["'“”‘’]([^"'“”‘’\\]*+)\\?["'“”‘’]|([^\s/]++))""")
_TIME = re.compile(r"([0-9]++\.?[0-9]*+|\.[0-9]++)\s*+(ms|s)")


@dataclass(frozen=True)
class Pause:
    seconds: float


def _pause(tag: re.Match[str]) -> Pause:
    written, position, values = tag[1].lower(), 0, {}
    while attribute := _ATTRIBUTE.match(written, position):
        values[attribute[1]], position = (attribute[2] or attribute[3] or "").strip(), attribute.end()
    time = _TIME.fullmatch(values.get("time", ""))
    if not tag[2] or written[position:].strip() not in ("", "/") or ("time" in values and not time):
        raise JaxAudioError(f'Cannot read the pause {tag[0]:.60}. Write it as <break time="500ms"/>, in s or ms.')
    if (strength := values.get("strength", "medium")) not in STRENGTHS:
        raise JaxAudioError(f"The strength in {tag[0]:.60} must be one of {', '.join(STRENGTHS)}.")
    seconds = float(time[1]) / (1000 if time[2] == "ms" else 1) if time else STRENGTHS[strength]
    if seconds > MAX_SECONDS:
        raise JaxAudioError(f"The pause {tag[0]:.60} is over the limit of {MAX_SECONDS} s. Shorten it.")
    return Pause(seconds)


def split_at_pauses(text: str) -> list[str | Pause]:
    """The pauses and the text between them, in order. Blank text beside a pause is left out."""
    parts: list[str | Pause] = []
    start = 0
    for tag in _BREAK.finditer(text):
        if tag[2] or "=" in tag[1][:20]:  # "cost <break even" is prose
            parts += [text[start : tag.start()], _pause(tag)]
            start = tag.end()
    if not parts:
        return [text]
    return [part for part in [*parts, text[start:]] if isinstance(part, Pause) or part.strip()]
