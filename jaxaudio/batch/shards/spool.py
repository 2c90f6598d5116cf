"""Shards are written on a local disk, and stored in the background once they are whole."""

import hashlib
import itertools
import os
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxaudio.batch.records import Record
from jaxaudio.batch.shards.formats import Format, Sample
from jaxaudio.batch.shards.ledger import Header, ShardName, entry_line, sha256_of
from jaxaudio.batch.storage import BucketStore, Store, cannot_write

DEFAULT_ROWS, DEFAULT_BYTES = 1000, 512 << 20
UPLOADS = 2  # at a time, so the disk holds these and the shard that is being filled
_SPOOLED = re.compile(r"spooled-\d+")


class Spool:
    """`writer` names the job, which must hold its lock."""

    def __init__(self, store: Store, writer: str) -> None:
        self._store, self._writer = store, writer
        self._numbers = itertools.count()
        self._threads = ThreadPoolExecutor(UPLOADS, "upload")
        self._uploads: deque[Future[None]] = deque()
        self._folder = store.folder / f".{writer}.partial" if store.folder else Path(tempfile.gettempdir())

    @contextmanager
    def faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self._folder.parent, error) from error

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Each run clears what a killed one left."""
        with self.faults():
            if self._store.folder:
                _clear(self._folder)
                self._folder.mkdir(exist_ok=True)
            else:
                place = ascii([os.environ.get("AWS_ENDPOINT_URL"), self._store.where(self._writer)])
                prefix = f"jaxaudio-{hashlib.sha256(place.encode()).hexdigest()[:32]}-"
                for folder in self._folder.glob(f"{prefix}*"):
                    _clear(folder)
                self._folder = Path(tempfile.mkdtemp(prefix=prefix))
        try:
            yield
        finally:
            if isinstance(self._store, BucketStore) and self._uploads:
                self._store.abandon()
            self._threads.shutdown(cancel_futures=True)
            _clear(self._folder)

    def new_path(self) -> Path:
        return self._folder / f"spooled-{next(self._numbers)}"

    def put(self, name: str, path: Path) -> None:
        """Uses up the file. On a disk it is renamed, which copies nothing and leaves nothing after a kill."""
        if self._store.folder:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
            path.replace(self._store.folder / name)
        else:
            self._store.put(name, path)
            path.unlink()

    def put_shard(self, name: ShardName, shard: Path, entries: Path, rows: int) -> None:
        with shard.open("rb") as file:
            header = Header(self._writer, rows, shard.stat().st_size, sha256_of(file))
        ledger = self.new_path()
        with ledger.open("wb") as target, entries.open("rb") as source:
            target.write(header.line().encode())
            shutil.copyfileobj(source, target)
        entries.unlink()
        self.put(name.ledger, ledger)
        if not name.is_empty:
            self.put(name.file, shard)

    def upload(self, name: ShardName, shard: Path, entries: Path, rows: int) -> None:
        """Waits only if the store has fallen behind."""
        self.wait(UPLOADS - 1)
        self._uploads.append(self._threads.submit(self.put_shard, name, shard, entries, rows))

    def wait(self, unfinished: int = 0) -> None:
        """Until no more than so many uploads are unfinished. Raises the fault of any that failed."""
        while self._uploads and (len(self._uploads) > unfinished or self._uploads[0].done()):
            self._uploads[0].result()
            self._uploads.popleft()


def _clear(folder: Path) -> None:
    with suppress(OSError):
        for path in folder.iterdir():
            if _SPOOLED.fullmatch(path.name):
                path.unlink()
        folder.rmdir()


class _Draft:
    def __init__(self, spool: Spool, format: Format) -> None:
        self.shard, self.entries = spool.new_path(), spool.new_path()
        self.writer, self.lines = format.writer(self.shard), self.entries.open("w", 1 << 18, "utf-8")
        self.rows = self.bytes = 0

    def close(self) -> None:
        with self.lines:
            self.writer.close()


class Packer:
    """Fills one shard after another, and gives each the name that `new_name` returns."""

    def __init__(self, spool: Spool, format: Format, rows: int | None, new_name: Callable[[], ShardName]) -> None:
        self._spool, self._format, self._new_name = spool, format, new_name
        self._most_rows = rows or DEFAULT_ROWS
        self._most_bytes = float("inf") if rows else DEFAULT_BYTES
        self._draft: _Draft | None = None
        self._is_torn = False

    def add(self, record: Record, columns_digest: str, sample: Sample | None) -> None:
        """A rejected row has no sample. Its record goes into the ledger, so that a killed job remembers it."""
        self._is_torn = True
        draft = self._draft = self._draft or _Draft(self._spool, self._format)
        draft.lines.write(entry_line(columns_digest, record))
        if sample:
            draft.writer.add(sample)
            draft.rows += 1
            draft.bytes += len(sample.audio)
        self._is_torn = False
        if draft.rows == self._most_rows or draft.bytes >= self._most_bytes:
            self.flush()

    def flush(self) -> None:
        """A shard in which Ctrl-C or a fault left half a row is dropped."""
        draft, self._draft = self._draft, None
        if draft:
            draft.close()
            if draft.rows and not self._is_torn:
                self._spool.upload(self._new_name(), draft.shard, draft.entries, draft.rows)

    def close(self) -> None:
        """Drop what has not been flushed."""
        self._is_torn = True
        with suppress(OSError):
            self.flush()
