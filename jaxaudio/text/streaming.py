"""Where text that is still arriving can be cut, so that reading the pieces gives the same as reading the whole."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from jaxaudio.errors import JaxAudioError
from jaxaudio.text.cuts import Edit, edited
from jaxaudio.text.english import CUES
from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.markup import NAMED_TAG, PAIRED_TAGS, unseen_spans
from jaxaudio.text.pauses import pause_edits
from jaxaudio.text.reading import visible_text
from jaxaudio.text.splitting import sentence_ends
from jaxaudio.text.units import MONTHS

MAX_HELD = 1000  # characters; past that, a bracket is taken to stay open
MAX_UNSEEN = 100_000  # characters of a comment, script, style or URL that has not ended
_MOST_EDITS = 50  # pauses or comments that may wait for a word
_OPEN_URL = re.compile(r"\]\([^\s()]*+\Z")
# After a sentence or a Chinese clause, or before a word: what follows is then read the same without what went before.
_PLACE = re.compile(
    r"[.!?][\"”)]?\s(?![-+*#>|=&])|[。！？]|[，；](?=\S)|(?<=[^\s&]) (?=[^\W\d_])(?!N(?:os?)?(?:\.|\Z))"
    r"|(?<=[\u4e00-\u9fff]{2})(?=[\u4e00-\u9fff])"
)
_ABBREVIATION = re.compile(rf"\b(?:{'|'.join(MONTHS)}|nos?|pp|ext|tel|[ap]\.m)\. \Z", re.IGNORECASE)
# What is read in one go. One that reaches the end of the text may go on.
_WHOLE = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"<(?![\s\d=])[^<>]*+(?:>|\Z)|\[[^\[\]]*+(?:\Z|\](?:\([^()]*+\)?)?)",  # a tag or a link
        r"(?s:(`++).*?(?:\1|\Z))",
        # A tag is a word unless its partner follows in the paragraph.
        rf"(?s:(?:(?=<(?i:{PAIRED_TAGS})[\s>])|(?={NAMED_TAG.pattern}))<(\w+).*?(?:</\1>|\n\n|\Z))",
        r"\S ?</?\w+>(?: ?\S)?",
        r"\w[-‐][ \t]*+\r?\n[ \t]*+\S?",  # a word that a line break cuts
        rf"{CUES}(?: (?:me|us|him|her|them|is|at|on|of|to)\b){{0,2}} ?\w?",
        r"[^\s.!?] (?=([IVXLⅠ-Ⅻ]++\b\W{0,2}\w?))",  # a Roman numeral, with its neighbours
        r"(?<![\w*])[*_~]++(?=\S)[^*_~\n]*+[*_~]*+",  # emphasis
        r"[0-9](?=((?:[^\s。！？，；]{0,40}+(?<![.!?]) ){1,2}+[^\s.!?]?))",  # a number, with what may be its unit
    )
]
_MARKED_LINES = re.compile(r"(?:^[ \t]*+(?:[-+*#>|•]|[0-9]++[.)])[^\n]*+\s*+)++\S?", re.MULTILINE)
_TABLE_OR_ITEM_NUMBER = re.compile(r"(?:^[ \t]*+\|[^\n]*+\n?)++[^\n]?|^[ \t#]*+[0-9]++\.\s++\S?", re.MULTILINE)
_BLOCK_END = re.compile(r"\n(?=[ \t]*+(?:[-+*•]|#{1,6}|[0-9]++[.)]) )|^#{1,6} [^\n]*+\n", re.MULTILINE)


def _safe_cuts(places: Iterable[int], text: str, lines: re.Pattern[str], lexicon: Lexicon | None) -> Iterator[int]:
    """Yield the `places` that are outside every span that must be read whole, such as `lines`."""
    is_held = bytearray(len(text) + 1)
    for pattern in (*_WHOLE, lines):
        for span in pattern.finditer(text):
            end = max(end for _, end in span.regs)
            end += end == len(text)
            is_held[span.start() + 1 : end] = b"\1" * (end - span.start() - 1)
    for end in places:
        if is_held[end] or _ABBREVIATION.search(text, max(0, end - 12), end):
            continue
        if not (lexicon and lexicon.may_go_on(visible_text(text[max(0, end - MAX_HELD) : end]))):
            yield end


def _last_place(text: str, lexicon: Lexicon | None) -> int:
    places = reversed([place.end() for place in _PLACE.finditer(text)])
    last_resort = 0 if len(text) <= MAX_HELD else text.rfind(" ", MAX_HELD // 2) + 1 or len(text)
    return next(_safe_cuts(places, text, _MARKED_LINES, lexicon), last_resort)


def _without(edits: list[Edit], text: str, find: Callable[[str], list[int]]) -> list[int]:
    """The places that `find` gives for the edited text, as places of `text`. What an edit took out comes after them."""
    shifts = [0, *itertools.accumulate(end - start - len(new) for start, end, new in edits)]
    starts = [start - shift for (start, _, _), shift in zip(edits, shifts, strict=False)]
    places = find(edited(text, lambda _: edits))
    if len(edits) > _MOST_EDITS and not any(places):
        return [edits[-1][1]]
    return [place + shifts[bisect.bisect_left(starts, place)] for place in places]


def _find_in_visible_text(text: str, find: Callable[[str], list[int]]) -> list[int]:
    """The places that `find` gives when it sees no comment or pause, and nothing after a comment that is still open."""
    unseen, stop = [], url.start() if (url := _OPEN_URL.search(text)) else len(text)
    for start, end in unseen_spans(text):
        if end is None or start > stop:
            stop = min(start, stop)
            break
        unseen.append((start, end, ""))
    if len(text) - stop > MAX_UNSEEN:
        raise JaxAudioError(f"A comment, script or URL in streamed text is still open after {MAX_UNSEEN:,} characters.")
    most = MAX_HELD if stop < len(text) else None  # so that no last resort cuts "[text" from its open URL
    text = text[:stop]
    return _without(unseen, text, lambda seen: _without(list(pause_edits(seen[:most])), seen[:most], find))


def safe_end(text: str, lexicon: Lexicon | None = None) -> int:
    """How much of `text` can be read now, whatever follows it."""
    return _find_in_visible_text(text, lambda read: [_last_place(read, lexicon)])[0]


def safe_sentence_ends(text: str, lexicon: Lexicon | None = None) -> list[int]:
    """Where its sentences, headings and list items end, whatever follows it. A long run without any gets one too."""

    def find(read: str) -> list[int]:
        places = sentence_ends(read) | {block.end() for block in _BLOCK_END.finditer(read)}
        ends = list(_safe_cuts(sorted(places), read, _TABLE_OR_ITEM_NUMBER, lexicon))
        start = max(ends, default=0)
        return ends if len(read) - start <= MAX_HELD else [*ends, start + _last_place(read[start:], lexicon)]

    return _find_in_visible_text(text, find)
