"""Pauses, which a text asks for with SSML's `<break>` tag."""

import re
from collections.abc import Callable, Iterator

from jaxaudio.errors import JaxAudioError
from jaxaudio.text.cuts import Edit, cut_at, word_end

MAX_SECONDS = 10
STRENGTHS = {"none": 0.0, "x-weak": 0.1, "weak": 0.25, "medium": 0.5, "strong": 0.75, "x-strong": 1.25}

# One that never ends needs an attribute: "cost <break even" is prose.
_BREAK = re.compile(
    r"<break(?=[\s/>])(?=[^<>]{0,20}=|[^<>]*+(?<!--)>)"
    r"((?:(?!-->)[^<>])*+)(>?)(?:\s*+</break\s*>)?([ \t]*+)",
    re.IGNORECASE,
)
_NEEDS_NO_SPACE = re.compile(r"\s|\Z|[*_~]++(?!\w)")
_MARK = re.compile("\ufdd1([0-9]+)\ufdd1")
_LETTER = re.compile(r"[^\W_]|\Z")
# Word processors curl the quotation marks, and JSON that was escaped twice puts a backslash before them.
_ATTRIBUTE = re.compile(r"""\s*+(time|strength)\s*+=\s*+(?:\\?["'“”‘’]([^"'“”‘’\\]*+)\\?["'“”‘’]|([^\s/]++))""")
_TIME = re.compile(r"([0-9]++\.?[0-9]*+|\.[0-9]++)\s*+(ms|s)")


def _seconds(tag: re.Match[str]) -> float:
    shown = repr(tag[0][:60].rstrip())  # it may hold line breaks and escape codes
    written, position, values = tag[1].lower(), 0, {}
    while attribute := _ATTRIBUTE.match(written, position):
        values[attribute[1]], position = (attribute[2] or attribute[3] or "").strip(), attribute.end()
    time = _TIME.fullmatch(values.get("time", ""))
    if not tag[2] or written[position:].strip() not in ("", "/") or ("time" in values and not time):
        raise JaxAudioError(f'Cannot read the pause {shown}. Write it as <break time="500ms"/>, in s or ms.')
    if (strength := values.get("strength", "medium")) not in STRENGTHS:
        raise JaxAudioError(f"The strength in {shown} must be one of {', '.join(STRENGTHS)}.")
    seconds = float(time[1]) / (1000 if time[2] == "ms" else 1) if time else STRENGTHS[strength]
    if seconds > MAX_SECONDS:
        raise JaxAudioError(f"The pause {shown} is over the limit of {MAX_SECONDS} s. Shorten it.")
    return seconds


def pause_edits(text: str) -> Iterator[Edit]:
    """What takes each tag out. It leaves one space between words."""
    last, position = "\n", 0
    for tag in _BREAK.finditer(text):
        last = text[position : tag.start()][-1:] or last
        position = tag.end() if last.isspace() else tag.start(3)
        space = "" if last.isspace() or _NEEDS_NO_SPACE.match(text, position) else " "
        last = space or last
        yield tag.start(), position, space


def _places(parts: list[str], whole: str) -> Iterator[int]:
    """Where each of `parts` ends in `whole`. They may also hold markup that a pause kept from being recognised."""
    position, letter = 0, -1
    for part in parts:
        if whole.startswith(part, position):
            position += len(part)
        else:
            for character in part:
                if letter < position:
                    letter = next(_LETTER.finditer(whole, position)).start()
                if whole.startswith(character, position):
                    position += 1
                elif whole.startswith(character, letter):
                    position = letter + 1
        yield word_end(whole, position)


def split_at_pauses(text: str, visible: Callable[[str], str] = str) -> tuple[list[str], list[float]]:
    """The parts of the `visible` text, and the seconds of the pause after each but the last.

    Markup is read without the tags, so they change no word. A tag in hidden text, such as a comment, is no pause.
    """
    text = text.replace("\ufdd1", "")
    if "<" not in text or not (tags := list(_BREAK.finditer(text))):
        return [visible(text)], []
    bare, marked, position = [], [], 0
    for index, (start, end, space) in enumerate(pause_edits(text)):
        bare.append(text[position:start] + space)
        marked.append(f"{bare[-1]}\ufdd1{index}\ufdd1")
        position = end
    whole = visible("".join([*bare, text[position:]]))
    *found, _ = _MARK.split(visible("".join([*marked, text[position:]])))
    return cut_at(whole, _places(found[::2], whole)), [_seconds(tags[int(index)]) for index in found[1::2]]
