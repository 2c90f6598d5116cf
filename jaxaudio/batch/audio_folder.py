"""metadata.jsonl, by which the `datasets` library loads the files layout as an audio folder, with its text."""

import json
import logging
import os
import re
import sqlite3
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from jaxaudio.batch.records import RESERVED, Record, parse_records
from jaxaudio.batch.row_index import RowIndex
from jaxaudio.batch.storage import Store, Stored, cannot_write

log = logging.getLogger(__name__)
NAME = "metadata.jsonl"
_OTHER_NAMES = ("metadata.csv", "metadata.parquet")  # `datasets` refuses a folder with two kinds
_COLUMNS = ("id", "text", "voice", "seconds", "flags")
# `datasets` makes a split of a folder with such a name, and looks for the split's metadata inside it.
_SPLIT = re.compile(r"(.*[-._ 0-9])?(train(ing)?|val|valid(ation)?|dev|test(ing)?|eval(uation)?)([-._ 0-9].*)?")
_TYPED_BYTES = 10 << 20  # it takes the columns' types from this much of the file
_MOST_MOVED = 100
_MARK_BYTES = 33
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (path TEXT PRIMARY KEY, revision INTEGER, folder TEXT, line INTEGER, entry BLOB);
    CREATE INDEX places ON rows (folder, line);
"""


def write_metadata(store: Store, shard: tuple[int, int] | None, row_index: RowIndex) -> None:
    """List the good rows of a job that has just ended, with those of the other shards that have."""
    if not shard:
        _write(store, map(json.loads, row_index.results()), row_index)
        return
    listed = None
    while (ended := _ended_shards(store, shard[1])) != listed:  # one that ends meanwhile may write before this one
        listed = ended
        _write(store, _records_of(store, ended), row_index)


def _ended_shards(store: Store, count: int) -> list[Stored]:
    """On a disk, the results of a shard that still has its staging folder may name files that are not there."""
    results = (found for found in store.list() if re.fullmatch(rf"results-\d+-of-{count}\.jsonl", found.name))
    return sorted(
        found for found in results if not (store.folder and store.exists(f".{Path(found.name).stem}.partial"))
    )


def _records_of(store: Store, results: list[Stored]) -> Iterator[Record]:
    for name, _ in results:
        with suppress(FileNotFoundError), store.open(name) as file:
            for record, _text in parse_records(text_lines(file), store.where(name)):
                if record["path"] and (not store.folder or os.path.exists(f"{store.folder}/{record['path']}")):
                    yield record


def text_lines(file: Iterable[bytes]) -> Iterator[str]:
    return (line.decode("utf-8-sig", "replace") for line in file)


def _write(store: Store, records: Iterable[Record], row_index: RowIndex) -> None:
    with closing(sqlite3.connect("")) as database:
        database.executescript(_TABLES)
        database.executemany(
            "INSERT INTO rows VALUES (?, ?, ?, ?, ?) ON CONFLICT (path) DO UPDATE SET revision = excluded.revision, "
            "line = excluded.line, entry = excluded.entry WHERE excluded.revision >= revision",
            (_listed(record) for record in records if record["path"] and record["seconds"]),
        )
        for (folder,) in database.execute("SELECT DISTINCT folder FROM rows"):
            if taken := _users_metadata(store, folder, row_index):
                log.warning("%s is yours, so no metadata is written in that folder.", store.where(taken))
                continue
            found = database.execute("SELECT entry FROM rows WHERE folder = ? AND entry > '' ORDER BY line", [folder])
            _put(store, folder + NAME, (entry for (entry,) in found))


def _listed(record: Record) -> tuple[str, int, str, int, bytes | None]:
    """A rejected row has no entry. It still counts, as a folder with no metadata would be loaded whole."""
    path = f"{record['path']}/audio.flac" if record["path"] == record["id"] else record["path"]
    parts = path.split("/")[:-1]
    depth = next((count for count, part in enumerate(parts, 1) if _SPLIT.fullmatch(part)), 0)
    if record["path"] == record["id"] and depth == len(parts):  # a song's folder holds only the song
        depth = 0
    folder = "".join(f"{part}/" for part in parts[:depth])
    entry = {"file_name": path.removeprefix(folder)} | {name: record.get(name) for name in _COLUMNS}
    for name, value in record.items():
        if name not in RESERVED:  # `datasets` would take a name with this ending for more audio
            entry[f"{name}_" if name.endswith(("_file_name", "file_names")) else name] = value
    text = json.dumps(entry, ensure_ascii=False).encode(errors="replace")
    return path, record.get("revision", 0), folder, record["line"], text if record["status"] == "ok" else None


def _users_metadata(store: Store, folder: str, row_index: RowIndex) -> str | None:
    name = folder + NAME
    try:
        with store.open(name) as file:
            return None if _is_marked(file) and not row_index.role_of_input(store.where(name)) else name
    except FileNotFoundError:
        return next((folder + other for other in _OTHER_NAMES if store.exists(folder + other)), None)


def _mark(checksum: int) -> bytes:
    """The end of our file: its checksum as spaces and tabs, which JSON ignores.

    It tells our file from the user's, or from one that they edited. A second file could not be changed together with
    this one, and a column would be in the data set.
    """
    return f"{checksum:032b}\n".replace("0", " ").replace("1", "\t").encode()


def _is_marked(file: Any) -> bool:
    left, checksum = file.seek(0, os.SEEK_END) - _MARK_BYTES, 0
    file.seek(0)
    while left > 0 and (block := file.read(min(left, 1 << 20))):
        left, checksum = left - len(block), zlib.crc32(block, checksum)
    return file.read() == _mark(checksum)


def _types_in(value: Any, place: str = "") -> set[tuple[str, type]]:
    if isinstance(value, dict):
        return set().union(*(_types_in(part, f"{place}.{name}") for name, part in value.items()))
    if isinstance(value, list):
        return {(place, list)}.union(*(_types_in(part, f"{place}[]") for part in value))
    return set() if value is None else {(place, type(value))}


def _in_readable_order(entries: Iterable[bytes]) -> Iterator[bytes]:
    """A column that is empty where `datasets` looks for types cannot be loaded, so its first value moves up."""
    seen: set[tuple[str, type]] = set()
    moved: list[bytes] = []
    with tempfile.TemporaryFile() as rest:
        for entry in entries:
            types = _types_in(json.loads(entry))
            if rest.tell() > _TYPED_BYTES // 2 and not types <= seen and len(moved) < _MOST_MOVED:
                moved.append(entry)
            else:
                rest.write(entry + b"\n")
            seen |= types
        yield from moved
        rest.seek(0)
        yield from (line[:-1] for line in rest)


def _put(store: Store, name: str, entries: Iterable[bytes]) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix="jaxaudio-") as folder:
            path, checksum = Path(folder, NAME), 0
            with path.open("wb") as file:
                for number, entry in enumerate(_in_readable_order(entries)):
                    file.write(line := b"\n" * bool(number) + entry)
                    checksum = zlib.crc32(line, checksum)
                file.write(_mark(checksum))
            store.put(name, path)
    except OSError as error:
        raise cannot_write(Path(tempfile.gettempdir()), error) from error
