"""The default splitter: cuts text into chunks within a budget, at the most natural places that allow it."""

import re
from collections.abc import Callable, Iterator

from jaxaudio.errors import NothingToSay
from jaxaudio.text.cuts import CUT, cut_at
from jaxaudio.text.letters import composed

_PICTOGRAPHS = "\U0001f000-\U0001faff\u2300-\u23ff\u2600-\u27bf\u2b00-\u2bff\ufe0f\u20e3\U000e0020-\U000e007f"
_EMOJI = re.compile(f"[{_PICTOGRAPHS}][{_PICTOGRAPHS}\u200d]*")
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\x7f\xad\u200b\ufeff\ud800-\udfff]")
_NOT_PLAIN = re.compile(r"[^ -~]|  ")
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")
_GAP = re.compile(f"[\\s{_PICTOGRAPHS}{CUT}]")
_CHINESE = re.compile("[\u4e00-\u9fff]")
_CLOSERS = "\"'”’)\\]»」』）】"
_ENDS_IN_MARK = re.compile(f"[.!?…,;:。！？；，、：][{_CLOSERS}]*$")
_LEADING_MARKS = re.compile(r"^(?:[\s!?…,;:。！？；，、]|\.(?!\d))+")
_SENTENCE_END = re.compile(f"(?<![.!?…])[.!?…]++[{_CLOSERS}]*+(?: |(?={_CHINESE.pattern}))|[。！？]+[{_CLOSERS}]* ?")
_CLAUSE_END = re.compile(f"(?:(?<!\\d)[,;:]|[,;:](?!\\d)|[；，、：—]| –)++(?!//)[{_CLOSERS}]* ?")
_BLANK_LINE = re.compile(rf"(?:\r\n?+|\n)[ \t\xa0{CUT}]*+(?:\r\n?|\n)")
_SPACE, _ANY_SPACE = re.compile(" "), re.compile(r"\s")
_NUMBER_OR_CHARACTER = re.compile(r"\d+(?:[.,:]\d+)*|.[\u0300-\u036f]*")
_CHARACTER = re.compile(".")
_TITLES = (
    "mr|mrs|ms|dr|prof|st|mt|jr|sr|sra|rev|gen|col|capt|lt|sgt|hon|gov|sen|vs|fig|vol|approx|dept|cf|mme|mlle|dott|dhr"
)
# A title, an initial, or the last letter of something like "p.m" or "U.S.A".
_ABBREVIATION = re.compile(f"(?<![\\w'’])(?:(?i:{_TITLES})|[A-HJ-Z]|(?<=\\.)[A-Za-z])$")
_BEFORE_A_NUMBER = re.compile(r"\b(?:Nos?|Jan|Feb|Mar|Apr|Ju[nl]|Aug|Sept?|Oct|Nov|Dec)\. \Z")


def has_speech(text: str) -> bool:
    return bool(_LETTER_OR_DIGIT.search(text))


def is_chinese(text: str) -> bool:
    return bool(_CHINESE.search(text))


def check_has_speech(text: str) -> None:
    if not has_speech(text):
        raise NothingToSay("The text has nothing to say: it holds no letters or digits.")


def clean(text: str) -> str:
    """One line without emoji. A line break is a space, and a blank line ends a sentence."""
    if not _NOT_PLAIN.search(text):
        return _LEADING_MARKS.sub("", text.rstrip()) if has_speech(text) else ""
    text = composed(_INVISIBLE.sub("", text))
    text = _EMOJI.sub(" ", text).replace("\r\n", "\n").replace("\r", "\n")
    paragraphs: list[list[str]] = [[]]
    for line in text.split("\n"):
        if words := line.split():
            paragraphs[-1] += words
        else:
            paragraphs.append([])
    spoken = [paragraph for paragraph in map(" ".join, paragraphs) if has_speech(paragraph)]
    for index, paragraph in enumerate(spoken[:-1]):
        if not _ENDS_IN_MARK.search(paragraph[-8:]):
            spoken[index] += "。" if is_chinese(paragraph[-1]) else "."
    return _LEADING_MARKS.sub("", " ".join(spoken))


