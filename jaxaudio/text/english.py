"""Chooses how each number in English text is read. What no rule is sure of stays as it was written."""

import re
import unicodedata
from collections.abc import Callable, Iterator

from jaxaudio.text import roman
from jaxaudio.text.cuts import Edit, edited, substituted
from jaxaudio.text.english_forms import (
    ADDRESS,
    CLOCK,
    CURRENCY,
    DAY,
    END,
    GAP,
    HALF_DAY,
    INTERNATIONAL,
    MONTH,
    NTH,
    NUMBER,
    SCALE,
    START,
    UNIT,
    VULGAR,
    WHOLE,
    YEAR,
    Match,
    follows,
    word_after,
    word_before,
)
from jaxaudio.text.english_signs import spell_signs
from jaxaudio.text.numbers import MAX_DIGITS, digit_by_digit, in_words
from jaxaudio.text.units import CURRENCIES, MONTH_NAMES, MONTHS, SCALES, UNITS

Rule = Callable[[Match], str | None]  # None passes the text on to the next rule


_NEW_SENTENCE = re.compile(r"\s*+\Z|\s++(?!(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|[A-Z]{2}|Eastern|Pacific)[A-Z]")
_BEFORE_A_YEAR = {*MONTHS, "in", "since", "by", "from", "until", "of", "year", "the"}
_BEFORE_A_CODE = {"call", "dial", "code", "pin", "zip", "extension", "ext", "phone"}
_NOT_A_NOUN = re.compile(
    "a|an|the|and|or|but|if|so|as|at|in|on|of|to|for|by|from|with|is|was|has|are|were|will|per|each|every|this|that|it|i"
    "|we|you|he|she|they|off|more|less|last|next|now|today|yesterday|when|after|before|plus|its|his|us|does"
)
_BEFORE_A_TELEPHONE = re.compile(
    r"\b(?:call|ring|dial|(?:tele)?phone|tel\.?|fax|mobile|number(?= is|:))(?: (?:me|us|him|her|them))?"
    r"(?: (?:is|at|on))?:? \Z",
    re.IGNORECASE,
)
_BEFORE_A_DECADE = re.compile(
    r"\b(?:the|his|her|their|my|your|our|early|mid|late|low|high|upper)[ -]"
    r"(?:['’]?[0-9]+['’]?s(?:,? and |,? or | to |, |[-–/]))*\Z",
    re.IGNORECASE,
)
_AFTER_A_DECADE = {"music", "song", "songs", "hits", "rock", "pop", "band", "movie", "movies", "fashion", "kids"}
_DURATIONS = "timeout|delay|interval|limit|window|pause|timer|clip|rest|break"
_BEFORE_A_DURATION = re.compile(rf"\b(?:{_DURATIONS})(?: is| to|:|(?<!rest) of)? \Z", re.IGNORECASE)
_BEFORE_SECONDS = {"for", "after", "every", "takes", "took", "wait", "within", "lasts"}
# Words that decide how a number is read, though other words come between.
CUES = rf"(?i:\b(?:call|ring|dial|(?:tele)?phone|tel|fax|mobile|number|world|{_DURATIONS})\b)"
_BEFORE_A_FALLING_RANGE = {"from", "pages", "pp", "won", "lost", "score", "ended", "voted", "open", "work"}
_AFTER_A_FALLING_RANGE = re.compile(r" (?:BCE?|B\.C|win|lead|victory|defeat|loss|vote)\b")
_RULES: list[tuple[re.Pattern[str], Rule]] = []


def _rule(pattern: str, end: str = END) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        _RULES.append((re.compile(f"{START}(?:{pattern}){end}"), rule))
        return rule

    return add


def _ordinal(digits: str) -> str:
    return in_words(int(re.sub(r"\D", "", digits)), kind="ordinal")


def _year(digits: str) -> str:
    return in_words(int(digits), kind="numbering-year").replace("oh-", "oh ")


def _fraction(top: int, bottom: int, whole: str = "") -> str:
    name = {2: "half", 4: "quarter"}.get(bottom) or in_words(bottom, kind="ordinal").removeprefix("one ")
    count = ("an" if name[0] == "e" else "a") if whole and top == 1 else in_words(top)
    return (f"{_number(whole)} and " if whole else "") + f"{count} {name}{'s' * (top > 1)}"


