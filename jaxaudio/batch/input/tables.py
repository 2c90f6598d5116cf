"""Tables as spreadsheets, pandas, R and scripts write them: the header, and the cells under it."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxaudio.batch.input.columns import Columns, column_name
from jaxaudio.errors import JaxAudioError, warn

MAX_LINE = 32_000_000  # characters; the longest text fits even when JSON escapes all of it
MISSING = ("NA", "NaN", "<NA>")  # as R and pandas write an empty cell
_WHOLE_LINE = "\0"  # the separator of a table with one column: no line holds it
_QUOTED_MISSING = re.compile(f'"({"|".join(MISSING)})"')
_QUOTING = 'Put that cell in quotation marks, and write those inside it as "".'

Line = tuple[int, str]


class Header(NamedTuple):
    position: int  # among the first lines
    separator: str
    names: list[str]
    is_spaced: bool  # a space follows its separators
    text_position: int  # among the names
    id_name: str | None

    def is_unmistakable(self, columns: Columns) -> bool:
        """A line of plain text may well be the word "text", or hold it between commas."""
        known = sum(name in columns.used for name in self.names)
        return bool(columns.named) or self.separator == "\t" or (known > 1 and 2 * known > len(self.names))


def find_header(head: list[Line], columns: Columns) -> Header | None:
    """The line, and the separator, that give the most known names. Anything above it is a title."""
    found, id_name = [], columns.of_field.get("id")
    for (position, (_, text)), separator in itertools.product(enumerate(head), ",;\t|"):
        names = [column_name(cell.strip().strip('"')) for cell in text[:10_000].split(separator)]
        if needed := [index for index, name in enumerate(names) if name in columns.needed]:
            unnamed = next(index for index, name in enumerate(names) if name)
            names[:unnamed] = ["_index"] * unnamed  # pandas and R number the rows there
            used_separator = separator if len(names) > 1 else _WHOLE_LINE
            found.append(Header(position, used_separator, names, f"{separator} " in text, needed[0], id_name))
    return max(found, key=lambda header: len(columns.used.intersection(header.names)), default=None)


def _reader(texts: Iterable[str], header: Header) -> Iterator[list[str]]:
    return csv.reader(texts, delimiter=header.separator, strict=True, skipinitialspace=True)


def _swallows_rows(header: Header, texts: list[str], cells: list[str]) -> bool:
    """Whether a row of several lines is more likely several rows, which two stray quotation marks have joined."""
    # In prose a space follows a comma, unless the comma groups thousands.
    prose = "" if header.is_spaced or header.separator == "\t" else r"(?! |(?<=\d,)\d{3}\b(?!,))"
    boundary = re.compile(f"{re.escape(header.separator)}{prose}(?!$)")

    def counts(lines: list[str]) -> list[int]:
        return [len(boundary.findall(line.strip())) for line in lines if line.strip()]

    fewest = max(1, header.text_position)
    first, *later = (fewest <= count < len(header.names) for count in counts(texts))
    quoted = sum(sum(counts(cell.split("\n"))) for cell in cells if "\n" in cell)
    return first and 2 * sum(later) > len(later) and quoted >= sum(later)


def _without_missing(header: Header, texts: list[str], cells: list[str]) -> list[str]:
    """In quotation marks NA is text. An id is a name, so it is taken as written."""
    if not any(cell.strip() in MISSING for cell in cells):
        return cells
    try:  # the reader does not say which cells were quoted, so read again with those hidden
        bare = next(_reader((_QUOTED_MISSING.sub('"-"', text) for text in texts), header))
    except csv.Error:
        bare = cells
    names = itertools.chain(header.names, itertools.repeat(""))
    columns, as_written = zip(names, cells, bare, strict=False), (header.id_name, "")
    return ["" if written.strip() in MISSING and name not in as_written else cell for name, cell, written in columns]


def table_rows(source: str, header: Header, lines: Iterable[Line]) -> Iterator[tuple[int, list[str] | None]]:
    """The line that each row starts on, and its cells, or None if its quotation marks make no sense."""
    numbers: list[int] = []
    texts: list[str] = []

    def taken() -> Iterator[str]:
        for number, text in lines:
            numbers.append(number)
            texts.append(text)
            yield text

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    reader, has_warned = _reader(taken(), header), False
    while True:
        cells: list[str] | None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(texts) > 1:
                raise JaxAudioError(
                    f"A quotation mark on line {numbers[0]} of {source} is not closed, so the rows after it run "
                    f"together. {_QUOTING}"
                ) from error
            # Scripts write these two kinds without quoting, so there the marks are part of the text.
            cells = texts[0].split(header.separator) if header.separator in ("\t", _WHOLE_LINE) else None
        if cells and len(texts) > 1:
            span = f"A quotation mark on line {numbers[0]} of {source} opens a cell that ends on line {numbers[-1]}"
            if _swallows_rows(header, texts, cells):
                raise JaxAudioError(
                    f"{span}, but those lines look like rows. {_QUOTING} If they are one cell, use JSON Lines."
                )
            if header.separator == _WHOLE_LINE and not has_warned:  # with one column, any line looks like a row
                has_warned = True
                warn(f"{span}. Such lines are read as one row. If the mark is part of the text: {_QUOTING}")
        yield numbers[0], cells and _without_missing(header, texts, cells)
        numbers.clear()
        texts.clear()
