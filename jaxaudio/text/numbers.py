"""Numbers as words, by Unicode's rules for each language."""

import functools
import re
from typing import Any

from jaxaudio.text.cuts import substituted

MAX_DIGITS = 15
# Of each language but English: the words for a decimal comma, a minus sign and a percentage.
LANGUAGES = {
    "de": ("Komma", "minus", "Prozent"),
    "es": ("coma", "menos", "por ciento"),
    "fr": ("virgule", "moins", "pour cent"),
    "it": ("virgola", "meno", "per cento"),
    "nl": ("komma", "min", "procent"),
    "pt": ("vírgula", "menos", "por cento"),
}
# A number that stands alone. "3." may be an ordinal, and "06 12 34" a telephone number.
_PLAIN = re.compile(
    r"(?<![^\s(«„“\"'¿¡])(?<![0-9]\s)(?P<minus>[-−])?"
    r"(?P<whole>[1-9][0-9]{0,2}(?:[. \xa0\u202f][0-9]{3}){1,4}|[1-9][0-9]{0,11}|0)(?:,(?P<part>[0-9]{1,9}))?"
    r"(?P<percent>\s?%)?(?=[.,;:!?)»“”\"]*+(?:\s(?![0-9])|$))(?P<dot>(?=\.\s++\S))?"
)
_BEFORE_A_WORD = re.compile(r"\s++\w")


@functools.cache
def _engine(language: str) -> Any:
    from unicode_rbnf import RbnfEngine

    return RbnfEngine.for_language(language)


@functools.lru_cache(4096)
def in_words(number: int, language: str = "en", kind: str = "numbering") -> str:
    """`kind` ends the name of one of CLDR's rule sets: "numbering", "numbering-year" or "ordinal"."""
    return _engine(language).format_number(number, ruleset_names=[f"spellout-{kind}"]).text


def digit_by_digit(digits: str, language: str = "en") -> str:
    return " ".join(in_words(int(digit), language) for digit in digits if digit.isdigit())


def _agrees_with_its_noun(number: int, language: str) -> bool:
    """Whether its form depends on a gender or case that only the model can know: "un" or "une", "dos" or "duas"."""
    if language in ("de", "nl"):  # the Dutch "een" would be read as the article
        return number % 100 == 1
    if language in ("es", "pt") and (number % 1000 >= 200 or number // 1000 % 1000 >= 200):
        return True
    endings = {"fr": (1,), "es": (1,), "it": (1,), "pt": (1, 2)}.get(language, ())
    return number % 10 in endings and number % 100 not in (11, 12)


def spell_plain_numbers(text: str, language: str) -> str:
    """For one of `LANGUAGES`. Dates, times, money and the like keep their digits."""
    comma, minus, percent = LANGUAGES[language]

    def spelt(match: re.Match[str]) -> str:
        number = int(re.sub(r"\D", "", match["whole"]))
        is_bare = not match["part"] and not match["percent"]
        if is_bare and language == "de" and match["dot"] is not None and number < 1000:
            return match[0]
        if is_bare and _agrees_with_its_noun(number, language) and _BEFORE_A_WORD.match(match.string, match.end()):
            return match[0]
        is_year = is_bare and language in ("de", "nl") and len(match["whole"]) == 4 and 1100 <= number < 2000
        words = [minus] * bool(match["minus"]) + [in_words(number, language, "numbering" + "-year" * is_year)]
        if match["part"]:
            words += [comma, digit_by_digit(match["part"], language)]
        return " ".join(words + [percent] * bool(match["percent"]))

    return substituted(_PLAIN, spelt, text)