def _ends_sentence(match: re.Match[str]) -> bool:
    if match[0].rstrip() != ".":
        return True
    return not _ABBREVIATION.search(match.string, max(0, match.start() - 8), match.start())


def _cut(text: str, boundary: re.Pattern[str]) -> Iterator[str]:
    start = 0
    for match in boundary.finditer(text):
        if boundary is not _SENTENCE_END or _ends_sentence(match):
            yield text[start : match.end()]
            start = match.end()
    if start < len(text):
        yield text[start:]


class _Packer:
    """Measuring a text means tokenising it, which is slow. So it guesses where a chunk ends, and searches there."""

    def __init__(self, size: Callable[[str], int], budget: int) -> None:
        self.chunks = [""]
        self._size, self._budget = size, budget
        self._characters = self._units = 1  # of all that was measured
        self._last = "", 0

    def fits(self, text: str) -> bool:
        if len(text) > 64 * self._budget:  # no token spans 64 characters
            return False
        if not has_speech(text):
            return True
        if text != self._last[0]:  # a text with no marks is its own only sentence and clause
            self._last = text, self._size(text.strip())
            self._characters, self._units = self._characters + len(text), self._units + self._last[1]
        return self._last[1] <= self._budget

    def _longest_run(self, parts: list[str], start: int) -> int:
        """The end of the most `parts` from `start` on that fit in the last chunk."""
        room = self._budget * self._characters / self._units - len(self.chunks[-1]) - len(parts[start])
        guess = start + 1
        while guess < len(parts) and (room := room - len(parts[guess])) >= 0:
            guess += 1
        fitting, over, stride = start, len(parts) + 1, 1
        while over - fitting > 1:
            guess = guess if fitting < guess < over else (fitting + over) // 2
            if self.fits(self.chunks[-1] + "".join(parts[start:guess])):
                fitting, guess = guess, guess + stride
            else:
                over, guess = guess, guess - stride
            stride *= 2
        return fitting

    def add(self, text: str, boundaries: tuple[re.Pattern[str], ...]) -> None:
        """A part that fits no chunk is cut at the next of the `boundaries`."""
        parts, start = list(_cut(text, boundaries[0])), 0
        while start < len(parts):
            end = self._longest_run(parts, start)
            self.chunks[-1] += "".join(parts[start:end])
            for part in parts[end : end + 1]:
                if len(boundaries) == 1 or self.fits(part):
                    self.chunks.append(part)
                else:
                    self.add(part, boundaries[1:])
            start = end + 1


def split_text(text: str, size: Callable[[str], int], budget: int) -> list[str]:
    """Clean `text` and pack it greedily into chunks whose `size` is within `budget`.

    Cuts fall between sentences; inside one that is too long, between clauses, then words, then characters.
    """
    text = clean(text)
    check_has_speech(text)
    packer = _Packer(size, budget)
    if packer.fits(text):
        return [text]
    packer.add(text, (_SENTENCE_END, _CLAUSE_END, _SPACE, _NUMBER_OR_CHARACTER, _CHARACTER))
    return [chunk.strip() for chunk in packer.chunks if has_speech(chunk)]


def sentence_ends(text: str) -> set[int]:
    """The places that follow a sentence's last mark and its space, or a blank line."""
    marks = filter(_ends_sentence, _SENTENCE_END.finditer(_ANY_SPACE.sub(" ", text)))
    return {match.end() for match in (*marks, *_BLANK_LINE.finditer(text))}


def sentence_parts(text: str) -> list[str]:
    """`text` cut after each sentence and paragraph, with nothing left out. Lone marks join the sentence before."""
    ends = sentence_ends(_GAP.sub(" ", text)) | {blank.end() for blank in _BLANK_LINE.finditer(text)}
    found: list[list[str]] = []
    for part in cut_at(text, sorted(ends)):
        goes_on = found and part.lstrip(CUT)[:1].isdigit() and _BEFORE_A_NUMBER.search(found[-1][-1])
        if not found or (has_speech(part) and not goes_on):
            found.append([])
        found[-1].append(part)
    return ["".join(parts) for parts in found]