def _number(written: str) -> str:
    if not written[-1].isdigit():
        top, bottom = unicodedata.normalize("NFKC", written[-1]).split("⁄")
        return _fraction(int(top), int(bottom), written[:-1].strip())
    whole, point, part = written.partition(".")
    digits = re.sub(r"\D", "", whole)
    is_code = len(digits) > MAX_DIGITS or digits.startswith("0") or not digits
    words = digit_by_digit(digits) if is_code else in_words(int(digits))
    return f"{words} point {digit_by_digit(part)}".lstrip() if point else words


def _is_code(match: Match) -> bool:
    """Whether hyphens join it to a longer chain, as in T-2-30 and 1-800-NEW-ROOF, but not in "5-10-year-olds"."""
    before, after = match.string[max(0, match.start() - 2) : match.start()], match.string[match.end() : match.end() + 2]
    return bool(re.fullmatch("[A-Z0-9]-", before) or re.fullmatch("-[A-Z0-9]", after))


def _is_range(match: Match) -> bool:
    """Of two numbers with a hyphen between them. A falling pair needs another sign that it is one."""
    low, high = (number.replace(",", "") for number in match.group("low", "high"))
    if _is_code(match) or re.match("0[0-9]", low) or re.match("0[0-9]", high):
        return False
    if match["unit"] or match["suffix"] or not re.fullmatch("[0-9]{1,30}", low + high) or match[0] == "9-5":
        return True
    if word_before(match) in _BEFORE_A_FALLING_RANGE or _AFTER_A_FALLING_RANGE.match(match.string, match.end()):
        return True
    return int(low) < int(high)


def _is_adjective(match: Match) -> bool:
    """Whether an amount is an adjective, as in "a $5 bill" and "a 10 km walk", where the unit is singular."""
    after = word_after(match)
    return word_before(match) in ("a", "an") and bool(after) and not _NOT_A_NOUN.fullmatch(after)


@_rule(rf"(?P<year>[12][0-9]{{3}})(?P<mark>[-/])(?P<month>1[0-2]|0?[1-9]|(?i:{MONTH}))(?P=mark)(?P<day>{DAY})")
@_rule(rf"(?P<month>(?i:{MONTH}))(?P<mark>[-/])(?P<day>{DAY})(?P=mark)(?P<year>{YEAR}|[0-9]{{2}})")
@_rule(rf"(?P<day>{DAY})(?P<mark>[-/])(?P<month>(?i:{MONTH}))(?P=mark)(?P<year>{YEAR}|[0-9]{{2}})")
def _joined_date(match: Match) -> str:
    month = MONTHS.get(match["month"].lower()) or MONTH_NAMES[int(match["month"]) - 1]
    return f"{month} {_ordinal(match['day'])}, {_year(match['year'])}"


@_rule(rf"({DAY})([/.-])({DAY})\2({YEAR})")
def _date_in_digits(match: Match) -> str:
    """In the order written, as 3/4 is March to some and April to others."""
    return f"{in_words(int(match[1]))}, {in_words(int(match[3]))}, {_year(match[4])}"


@_rule(rf"({MONTH})(\.?) ({DAY}){NTH}?(?:[-–]({DAY}){NTH}?)?(?:(,? )({YEAR}))?", rf"{END}(?! ?%)")
def _month_then_day(match: Match) -> str | None:
    month = MONTHS[match[1].lower()]
    if match[2] and month == match[1]:  # the full stop ends a sentence
        return None
    days = " to ".join(map(_ordinal, filter(None, match.group(3, 4))))
    return f"{month} {days}" + (match[5] + _year(match[6]) if match[6] else "")


@_rule(rf"({DAY}){NTH}?(?:[-–]({DAY}){NTH}?)? (?:of )?({MONTH})(?!['’]s)(?:\.?(,? )({YEAR}))?")
def _day_then_month(match: Match) -> str:
    days = " to ".join(map(_ordinal, filter(None, match.group(1, 2))))
    article = "" if word_before(match) == "the" else "the "
    return f"{article}{days} of {MONTHS[match[3].lower()]}" + (match[4] + _year(match[5]) if match[5] else "")


def _clock(written: str, half_day: str | None) -> str:
    hour, minute, second = map(int, [*re.split("[:.]", written), "0", "0"][:3])
    if minute:
        minutes = f" {'oh ' * (minute < 10)}{in_words(minute)}"
    else:
        minutes = "" if half_day or written.isdigit() else " o'clock" if 0 < hour <= 12 else " hundred"
    seconds = f" and {in_words(second)} second{'s' * (second != 1)}" if second else ""
    return in_words(hour) + minutes + seconds + (f" {half_day[0].upper()}M" if half_day else "")


