"""Roman numerals in English, where the word before makes them sure."""

import re
import unicodedata

from jaxaudio.text.numbers import in_words

_RULERS = (
    "Alexander|Alfonso|Benedict|Boniface|Catherine|Charles|Clement|Constantine|Darius|Edward|Elizabeth|Ferdinand"
    "|Francis|Frederick|George|Gregory|Gustav|Henry|Innocent|Ivan|James|John|Leo|Leopold|Louis|Mary|Napoleon|Nicholas"
    "|Otto|Paul|Peter|Philip|Pius|Ramesses|Ramses|Richard|Thutmose|Urban|Wilhelm|William"
)
_PARTS = "act|book|canto|chapter|episode|part|phase|scene|stage|volume|war"
_KINDS = "appendix|article|bowl|class|figure|grade|level|psalm|section|table|title|type"  # "Type X" may be a letter
NUMERAL = re.compile(
    rf"\b(?:(?P<ruler>{_RULERS})|(?P<part>(?i:{_PARTS}))|(?i:{_KINDS})) "
    r"(?P<numeral>(?=[IVXL])(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<! )|[Ⅰ-Ⅻ])(?![\w&]|[-/]\w|['’](?!s))"
)
_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50}
_WORD_FOLLOWS = re.compile(r"\s+\w")
_NAME_FOLLOWS = re.compile(r"\. [A-Z]")


def _is_unambiguous(match: re.Match[str]) -> bool:
    """One letter may be the pronoun, an initial or a label, and XL may be a size."""
    numeral, part = match.group("numeral", "part")
    if not numeral.isascii() or (len(numeral) > 1 and (part or "L" not in numeral)):
        return True
    may_be_pronoun = numeral == "I" and _WORD_FOLLOWS.match(match.string, match.end())
    if match["ruler"]:
        return numeral != "L" and not may_be_pronoun and not _NAME_FOLLOWS.match(match.string, match.end())
    if not part or numeral == "L" or part.islower():
        return False
    is_name = part == "Chapter" or match.string.endswith("World War I", 0, match.end())
    return is_name or not may_be_pronoun


def spelt(match: re.Match[str]) -> str:
    if not _is_unambiguous(match):
        return match[0]
    values = [_VALUES[letter] for letter in unicodedata.normalize("NFKC", match["numeral"])]
    number = sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))
    words = f"the {in_words(number, kind='ordinal')}" if match["ruler"] else in_words(number)
    return match[0].removesuffix(match["numeral"]) + words
