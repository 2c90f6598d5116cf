"""What is inside a shard. Each format reads and writes a few rows at a time."""

import hashlib
import json
import os
import re
import struct
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol
from urllib.parse import unquote

from jaxaudio.batch.output.records import json_value
from jaxaudio.errors import import_extra

GROUP_ROWS, GROUP_BYTES = 100, 16 << 20  # a reader that streams holds one row group
_BUFFER_BYTES = 64 << 10  # gathers small writes, and lets audio pass through uncopied
_END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)
_TEXT_MEMBERS = (".txt", ".json")
_AUDIO_FEATURE = {"huggingface": json.dumps({"info": {"features": {"audio": {"_type": "Audio"}}}})}


class Sample(NamedTuple):
    id: str
    text: str
    facts: Mapping[str, Any]  # from its record
    columns: Mapping[str, Any]  # the kept ones
    audio: bytes


class ShardFile(Protocol):
    def add(self, sample: Sample) -> None: ...

    def close(self) -> str:
        """Returns what `Format.digest` would."""


class Format(ABC):
    ending: str
    schema = ""  # of the kept columns; shards that differ in it cannot be read as one data set

    @abstractmethod
    def create(self, path: Path, facts: Sequence[str]) -> ShardFile: ...

    @abstractmethod
    def audio_in(self, shard: BinaryIO) -> Iterator[tuple[str, bytes]]:
        """Each row's id and audio."""

    @abstractmethod
    def digest(self, shard: BinaryIO) -> str:
        """The SHA-256 of all but the audio. Each row's record has that of its audio, which is slow to hash twice."""

    @abstractmethod
    def copy(self, shard: BinaryIO, path: Path, stays: Callable[[str], bool]) -> str:
        """Write the rows whose ids stay to `path`, as they are, and return its digest."""

    @abstractmethod
    def has_end(self, shard: BinaryIO) -> bool:
        """Whether it ends as a whole file of this format does."""

    def schema_in(self, shard: BinaryIO) -> str:
        """The `schema` of a shard that has no facts."""
        return ""


def _ends_with(file: BinaryIO, end: bytes) -> bool:
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(end)))
    return file.read() == end


def _schema_of(columns: Iterable[tuple[str, Any]]) -> str:
    return str([(name, str(kind)) for name, kind in columns])


class Parquet(Format):
    ending = "parquet"

    def __init__(self, audio_format: str, kept_types: Callable[[], Mapping[str, Any]]) -> None:
        self._parquet = import_extra("pyarrow.parquet", "parquet")
        self._audio_format, self._kept = audio_format, list(kept_types().items())
        self.schema = _schema_of(self._kept)

    def _opened(self, path: Path, schema: Any) -> Any:
        # Audio neither repeats nor compresses well, and statistics would put some of it in the footer.
        return self._parquet.ParquetWriter(
            path, schema, compression="none", use_dictionary=False, write_statistics=["id"], write_batch_size=1
        )

    def _digest_at(self, path: Path) -> str:
        with path.open("rb") as file:
            return self.digest(file)

    def create(self, path: Path, facts: Sequence[str]) -> ShardFile:
        import pyarrow as pa

        types = {"seconds": pa.float64(), "seed": pa.int64(), "flags": pa.list_(pa.string())}
        types["word_error_rate"] = pa.float64()
        own = [(name, types.get(name, pa.string())) for name in ("id", "text", *facts)]
        audio = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
        schema = pa.schema([*own, *self._kept, ("audio", audio)], _AUDIO_FEATURE)
        return _ParquetFile(self._opened(path, schema), self._audio_format, lambda: self._digest_at(path))

    def audio_in(self, shard: BinaryIO) -> Iterator[tuple[str, bytes]]:
        source = self._parquet.ParquetFile(shard)
        for group in range(source.num_row_groups):
            rows = source.read_row_group(group, ["id", "audio"], use_threads=False).to_pylist()
            yield from ((row["id"], row["audio"]["bytes"]) for row in rows)

    def digest(self, shard: BinaryIO) -> str:
        layout, digest = self._parquet.read_metadata(shard), hashlib.sha256()
        shard.seek(0)
        for group in range(layout.num_row_groups):
            audio = layout.row_group(group).column(layout.num_columns - 2)  # its bytes, which its path follows
            digest.update(shard.read(audio.data_page_offset - shard.tell()))
            shard.seek(audio.total_compressed_size, os.SEEK_CUR)
        digest.update(shard.read())
        return digest.hexdigest()

    def copy(self, shard: BinaryIO, path: Path, stays: Callable[[str], bool]) -> str:
        import pyarrow as pa

        source = self._parquet.ParquetFile(shard)
        with self._opened(path, source.schema_arrow) as target:
            for group in range(source.num_row_groups):
                table = source.read_row_group(group, use_threads=False)
                # Slices, since not every type of column can be filtered.
                if rows := [table.slice(place, 1) for place, id in enumerate(table["id"].to_pylist()) if stays(id)]:
                    target.write_table(pa.concat_tables(rows).combine_chunks())
        return self._digest_at(path)

    def has_end(self, shard: BinaryIO) -> bool:
        return _ends_with(shard, b"PAR1")

    def schema_in(self, shard: BinaryIO) -> str:
        kept = list(self._parquet.read_schema(shard))[2:-1]
        # Compared as types, since Parquet renames the items of a list.
        columns = [(column.name, column.type) for column in kept]
        return self.schema if columns == self._kept else _schema_of(columns)


