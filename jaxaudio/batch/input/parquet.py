"""The rows of a Parquet manifest, a batch at a time, from only the columns that the job uses."""

import math
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import IO, Any

from jaxaudio.batch.input.columns import Columns, Entry, column_name
from jaxaudio.errors import JaxAudioError, import_extra

_BATCH_ROWS = 8  # few, since each may hold a long text that the file stores only once
_LARGE_ROW_BYTES = 10_000  # such rows are read one by one
_BUFFER_BYTES = 4 << 20  # for each column; without a buffer, a whole row group is read at once


def _as_field(value: Any) -> Any:
    """What JSON would have given."""
    if type(value) is str:
        return value
    if isinstance(value, Decimal):
        value = int(value) if value == int(value) else float(value)
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return dict(value)  # a map
    return str(value) if isinstance(value, uuid.UUID) else value


class ParquetRows:
    def __init__(self, file: IO[bytes], columns: Columns) -> None:
        pq = import_extra("pyarrow.parquet", "parquet")
        self._source, self._columns, self._read = columns.source, columns, 0
        with self._damage_reported():
            self._file = pq.ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            schema = self._file.schema_arrow
        self.count: int = self._file.metadata.num_rows
        columns.see_header([column_name(name) for name in schema.names])
        self._used = {column_name(field.name): field for field in schema if column_name(field.name) in columns.used}

    def kept_types(self) -> dict[str, Any]:
        if nested := next((name for name in self._columns.kept.values() if name not in self._used), None):
            raise JaxAudioError(f"--keep takes whole columns of a Parquet file, and {nested:.60} is a part of one.")
        return {kept: self._used[name].type for kept, name in self._columns.kept.items()}

    def row_bytes(self) -> float:
        """On average, with the columns that are not used."""
        facts = self._file.metadata
        return sum(facts.row_group(at).total_byte_size for at in range(facts.num_row_groups)) / (self.count or 1)

    @contextmanager
    def _damage_reported(self) -> Iterator[None]:
        import pyarrow as pa

        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise  # from the disk or the network, and not from pyarrow
            raise self._damaged(str(error)) from error

    def _damaged(self, cause: str) -> JaxAudioError:
        where = f" after row {self._read:,}" if self._read else ""
        cause = "".join(filter(str.isprintable, cause.partition("\n")[0])).rstrip(". ")
        return JaxAudioError(f"{self._source} is not Parquet, or is damaged{where} ({cause:.200}). Export it again.")

    def _values(self, name: str, column: Any) -> list[Any]:
        column.validate(full=True)
        try:
            return column.to_pylist()
        except (ValueError, OverflowError) as error:
            raise JaxAudioError(
                f"The column {name} of {self._source} has a value that Python cannot hold: {error!s:.300}"
            ) from error

    def entries(self) -> Iterator[Entry]:
        """Rows are numbered from 1."""
        written, self._read = [field.name for field in self._used.values()], 0
        size = _BATCH_ROWS if self.row_bytes() < _LARGE_ROW_BYTES else 1
        with self._damage_reported():
            for batch in self._file.iter_batches(size, columns=written, use_threads=False):
                cells = [self._values(name, batch.column(name)) for name in written]
                for row in zip(*cells, strict=True):
                    self._read += 1
                    entry = self._columns.entry(self._read, dict(zip(self._used, row, strict=True)))
                    yield entry._replace(values={name: _as_field(value) for name, value in entry.values.items()})
        if self._read != self.count:  # a damaged page header can end a column with no error
            raise self._damaged(f"it should have {self.count:,} rows")
