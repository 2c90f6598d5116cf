"""The rows of a manifest in any of the text formats, a line at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO

from jaxaudio.batch.input.columns import REFERENCE, Columns, Entry, column_name
from jaxaudio.batch.input.kept import Cell
from jaxaudio.batch.input.tables import MAX_LINE, Header, Line, find_header, table_rows
from jaxaudio.errors import JaxAudioError, warn

_HEAD_LINES = 30  # how far down a header can be
_MAX_KEYS = 1000  # of JSON rows, remembered for the check of their names
_JSON_ENDINGS, _TABLE_ENDINGS, _LIST_ENDING = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), ".lst"
_SEED_TTS_COLUMNS = ("id", "voice_text", "voice", "text", REFERENCE)
_LJSPEECH_LINE = re.compile(r"(?P<id>[\w./-]+)(?P<gap> *)(\|[^|]*){1,2}")
_JSON = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))  # pandas's empty cell


def text_entries(file: IO[str], source: str, ending: str, columns: Columns) -> Iterator[Entry]:
    """The name's ending tells the format. For any other ending, the first lines do."""
    lines = itertools.dropwhile(lambda line: not line[1].strip(), _lines(file, source))
    head = list(itertools.islice(lines, _HEAD_LINES))
    if not head:
        return iter(())
    first = head[0][1].strip()
    if ending in _JSON_ENDINGS or (ending not in _TABLE_ENDINGS and re.match(r'\{\s*"', first)):
        if first == "{" or first.startswith("["):
            raise JaxAudioError(f"{source} is not JSON Lines. Write each row as one JSON object on a line of its own.")
        return _json_entries(source, columns, itertools.chain(head, lines))
    header = find_header(head, columns)
    if header and (ending in _TABLE_ENDINGS or header.is_unmistakable(columns)):
        columns.check(source, header.names)
        return _table_entries(source, header, columns, itertools.chain(head[header.position + 1 :], lines))
    needed = columns.main_field
    if columns.named:  # the formats below have no names
        raise columns.missing(source, columns.of_field.get(needed, needed), f"Its first line is {first!r:.200}.")
    if ending != _LIST_ENDING and needed == "text" and _is_ljspeech(source, ending, head):
        return _ljspeech_entries(itertools.chain(head, lines))
    if ending == _LIST_ENDING or first.count("|") in (3, 4):
        return _seed_tts_entries(columns, itertools.chain(head, lines))
    if ending in _TABLE_ENDINGS or needed != "text":
        raise JaxAudioError(
            f"{source} has no header with a column named {needed}. Its first line is {first!r:.200}. "
            f"Add a header, or say which column holds the {needed}, with --column {needed}=NAME."
        )
    return (Entry(number, {"text": text.strip()}) for number, text in itertools.chain(head, lines) if text.strip())


def _lines(file: IO[str], source: str) -> Iterator[Line]:
    """No more than the limit is read at once, however far a compressed line would inflate."""
    try:
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            if "\0" in text:
                raise JaxAudioError(f"{source} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
            if len(text) == MAX_LINE:
                raise JaxAudioError(f"Line {number} of {source} is over the limit of {MAX_LINE:,} characters.")
            yield number, text
    except UnicodeDecodeError as error:
        raise JaxAudioError(f"{source} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, CSV UTF-8).") from error


def _json_entries(source: str, columns: Columns, lines: Iterable[Line]) -> Iterator[Entry]:
    keys: dict[str, None] = {}
    for number, text in lines:
        if not text.strip():
            continue
        try:
            written = _JSON.decode(text)
        except (ValueError, RecursionError) as error:
            yield Entry(number, {}, f"This is not valid JSON: {getattr(error, 'msg', error)}.")
            continue
        if not isinstance(written, dict):
            yield Entry(number, {}, 'A row is a JSON object, such as {"text": "Hello."}.')
            continue
        values = {column_name(key): value for key, value in written.items()}
        keys.update((key, None) for key in values if len(keys) < _MAX_KEYS or key in columns.used)
        problem = None if len(values) == len(written) else "Two keys have the same name."
        yield columns.json_entry(number, values, problem)
    if keys:
        columns.check_json_keys(source, list(keys))


def _seed_tts_entries(columns: Columns, lines: Iterable[Line]) -> Iterator[Entry]:
    for number, text in lines:
        cells = [cell.strip() for cell in text.split("|")]
        if len(cells) in (4, 5):
            named = zip(_SEED_TTS_COLUMNS, cells, strict=False)
            yield Entry(number, {name: cell for name, cell in named if name not in columns.mapped}, is_seed_tts=True)
        elif any(cells):
            yield Entry(number, {}, "A line of a Seed-TTS list is id|prompt text|prompt audio|text.")


def _bare(line: str) -> str:
    """A line of an LJSpeech list without empty last cells. Marks are quoting only if they open the line."""
    line = line.strip()
    if line.startswith('"'):
        with suppress(csv.Error):
            line = "|".join(next(csv.reader([line], delimiter="|", strict=True)))
    return line.rstrip("| ")


def _is_ljspeech(source: str, ending: str, head: list[Line]) -> bool:
    """Outside a table's file the ids must be numbered, since plain text can have a bar after its first word too."""
    texts = [text for _, line in head if (text := _bare(line))]
    listed = [match for text in texts if (match := _LJSPEECH_LINE.fullmatch(text))]
    if 2 * len(listed) <= len(texts):
        return False
    numbered = sum(bool(re.search(r"\d", match["id"])) and not match["gap"] for match in listed)
    if ending in _TABLE_ENDINGS or 2 * numbered > len(texts):
        return True
    if len(listed) > 1:
        warn(f"{source} is read as plain text, bars included. If its lines are id|text, end its name in .csv.")
    return False


def _ljspeech_entries(lines: Iterable[Line]) -> Iterator[Entry]:
    """The last column is the text with its numbers spelt."""
    for number, text in lines:
        id, *texts = (cell.strip() for cell in _bare(text).split("|"))
        if len(texts) in (1, 2):
            yield Entry(number, {"id": id.removesuffix(".wav"), "text": texts[-1]})
        elif id or texts:
            yield Entry(number, {}, "A line of an LJSpeech list is id|text, or id|text|normalised text.")


def _table_entries(source: str, header: Header, columns: Columns, lines: Iterable[Line]) -> Iterator[Entry]:
    of_fields = set(columns.of_field.values())
    for number, cells in table_rows(source, header, lines):
        if cells is None:
            yield Entry(number, {}, 'A quoted cell goes on after its closing mark. Write marks inside a cell as "".')
            continue
        named = itertools.zip_longest(header.names, map(str.strip, cells), fillvalue="")
        filled = {name: cell for name, cell in named if cell}
        given = [(name, cell) for name, cell in filled.items() if name in of_fields or not name]
        compared = filled.items() if columns.named else given
        if not given or (len(compared) > 1 and all(name == column_name(cell[:200]) for name, cell in compared)):
            continue  # empty, or the header again where two files were joined
        problem = None
        if "" in filled:
            problem = f"A cell has no column name. Put text that holds {header.separator!r} in quotation marks."
        entry = columns.entry(number, filled, problem)
        kept = {name: cell and Cell(cell, header.separator == ";") for name, cell in entry.columns.items()}
        yield entry._replace(columns=kept) if kept else entry
