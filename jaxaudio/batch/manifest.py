"""Reading a manifest, a line at a time, in any of its formats."""

import csv
import difflib
import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxaudio.errors import JaxAudioError, warn

MAX_LINE = 32_000_000  # characters; the longest text fits even when JSON escapes all of it
_HEAD_LINES = 30  # how far down a header can be
_WHOLE_LINE = "\0"  # the separator of a table with one column: no line holds it
_JSON_ENDINGS, _TABLE_ENDINGS, _LIST_ENDING = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), ".lst"
_NEEDED_COLUMNS = {"text", "source", "lyrics"}  # every header has one of these
_SEED_TTS_COLUMNS = ("id", "voice_text", "voice", "text")

Line = tuple[int, str]


class Entry(NamedTuple):
    """One row as it was written."""

    line: int
    values: dict[str, Any]
    problem: str | None = None  # why it cannot be read
    is_seed_tts: bool = False


@functools.lru_cache(256)
def column_name(written: str) -> str:
    return re.sub(r"[\s-]+", "_", written.strip().lower())


def read_manifest(path: Path, columns: Collection[str]) -> Iterator[Entry]:
    """The name's ending tells the format. For any other ending, the first lines do."""
    lines = itertools.dropwhile(lambda line: not line[1].strip(), _lines(path))
    head = list(itertools.islice(lines, _HEAD_LINES))
    if not head:
        return iter(())
    ending, first = path.suffix.lower(), head[0][1].strip()
    if ending in _JSON_ENDINGS or (ending not in _TABLE_ENDINGS and re.match(r'\{\s*"', first)):
        if first == "{" or first.startswith("["):
            raise JaxAudioError(f"{path} is not JSON Lines. Write each row as one JSON object on a line of its own.")
        return _json_entries(itertools.chain(head, lines))
    header = _find_header(head, columns)
    if header and (ending in _TABLE_ENDINGS or header.is_unmistakable(columns)):
        header.check(path, columns)
        return _table_entries(path, header, columns, itertools.chain(head[header.position + 1 :], lines))
    if ending == _LIST_ENDING or first.count("|") in (3, 4):
        return _seed_tts_entries(itertools.chain(head, lines))
    if ending in _TABLE_ENDINGS or "text" not in columns:
        needed = "text" if "text" in columns else "lyrics"
        raise JaxAudioError(f"{path} has no header with a column named {needed}. Add one, or use JSON Lines.")
    return (Entry(number, {"text": text.strip()}) for number, text in itertools.chain(head, lines) if text.strip())


def _lines(path: Path) -> Iterator[Line]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
                if "\0" in text:
                    raise JaxAudioError(f"{path} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
                if len(text) == MAX_LINE:
                    raise JaxAudioError(f"Line {number} of {path} is over the limit of {MAX_LINE:,} characters.")
                yield number, text
    except UnicodeDecodeError as error:
        raise JaxAudioError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, CSV UTF-8).") from error
    except OSError as error:
        raise JaxAudioError(f"Cannot read {path}: {error.strerror}.") from error


def _json_entries(lines: Iterable[Line]) -> Iterator[Entry]:
    for number, text in lines:
        if not text.strip():
            continue
        try:
            written = json.loads(text)
        except (ValueError, RecursionError) as error:
            yield Entry(number, {}, f"This is not valid JSON: {getattr(error, 'msg', error)}.")
            continue
        if not isinstance(written, dict):
            yield Entry(number, {}, 'A row is a JSON object, such as {"text": "Hello."}.')
            continue
        values = {column_name(key): value for key, value in written.items()}
        yield Entry(number, values, None if len(values) == len(written) else "Two keys have the same name.")


def _seed_tts_entries(lines: Iterable[Line]) -> Iterator[Entry]:
    for number, text in lines:
        cells = [cell.strip() for cell in text.split("|")]
        if len(cells) in (4, 5):  # the fifth names a real recording of the text, for scoring
            yield Entry(number, dict(zip(_SEED_TTS_COLUMNS, cells, strict=False)), is_seed_tts=True)
        elif any(cells):
            yield Entry(number, {}, "A line of a Seed-TTS list is id|prompt text|prompt audio|text.")


class _Header(NamedTuple):
    position: int  # among the first lines
    separator: str
    names: list[str]

    def is_unmistakable(self, columns: Collection[str]) -> bool:
        """A line of plain text may well be the word "text", or hold it between commas."""
        known = sum(name in columns for name in self.names)
        return self.separator == "\t" or (known > 1 and 2 * known > len(self.names))

    def check(self, path: Path, columns: Collection[str]) -> None:
        """A spreadsheet may have columns for people to read, but a misspelt one would spoil every row."""
        unknown = [name for name in self.names if name and name not in columns and not name.startswith("_")]
        for name in unknown:
            if meant := difflib.get_close_matches(name, set(columns) - set(self.names), 1, 0.75):
                raise JaxAudioError(
                    f"{path} has the unknown column {name:.60}. Rename it {meant[0]}, or _{name:.60} to ignore it."
                )
        if unknown:
            warn(f"Ignoring the column {', '.join(unknown):.200} of {path}. The fields are {', '.join(columns)}.")
        if repeated := {name for name in columns if self.names.count(name) > 1}:
            raise JaxAudioError(f"{path} has the column {', '.join(sorted(repeated))} twice. Remove one.")


def _find_header(head: list[Line], columns: Collection[str]) -> _Header | None:
    """The line, and the separator, that give the most known names. Anything above it is a title."""
    found = []
    for (position, (_, text)), separator in itertools.product(enumerate(head), ",;\t|"):
        names = [column_name(cell.strip().strip('"')) for cell in text[:10_000].split(separator)]
        if _NEEDED_COLUMNS.intersection(names):
            found.append(_Header(position, separator if len(names) > 1 else _WHOLE_LINE, names))
    return max(found, key=lambda header: len(set(header.names).intersection(columns)), default=None)


def _table_rows(path: Path, separator: str, lines: Iterable[Line]) -> Iterator[tuple[int, list[str] | None]]:
    """The line that each row starts on, and its cells, or None if its quotation marks make no sense."""
    taken: list[Line] = []

    def texts() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line[1]

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    reader = csv.reader(texts(), delimiter=separator, strict=True, skipinitialspace=True)
    while True:
        cells: list[str] | None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1:
                raise JaxAudioError(
                    f"A quotation mark on line {taken[0][0]} of {path} is not closed, so the rows after it run "
                    'together. Put that cell in quotation marks, and write those inside it as "".'
                ) from error
            # Scripts write these two kinds without quoting, so there the marks are part of the text.
            cells = taken[0][1].split(separator) if separator in ("\t", _WHOLE_LINE) else None
        yield taken[0][0], cells
        taken.clear()


def _table_entries(path: Path, header: _Header, columns: Collection[str], lines: Iterable[Line]) -> Iterator[Entry]:
    for number, cells in _table_rows(path, header.separator, lines):
        if cells is None:
            yield Entry(number, {}, 'A quoted cell goes on after its closing mark. Write marks inside a cell as "".')
            continue
        filled = [(name, cell.strip()) for name, cell in itertools.zip_longest(header.names, cells, fillvalue="")]
        values = {name: cell for name, cell in filled if cell and (name in columns or not name)}
        if not values or (len(values) > 1 and all(name == cell.lower() for name, cell in values.items())):
            continue  # empty, or the header again where two files were joined
        problem = None
        if values.pop("", None):
            problem = f"A cell has no column name. Put text that holds {header.separator!r} in quotation marks."
        yield Entry(number, values, problem)
