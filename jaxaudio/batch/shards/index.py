"""Which shards hold each row, and which should, in a temporary database so that memory does not grow with the rows."""

import json
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.records import Record, row_fields
from jaxaudio.batch.shards.ledger import ShardName

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE shards (file TEXT PRIMARY KEY, family TEXT, is_held INTEGER);
    CREATE INDEX families ON shards (family);
    CREATE TABLE copies (id TEXT, file TEXT, fingerprint TEXT, digest TEXT, passes INTEGER, record TEXT);
    CREATE INDEX copies_by_id ON copies (id, file);
    CREATE INDEX copies_by_file ON copies (file);
    CREATE TABLE rejections (id TEXT, fingerprint TEXT, record TEXT, PRIMARY KEY (id, fingerprint));

    -- This job's rows. One that is rejected or has failed has its record in `endings`.
    CREATE TABLE wanted (
        line INTEGER PRIMARY KEY, id TEXT UNIQUE, fingerprint TEXT, digest TEXT, fields TEXT, row BLOB
    );
    CREATE TABLE endings (line INTEGER PRIMARY KEY, id TEXT, has_failed INTEGER, record TEXT);
    CREATE TABLE moves (id TEXT PRIMARY KEY, file TEXT, to_hold INTEGER, digest TEXT, record TEXT);
    CREATE INDEX moves_by_file ON moves (file);
    CREATE TABLE homes (id TEXT PRIMARY KEY, family TEXT, file TEXT, record TEXT);
    CREATE TABLE stale (family TEXT, id TEXT, PRIMARY KEY (family, id));

    -- A row that any version of a shard has lost is gone from them all.
    CREATE VIEW live AS SELECT copies.*, family, is_held FROM copies JOIN shards USING (file) WHERE NOT EXISTS (
        SELECT 1 FROM shards AS other WHERE other.family = shards.family AND other.file != shards.file
        AND NOT EXISTS (SELECT 1 FROM copies AS twin WHERE twin.id = copies.id AND twin.file = other.file)
    );
"""
# Of equally good copies the first by name stays, so jobs that share a row never remove each other's.
_PLAN = """
    DELETE FROM homes; DELETE FROM moves; DELETE FROM stale;
    INSERT INTO homes SELECT id, min(family), file, record FROM wanted JOIN live USING (id, fingerprint, digest)
        WHERE passes AND NOT is_held GROUP BY id;
    INSERT OR IGNORE INTO moves SELECT id, file, 0, wanted.digest, record FROM wanted JOIN live USING (id, fingerprint)
        WHERE passes AND id NOT IN (SELECT id FROM homes);
    INSERT OR IGNORE INTO moves SELECT id, file, 1, live.digest, live.record
        FROM wanted JOIN endings USING (line, id) JOIN live USING (id)
        WHERE has_failed AND id NOT IN (SELECT id FROM homes) AND NOT EXISTS (
            SELECT 1 FROM live AS held WHERE held.id = live.id AND held.is_held AND held.fingerprint = live.fingerprint
        );
    INSERT OR IGNORE INTO stale SELECT live.family, id
        FROM wanted JOIN live USING (id) LEFT JOIN homes USING (id) LEFT JOIN endings USING (line, id)
        WHERE CASE WHEN homes.family IS NOT NULL THEN homes.family != live.family
            ELSE NOT has_failed OR NOT is_held END;
