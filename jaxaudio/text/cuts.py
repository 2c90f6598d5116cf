"""Places where speech will be cut, carried through the edits of a text so that they change no word."""

import difflib
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable

CUT = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's own use
_REST_OF_WORD = re.compile(r"(?<=[^\W_\u4e00-\u9fff])[^\W_\u4e00-\u9fff]++|")
Edit = tuple[int, int, str]  # the start and end of what goes, and the words that replace it


def cut_at(text: str, places: Iterable[int]) -> list[str]:
    return [text[start:end] for start, end in itertools.pairwise([0, *places, len(text)])]


def _marked(text: str, places: Iterable[int]) -> str:
    return CUT.join(cut_at(text, places))


def word_end(text: str, place: int) -> int:
    """`place`, or the end of the word that it lies in."""
    return next(_REST_OF_WORD.finditer(text, place)).end()


def _moved(places: list[int], written: str, words: str) -> list[int]:
    """Where cuts in `written` fall in its `words`."""
    if not places:
        return []
    groups = [0, *(comma.end() for comma in re.finditer(", ", words))]
    if len(groups) == written.count(" ") + 1 > 1:  # of a telephone number
        return [groups[written.count(" ", 0, place + 1)] for place in places]
    moves = [0]
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, written, words).get_opcodes():
        moves += range(new_start + 1, new_end + 1) if kind == "equal" else [new_end] * (end - start)
    return [word_end(words, moves[place]) for place in places]


def edited(text: str, edits: Callable[[str], Iterable[Edit]]) -> str:
    """Apply `edits`, which sees the text without its cuts. The result has as many cuts as `text`."""
    pieces = text.split(CUT)
    bare, cuts = "".join(pieces), deque(itertools.accumulate(map(len, pieces[:-1])))
    parts, position = [], 0

    def cuts_within(start: int, end: int) -> list[int]:
        places = []
        while cuts and cuts[0] <= end:
            places.append(cuts.popleft() - start)
        return places

    for start, end, words in edits(bare):
        parts.append(_marked(bare[position:start], cuts_within(position, start)))
        parts.append(_marked(words, _moved(cuts_within(start, end - 1), bare[start:end], words)))
        position = end
    return "".join([*parts, _marked(bare[position:], cuts_within(position, len(bare)))])


def substituted(pattern: re.Pattern[str], words: Callable[[re.Match[str]], str], text: str) -> str:
    """Like `pattern.sub`, across cuts."""
    if CUT not in text:
        return pattern.sub(words, text)
    found = ((match, words(match)) for match in pattern.finditer(text.replace(CUT, "")))
    return edited(text, lambda _: ((*match.span(), new) for match, new in found if new != match[0]))