class _ParquetFile:
    def __init__(self, target: Any, audio_format: str, digest: Callable[[], str]) -> None:
        self._target, self._audio_format, self._digest = target, audio_format, digest
        self._rows: list[dict[str, Any]] = []
        self._audio: list[bytes] = []
        self._bytes = 0

    def add(self, sample: Sample) -> None:
        self._rows.append({**sample.columns, **sample.facts, "id": sample.id, "text": sample.text})
        self._audio.append(sample.audio)
        self._bytes += len(sample.audio) + sum(len(v) for v in sample.columns.values() if isinstance(v, str | bytes))
        if len(self._rows) == GROUP_ROWS or self._bytes >= GROUP_BYTES:
            self._write_group()

    def _write_group(self) -> None:
        import pyarrow as pa

        rows, schema = self._rows, self._target.schema
        if rows:
            columns = [pa.array([row.get(column.name) for row in rows], column.type) for column in list(schema)[:-1]]
            paths = pa.array([f"{row['id']}.{self._audio_format}" for row in rows], pa.string())
            contents = (_zero_copy_array(audio) for audio in self._audio)
            fields = list(schema[-1].type)
            audio = [
                pa.StructArray.from_arrays([one, paths[n : n + 1]], fields=fields) for n, one in enumerate(contents)
            ]
            self._target.write_table(pa.Table.from_arrays([*columns, pa.chunked_array(audio)], schema=schema))
        self._rows, self._audio, self._bytes = [], [], 0

    def close(self) -> str:
        self._write_group()
        self._target.close()
        return self._digest()


def _zero_copy_array(content: bytes) -> Any:
    """A pyarrow array of one value, which shares its memory."""
    import pyarrow as pa

    offsets = pa.py_buffer(struct.pack("=2i", 0, len(content)))
    return pa.Array.from_buffers(pa.binary(), 1, [None, offsets, pa.py_buffer(content)])


def key_of(id: str) -> str:
    """Readers end a key at its first dot, and skip names that start with two underscores. `unquote` gives the id."""
    return re.sub(r"[%.]|(?<![^/])_(?=_)", lambda found: f"%{ord(found[0]):02X}", id)


class WebDataset(Format):
    ending = "tar"

    def __init__(self, audio_format: str) -> None:
        self._audio_format = audio_format

    def create(self, path: Path, facts: Sequence[str] = ()) -> "_TarFile":
        return _TarFile(path, self._audio_format)

    def _members(self, shard: BinaryIO) -> Iterator[tuple[str, str, bytes]]:
        """Yield the id, name and content of each member."""
        shard.seek(0)
        with tarfile.open(fileobj=shard, mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would remember them all
                shard.seek(member.offset_data)
                yield unquote(member.name.partition(".")[0]), member.name, shard.read(member.size)

    def audio_in(self, shard: BinaryIO) -> Iterator[tuple[str, bytes]]:
        return ((id, content) for id, name, content in self._members(shard) if not name.endswith(_TEXT_MEMBERS))

    def digest(self, shard: BinaryIO) -> str:
        return self.copy(shard, Path(os.devnull), lambda id: True)

    def copy(self, shard: BinaryIO, path: Path, stays: Callable[[str], bool]) -> str:
        target = self.create(path)
        try:
            target.write((name, content) for id, name, content in self._members(shard) if stays(id))
        finally:
            digest = target.close()
        return digest

    def has_end(self, shard: BinaryIO) -> bool:
        if shard.seek(0, os.SEEK_END) % tarfile.BLOCKSIZE or not _ends_with(shard, _END_OF_TAR):
            return False
        try:  # silence is zeros too
            return all(True for _ in self._members(shard))
        except tarfile.ReadError:
            return False


def _typed(name: str, value: Any) -> Any:
    """`datasets` takes the types in JSON from the first five samples, and fails later if those are null or empty."""
    if name == "flags":
        return ",".join(value or ())
    return "" if value is None and name in ("voice", "transcript") else value


class _TarFile:
    """`tarfile`'s own writer keeps every member's header in memory."""

    def __init__(self, path: Path, audio_format: str) -> None:
        self._file, self._audio_format = path.open("wb", _BUFFER_BYTES), audio_format
        self._digest = hashlib.sha256()

    def add(self, sample: Sample) -> None:
        facts = {name: _typed(name, value) for name, value in sample.facts.items()}
        fields = json.dumps({"id": sample.id, "text": sample.text, **facts, **json_value(sample.columns)})
        parts = {self._audio_format: sample.audio, "txt": sample.text.encode(), "json": fields.encode()}
        key = key_of(sample.id)
        self.write((f"{key}.{ending}", content) for ending, content in parts.items())

    def write(self, members: Iterable[tuple[str, bytes]]) -> None:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            padding = bytes(-len(content) % tarfile.BLOCKSIZE)
            self._file.writelines([header.tobuf(tarfile.PAX_FORMAT, "utf-8"), content, padding])
            self._digest.update(
                f"{name}\0{len(content)}\0".encode() + (content if name.endswith(_TEXT_MEMBERS) else b"")
            )

    def close(self) -> str:
        with self._file:
            self._file.write(_END_OF_TAR)
        return self._digest.hexdigest()