"""


class ShardIndex:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # an unnamed file, which not even a kill leaves behind
        self._database.executescript(_TABLES)

    def close(self) -> None:
        self._database.close()

    def add_shard(self, shard: ShardName) -> None:
        self._database.execute("INSERT INTO shards VALUES (?, ?, ?)", (shard.file, shard.family, shard.is_held))

    def add_copy(self, shard: ShardName, digest: str, record: Record, passes: bool) -> None:
        values = (record["id"], shard.file, record["fingerprint"], digest, passes, json.dumps(record))
        self._database.execute("INSERT INTO copies VALUES (?, ?, ?, ?, ?, ?)", values)

    def forget_shard(self, shard: ShardName) -> None:
        for table in ("shards", "copies"):
            self._database.execute(f"DELETE FROM {table} WHERE file = ?", [shard.file])

    def add_rejection(self, record: Record) -> None:
        values = (record["id"], record["fingerprint"], json.dumps(record))
        self._database.execute("INSERT OR REPLACE INTO rejections VALUES (?, ?, ?)", values)

    def rejection(self, row: Row) -> Record | None:
        query = "SELECT record FROM rejections WHERE id = ? AND fingerprint = ?"
        return json.loads(self._value(query, row.id, row.fingerprint) or "null")

    def want(self, row: Row, digest: str) -> None:
        values = (row.line, row.id, row.fingerprint, digest, json.dumps(row_fields(row)))
        self._database.execute(
            "INSERT INTO wanted VALUES (?, ?, ?, ?, ?, ?)", (*values, pickle.dumps((row.text, row.columns)))
        )

    def copies_of(self, row: Row) -> list[tuple[bool, int]]:
        """For each, whether it has the audio that `row` asks for, and its revision."""
        query = "SELECT passes AND fingerprint = ?, record FROM live WHERE id = ?"
        found = self._database.execute(query, (row.fingerprint, row.id))
        return [(bool(fits), json.loads(record)["revision"]) for fits, record in found]

    def end(self, records: Iterable[str]) -> None:
        """Of rows that are rejected or have failed."""
        parsed = ((json.loads(text), text) for text in records)
        self._database.executemany(
            "INSERT OR REPLACE INTO endings VALUES (?, ?, ?, ?)",
            (
                (record["line"], record["id"].encode(errors="replace").decode(), record["status"] == "error", text)
                for record, text in parsed
            ),
        )

    def unread(self) -> Iterator[tuple[str, int]]:
        """The id and line of each entry that failed before it became a row."""
        return self._database.execute("SELECT id, line FROM endings WHERE line NOT IN (SELECT line FROM wanted)")

    def want_nothing(self, id: str, line: int) -> None:
        self._database.execute("INSERT OR IGNORE INTO wanted (line, id) VALUES (?, ?)", (line, id))

    def plan(self) -> None:
        """Work out where each of this job's rows stays, which must be copied, and which copies must then go."""
        self._database.executescript(_PLAN)

    def files_to_move_from(self) -> list[str]:
        return [file for (file,) in self._database.execute("SELECT DISTINCT file FROM moves ORDER BY file")]

    def move(self, id: str, file: str) -> tuple[bool, str, Record, str, dict[str, Any]] | None:
        """If this copy is to move: whether to a held shard, and its digest, record, text and kept columns there."""
        query = "SELECT to_hold, moves.digest, record, row FROM moves JOIN wanted USING (id) WHERE id = ? AND file = ?"
        if not (found := self._database.execute(query, (id, file)).fetchone()):
            return None
        to_hold, digest, record = bool(found[0]), found[1], json.loads(found[2])
        text, columns = (record["text"], {}) if to_hold else pickle.loads(found[3])
        return to_hold, digest, record, text, columns

    def untidy_families(self) -> list[str]:
        query = "SELECT family FROM stale UNION SELECT family FROM shards GROUP BY family HAVING count(*) > 1"
        return [family for (family,) in self._database.execute(query)]

    def staying(self, shard: ShardName) -> Iterator[tuple[str, Record]]:
        query = "SELECT digest, record FROM live WHERE file = ? AND id NOT IN (SELECT id FROM stale WHERE family = ?)"
        found = self._database.execute(query, (shard.file, shard.family))
        return ((digest, json.loads(record)) for digest, record in found)

    def stays(self, shard: ShardName, id: str) -> bool:
        query = (
            "SELECT 1 FROM live WHERE id = ? AND file = ? "
            "AND NOT EXISTS (SELECT 1 FROM stale WHERE stale.family = live.family AND stale.id = live.id)"
        )
        return bool(self._value(query, id, shard.file))

    def count_lost(self) -> int:
        """This job's rows that are in no shard, though they neither failed nor were rejected."""
        return self._value(
            "SELECT count(*) FROM wanted WHERE id NOT IN (SELECT id FROM homes) "
            "AND line NOT IN (SELECT line FROM endings)"
        )

    def count_others(self) -> int:
        """The rows that readers see, and that are not this job's."""
        return self._value("SELECT count(*) FROM live WHERE NOT is_held AND id NOT IN (SELECT id FROM wanted)")

    def results(self) -> Iterator[tuple[int, str | None, str]]:
        """Each row's line, shard and record."""
        yield from self._database.execute("SELECT line, NULL, record FROM endings")
        query = "SELECT line, file, record, fields FROM wanted JOIN homes USING (id)"
        for line, file, record, fields in self._database.execute(query):
            yield line, file, json.dumps(json.loads(record) | {"path": file} | json.loads(fields)) + "\n"

    def _value(self, query: str, *values: Any) -> Any:
        found = self._database.execute(query, values).fetchone()
        return found and found[0]
