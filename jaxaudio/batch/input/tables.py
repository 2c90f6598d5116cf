"""The rows of a CSV or TSV manifest."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxaudio.batch.input.columns import Columns, Entry, column_name
from jaxaudio.batch.input.kept import Cell
from jaxaudio.errors import JaxAudioError
from jaxaudio.tables import MISSING, ONE_COLUMN, BadQuotes, Quoted, find_header, split_line, split_row

MAX_LINE = 32_000_000  # characters, also of a row of several lines; the longest text fits even when JSON escapes it all
_QUOTING = 'Put that cell in quotation marks, and write those inside it as "".'

Line = tuple[int, str]


class Table(NamedTuple):
    start: int  # the position of its first row among the first lines
    separator: str
    names: list[str]
    text_position: int  # among the names
    is_spaced: bool = False  # a space follows its separators
    quotes_text: bool = False  # as R does, so that NA without quotation marks is always an empty cell

    @classmethod
    def under_header(cls, lines: list[str], columns: Columns) -> "Table | None":
        def count_known(cells: list[str]) -> int:
            names = set(map(column_name, cells))
            return 0 if columns.needed.isdisjoint(names) else len(columns.used & names)

        if not (header := find_header(lines, count_known)):
            return None
        names = list(map(column_name, header.cells))
        unnamed = next(index for index, name in enumerate(names) if name)
        names[:unnamed] = ["_index"] * unnamed  # pandas and R number the rows there
        text_position = next(index for index, name in enumerate(names) if name in columns.needed)
        is_spaced = f"{header.separator} " in lines[header.position]
        quotes_text = isinstance(header.cells[text_position], Quoted)
        return cls(header.position + 1, header.separator, names, text_position, is_spaced, quotes_text)

    def is_unmistakable(self, columns: Columns) -> bool:
        """A line of plain text may well be the word "text", or hold it between commas."""
        known = sum(name in columns.used for name in self.names)
        return bool(columns.named) or self.separator in "\t|" or (known > 1 and 2 * known > len(self.names))


def table_entries(table: Table, columns: Columns, lines: Iterator[Line]) -> Iterator[Entry]:
    columns.see_header(table.names)
    of_fields, id_name = set(columns.of_field.values()), columns.of_field.get("id")
    for number, cells in _rows(table, columns, lines):
        if isinstance(cells, BadQuotes):
            yield Entry(number, {}, str(cells))
            continue
        written = {name: cell for name, cell in itertools.zip_longest(table.names, cells, fillvalue="") if cell}
        filled = {  # in quotation marks NA is text, and an id is a name, so it is taken as written
            name: str(cell)
            for name, cell in written.items()
            if cell not in MISSING or isinstance(cell, Quoted) or name in (id_name, "")
        }
        given = [(name, cell) for name, cell in filled.items() if name in of_fields or not name]
        compared = filled.items() if columns.named else given
        if not given or (len(compared) > 1 and all(name == column_name(cell[:200]) for name, cell in compared)):
            continue  # empty, or the header again where two files were joined
        problem = None
        if "" in filled:
            problem = f"A cell has no column name. Put text that holds {table.separator!r} in quotation marks."
        entry = columns.entry(number, filled, problem)
        if columns.kept:
            kept = {
                output: Cell(written[name], table.separator == ";")
                for output, name in columns.kept.items()
                if name in (filled if table.quotes_text else written)
            }
            entry = entry._replace(columns=kept)
        yield entry


def _rows(table: Table, columns: Columns, lines: Iterator[Line]) -> Iterator[tuple[int, list[str] | BadQuotes]]:
    """The line that each row starts on, and its cells."""
    for first in lines:
        taken = [first]
        cells: list[str] | BadQuotes
        try:
            cells = split_row(first[1], table.separator, _recording_lines(lines, taken))
        except BadQuotes as error:
            cells = error
        is_bad, texts = isinstance(cells, BadQuotes), [text for _, text in taken if text.strip()]
        is_joined = len(texts) > 1 and (isinstance(cells, BadQuotes) or _swallows_rows(table, texts, cells))
        # With two columns, marks that pair up may also be one cell whose lines hold a tab each.
        if (is_bad or is_joined) and _is_unquoted(table, texts) and (is_bad or len(table.names) > 2):
            yield from ((number, split_line(text, table.separator)) for number, text in taken)
            continue
        if len(texts) > 1:
            mark = f"A quotation mark on line {first[0]} of {columns.source}"
            if is_bad:
                raise JaxAudioError(f"{mark} is not closed, so the rows after it run together. {_QUOTING}")
            span = f"{mark} opens a cell that ends on line {taken[-1][0]}"
            if is_joined:
                raise JaxAudioError(
                    f"{span}, but those lines look like rows. {_QUOTING} If they are one cell, use JSON Lines."
                )
            if table.separator == ONE_COLUMN:  # with one column, any line looks like a row
                columns.warn_once(
                    "lines", f"{span}. Such lines are read as one row. If the mark is part of the text: {_QUOTING}"
                )
        yield first[0], cells


def _recording_lines(lines: Iterator[Line], taken: list[Line]) -> Iterator[str]:
    length = 0
    while length < MAX_LINE and (line := next(lines, None)):
        taken.append(line)
        length += len(line[1])
        yield line[1]


def _is_unquoted(table: Table, texts: list[str]) -> bool:
    """Scripts write tabs and single columns without quoting. There, if each line is a whole row, the marks are text."""
    if len(texts) == 1:
        return table.separator in ("\t", ONE_COLUMN)
    return table.separator == "\t" and all(text.count("\t") == len(table.names) - 1 for text in texts)


def _swallows_rows(table: Table, texts: list[str], cells: list[str]) -> bool:
    """Whether a row of several lines is more likely several rows, which two stray quotation marks have joined."""
    # In prose a space follows a comma, unless the comma groups thousands.
    prose = "" if table.is_spaced or table.separator == "\t" else r"(?! |(?<=\d,)\d{3}\b(?!,))"
    boundary = re.compile(f"{re.escape(table.separator)}{prose}(?!$)")

    def counts(lines: list[str]) -> list[int]:
        return [len(boundary.findall(line.strip())) for line in lines if line.strip()]

    fewest = max(1, table.text_position)
    first, *later = (fewest <= count < len(table.names) for count in counts(texts))
    quoted = sum(sum(counts(cell.split("\n"))) for cell in cells if "\n" in cell)
    return first and 2 * sum(later) > len(later) and quoted >= sum(later)
