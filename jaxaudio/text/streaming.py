"""Where text that is still arriving can be cut, so that reading the pieces gives the same as reading the whole."""

import re
from collections.abc import Iterable, Iterator

from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.units import MONTHS

MAX_HELD = 1000  # characters; past that, a bracket is taken to stay open
# After a sentence, a Chinese clause or a plain word. What follows is then read the same with or without it.
_PLACE = re.compile(
    r"(?<![^\s\"“(])(?P<word>[^\W\d_][^\W\d_'’]*+(?:['’][^\W\d_]++)?)[,;:.!?]?[\"”)]? |[.!?][\"”)]?\s|[。！？，；]"
)
_LOOKS_AHEAD = {*MONTHS, "no", "nos", "v", "version", "in", "since", "by", "from", "until", "of", "year", "the", "call"}
_OPEN = re.compile(r"<(?![\s\d=])[^<>]*+(?:>|\Z)|\[[^\[\]]*+(?:\Z|\](?:\Z|\([^()]*+(?:\)|\Z))?)|`[^`\n]*+(?:`|\Z)")
# Read whole: a line that a mark begins, emphasis, and a number with the two words after it, which may be its unit.
_WHOLE = re.compile(
    r"^[ \t]*+(?:[-+*#>|•]|[0-9]++[.)])[^\n]*+(?:\n\s*+\S?)?|(?<![\w*])[*_~]++(?=\S)[^*_~\n]*+[*_~]*+"
    r"|[0-9](?:[^\s。！？，；]*+(?<![.!?])(?: [^\s.!?]*+){1,2})|[0-9]\.(?= \Z)",
    re.MULTILINE,
)


def safe_end(text: str, lexicon: Lexicon | None = None) -> int:
    """How much of `text` can be read now, whatever follows it."""
    held = bytearray(len(text) + 1)
    for pattern in (_OPEN, _WHOLE):
        for span in pattern.finditer(text):
            end = span.end() + (span.end() == len(text))
            held[span.start() + 1 : end] = b"\1" * (end - span.start() - 1)
    for place in reversed(list(_PLACE.finditer(text))):
        end, word = place.end(), (place["word"] or "").lower()
        follows = text[end : end + 1]
        if held[end] or (word in _LOOKS_AHEAD and not follows.isalpha()) or follows in tuple("-+*#>|=&"):
            continue
        if not (lexicon and lexicon.may_go_on(text[max(0, end - MAX_HELD) : end])):
            return end
    return 0 if len(text) <= MAX_HELD else text.rfind(" ", MAX_HELD // 2) + 1 or len(text)


def safe_pieces(pieces: Iterable[str], lexicon: Lexicon | None = None) -> Iterator[str]:
    """The same text, cut only at safe places. A piece with none yet gives an empty string."""
    held = ""
    for piece in pieces:
        held += piece
        end = safe_end(held, lexicon)
        yield held[:end]
        held = held[end:]
    yield held
