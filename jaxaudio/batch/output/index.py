"""What a job knows of its rows and its output, in a temporary database so that memory does not grow with them."""

import json
import os
import pickle
import sqlite3
import unicodedata
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from jaxaudio.batch.output.records import Record
from jaxaudio.batch.store import is_address, plain_form
from jaxaudio.files import PathLike, identity

if TYPE_CHECKING:
    from jaxaudio.batch.input.rows import Row

_HELD_TOGETHER = 256  # rows in one pickle, which stores what they share, such as a lexicon, once
_HELD_BYTES = 64 << 20
_TABLES = """
    PRAGMA journal_mode = OFF;
    -- The store's objects and records. A record's place is its file, its shard, or '' if a shard layout's log holds it.
    CREATE TABLE objects (folder TEXT, name TEXT, size INTEGER, PRIMARY KEY (folder, name)) WITHOUT ROWID;
    CREATE TABLE records (
        id TEXT, place TEXT, rank INTEGER, log TEXT, is_ours INTEGER, record TEXT, PRIMARY KEY (id, place)
    );
    -- The manifest's ids and inputs, and the rows of this job that wait or have ended.
    CREATE TABLE ids (key TEXT PRIMARY KEY, id TEXT, line INTEGER, position INTEGER) WITHOUT ROWID;
    CREATE TABLE inputs (identity TEXT PRIMARY KEY, role TEXT);
    CREATE TABLE held (source TEXT, rows BLOB);
    CREATE TABLE results (line INTEGER PRIMARY KEY, id TEXT, place TEXT, record TEXT);
"""
# Joined into one value, since SQLite scans the whole list for each pair that is not in it.
_LEFTOVER = "id || char(10) || place NOT IN (SELECT id || char(10) || place FROM results WHERE place IS NOT NULL)"


def storable(id: str) -> str:
    """A refused id may hold half of a surrogate pair, which SQLite cannot store."""
    return id if id.isascii() else id.encode(errors="backslashreplace").decode()


def _identity(path: PathLike) -> str:
    return ascii(plain_form(str(path)) if is_address(path) else identity(path))


class Index:
    """Only the job's own thread uses it. A layout adds the tables that it alone needs to `database`."""

    def __init__(self) -> None:
        self.database = sqlite3.connect("")  # an unnamed file, which not even a kill leaves behind
        self.database.executescript(_TABLES)
        self._has_records = False
        self._held: dict[str, list[Row]] = {}
        self._held_count = self._held_bytes = 0

    def close(self) -> None:
        self.database.close()

    def column(self, query: str, *values: Any) -> Iterator[Any]:
        return (found[0] for found in self.database.execute(query, values))

    def value(self, query: str, *values: Any) -> Any:
        found = self.database.execute(query, values).fetchone()
        return found and found[0]

    def add_objects(self, objects: Iterable[tuple[str, int]]) -> None:
        found = ((*name.rpartition("/")[::2], size) for name, size in objects)
        self.database.executemany("INSERT OR REPLACE INTO objects VALUES (?, ?, ?)", found)

    def sizes(self, path: str) -> dict[str, int] | None:
        """What `Store.sizes` would have said when the store was listed."""
        query = "SELECT '', size FROM objects WHERE folder = ? AND name = ? UNION ALL "
        query += "SELECT name, size FROM objects WHERE folder = ?"
        return dict(self.database.execute(query, (*path.rpartition("/")[::2], path))) or None

    def add_records(self, records: Iterable[tuple[str, Record, str]], log: str, is_ours: bool) -> None:
        """Add records, each with its place and its line. The highest revision wins, whichever log holds it.

        A later run can add a digest or a transcript to a record, so within one revision the fuller record wins.
        """

        def rank(record: Record) -> int:
            return 4 * record.get("revision", 0) + 2 * ("transcript" in record) + ("sha256" in record)

        added = self.database.executemany(
            "INSERT INTO records VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET record = excluded.record, "
            "is_ours = excluded.is_ours OR (is_ours AND rank = excluded.rank), rank = excluded.rank, "
            "log = excluded.log WHERE excluded.rank >= rank",
            ((record["id"], place, rank(record), log, is_ours, line) for place, record, line in records),
        )
        self._has_records |= added.rowcount > 0

    def record(self, id: str, place: str) -> Record:
        """An earlier run's, or an empty one."""
        found = self._has_records and self.value("SELECT record FROM records WHERE id = ? AND place = ?", id, place)
        return json.loads(found) if found else {}

    def claim(self, id: str, line: int, position: int) -> int:
        """The first line to use `id`. Some file systems ignore case and Unicode form, so this does too."""
        key = unicodedata.normalize("NFC", id := storable(id)).casefold()
        if self.database.execute("INSERT OR IGNORE INTO ids VALUES (?, ?, ?, ?)", (key, id, line, position)).rowcount:
            return line
        return self.value("SELECT line FROM ids WHERE key = ?", key)

    def add_input(self, path: PathLike, role: str) -> None:
        if is_address(path) or os.path.exists(path):
            self.database.execute("INSERT OR IGNORE INTO inputs VALUES (?, ?)", (_identity(path), role))

    def role_of_input(self, path: PathLike) -> str | None:
        """What the job reads `path` as, under this name or another."""
        return self.value("SELECT role FROM inputs WHERE identity = ?", _identity(path))

    def hold(self, row: "Row", source: str = "") -> None:
        """Keep a row until the whole manifest has been read. `source` is the object that has its audio, if any."""
        self._held.setdefault(source, []).append(row)
        self._held_count, self._held_bytes = self._held_count + 1, self._held_bytes + row.extra_bytes
        if self._held_count == _HELD_TOGETHER or self._held_bytes > _HELD_BYTES:
            self._store_held()

    def _store_held(self) -> None:
        groups = ((source, pickle.dumps(rows)) for source, rows in self._held.items())
        self.database.executemany("INSERT INTO held VALUES (?, ?)", groups)
        self._held, self._held_count, self._held_bytes = {}, 0, 0

    def held_sources(self) -> list[str]:
        self._store_held()
        self.database.execute("CREATE INDEX IF NOT EXISTS held_by_source ON held (source)")
        return list(self.column("SELECT DISTINCT source FROM held"))

    def held(self, source: str) -> Iterator["Row"]:
        for group in self.column("SELECT rows FROM held WHERE source = ? ORDER BY rowid", source):
            yield from pickle.loads(group)

    def add_results(self, results: Iterable[tuple[int, str, str | None, str]]) -> None:
        """Each is a line number, an id, the place of the record that it supersedes, and the row's record."""
        self.database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?)", results)

    def results(self) -> Iterator[str]:
        return self.column("SELECT record FROM results ORDER BY line")

    def leftovers(self, also_from: str = "") -> Iterator[str]:
        """This job's earlier records that no result supersedes, and all that were read from the log `also_from`."""
        return self.column(f"SELECT record FROM records WHERE is_ours AND (log = ? OR {_LEFTOVER})", also_from)
