"""The shards in a store, which other jobs may be changing too.

Each job removes only its own rows, so two may each write a version of one shard. A row then counts only if it is in
every version, and whichever job sees several replaces them with one that has just those rows. None is deleted until
another is stored that has all the rows that count, so a kill at any moment loses nothing.
"""

import hashlib
import itertools
import json
import logging
import os
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from jaxaudio.batch.output.formats import Format
from jaxaudio.batch.output.layout import Layout
from jaxaudio.batch.output.ledgers import DamagedLedger, Header, ShardName, entry_line, read_entries, read_header
from jaxaudio.batch.output.records import Record, as_line
from jaxaudio.batch.output.writer import REQUESTS, Commit
from jaxaudio.batch.store import Share
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import sha256_of

log = logging.getLogger(__name__)
_TABLES = """
    CREATE TABLE shards (file TEXT PRIMARY KEY, family TEXT, is_held INTEGER);
    CREATE INDEX families ON shards (family);
    CREATE TABLE copies (id TEXT, file TEXT, fingerprint TEXT, revision INTEGER, digest TEXT, record TEXT);
    CREATE INDEX copies_by_id ON copies (id, file);
    CREATE INDEX copies_by_file ON copies (file);
    CREATE TABLE stale (family TEXT, id TEXT, PRIMARY KEY (family, id));  -- the copies that must go

    -- A row that any version of a shard has lost is gone from them all.
    CREATE VIEW live AS SELECT copies.*, family, is_held FROM copies JOIN shards USING (file) WHERE NOT EXISTS (
        SELECT 1 FROM shards AS other WHERE other.family = shards.family AND other.file != shards.file
        AND NOT EXISTS (SELECT 1 FROM copies AS twin WHERE twin.id = copies.id AND twin.file = other.file)
    );
"""


class Gone(Exception):
    """Another job has just replaced the shard."""


