"""Tables as spreadsheets, pandas, R and scripts write them: their separator, header, cells and numbers."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

from jaxaudio.errors import JaxAudioError

SEPARATORS = ",;\t|"
ONE_COLUMN = "\0"  # as a separator: no line holds it
MISSING = ("NA", "NaN", "<NA>")  # as R and pandas write an empty cell
_HEADER_LINES, _HEADER_LENGTH = 30, 10_000  # how far down a header can be, and how much of it is searched
_OPENING, _CLOSING = re.compile(' *"'), re.compile(r'((?:[^"]++|"")*+)"')
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,30})(?:[.,]00?)?")
# R's form, exact up to its 15 digits. A spreadsheet's 1.2E+11, with a capital, has been rounded.
_POWER_OF_TEN = re.compile(r"\d(?:[.,]\d{1,14})?e\+(?:0\d|1[0-4])")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Quoted(str):
    """A cell that was in quotation marks."""


class BadQuotes(JaxAudioError):
    """A quoted cell is not closed, or goes on after its closing mark."""


class Header(NamedTuple):
    position: int  # among the lines, from 0
    separator: str
    cells: list[str]


def split_row(line: str, separator: str, more: Iterable[str] = ()) -> list[str]:
    """A row's cells, without the spaces around them. A quoted cell takes further lines from `more`.

    The `csv` module does not say which cells were quoted, and its limit on a cell's size is a global setting.
    """
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    cells: list[str] = []
    more, at = iter(more), 0
    while at <= len(line):
        quoted = None
        if opening := _OPENING.match(line, at):
            quoted, line, at = _quoted_cell(line, opening.end(), more)
        end = found if (found := line.find(separator, at)) >= 0 else len(line)
        bare = line[at:end].strip()
        if quoted is not None and bare:
            raise BadQuotes('A quoted cell goes on after its closing mark. Write marks inside a cell as "".')
        cells.append(bare if quoted is None else quoted)
        at = end + 1
    return cells


def _quoted_cell(line: str, at: int, more: Iterator[str]) -> tuple[Quoted, str, int]:
    """The cell that starts at `at`, the line on which it ends, and the position after its closing mark."""
    parts = []
    while not (closing := _CLOSING.match(line, at)):
        parts.append(line[at:])
        line, at = next(more, ""), 0
        if not line:
            raise BadQuotes("A quotation mark is not closed.")
    return Quoted("".join([*parts, closing[1]]).replace('""', '"').strip()), line, closing.end()


def split_line(line: str, separator: str) -> list[str]:
    """The cells of a row of one line. Quotation marks that make no sense as quoting are part of the text."""
    try:
        return split_row(line, separator)
    except BadQuotes:
        return [cell.strip() for cell in line.split(separator)]


def find_separator(lines: Iterable[str], separators: str = SEPARATORS) -> str:
    """For a table without a header: the separator that splits the most lines, and the most into equal numbers."""
    bare = [re.sub('"[^"]*"', "", line) for line in lines]

    def evenness(separator: str) -> int:
        counts = [count for line in bare if (count := line.count(separator))]
        return len(counts) + max(map(counts.count, set(counts)), default=0)

    return max(separators, key=evenness)


def find_header(
    lines: Sequence[str], count_known: Callable[[list[str]], int], separators: str = SEPARATORS
) -> Header | None:
    """The header among a table's first lines. Anything above it is a title.

    `count_known` says how many of a line's cells are known names of columns, or 0 if the line cannot be the header.
    """
    lines = [line[:_HEADER_LENGTH] for line in lines[:_HEADER_LINES]]
    best, most, position = None, 0, 0
    while position < len(lines) and most < 2:  # one known name may be a title, but below two, all lines are rows
        for separator in separators:
            cells = split_line(lines[position], separator)
            header = Header(position, separator if len(cells) > 1 else ONE_COLUMN, cells)
            if (known := count_known(cells)) > most and not _is_row(header, lines, known, best):
                best, most = header, known
        position += _row_length(lines[position:], best.separator) if best else 1
    return best


def _row_length(lines: Sequence[str], separator: str) -> int:
    more = iter(lines[1:])
    with suppress(BadQuotes):
        split_row(lines[0], separator, more)
        return len(lines) - len(list(more))
    return 1


def _is_row(header: Header, lines: Sequence[str], known: int, earlier: Header | None) -> bool:
    """Whether a line only happens to hold the names of columns, as in "We test images, text, voice, and more."."""
    line, width = lines[header.position], sum(map(bool, header.cells))
    if f"{header.separator} " in line and line.rstrip(' \n"').endswith((".", "!", "?")):
        return True
    if earlier and earlier.position < header.position and earlier.separator != header.separator:
        return earlier.separator in line
    above = (sum(map(bool, split_line(title, header.separator))) for title in lines[: header.position])
    return known == 1 and sum(count == width for count in above) > (2 if width == 1 else 1)


def whole_number(cell: str) -> int | None:
    """Parse a whole number, also as pandas and R write one: 7.0 and 1e+05."""
    if _POWER_OF_TEN.fullmatch(cell) and (exact := Decimal(cell.replace(",", "."))) == int(exact):
        return int(exact)
    return int(whole[1]) if (whole := _WHOLE_NUMBER.fullmatch(cell)) else None


def number(cell: str, name: str) -> float | None:
    """With a decimal point or comma. `name` is for the message if a comma may also group thousands."""
    if _THOUSANDS.fullmatch(cell):
        raise JaxAudioError(f"{name} is {cell}, which can be read in two ways. Use a decimal point.")
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None