@_rule(rf"(?:({CLOCK})(?:{GAP}?({HALF_DAY}))?(?:-| ?– ?))?({CLOCK})(?:{GAP}?({HALF_DAY}))?")
def _time(match: Match) -> str | None:
    has_zone = re.compile(" (?:UTC|GMT|CET|BST|[ECMP][SD]T)").match(match.string, match.end())
    if not match[4] and (":" not in match[3] or (match[3].count(":") == 2 and not has_zone)):
        return None
    ends_sentence = match[0].endswith(".") and _NEW_SENTENCE.match(match.string, match.end())
    start = f"{_clock(match[1], match[2])} to " if match[1] else ""
    return start + _clock(match[3], match[4]) + "." * bool(ends_sentence)


@_rule(r"([0-9]{1,2}):([0-5][0-9]):([0-5][0-9])")
def _duration(match: Match) -> str:
    counts = zip(map(int, match.groups()), ("hour", "minute", "second"), strict=True)
    return " ".join(f"{in_words(count)} {unit}{'s' * (count != 1)}" for count, unit in counts)


@_rule(r"([0-9]{1,3}):([0-9]{1,3})")
def _ratio(match: Match) -> str:
    is_ratio = len(match[2]) == 1 and len(match[1]) <= 2
    return (" to " if is_ratio else " ").join(map(_number, match.groups()))


@_rule(r"(?P<unsure>(?=[0-9 -]{7})[0-9]{1,5}(?:[ -][0-9]{2,8}){1,4}|[0-9]{7,12})")
@_rule(
    rf"\+(?:{INTERNATIONAL})|(?:1[-. ]?)?(?:\([0-9]{{3}}\) ?|[0-9]{{3}}[-. ])[0-9]{{3}}[-. ][0-9]{{4}}"
    r"|(?P<short>[0-9]{3}-[0-9]{4})|[0-9]{3}-[0-9]{3}[1-9][0-9]{3}|1[38]00 [0-9]{3} [0-9]{3}|[0-9]{3} 0[0-9]{3}"
    r"|(?:0[0-9]{1,4}[ -]|\(0[0-9]{1,4}\) ?)[0-9]{3,8}(?:[ -][0-9]{3,6})?|0[0-9](?: [0-9]{2}){4}"
    r"|(?=[0-9-]{9})[0-9]{1,6}(?:-[0-9]{1,7}){2,6}"
)
def _telephone(match: Match) -> str | None:
    kind = match.lastgroup
    is_announced = word_before(match) in _BEFORE_A_CODE or follows(_BEFORE_A_TELEPHONE, match)
    if kind == "short" and re.fullmatch("[0-9]{2}0-[1-9][0-9]00", match[0]) and not is_announced:
        return None  # 500-1000
    if kind == "unsure" and (not is_announced or re.fullmatch(rf"{YEAR}-[0-9]+|[0-9 ]+ 000|[0-9]+0-[0-9]+0", match[0])):
        return None
    return "plus " * match[0].startswith("+") + ", ".join(map(digit_by_digit, re.findall("[0-9]+", match[0])))


@_rule(r"[0-9]{1,3}(?:-[0-9]{1,3}){2,9}")
def _series(match: Match) -> str:
    return ", ".join(map(_number, match[0].split("-")))


@_rule(r"(v|V(?=[0-9]++\.[0-9]))([0-9]++(?:\.[0-9]++)*+)|[0-9]++(?:\.[0-9]++){2,}+")
def _version(match: Match) -> str:
    word = "version " if match[1] and word_before(match) != "version" else ""
    return word + " point ".join(map(_number, (match[2] or match[0]).split(".")))


@_rule(rf"({YEAR})['’]?s|['’]?([1-9]0)['’]?s")
def _decade(match: Match) -> str | None:
    """Without an apostrophe, 30s may be seconds. The words around it decide, or it stays as written."""
    digits = match[1] or match[2]
    if match[0] == digits + "s" and word_after(match) not in _AFTER_A_DECADE:
        if re.fullmatch(_DURATIONS, word_after(match)):
            return f"{_number(digits)} second"
        is_announced = follows(_BEFORE_A_DECADE, match)
        if follows(_BEFORE_A_DURATION, match) or (match[2] and word_before(match) in _BEFORE_SECONDS):
            return f"{_number(digits)} seconds"
        if match[2] and not is_announced:
            return f"{_number(digits)} seconds" if word_before(match) == "in" and not word_after(match) else None
    if not digits.endswith("0"):
        return f"{_year(digits)}'s"
    return re.sub("y$", "ie", _year(digits) if match[1] else _number(digits)) + "s"


