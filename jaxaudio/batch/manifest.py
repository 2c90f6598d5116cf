"""Reading a manifest, a line at a time, in any of its formats."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from jaxaudio.batch.tables import MAX_LINE, Header, Line, column_name, find_header, table_rows
from jaxaudio.errors import JaxAudioError, warn

_HEAD_LINES = 30  # how far down a header can be
_JSON_ENDINGS, _TABLE_ENDINGS, _LIST_ENDING = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), ".lst"
REFERENCE = "_reference"  # a real recording of the text, for scoring
_SEED_TTS_COLUMNS = ("id", "voice_text", "voice", "text", REFERENCE)
_LJSPEECH_LINE = re.compile(r"(?P<id>[\w./-]+)(?P<gap> *)(\|[^|]*){1,2}")
_JSON = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))  # pandas's empty cell


class Entry(NamedTuple):
    """One row as it was written."""

    line: int
    values: dict[str, Any]
    problem: str | None = None  # why it cannot be read
    is_seed_tts: bool = False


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
    header = find_header(head, columns)
    if header and (ending in _TABLE_ENDINGS or header.is_unmistakable(columns)):
        header.check(path, columns)
        return _table_entries(path, header, columns, itertools.chain(head[header.position + 1 :], lines))
    if ending != _LIST_ENDING and "text" in columns and _is_ljspeech(path, head):
        return _ljspeech_entries(itertools.chain(head, lines))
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
            written = _JSON.decode(text)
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
        if len(cells) in (4, 5):
            yield Entry(number, dict(zip(_SEED_TTS_COLUMNS, cells, strict=False)), is_seed_tts=True)
        elif any(cells):
            yield Entry(number, {}, "A line of a Seed-TTS list is id|prompt text|prompt audio|text.")


def _bare(line: str) -> str:
    """A line of an LJSpeech list without empty last cells. Marks are quoting only if they open the line."""
    line = line.strip()
    if line.startswith('"'):
        with suppress(csv.Error):
            line = "|".join(next(csv.reader([line], delimiter="|", strict=True)))
    return line.rstrip("| ")


def _is_ljspeech(path: Path, head: list[Line]) -> bool:
    """Outside a table's file the ids must be numbered, since plain text can have a bar after its first word too."""
    texts = [text for _, line in head if (text := _bare(line))]
    listed = [match for text in texts if (match := _LJSPEECH_LINE.fullmatch(text))]
    if 2 * len(listed) <= len(texts):
        return False
    numbered = sum(bool(re.search(r"\d", match["id"])) and not match["gap"] for match in listed)
    if path.suffix.lower() in _TABLE_ENDINGS or 2 * numbered > len(texts):
        return True
    if len(listed) > 1:
        warn(f"{path} is read as plain text, bars included. If its lines are id|text, end its name in .csv.")
    return False


def _ljspeech_entries(lines: Iterable[Line]) -> Iterator[Entry]:
    """The last column is the text with its numbers spelt."""
    for number, text in lines:
        id, *texts = (cell.strip() for cell in _bare(text).split("|"))
        if len(texts) in (1, 2):
            yield Entry(number, {"id": id.removesuffix(".wav"), "text": texts[-1]})
        elif id or texts:
            yield Entry(number, {}, "A line of an LJSpeech list is id|text, or id|text|normalised text.")


def _table_entries(path: Path, header: Header, columns: Collection[str], lines: Iterable[Line]) -> Iterator[Entry]:
    for number, cells in table_rows(path, header, lines):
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
