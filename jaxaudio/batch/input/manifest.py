"""A manifest in any of its formats, from a disk or an address."""

import gzip
import io
import itertools
import os
import pickle
import shutil
import tempfile
import zlib
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import IO, Any

from jaxaudio.batch.addresses import shown
from jaxaudio.batch.input.columns import Columns, Entry, Names, mapped_columns
from jaxaudio.batch.input.kept import InferredTypes, kept_columns
from jaxaudio.batch.input.parquet_rows import ParquetRows
from jaxaudio.batch.input.text_rows import text_entries
from jaxaudio.batch.locations import folder_of, is_streamed, location_of, name_of, opened
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike

_PARQUET_ENDINGS, _PARQUET_OPENING, _GZIP_OPENING = (".parquet", ".pq"), b"PAR1\x15", b"\x1f\x8b"
_STORED_TOGETHER = 32
_GZIP_CHECKED_MIB = 256  # past a fault, in search of the checksum


class Manifest:
    """`columns` says which column gives a field, and `keep` which columns go into the output."""

    def __init__(self, location: PathLike, columns: Names | None = None, keep: Names | None = None) -> None:
        self.location = location_of(location)
        self.folder = folder_of(self.location)  # what its paths are relative to
        self._mapped, self._kept = mapped_columns(columns), kept_columns(keep)
        self.kept_names = list(self._kept)
        self._inferred: InferredTypes | None = None
        self._parquet_types: dict[str, Any] = {}

    def __str__(self) -> str:
        return shown(self.location)

    def kept_types(self) -> dict[str, Any]:
        """After `read`: the pyarrow type of each kept column."""
        return self._inferred.arrow_types() if self._inferred else self._parquet_types

    def read(self, fields: Mapping[str, bool]) -> Iterator[Entry]:
        """Go through the whole file now, so that damage anywhere in it stops the job before it has changed anything.

        The entries wait in a temporary file, which a pipe needs and which spares a second download.
        """
        entries = self._stored(self._entries(Columns(fields, self._mapped, self._kept)))
        return itertools.chain([next(entries)], entries)

    def _stored(self, entries: Generator[Entry, None, None]) -> Iterator[Entry]:
        try:
            with tempfile.TemporaryFile() as file, closing(entries):
                count = 0
                while group := list(itertools.islice(entries, _STORED_TOGETHER)):
                    pickle.dump(group, file)
                    count += 1
                if not count:
                    raise JaxAudioError(f"{self} has no rows.")
                file.seek(0)
                for entry in itertools.chain.from_iterable(pickle.load(file) for _ in range(count)):
                    yield entry._replace(columns=self._inferred.typed(entry.columns)) if self._inferred else entry
        except OSError as error:
            raise JaxAudioError(f"Cannot keep the job's temporary file: {error}. Free space, or set TMPDIR.") from error

    def _entries(self, columns: Columns) -> Generator[Entry, None, None]:
        name = name_of(self.location).lower()
        ending = os.path.splitext(name.removesuffix(".gz"))[1]
        with opened(self.location) as file:
            opening = file.peek(len(_PARQUET_OPENING))
            if opening.startswith(_PARQUET_OPENING) or name.endswith(_PARQUET_ENDINGS):
                yield from self._parquet_entries(file, columns)
            elif ending in _PARQUET_ENDINGS:
                raise JaxAudioError(f"{self} is Parquet inside gzip. Unpack it: Parquet has its own compression.")
            elif opening.startswith(_GZIP_OPENING) or name.endswith(".gz"):
                yield from self._gzip_entries(file, ending, columns)
            else:
                with io.TextIOWrapper(file, "utf-8-sig") as text:
                    yield from self._text_entries(text, ending, columns)

    def _parquet_entries(self, file: IO[bytes], columns: Columns) -> Iterator[Entry]:
        with ExitStack() as stack:
            if is_streamed(self.location) or not file.seekable():  # Parquet is read from its end
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy)
                file = copy
            rows = ParquetRows(file, str(self), columns)
            self._parquet_types = rows.kept_types
            yield from rows

    def _gzip_entries(self, file: IO[bytes], ending: str, columns: Columns) -> Iterator[Entry]:
        try:
            with gzip.open(file, "rt", encoding="utf-8-sig") as text:
                try:
                    yield from self._text_entries(text, ending, columns)
                except JaxAudioError:
                    for _ in range(_GZIP_CHECKED_MIB):  # damage looks like bad text until the checksum is reached
                        text.buffer.read(1 << 20)
                    raise
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise JaxAudioError(f"{self} is not gzip, or is damaged ({error}). Copy or compress it again.") from error

    def _text_entries(self, text: IO[str], ending: str, columns: Columns) -> Iterator[Entry]:
        self._inferred = InferredTypes(self._kept, str(self)) if self._kept else None
        for entry in text_entries(text, str(self), ending, columns):
            problem = self._inferred and self._inferred.see(entry.line, entry.columns)
            yield entry._replace(problem=problem, columns={}) if problem else entry