@_rule(rf"({WHOLE})(?i:{NTH})(?:[-–]([0-9]{{1,3}}){NTH})?")
def _nth(match: Match) -> str | None:
    return " to ".join(map(_ordinal, filter(None, match.groups()))) if len(match[1]) <= MAX_DIGITS else None


@_rule(r"(?:([1-9][0-9]?)[ -])?([0-9]{1,4})[/⁄]([0-9]{1,4})")
def _slash(match: Match) -> str | None:
    top, bottom = int(match[2]), int(match[3])
    may_be_date = word_before(match) in ("on", "by", "until", "due", "since", "from") and word_after(match) != "of"
    is_share = match[3] in ("7", "9", "10", "100") and word_after(match) == "of"
    is_usual = is_share or bottom in (2, 3, 4, 5, 6, 8, 16, 32, 64)
    if 0 < top < bottom and is_usual and not may_be_date and "0" not in (match[2][0], match[3][0]):
        return _fraction(top, bottom, match[1] or "")
    if match[1]:
        return None
    if top <= bottom and bottom in (5, 10, 100) and not may_be_date:
        return f"{in_words(top)} out of {in_words(bottom)}"
    if match[0] in ("24/7", "50/50", "20/20", "9/11"):
        return f"{in_words(top)} {in_words(bottom)}"
    return " slash ".join((_year if re.fullmatch(YEAR, side) else _number)(side) for side in match.group(2, 3))


@_rule(rf"({YEAR})(?:(?:-| ?– ?)({YEAR}|[0-9]{{2}}))?", rf"{END}(?!{GAP}?(?:{UNIT}|{CURRENCY})(?!\w)|[-–][0-9]|\+)")
def _years(match: Match) -> str | None:
    before, after = word_before(match), word_after(match)
    counts = (after.endswith("s") or after in ("people", "men", "feet")) and not _NOT_A_NOUN.fullmatch(after)
    if before in _BEFORE_A_CODE or (counts and before not in _BEFORE_A_YEAR) or after in ("years", "days", "hours"):
        return None
    if match.string.endswith("#", 0, match.start()):
        return None
    if not match[2]:
        return _year(match[1]) if int(match[1]) > 1050 else None
    if len(match[2]) == 2 and match[2] <= match[1][2:]:  # a year and a month
        return f"{_year(match[1])} {_number(match[2])}"
    link = ", " if _is_code(match) else " to "
    return _year(match[1]) + link + (_year if len(match[2]) == 4 else _number)(match[2])


def _money(amount: str, names: tuple[str, ...], is_adjective: bool) -> str:
    whole, _, cents = amount.partition(".")
    if len(cents) != 2 or len(names) == 2:
        return f"{_number(amount)} {names[amount != '1' and not is_adjective]}"
    parts = []
    if whole.strip("0") or cents == "00":
        parts.append(f"{_number(whole or '0')} {names[whole != '1' and not is_adjective]}")
    if cents != "00":
        parts.append(f"{in_words(int(cents))} {names[2 + (cents != '01' and not is_adjective)]}")
    return " and ".join(parts)


def _scaled(number: str, scale: str | None) -> str:
    scale = scale and scale.strip()
    return f"{_number(number)} {SCALES.get(scale, scale.lower())}" if scale else _number(number)


def _per(match: Match) -> str:
    if not (per := match["per"]):
        return ""
    name = UNITS.get(per, ["month" if per == "mo" else per])[0]
    if per == "s" and match["per_power"] == "²":
        return " per second squared"
    return f" per {_POWERS[match['per_power']]}{name}"


_POWERS = {"²": "square ", "³": "cubic ", None: ""}
_PER = r"(?:/(?P<per>[A-Za-z]{1,9})(?P<per_power>[²³])?)?"


