"""What is inside a shard. Each format reads and writes a few rows at a time."""

import json
import os
import re
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol
from urllib.parse import unquote

from jaxaudio.batch.records import json_value
from jaxaudio.errors import JaxAudioError

GROUP_ROWS, GROUP_BYTES = 100, 16 << 20  # a reader that streams holds one row group
_BUFFER_BYTES = 1 << 20  # after each system call, the job's thread must wait its turn for the interpreter
_END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)
_AUDIO_FEATURE = {"huggingface": json.dumps({"info": {"features": {"audio": {"_type": "Audio"}}}})}


class Sample(NamedTuple):
    id: str
    text: str
    columns: Mapping[str, Any]
    audio: bytes


class Writer(Protocol):
    def add(self, sample: Sample) -> None: ...

    def close(self) -> None: ...


class Format(ABC):
    layout: str
    ending: str
    schema = ""  # shards that differ in this cannot be read as one data set

    @abstractmethod
    def writer(self, path: Path) -> Writer: ...

    @abstractmethod
    def audio_in(self, shard: BinaryIO) -> Iterator[tuple[str, bytes]]:
        """Each row's id and audio."""

    @abstractmethod
    def copy(self, shard: BinaryIO, path: Path, stays: Callable[[str], bool]) -> None:
        """Write the rows whose ids stay to `path`, as they are."""

    @abstractmethod
    def has_end(self, shard: BinaryIO) -> bool:
        """Whether it ends as a whole file of this format does."""


def _ends_with(file: BinaryIO, end: bytes) -> bool:
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(end)))
    return file.read() == end


class Parquet(Format):
    layout, ending = "parquet", "parquet"

    def __init__(self, audio_format: str, kept_types: Callable[[], Mapping[str, Any]]) -> None:
        try:
            import pyarrow as pa
            import pyarrow.parquet
        except ImportError as error:
            raise JaxAudioError(
                '--layout parquet needs pyarrow. Install it: pip install "jaxaudio[parquet]"'
            ) from error
        self._audio_format, self._parquet = audio_format, pyarrow.parquet
        kept = list(kept_types().items())
        audio = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
        self._schema = pa.schema([("id", pa.string()), ("text", pa.string()), *kept, ("audio", audio)], _AUDIO_FEATURE)
        self.schema = str([(name, str(kind)) for name, kind in kept])

    def _opened(self, path: Path, schema: Any) -> Any:
        # Audio neither repeats nor compresses well, and statistics would put some of it in the footer.
        return self._parquet.ParquetWriter(
            path, schema, compression="none", use_dictionary=False, write_statistics=["id"]
        )

    def writer(self, path: Path) -> Writer:
        return _ParquetWriter(self._opened(path, self._schema), self._audio_format)

    def audio_in(self, shard: BinaryIO) -> Iterator[tuple[str, bytes]]:
        source = self._parquet.ParquetFile(shard)
        for group in range(source.num_row_groups):
            rows = source.read_row_group(group, ["id", "audio"], use_threads=False).to_pylist()
            yield from ((row["id"], row["audio"]["bytes"]) for row in rows)

    def copy(self, shard: BinaryIO, path: Path, stays: Callable[[str], bool]) -> None:
        import pyarrow as pa

        source = self._parquet.ParquetFile(shard)
        with self._opened(path, source.schema_arrow) as target:
            for group in range(source.num_row_groups):
                table = source.read_row_group(group, use_threads=False)
                # Slices, since not every type of column can be filtered.
                if rows := [table.slice(place, 1) for place, id in enumerate(table["id"].to_pylist()) if stays(id)]:
                    target.write_table(pa.concat_tables(rows).combine_chunks())

    def has_end(self, shard: BinaryIO) -> bool:
        return _ends_with(shard, b"PAR1")


class _ParquetWriter:
    def __init__(self, target: Any, audio_format: str) -> None:
        self._target, self._audio_format = target, audio_format
        self._rows: list[dict[str, Any]] = []
        self._bytes = 0

    def add(self, sample: Sample) -> None:
        audio = {"bytes": sample.audio, "path": f"{sample.id}.{self._audio_format}"}
        self._rows.append({**sample.columns, "id": sample.id, "text": sample.text, "audio": audio})
        self._bytes += len(sample.audio) + sum(len(v) for v in sample.columns.values() if isinstance(v, str | bytes))
        if len(self._rows) == GROUP_ROWS or self._bytes >= GROUP_BYTES:
            self._write_group()

    def _write_group(self) -> None:
        import pyarrow as pa

        if self._rows:
            self._target.write_table(pa.Table.from_pylist(self._rows, self._target.schema))
        self._rows, self._bytes = [], 0

    def close(self) -> None:
        self._write_group()
        self._target.close()


def key_of(id: str) -> str:
    """Readers end a key at its first dot, and skip names that start with two underscores. `unquote` gives the id."""
    return re.sub(r"[%.]|(?<![^/])_(?=_)", lambda found: f"%{ord(found[0]):02X}", id)


class WebDataset(Format):
    layout, ending = "webdataset", "tar"

    def __init__(self, audio_format: str) -> None:
        self._audio_format = audio_format

    def writer(self, path: Path) -> "_TarWriter":
        return _TarWriter(path, self._audio_format)

    def _members(self, shard: BinaryIO) -> Iterator[tuple[str, str, bytes]]:
        """Each one's id, name and content."""
        with tarfile.open(fileobj=shard, mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would remember them all
                shard.seek(member.offset_data)
                yield unquote(member.name.partition(".")[0]), member.name, shard.read(member.size)

    def audio_in(self, shard: BinaryIO) -> Iterator[tuple[str, bytes]]:
        return ((id, content) for id, name, content in self._members(shard) if not name.endswith((".txt", ".json")))

    def copy(self, shard: BinaryIO, path: Path, stays: Callable[[str], bool]) -> None:
        target = self.writer(path)
        target.write((name, content) for id, name, content in self._members(shard) if stays(id))
        target.close()

    def has_end(self, shard: BinaryIO) -> bool:
        if shard.seek(0, os.SEEK_END) % tarfile.BLOCKSIZE or not _ends_with(shard, _END_OF_TAR):
            return False
        shard.seek(0)
        try:  # silence is zeros too
            return all(True for _ in self._members(shard))
        except tarfile.ReadError:
            return False


class _TarWriter:
    """`tarfile`'s own keeps every member's header in memory."""

    def __init__(self, path: Path, audio_format: str) -> None:
        self._file, self._audio_format = path.open("wb", _BUFFER_BYTES), audio_format

    def add(self, sample: Sample) -> None:
        facts = json.dumps({"id": sample.id, "text": sample.text, **json_value(sample.columns)})
        parts = {self._audio_format: sample.audio, "txt": sample.text.encode(), "json": facts.encode()}
        key = key_of(sample.id)
        self.write((f"{key}.{ending}", content) for ending, content in parts.items())

    def write(self, members: Iterable[tuple[str, bytes]]) -> None:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            padding = bytes(-len(content) % tarfile.BLOCKSIZE)
            self._file.writelines([header.tobuf(tarfile.PAX_FORMAT, "utf-8"), content, padding])

    def close(self) -> None:
        with self._file:
            self._file.write(_END_OF_TAR)
