"""A manifest in any of its formats, from a disk or a URL."""

import functools
import gzip
import io
import itertools
import json
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from jaxaudio.batch.input.columns import Columns, Entry, Names, column_name, kept_columns, mapped_columns
from jaxaudio.batch.input.kept import InferredTypes, problem_in
from jaxaudio.batch.input.lists import TABLE_ENDINGS, is_by_place, list_entries
from jaxaudio.batch.input.locations import folder_of, is_streamed, location_of, name_of, opened
from jaxaudio.batch.input.parquet import ParquetRows
from jaxaudio.batch.input.tables import MAX_LINE, Line, Table, table_entries
from jaxaudio.batch.store import shown
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike

CHECKED_ROWS, _CHECKED_BYTES = 10_000, 64 << 20  # read before the job starts, so that a fault there changes nothing
_PARQUET_ENDINGS, _PARQUET_OPENING, _GZIP_OPENING = (".parquet", ".pq"), b"PAR1\x15", b"\x1f\x8b"
_JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
_HEAD_LINES = 200  # from which the format is told
_BLOCK = 1 << 16
_GZIP_CHECKED_MIB = 256  # past a fault, in search of the checksum
_JSON = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))  # pandas's empty cell


class Manifest:
    """`columns` says which column gives a field, and `keep` which columns go into the output."""

    def __init__(self, location: PathLike, columns: Names | None = None, keep: Names | None = None) -> None:
        self.location = location_of(location)
        self.folder = folder_of(self.location)  # what its paths are relative to
        self._mapped, self._kept = mapped_columns(columns), kept_columns(keep)
        self.count: int | None = None  # after `read`: of its rows, or of its lines if it is a long text file
        self._inferred: InferredTypes | None = None
        self._parquet_types: dict[str, Any] = {}

    def __str__(self) -> str:
        return shown(self.location)

    def kept_types(self) -> dict[str, Any]:
        """After `read`: the pyarrow type of each kept column."""
        return self._inferred.arrow_types() if self._inferred else self._parquet_types

    def read(self, fields: Mapping[str, bool]) -> Iterator[Entry]:
        """Check the columns and the first rows now, and return an iterator that parses each row when it is asked for.

        Damage further on raises a `JaxAudioError` from the iterator.
        """
        entries = self._entries(Columns(str(self), fields, self._mapped, self._kept))
        if (first := next(entries, None)) is None:
            raise JaxAudioError(f"{self} has no rows.")
        return itertools.chain([first], entries)

    def _entries(self, columns: Columns) -> Iterator[Entry]:
        with self._opened(columns) as (from_start, checked_rows):
            inferred, count = self._inferred, 0
            for count, entry in enumerate(from_start(), 1):
                if inferred:  # a type must fit every row
                    inferred.see(entry.line, entry.columns)
                elif count >= checked_rows and columns.are_found:
                    break
            else:
                self.count = count
            if not count:
                return
            columns.report()
            for entry in from_start():
                yield entry._replace(columns=inferred.typed(entry.columns)) if inferred else entry
            columns.report()

    @contextmanager
    def _opened(self, columns: Columns) -> Iterator[tuple[Callable[[], Iterator[Entry]], float]]:
        """Yield a function that reads the entries from the start, and how many to check before the job begins."""
        name = name_of(self.location).lower()
        ending = os.path.splitext(name.removesuffix(".gz"))[1]
        with ExitStack() as stack:
            source = stack.enter_context(ExitStack())
            file = source.enter_context(opened(self.location))
            opening = file.peek(len(_PARQUET_OPENING))
            if opening.startswith(_PARQUET_OPENING) or name.endswith(_PARQUET_ENDINGS):
                seekable: IO[bytes] = file
                if is_streamed(self.location) or not file.seekable():  # Parquet is read from its end
                    seekable = stack.enter_context(_copy(iter(functools.partial(file.read, _BLOCK), b"")))
                rows = ParquetRows(seekable, columns)
                self._parquet_types, self.count = rows.kept_types(), rows.count
                yield rows.entries, min(CHECKED_ROWS, _CHECKED_BYTES / (rows.row_bytes() or 1))
                return
            if ending in _PARQUET_ENDINGS:
                raise JaxAudioError(f"{self} is Parquet inside gzip. Unpack it: Parquet has its own compression.")
            # The copy can be read twice, holds no connection open, and does not change while the job runs.
            is_packed = opening.startswith(_GZIP_OPENING) or name.endswith(".gz")
            copy = stack.enter_context(_copy(self._unpacked_text(file) if is_packed else self._text(file)))
            source.close()
            text = stack.enter_context(io.TextIOWrapper(copy, "utf-8", newline="\n"))
            self._inferred = InferredTypes(self._kept, str(self)) if self._kept else None
            yield functools.partial(_text_entries, text, ending, columns), CHECKED_ROWS

    def _unpacked_text(self, file: IO[bytes]) -> Iterator[bytes]:
        try:
            with gzip.open(file) as unpacked:
                try:
                    yield from self._text(unpacked)
                except JaxAudioError:
                    for _ in range(_GZIP_CHECKED_MIB):  # damage looks like bad text until the checksum is reached
                        unpacked.read(1 << 20)
                    raise
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise JaxAudioError(f"{self} is not gzip, or is damaged ({error}). Copy or compress it again.") from error

    def _text(self, file: Any) -> Iterator[bytes]:
        """Blocks of checked UTF-8 with plain line endings. A line over the limit is refused before it is in memory."""
        text, line, length = io.TextIOWrapper(file, "utf-8-sig"), 1, 0
        try:
            while block := text.read(_BLOCK):
                if "\0" in block:
                    raise JaxAudioError(f"{self} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
                if length + len(block.partition("\n")[0]) >= MAX_LINE:
                    raise JaxAudioError(f"Line {line} of {self} is over the limit of {MAX_LINE:,} characters.")
                length = len(block.rpartition("\n")[2]) + (0 if "\n" in block else length)
                line += block.count("\n")
                yield block.encode()
            self.count = line - (length == 0)
        except UnicodeDecodeError as error:
            raise JaxAudioError(f"{self} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, CSV UTF-8).") from error
        finally:
            text.detach()


@contextmanager
def _copy(blocks: Iterable[bytes]) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        with _temporary_space():
            copy = stack.enter_context(tempfile.TemporaryFile())
        for block in blocks:
            with _temporary_space():
                copy.write(block)
                copy.flush()
        yield copy


@contextmanager
def _temporary_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JaxAudioError(f"Cannot keep the job's temporary file: {error}. Free space, or set TMPDIR.") from error


def _text_entries(file: IO[str], ending: str, columns: Columns) -> Iterator[Entry]:
    """The extension decides the format. With an unknown extension, the first lines decide."""
    file.seek(0)
    lines = itertools.dropwhile(lambda line: line[1].isspace(), enumerate(file, 1))
    head = list(itertools.islice(lines, _HEAD_LINES))
    if not head:
        return iter(())
    texts, first = [text for _, text in head], head[0][1].strip()
    if ending in _JSON_ENDINGS or (ending not in TABLE_ENDINGS and re.match(r'\{\s*"', first)):
        if first == "{" or first.startswith("["):
            raise JaxAudioError(
                f"{columns.source} is not JSON Lines. Write each row as one JSON object on a line of its own."
            )
        return _json_entries(columns, itertools.chain(head, lines))
    table = None if is_by_place(columns, first) else Table.under_header(texts, columns)
    if table and (ending in TABLE_ENDINGS or table.is_unmistakable(columns)):
        return table_entries(table, columns, itertools.chain(head[table.start :], lines))
    return list_entries(columns, ending, [text for text in texts if not text.isspace()], itertools.chain(head, lines))


def _json_entries(columns: Columns, lines: Iterable[Line]) -> Iterator[Entry]:
    @functools.lru_cache(256)  # most rows have the same keys
    def names_of(keys: tuple[str, ...]) -> tuple[list[str], str | None]:
        names = list(map(column_name, keys))
        if "lexicon" in names and "lexicon" not in columns.used:
            columns.see([name for name in names if name != "lexicon"])
            return names, "There is no field 'lexicon'. Give one for the whole job, with --lexicon."
        problem = columns.see(names)
        return names, problem and f"The row {problem}"

    for number, text in lines:
        if text.isspace():
            continue
        try:
            written = _JSON.decode(text)
        except (ValueError, RecursionError) as error:
            yield Entry(number, {}, f"This is not valid JSON: {getattr(error, 'msg', error)}.")
            continue
        if not isinstance(written, dict):
            yield Entry(number, {}, 'A row is a JSON object, such as {"text": "Hello."}.')
            continue
        names, problem = names_of(tuple(written))
        entry = columns.entry(number, dict(zip(names, written.values(), strict=True)), problem)
        if entry.columns and (problem := problem_in(entry.columns)):
            entry = entry._replace(problem=problem, columns={})
        yield entry
