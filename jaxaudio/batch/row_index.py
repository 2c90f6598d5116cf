"""What a job knows of each row, kept in a temporary database so that memory does not grow with the manifest."""

import itertools
import os
import pickle
import sqlite3
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from jaxaudio.batch.addresses import is_address, plain_form
from jaxaudio.batch.input.rows import Row
from jaxaudio.files import PathLike, identity
from jaxaudio.models.speech import VOICES_KEPT

WINDOW_ROWS = 4096
_HELD_TOGETHER = 256  # rows in one pickle, which stores what they share, such as a lexicon, once
_WINDOW_SECONDS = 2_000_000  # of expected audio, which bounds the text that a window holds
_MOST_EXTRA_BYTES = 64 << 20  # of kept values and embedded recordings, in a window or a held group
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE made (path TEXT PRIMARY KEY, revision INTEGER, record TEXT, is_ours INTEGER);
    CREATE TABLE ids (key TEXT PRIMARY KEY, line INTEGER);
    CREATE TABLE results (line INTEGER PRIMARY KEY, path TEXT, record TEXT);
    CREATE TABLE inputs (identity TEXT PRIMARY KEY, role TEXT);
    CREATE TABLE held (rows BLOB);
    CREATE TABLE windows (rows BLOB);
"""


def in_running_order(rows: list[Row]) -> list[Row]:
    """Longest first, so that neighbours share rungs and the job ends on short rows.

    More voices than the model keeps would be encoded again and again, so then each voice's rows stay together.
    """
    by_voice = len({row.voice for row in rows}) > VOICES_KEPT // 2
    return sorted(rows, key=lambda row: (row.voice if by_voice else "", -row.expected_seconds))


def _key_of(path: PathLike) -> str:
    return ascii(plain_form(str(path)) if is_address(path) else identity(path))


class RowIndex:
    """Records go in and come out as lines of JSON."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # an unnamed file, which not even a kill leaves behind
        self._database.executescript(_TABLES)
        self._held: list[Row] = []
        self._window: list[Row] = []
        self._window_seconds = 0.0
        self._held_bytes = self._window_bytes = 0
        self.pending_count = 0

    def close(self) -> None:
        self._database.close()

    def remember(self, path: str, revision: int, record: str, is_ours: bool) -> None:
        """Note that an earlier run wrote `path`. The highest revision stands, whichever shard's file holds it."""
        self._database.execute(
            "INSERT INTO made VALUES (?, ?, ?, ?) ON CONFLICT (path) DO UPDATE SET revision = excluded.revision, "
            "record = excluded.record, is_ours = excluded.is_ours WHERE excluded.revision >= revision",
            (path, revision, record, is_ours),
        )

    def earlier_record(self, path: str) -> str | None:
        return next(self._column("SELECT record FROM made WHERE path = ?", path), None)

    def claim(self, id: str, line: int) -> int:
        """The first line to use `id`. Some file systems ignore case and Unicode form, so this does too."""
        key = ascii(unicodedata.normalize("NFC", id).casefold())
        if self._database.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, line)).rowcount:
            return line
        return next(self._column("SELECT line FROM ids WHERE key = ?", key))

    def add_input(self, path: PathLike, role: str) -> None:
        if is_address(path) or os.path.exists(path):
            self._database.execute("INSERT OR IGNORE INTO inputs VALUES (?, ?)", (_key_of(path), role))

    def role_of_input(self, path: PathLike) -> str | None:
        """What the job reads `path` as, under this name or another."""
        return next(self._column("SELECT role FROM inputs WHERE identity = ?", _key_of(path)), None)

    def hold(self, row: Row) -> None:
        """Keep a row that cannot be judged until the whole manifest has been read."""
        self._held.append(row)
        self._held_bytes += row.extra_bytes
        if len(self._held) == _HELD_TOGETHER or self._held_bytes > _MOST_EXTRA_BYTES:
            self._database.execute("INSERT INTO held VALUES (?)", [pickle.dumps(self._held)])
            self._held, self._held_bytes = [], 0

    def held(self) -> Iterator[Row]:
        stored = map(pickle.loads, self._column("SELECT rows FROM held ORDER BY rowid"))
        return itertools.chain(itertools.chain.from_iterable(stored), self._held)

    def settle(self, results: Iterable[tuple[int, str | None, str]]) -> None:
        """Each is a line number, the path if there is one, and the record."""
        self._database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", results)

    def results(self) -> Iterator[str]:
        return self._column("SELECT record FROM results ORDER BY line")

    def leftovers(self) -> Iterator[str]:
        """The records of files that no row of this job accounts for."""
        used = "SELECT path FROM results WHERE path IS NOT NULL"
        return self._column(f"SELECT record FROM made WHERE is_ours AND path NOT IN ({used})")

    def add_pending(self, row: Row) -> None:
        self._window.append(row)
        self._window_seconds += row.expected_seconds
        self._window_bytes += row.extra_bytes
        self.pending_count += 1
        is_heavy = self._window_seconds > _WINDOW_SECONDS or self._window_bytes > _MOST_EXTRA_BYTES
        if len(self._window) == WINDOW_ROWS or is_heavy:
            self._database.execute("INSERT INTO windows VALUES (?)", [pickle.dumps(in_running_order(self._window))])
            self._window, self._window_seconds, self._window_bytes = [], 0.0, 0

    def pending(self) -> Iterator[Row]:
        stored = map(pickle.loads, self._column("SELECT rows FROM windows ORDER BY rowid"))
        return itertools.chain(itertools.chain.from_iterable(stored), in_running_order(self._window))

    def _column(self, query: str, *values: Any) -> Iterator[Any]:
        return (found[0] for found in self._database.execute(query, values))
