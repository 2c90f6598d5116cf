"""The shards in an output folder, which other jobs may be changing too.

Jobs share no lock, and each removes only its own rows. So two may each write a version of one shard. A row then counts
only if it is in every version, and whichever job sees several replaces them with one that has just those rows. None is
deleted until another is stored that has all the rows that count, so a kill at any moment loses nothing.
"""

import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from jaxaudio.batch.bucket_journal import PART_NAME
from jaxaudio.batch.records import RESULTS_NAME, Record, other_layout
from jaxaudio.batch.shards.formats import Format
from jaxaudio.batch.shards.index import ShardIndex
from jaxaudio.batch.shards.ledger import (
    DamagedLedger,
    Header,
    ShardName,
    entry_line,
    read_entries,
    read_header,
    sha256_of,
)
from jaxaudio.batch.shards.spool import Spool
from jaxaudio.batch.storage import Store
from jaxaudio.errors import JaxAudioError

log = logging.getLogger(__name__)
_DOWNLOADS = 16  # of ledgers, at a time


class Gone(Exception):
    """Another job has just replaced the shard."""


class Collection:
    """`remember` takes each entry of each ledger that is read, and `check_removable` may refuse a file's name."""

    def __init__(
        self,
        store: Store,
        format: Format,
        index: ShardIndex,
        spool: Spool,
        remember: Callable[[ShardName, str, Record], None],
        check_removable: Callable[[str], None],
    ) -> None:
        self._store, self._format, self._index, self._spool = store, format, index, spool
        self._remember, self._check_removable = remember, check_removable
        self._whole: dict[ShardName, Header] = {}
        self._damaged: dict[ShardName, Header | None] = {}
        self.lone_ledgers: set[ShardName] = set()  # their shards are lost, or on their way
        self.results_files: list[str] = []
        self._next_number = 0

    def new_name(self, is_held: bool) -> ShardName:
        self._next_number += 1
        return ShardName.new(self._format.layout, self._next_number - 1, is_held)

    def refresh(self) -> None:
        """A listing is no snapshot: it can miss both a version and its successor, which the next one then shows."""
        unexplained, _ = self._read_listing()
        is_settled = False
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
        self.results_files = []
        for name, size in self._store.list():
            if RESULTS_NAME.fullmatch(name):
                self.results_files.append(name)
            elif PART_NAME.fullmatch(name):
                raise other_layout(self._store, "files", self._format.layout)
            elif shard := ShardName.of(name):
                if shard.layout != self._format.layout:
                    raise other_layout(self._store, shard.layout, self._format.layout)
                self._next_number = max(self._next_number, shard.number + 1)
                if name == shard.file or shard.is_empty:
                    sizes[shard] = size
                else:
                    ledgers.add(shard)
        self.lone_ledgers = ledgers - sizes.keys()
        gone = (self._whole.keys() | self._damaged.keys()) - sizes.keys()
        for shard in gone:
            self._forget(shard)
        new = sorted(sizes.keys() - self._whole.keys() - self._damaged.keys())
        unexplained = set()
        for shard, ledger in self._ledgers(new):
            if ledger:
                self._read_ledger(shard, ledger, sizes[shard])
            else:
                unexplained.add(shard)
        return unexplained, bool(gone)

    def _ledgers(self, shards: list[ShardName]) -> Iterator[tuple[ShardName, BinaryIO | None]]:
        def opened(stack: ExitStack, shard: ShardName) -> BinaryIO | None:
            with suppress(FileNotFoundError):
                return stack.enter_context(self._store.open(shard.ledger))
            return None

        for start in range(0, len(shards), _DOWNLOADS):
            some = shards[start : start + _DOWNLOADS]
            with ExitStack() as stack, ThreadPoolExecutor(_DOWNLOADS, "ledger") as threads:
                yield from zip(some, threads.map(opened, [stack] * len(some), some), strict=True)

    def _read_ledger(self, shard: ShardName, ledger: BinaryIO, size: int) -> None:
        self._check_removable(shard.file)
        try:
            header = read_header(ledger, self._store.where(shard.ledger))
            if size != header.bytes and not shard.is_empty:
                self._damaged[shard] = header
                return
            for digest, record in read_entries(ledger, header):
                self._remember(shard, digest, record)
        except DamagedLedger:
            self._forget(shard)
            self._damaged[shard] = None
        else:
            self._whole[shard] = header
            self._index.add_shard(shard)

    def _forget(self, shard: ShardName) -> None:
        self._whole.pop(shard, None)
        self._damaged.pop(shard, None)
        self._index.forget_shard(shard)

    def _delete(self, shard: ShardName) -> None:
        self._check_removable(shard.file)
        self._store.delete(shard.file)
        self._store.delete(shard.ledger)
        self._forget(shard)

    def remove_damaged(self) -> None:
        for shard, header in list(self._damaged.items()):
            where = self._store.where(shard.file)
            with suppress(FileNotFoundError), self._store.open(shard.file) as file:
                if header and file.seek(0, os.SEEK_END) < header.bytes and not self._format.has_end(file):
                    log.warning("%s was cut short. It is removed, and its rows are made again.", where)
                else:
                    kept = self._keep(shard, file)
                    log.warning("%s is not what its records say. It is kept as %s.", where, kept)
            self._delete(shard)

    def _keep(self, shard: ShardName, file: BinaryIO) -> str:
        """It may be the user's work. A shard's name is used once, so no other file is ever kept under this one."""
        copy, name = self._spool.new_path(), f"{shard.file}.kept-1"
        file.seek(0)
        with copy.open("wb") as target:
            shutil.copyfileobj(file, target)
        self._spool.put(name, copy)
        return name

    @contextmanager
    def opened(self, shard: ShardName) -> Iterator[BinaryIO]:
        """Checked by content, so that an edit of the same size is neither copied nor deleted."""
        with ExitStack() as stack:
            try:
                file = stack.enter_context(self._store.open(shard.file))
            except FileNotFoundError:
                raise Gone from None
            if sha256_of(file) == self._whole[shard].sha256:
                yield file
                return
            kept = self._keep(shard, file)
        self._delete(shard)
        raise JaxAudioError(
            f"{self._store.where(shard.file)} has changed since it was made, so it is kept as {kept}. "
            "Run the same command again to make its rows anew."
        )

    def tidy(self, families: list[str]) -> None:
        """Leave each one version, without its stale rows. Other jobs may add more, so refresh and look again."""
        versions = defaultdict(list)
        for shard in self._whole:
            versions[shard.family].append(shard)
        for family in families:
            # Every job ranks them alike, so no two delete each other's choice.
            best, *others = sorted(versions[family], key=lambda shard: (self._whole[shard].rows, shard))
            with suppress(Gone):
                rows = sum(1 for _ in self._index.staying(best))
                if rows < self._whole[best].rows:
                    self._write_version(best, rows)
                    others.append(best)
                for shard in others:
                    self._delete(shard)

    def _write_version(self, old: ShardName, rows: int) -> None:
        shard, entries = self._spool.new_path(), self._spool.new_path()
        with self.opened(old) as file:
            self._format.copy(file, shard, lambda id: self._index.stays(old, id))
        with entries.open("w", encoding="utf-8") as lines:
            lines.writelines(entry_line(*entry) for entry in self._index.staying(old))
        self._spool.put_shard(old.next_version(rows), shard, entries, rows)
        shard.unlink(missing_ok=True)

    def remove_lone_ledgers(self, shards: set[ShardName], writer: str) -> None:
        """Only the job that wrote one knows that its shard is not on its way."""
        for shard, ledger in self._ledgers(sorted(shards)):
            with suppress(DamagedLedger):
                if ledger and read_header(ledger, self._store.where(shard.ledger)).writer == writer:
                    ledger.close()  # Windows deletes no open file
                    self._store.delete(shard.ledger)

    def remove_empty_versions(self) -> None:
        """For a job that has the folder to itself, once it is tidy."""
        for shard in [shard for shard in self._whole if shard.is_empty]:
            self._delete(shard)
