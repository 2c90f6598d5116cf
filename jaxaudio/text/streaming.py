"""Where text that is still arriving can be cut, so that reading the pieces gives the same as reading the whole."""

import re
from collections.abc import Iterable, Iterator

from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.splitting import sentence_ends
from jaxaudio.text.units import MONTHS

MAX_HELD = 1000  # characters; past that, a bracket is taken to stay open
# After a sentence or a Chinese clause, or before a word: what follows is then read the same without what went before.
_PLACE = re.compile(
    r"[.!?][\"”)]?\s(?![-+*#>|=&])|[。！？，；]|(?<=[^\s&]) (?=[^\W\d_])(?!N(?:os?)?(?:\.|\Z))"
    r"|(?<=[\u4e00-\u9fff]{2})(?=[\u4e00-\u9fff])"
)
_ABBREVIATION = re.compile(rf"\b(?:{'|'.join(MONTHS)}|nos?|[ap]\.m)\. \Z", re.IGNORECASE)
# What is read in one go. One that reaches the end of the text may go on.
_WHOLE = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"<(?![\s\d=])[^<>]*+(?:>|\Z)|\[[^\[\]]*+(?:\Z|\](?:\([^()]*+\)?)?)",  # a tag or a link
        r"(?s:<!--.*?(?:-->|\Z)|<(script|style|head)\b.*?(?:</\1>|\Z)|(`++).*?(?:\2|\Z))",
        r"(?<![\w*])[*_~]++(?=\S)[^*_~\n]*+[*_~]*+",  # emphasis
        r"[0-9](?=((?:[^\s。！？，；]{0,40}+(?<![.!?]) ){1,2}+[^\s.!?]?))",  # a number, with what may be its unit
    )
]
_MARKED_LINES = re.compile(r"(?:^[ \t]*+(?:[-+*#>|•]|[0-9]++[.)])[^\n]*+\s*+)++\S?", re.MULTILINE)
_TABLE_OR_ITEM_NUMBER = re.compile(r"(?:^[ \t]*+\|[^\n]*+\n?)++[^\n]?|^[ \t#]*+[0-9]++\.\s++\S?", re.MULTILINE)
_BLOCK_END = re.compile(r"\n(?=[ \t]*+(?:[-+*•]|#{1,6}|[0-9]++[.)]) )|^#{1,6} [^\n]*+\n", re.MULTILINE)


def _safe(places: Iterable[int], text: str, lines: re.Pattern[str], lexicon: Lexicon | None) -> Iterator[int]:
    """Those of `places` that lie inside nothing that is read in one go, as `lines` are."""
    is_held = bytearray(len(text) + 1)
    for pattern in (*_WHOLE, lines):
        for span in pattern.finditer(text):
            end = max(end for _, end in span.regs)
            end += end == len(text)
            is_held[span.start() + 1 : end] = b"\1" * (end - span.start() - 1)
    for end in places:
        if is_held[end] or _ABBREVIATION.search(text, max(0, end - 12), end):
            continue
        if not (lexicon and lexicon.may_go_on(text[max(0, end - MAX_HELD) : end])):
            yield end


def safe_end(text: str, lexicon: Lexicon | None = None) -> int:
    """How much of `text` can be read now, whatever follows it."""
    places = reversed([place.end() for place in _PLACE.finditer(text)])
    last_resort = 0 if len(text) <= MAX_HELD else text.rfind(" ", MAX_HELD // 2) + 1 or len(text)
    return next(_safe(places, text, _MARKED_LINES, lexicon), last_resort)


def safe_sentence_ends(text: str, lexicon: Lexicon | None = None) -> list[int]:
    """Where its sentences, headings and list items end, whatever follows it. A long run without any gets one too."""
    places = sentence_ends(text) | {block.end() for block in _BLOCK_END.finditer(text)}
    ends = list(_safe(sorted(places), text, _TABLE_OR_ITEM_NUMBER, lexicon))
    start = max(ends, default=0)
    return ends if len(text) - start <= MAX_HELD else [*ends, start + safe_end(text[start:], lexicon)]