@_rule(
    rf"(?P<sign>{CURRENCY}){GAP}?(?P<minus>[-−])?(?:(?P<low>{NUMBER})(?P<low_scale>{SCALE})?(?:-| ?– ?)(?P=sign)?)?"
    rf"(?P<high>{NUMBER})(?P<scale>{SCALE})?(?: (?:dollars?|euros?|pounds?)\b)?{_PER}"
)
@_rule(
    rf"(?P<minus>(?!))?(?:(?P<low>{NUMBER})(?P<low_scale>{SCALE})?[-–])?(?P<high>{NUMBER})(?P<scale>{SCALE})?"
    rf"{GAP}?(?P<sign>{CURRENCY}){_PER}"
)
def _price(match: Match) -> str:
    names, low = CURRENCIES[match["sign"]], match["low"]
    if match["scale"] or (low and "." not in low + match["high"]):
        words = f"{_scaled(match['high'], match['scale'])} {names[not _is_adjective(match)]}"
        start = low and _scaled(low, match["low_scale"])
    else:
        words = _money(match["high"], names, _is_adjective(match))
        start = low and (_scaled(low, match["low_scale"]) if match["low_scale"] else _money(low, names, False))
    return "minus " * bool(match["minus"]) + (f"{start} to " if start else "") + words + _per(match)


@_rule(r"([0-9])['′] ?([0-9]{1,2})[\"″]")
def _height(match: Match) -> str:
    return f"{_number(match[1])} foot {_number(match[2])}"


@_rule(
    rf"(?:(?P<low>{NUMBER})(?P<low_unit>[%°])?(?P<link>-| ?[–~x×] ?)(?P<minus>−)?)?(?P<high>{NUMBER})"
    rf"(?:(?P<gap>{GAP}|-)?(?P<unit>{UNIT})(?:\.(?= [a-z]))?(?P<power>[²³])?(?![-'’][A-Za-z]|\.[A-Za-z]){_PER}"
    r"|(?P<suffix>[kMB]| ?bn|[x×]|\+(?![0-9])|[²³]))?"
)
def _quantity(match: Match) -> str | None:
    low, high, unit, suffix = match.group("low", "high", "unit", "suffix")
    is_code = not low and word_before(match) in _BEFORE_A_CODE and high.isdigit() and len(high) > 2
    words = digit_by_digit(high) if is_code and not unit else _number(high)
    if low:
        if low + match["link"] == "0x":
            return None
        link = " by " if match["link"].strip() in "x×" else " to "
        if match["link"] == "-" and not _is_range(match):
            is_sum = follows(re.compile(r"= ?\Z"), match) or word_after(match) == "equals"
            link = " minus " if is_sum else ", "
        words = _number(low) + link + "minus " * bool(match["minus"]) + words
    if unit:
        if unit == "m" and word_before(match) in ("usd", "eur", "gbp"):
            return f"{words} million"
        is_unsure = (unit in ("s", "l", "L") and "." not in high) or (unit == "m" and not match["per"])
        if is_unsure and not match["gap"] and not match["power"]:
            return f"{words} {unit}" if unit != "s" else None  # 5m is meters, minutes or millions
        is_one = (high == "1" and not low) or match["gap"] == "-" or _is_adjective(match) or re.fullmatch(VULGAR, high)
        return f"{words} {_POWERS[match['power']]}{UNITS[unit][not is_one]}{_per(match)}"
    if suffix == "B" and "." not in high:  # seat 12B
        return None
    names = {**SCALES, "x": "times", "×": "times", "+": "plus", "²": "squared", "³": "cubed", "k": "K"}
    return f"{words} {names[suffix.strip()]}" if suffix else words


@_rule(r"([0-9]{1,4})([A-Z])|([A-Z]{1,4})([0-9]{1,2})")
def _label(match: Match) -> str:
    """Such as 12B, 3D, A4 and MP3."""
    return f"{_number(match[1])} {match[2]}" if match[1] else f"{match[3]} {_number(match[4])}"


_CANDIDATE = re.compile(
    rf"(?P<address>{ADDRESS})|{START}(?:[0-9]|{VULGAR}|(?:{CURRENCY}){GAP}?[-−.]?[0-9]|[.+('’vV][0-9]"
    rf"|[A-Z]{{1,4}}[0-9]|{MONTH}\.? [0-9]|(?i:{MONTH})[-/][0-9])"
)


def _numbers(text: str) -> Iterator[Edit]:
    position = 0
    while candidate := _CANDIDATE.search(text, position):
        position = candidate.end() if candidate["address"] else candidate.start() + 1
        for pattern, rule in () if candidate["address"] else _RULES:
            if (match := pattern.match(text, candidate.start())) and (words := rule(match)):
                yield *match.span(), words
                position = match.end()
                break


def spell(text: str) -> str:
    return edited(spell_signs(substituted(roman.NUMERAL, roman.spelt, text)), _numbers)
