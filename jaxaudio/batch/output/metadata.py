"""metadata.jsonl, by which the `datasets` library loads the files layout as an audio folder, with its text."""

import json
import logging
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from jaxaudio.batch.input.columns import RESERVED
from jaxaudio.batch.output.index import Index
from jaxaudio.batch.output.records import Record
from jaxaudio.batch.store import Store

log = logging.getLogger(__name__)
NAME = "metadata.jsonl"
_OTHER_NAMES = ("metadata.csv", "metadata.parquet")  # `datasets` refuses a folder with two kinds
_COLUMNS = ("id", "text", "voice", "seconds", "flags")
# `datasets` makes a split of a folder with such a name, and looks for the split's metadata inside it.
_SPLIT = re.compile(r"(.*[-._ 0-9])?(train(ing)?|val|valid(ation)?|dev|test(ing)?|eval(uation)?)([-._ 0-9].*)?")
_TYPED_BYTES = 10 << 20  # it takes the columns' types from this much of the file
_MOST_MOVED = 100
_MARK_BYTES = 33
_encode = json.JSONEncoder(ensure_ascii=False).encode


def _folder_of(id: str) -> str:
    """The folder whose metadata lists a row: the first that names a split, or else the top."""
    parts = id.split("/")[:-1]
    depth = next((count for count, part in enumerate(parts, 1) if _SPLIT.fullmatch(part)), 0)
    return "".join(f"{part}/" for part in parts[:depth])


def _listed(record: Record) -> tuple[int, str, bytes | None]:
    """A rejected row has no entry. It still counts, as a folder with no metadata would be loaded whole."""
    path = f"{record['path']}/audio.flac" if record["path"] == record["id"] else record["path"]
    folder = _folder_of(record["id"]) if "/" in record["id"] else ""
    entry = {"file_name": path.removeprefix(folder)} | {name: record.get(name) for name in _COLUMNS}
    for name, value in record.items():
        if name not in RESERVED:  # `datasets` would take a name with this ending for more audio
            entry[f"{name}_" if name.endswith(("_file_name", "file_names")) else name] = value
    return record["line"], folder, _encode(entry).encode(errors="replace") if record["status"] == "ok" else None


class Metadata:
    """Collects an entry for each row as it ends, so that little is left to do after the last."""

    def __init__(self, store: Store, index: Index) -> None:
        self._store, self._index = store, index
        self._folders: list[str] = []
        self._users: set[str] = set()  # their files, which have been warned of
        index.database.executescript(
            "CREATE TABLE entries (line INTEGER PRIMARY KEY, folder TEXT, entry BLOB, is_ours INTEGER);"
            "CREATE INDEX entries_by_folder ON entries (folder)"
        )

    def add(self, records: Iterable[Record], is_ours: bool = True) -> None:
        entries = ((*_listed(record), is_ours) for record in records if record["path"] and record["seconds"])
        self._index.database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", entries)

    def set_others(self, records: Iterable[Record]) -> None:
        """Replace the entries of the other jobs' rows."""
        self._index.database.execute("DELETE FROM entries WHERE NOT is_ours")
        self.add(records, is_ours=False)

    def write(self) -> None:
        """A folder that has lost all its rows gets an empty list."""
        folders = set(self._index.column("SELECT DISTINCT folder FROM entries"))
        earlier = {"", *map(_folder_of, self._index.column("SELECT id FROM records WHERE instr(id, '/')"))}
        self._folders = sorted(folders | {folder for folder in earlier - folders if self._store.sizes(folder + NAME)})
        for folder in self._folders:
            if not (users := self._users_file(folder)):
                self._put(folder)
            elif users not in self._users:
                self._users.add(users)
                log.warning("%s is yours, so no metadata is written in that folder.", self._store.where(users))

    def warn_of_empty_splits(self) -> None:
        for folder in filter(None, self._folders):
            if not self._index.value("SELECT 1 FROM entries WHERE folder = ? AND entry IS NOT NULL", folder):
                where = self._store.where(folder)
                log.warning("%s has no rows now. Move it away, or give `datasets` the `split` to load.", where)

    def _users_file(self, folder: str) -> str | None:
        name = folder + NAME
        with suppress(FileNotFoundError), self._store.open(name) as file:
            return None if _is_marked(file) and not self._index.role_of_input(self._store.where(name)) else name
        return next((folder + other for other in _OTHER_NAMES if self._store.sizes(folder + other)), None)

    def _entries(self, folder: str) -> Iterator[bytes]:
        """A column that is empty where `datasets` looks for types cannot be loaded, so its first value moves up."""
        rows = "FROM entries WHERE folder = ? AND entry IS NOT NULL ORDER BY line"
        moved: dict[int, bytes] = {}
        if (self._index.value(f"SELECT sum(length(entry)) {rows}", folder) or 0) > _TYPED_BYTES // 2:
            seen: set[tuple[str, type]] = set()
            size = 0
            for number, entry in enumerate(self._index.column(f"SELECT entry {rows}", folder)):
                types = _types_in(json.loads(entry))
                if size > _TYPED_BYTES // 2 and not types <= seen and len(moved) < _MOST_MOVED:
                    moved[number] = entry
                seen, size = seen | types, size + len(entry)
        yield from moved.values()
        entries = enumerate(self._index.column(f"SELECT entry {rows}", folder))
        yield from (entry for number, entry in entries if number not in moved)

    def _put(self, folder: str) -> None:
        path, checksum = self._store.new_path(), 0
        with path.open("wb", 1 << 18) as file:
            for number, entry in enumerate(self._entries(folder)):
                file.write(line := b"\n" * bool(number) + entry)
                checksum = zlib.crc32(line, checksum)
            file.write(_mark(checksum))
        self._store.put(folder + NAME, path)


def _mark(checksum: int) -> bytes:
    """The end of our file: its checksum as spaces and tabs, which JSON ignores.

    It tells our file from the user's, or from one that they edited. A second file could not be changed together with
    this one, and a column would be in the data set.
    """
    return f"{checksum:032b}\n".replace("0", " ").replace("1", "\t").encode()


def _is_marked(file: BinaryIO) -> bool:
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