class Collection:
    def __init__(self, layout: Layout, format: Format) -> None:
        self._layout, self._format = layout, format
        self._store, self._index, self._writer = layout.store, layout.index, layout.writer
        self._index.database.executescript(_TABLES)
        self.whole: dict[ShardName, Header] = {}
        self._damaged: dict[ShardName, Header | None] = {}
        self.lone_ledgers: set[ShardName] = set()  # their shards are lost, or on their way
        self.other_names: list[str] = []  # at the top of the store
        self._unstored: set[ShardName] = set()  # this job's, which `add_shard` will announce
        self._next_number = 0

    def new_name(self, is_held: bool) -> ShardName:
        self._unstored.add(shard := ShardName.new(self._layout.settings.layout, self._next_number, is_held))
        self._next_number += 1
        return shard

    def add_copies(self, copies: Iterable[tuple[str, str, Record, str]]) -> None:
        """Each is a shard's file, the digest of the row's columns there, its record, and that record's line."""
        self._index.database.executemany(
            "INSERT INTO copies VALUES (?, ?, ?, ?, ?, ?)",
            (
                (record["id"], file, record["fingerprint"], record["revision"], digest, line)
                for file, digest, record, line in copies
            ),
        )

    def add_shard(self, shard: ShardName, header: Header) -> None:
        """Note a stored shard, whose copies count from now on."""
        self.whole[shard] = header
        self._unstored.discard(shard)
        self._index.database.execute("INSERT INTO shards VALUES (?, ?, ?)", (shard.file, shard.family, shard.is_held))

    def refresh(self) -> None:
        """A listing is no snapshot: it can miss both a version and its successor, which the next one then shows."""
        unexplained, has_lost = self._read_listing()
        is_settled = not (unexplained or self._layout.share.total)  # without --shard, no other job runs
        while not is_settled:
            before, (unexplained, has_lost) = unexplained, self._read_listing()
            for shard in before & unexplained:  # a shard is deleted before its ledger, so this is no race
                raise JaxAudioError(
                    f"{self._store.where(shard.file)} has lost its records, the hidden file {shard.ledger}. "
                    "Put that back, or move the shard away to have its rows made again."
                )
            is_settled = not unexplained and not has_lost

    def _read_listing(self) -> tuple[set[ShardName], bool]:
        """The shards that seem to have no ledger, and whether any known one has gone."""
        sizes: dict[ShardName, int] = {}
        ledgers: set[ShardName] = set()
        self.other_names = []
        for name, size in self._store.list():
            if shard := ShardName.of(name):
                self._layout.check_layout(shard.layout)
                self._next_number = max(self._next_number, shard.number + 1)
                if name == shard.file or shard.is_empty:
                    sizes[shard] = size
                else:
                    ledgers.add(shard)
            elif name.startswith((".", "results")):
                self.other_names.append(name)
        self.lone_ledgers = ledgers - sizes.keys()
        gone = (self.whole.keys() | self._damaged.keys()) - sizes.keys()
        for shard in gone:
            self._forget(shard)
        unexplained = set()
        for shard, ledger in self._ledgers(
            sorted(sizes.keys() - self.whole.keys() - self._damaged.keys() - self._unstored)
        ):
            if ledger:
                self._read_ledger(shard, ledger, sizes[shard])
            else:
                unexplained.add(shard)
        return unexplained, bool(gone)

    def _ledgers(self, shards: list[ShardName]) -> Iterator[tuple[ShardName, BinaryIO | None]]:
        stack = ExitStack()

        def opened(shard: ShardName) -> BinaryIO | None:
            with suppress(FileNotFoundError):
                return stack.enter_context(self._store.open(shard.ledger))
            return None

        for start in range(0, len(shards), REQUESTS):
            with stack:
                some = shards[start : start + REQUESTS]
                yield from zip(some, self._writer.each(opened, some), strict=True)

    def _read_ledger(self, shard: ShardName, ledger: BinaryIO, size: int) -> None:
        self._layout.check_is_no_input(shard.file, "Choose another output folder.")

        def copies(header: Header) -> Iterator[tuple[str, str, Record, str]]:
            for digest, record in read_entries(ledger, header):
                if record["status"] == "ok":
                    yield shard.file, digest, record, as_line(record)
                else:
                    self._index.add_records([("", record, as_line(record))], shard.ledger, False)

        try:
            header = read_header(ledger, self._store.where(shard.ledger))
            if size != header.bytes and not shard.is_empty:
                self._damaged[shard] = header
                return
            self.add_copies(copies(header))
        except DamagedLedger:
            self._forget(shard)
            self._damaged[shard] = None
        else:
            self.add_shard(shard, header)

    def _forget(self, shard: ShardName) -> None:
        self.whole.pop(shard, None)
        self._damaged.pop(shard, None)
        for table in ("shards", "copies"):
            self._index.database.execute(f"DELETE FROM {table} WHERE file = ?", [shard.file])

    def _delete(self, shard: ShardName, keep: bool = False) -> None:
        """A shard's name is used once, so no other file is ever kept under the same name."""
        self._layout.check_is_no_input(shard.file, "Choose another output folder.")
        with suppress(FileNotFoundError):
            if keep:
                self._store.move(shard.file, f"{shard.file}.kept-1")
            else:
                self._store.delete(shard.file)
        self._store.delete(shard.ledger)
        self._forget(shard)

    def remove_damaged(self) -> None:
        for shard, header in list(self._damaged.items()):
            where, is_cut_short = self._store.where(shard.file), True
            with suppress(FileNotFoundError), self._store.open(shard.file) as file:
                size = file.seek(0, os.SEEK_END)
                if is_cut_short := bool(header and size < header.bytes and not self._format.has_end(file)):
                    log.warning("%s was cut short. It is removed, and its rows are made again.", where)
                else:
                    log.warning("%s is not what its records say. It is kept as %s.kept-1.", where, shard.file)
            self._delete(shard, keep=not is_cut_short)

    def _is_unchanged(self, shard: ShardName, file: BinaryIO) -> bool:
        header = self.whole[shard]
        if header.version == 1:
            return sha256_of(file) == header.sha256
        query = "SELECT record FROM copies WHERE id = ? AND file = ?"
        try:
            return self._format.digest(file) == header.sha256 and all(
                hashlib.sha256(audio).hexdigest() == json.loads(self._index.value(query, id, shard.file))["sha256"]
                for id, audio in self._format.audio_in(file)
            )
        except (ValueError, TypeError, OSError, tarfile.TarError):  # the edit has broken the format
            return False

    @contextmanager
    def opened(self, name: str) -> Iterator[BinaryIO]:
        """A shard's file, checked by content, so that an edit of the same size is neither copied nor deleted."""
        if not (shard := ShardName.of(name)) or shard not in self.whole:
            raise Gone
        with ExitStack() as stack:
            try:
                file = stack.enter_context(self._store.open(shard.file))
            except FileNotFoundError:
                raise Gone from None
            if self._is_unchanged(shard, file):
                yield file
                return
        self._delete(shard, keep=True)
        raise JaxAudioError(
            f"{self._store.where(shard.file)} has changed since it was made, so it is kept as {shard.file}.kept-1. "
            "Run the same command again to make its rows anew."
        )

    def tidy(self) -> bool:
        """Leave each shard one version, without its stale rows. Returns whether there was anything to do."""
        query = "SELECT family FROM stale UNION SELECT family FROM shards GROUP BY family HAVING count(*) > 1"
        families, versions = list(self._index.column(query)), defaultdict(list)
        for shard in self.whole:
            versions[shard.family].append(shard)
        for family in families:
            # Every job ranks them alike, so no two delete each other's choice.
            best, *others = sorted(versions[family], key=lambda shard: (self.whole[shard].rows, shard))
            with suppress(Gone):
                if self._write_version(best):
                    others.append(best)
                for shard in others:
                    self._delete(shard)
        return bool(families)

    def _write_version(self, old: ShardName) -> bool:
        """Write a shard again without the rows that it must lose, if there are any."""
        staying = "FROM live WHERE file = ? AND id NOT IN (SELECT id FROM stale WHERE family = ?)"
        ids = set(self._index.column(f"SELECT id {staying}", old.file, old.family))
        if len(ids) == self.whole[old].rows:
            return False
        new, path = old.next_version(len(ids)), self._store.new_path()
        with self.opened(old.file) as file:
            digest, schema = self._format.copy(file, path, ids.__contains__), self.whole[old].schema
        header = Header(self._layout.share.stem, len(ids), path.stat().st_size, digest, self.whole[old].facts, schema)
        entries = self._index.database.execute(f"SELECT digest, record {staying}", (old.file, old.family))
        lines = [header.line(), *itertools.starmap(entry_line, entries)]
        self._writer.start_commit(lambda: Commit(new.ledger, lines, {new.file: path} if ids else {}, replace=True))
        self._writer.wait_for_commits()
        path.unlink(missing_ok=True)
        return True

    def remove_lone_ledgers(self, shards: set[ShardName]) -> None:
        """Only a job that keeps a ledger's writer from running knows that its shard is not on its way."""
        for shard, ledger in self._ledgers(sorted(shards & self.lone_ledgers)):
            with suppress(DamagedLedger):
                writer = ledger and read_header(ledger, self._store.where(shard.ledger)).writer
                if ledger and writer and self._layout.share.covers(Share.named_in(writer)):
                    ledger.close()  # Windows deletes no open file
                    self._store.delete(shard.ledger)

    def remove_empty_versions(self) -> None:
        """For a job that has the store to itself, once it is tidy."""
        for shard in [shard for shard in self.whole if shard.is_empty]:
            self._delete(shard)
