"""English words for the signs before and between numbers. The numbers keep their digits."""

import re

from jaxaudio.text.cuts import substituted
from jaxaudio.text.english_forms import (
    ADDRESS,
    CURRENCY,
    END,
    GAP,
    INTERNATIONAL,
    NUMBER,
    START,
    UNIT,
    Match,
    any_of,
    word_before,
)
from jaxaudio.text.units import OPERATORS, SIGNS_BEFORE

_SIGN = re.compile(
    rf"(?P<address>{ADDRESS})"
    rf"|(?<![^\s(\[\"“=:,~≈*])(?P<sign>{any_of(SIGNS_BEFORE)})(?:(?<=[§№±≈~]){GAP})?(?=[-−]?(?:{CURRENCY})?\.?[0-9])"
    rf"(?!(?<=\+)(?:{INTERNATIONAL})|(?<=#)[0-9]*+[A-Za-z])"
    rf"|(?<=[0-9)%]){GAP}?(?P<operator>[÷±≈≤≥≠+=−]){GAP}?(?=[-−($€£]?[0-9])"
    r"|(?:(?<=\w )|(?<!\S)(?=. \S))(?P<spaced>[÷±≈≤≥≠&])(?!\S)"
    rf"|(?<=[0-9]){GAP}?(?P<times>×){GAP}?(?=[0-9])(?!{NUMBER}{GAP}?(?:{UNIT})\b)"
    r"|(?<=[0-9)])(?P<gap> ?)(?P<star>\*\*?)(?P=gap)(?=[-−(]?[0-9])|\b(?P<number>Nos?)\. ?(?=[0-9])"
)
# What is first rewritten in a form that the other rules are sure of.
_TERM = rf"\(?(?:{CURRENCY})?[0-9]++(?:[.,][0-9]++)*+%?\)?"
_SUM_OR_DOTTED = re.compile(
    rf"(?P<address>{ADDRESS})|{START}(?:"
    rf"(?P<sum>{_TERM}(?: ?[-–−+*x×÷/=] ?{_TERM}){{1,40}}+(?: ?= ?(?:-?[0-9]|\?|[a-z]\b))?)"
    rf"|(?:{CURRENCY})?(?P<dotted>[1-9][0-9]{{0,2}}(?:\.[0-9]{{3}}){{2,4}}){END})"
)


def _rewritten(match: Match) -> str:
    """In a sum, a hyphen is a minus sign. Dots mark thousands, unless they may be a version's or an IP address's."""
    if match["sum"] and re.search("[=+]", match[0]) and not re.search("[0-9]-[0-9]+-[0-9]{4}|-0[0-9]", match[0]):
        return re.sub("(?<=[0-9)%]) ?[-–] ?", "−", re.sub("x(?=.*=)", "×", match[0]))
    groups = (match["dotted"] or "").split(".")
    is_address = len(groups) == 4 and all(100 <= int(group) <= 255 for group in groups[1:])
    if match["dotted"] and not is_address and word_before(match) not in ("version", "build", "release"):
        return match[0].replace(".", ",")
    return match[0]


def _sign(match: Match) -> str:
    if match["sign"]:
        word = SIGNS_BEFORE[match["sign"]]
        if word == word_before(match) != "minus":  # it has been written out already
            return ""
        return f" {word} " if match.string.endswith("=", 0, match.start()) else f"{word} "
    if operator := match["operator"] or match["times"]:
        return f" {OPERATORS[operator]} "
    if match["star"]:
        return " times " if match["star"] == "*" else " to the power of "
    if match["number"]:
        starts_sentence = not re.search(r"[\w,] \Z", match.string[max(0, match.start() - 2) : match.start()])
        return match[0] if starts_sentence else f"number{match['number'][2:]} "  # "No. 5 were left."
    return match[0] if match["address"] else OPERATORS.get(match["spaced"], "and")


def spell_signs(text: str) -> str:
    return substituted(_SIGN, _sign, substituted(_SUM_OR_DOTTED, _rewritten, text))
