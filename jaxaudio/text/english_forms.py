"""Patterns for how English writes numbers, and the words beside a match."""

import re
from collections.abc import Iterable

from jaxaudio.text.units import CURRENCIES, MONTHS, SCALES, UNITS

Match = re.Match[str]


def any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


GAP = "[ \xa0\u202f\u2009]"
VULGAR = "[¼-¾⅐-⅞]"
WHOLE = r"(?:[1-9][0-9]{0,2}(?:[,\u202f\u2009\xa0][0-9]{3}| 000){1,4}(?![0-9])|[0-9]++)"
NUMBER = rf"(?:(?:{WHOLE} ?)?{VULGAR}|{WHOLE}(?:\.[0-9]++)?|\.[0-9]++)"
MONTH = rf"(?:{any_of(form.title() for form in MONTHS)})\b"
DAY = "(?:3[01]|[12][0-9]|0?[1-9])"
NTH = "(?:st|nd|rd|th)"
YEAR = "(?:1[0-9]|20)[0-9]{2}"
CURRENCY = any_of(CURRENCIES)
UNIT = any_of(UNITS)
_SPACED_SCALE = r"(?i:thousand|million|billion|trillion)|(?:[bmt]n|[bm]ln|trn|[kmKMB])(?![-&'’/.]\w)"
SCALE = rf"(?:{any_of(SCALES)}|{GAP}(?:{_SPACED_SCALE}))\b"
CLOCK = r"(?:2[0-4]|[01]?[0-9])(?::[0-5][0-9]:[0-5][0-9]|[:.][0-5][0-9])?"
HALF_DAY = r"(?:[ap]\.m\b\.?|[AP]\.M\b\.?|[ap]m\b|[AP]M\b)"
# A number must not be part of a name, or of a longer run of digits and marks.
START = r"(?<![\w$€£¥₹@\\^])(?<![0-9][.,:/])(?<![A-Za-z]\.)(?<![0-9][eE][-+])(?!(?<=\.)\.)"
END = r"(?![\w@^⁻]|[.,:/][0-9]|\.[a-z]{2})"
INTERNATIONAL = r"[0-9]{1,3}(?:(?:[ .-]| ?\([0-9]{1,4}\)[ -]?)[0-9]{1,8}){2,5}|[0-9]{1,3} [0-9]{7,11}|[0-9]{8,15}"
# A web or mail address, a path or a time stamp.
ADDRESS = r"(?<![^\s(<\"'])(?:[0-9-]{10}T|https?://|www\.|[\w.+-]++@|[~.]{0,2}/(?=[A-Za-z]))\S++"

_WORD_BEFORE = re.compile(r"([A-Za-z]+)(?:[,:]|(?<=\bpp)\.|(?<=\b[Ee]xt)\.)?\s\Z")
_WORD_AFTER = re.compile(r"[ -]([a-z]+)")


def word_before(match: Match) -> str:
    word = _WORD_BEFORE.search(match.string, max(0, match.start() - 14), match.start())
    return word[1].lower() if word else ""


def follows(words: re.Pattern[str], match: Match) -> bool:
    return bool(words.search(match.string, max(0, match.start() - 40), match.start()))


def word_after(match: Match) -> str:
    word = _WORD_AFTER.match(match.string, match.end())
    return word[1] if word else ""
