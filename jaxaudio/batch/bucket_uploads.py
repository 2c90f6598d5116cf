"""Recording and uploading finished rows, on threads of their own.

As on a disk, what has a row's name goes first, then the record is stored, and then the row's objects. The record counts
only if they are all there. So after a kill at any moment, no object is unrecorded or wrongly trusted.
"""

import hashlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from jaxaudio.batch.bucket_journal import BucketJournal
from jaxaudio.batch.records import Record, as_line
from jaxaudio.batch.storage import CONNECTIONS, BucketStore, CannotWrite

log = logging.getLogger(__name__)
MOST_BYTES = 64 << 20  # that wait to be uploaded; past it, the job waits for the network
_ROW_BYTES = 32 << 10  # what a row counts for besides its audio, so that tiny rows are bounded too
_MOST_CLASHES = 4
_GATHER_SECONDS = 0.2  # between parts of the journal


@dataclass
class Upload:
    record: Record
    files: Mapping[str, bytes]  # speech under "", or a song's files by name
    earlier: Record  # of the same path, or empty
    is_taken: bool
    size: int = field(init=False)
    clashes: int = 0

    def __post_init__(self) -> None:
        self.size = _ROW_BYTES + sum(map(len, self.files.values()))
        if "" not in self.files:  # a kill can leave part of a song, which these show to be ours
            digests = {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}
            self.record["file_digests"] = digests


def _joined(path: str, name: str) -> str:
    return f"{path}/{name}" if name else path


def _vouches_for(record: Record, digests: Mapping[str, str]) -> bool:
    if "" in digests:
        return digests[""] == record.get("sha256")
    is_part = digests.items() <= record.get("file_digests", {}).items()
    return is_part or hashlib.sha256(ascii(sorted(digests.items())).encode()).hexdigest() == record.get("sha256")


class Uploader:
    def __init__(self, store: BucketStore, journal: BucketJournal) -> None:
        self._store, self._journal = store, journal
        self._pool = ThreadPoolExecutor(CONNECTIONS // 2, "upload")
        self._recorder = ThreadPoolExecutor(1, "journal")
        self._changed = threading.Condition()
        self._unrecorded: list[Upload | str] = []
        self._bytes = self._tasks = 0
        self._failure: BaseException | None = None
        self._recorded_at = 0.0

    def add(self, items: Iterable[Upload | str]) -> None:
        """Rows, or the records of rows that failed. Raises what has gone wrong since the last call."""
        with self._changed:
            for item in items:
                self._changed.wait_for(lambda: self._bytes < MOST_BYTES or self._failure)
                self._bytes += item.size if isinstance(item, Upload) else _ROW_BYTES
                self._enqueue(item)
            self._raise_failure()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._tasks or self._failure)
            self._raise_failure()

    def close(self) -> None:
        """If the job is stopping, its finished rows are still stored, unless that means waiting for the server."""
        try:
            with self._changed:
                if self._tasks:
                    self._store.abandon()
                self._changed.wait_for(lambda: not self._tasks or self._failure)
        finally:
            for threads in (self._recorder, self._pool):
                threads.shutdown(wait=False, cancel_futures=True)
        self._recorder.shutdown()
        self._pool.shutdown()

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            self._start(self._pool, self._store.delete, name)

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _enqueue(self, item: Upload | str) -> None:
        with self._changed:
            self._unrecorded.append(item)
            if len(self._unrecorded) == 1:
                self._start(self._recorder, self._record)

    def _start(self, threads: ThreadPoolExecutor, task: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            failure = None
            try:
                if not self._failure:
                    task(*arguments)
            except BaseException as error:
                failure = error
            with self._changed:
                self._tasks, self._failure = self._tasks - 1, self._failure or failure
                self._changed.notify_all()

        with self._changed:
            self._raise_failure()
            self._tasks += 1
            threads.submit(run)

    def _release(self, size: int) -> None:
        with self._changed:
            self._bytes -= size

    def _record(self) -> None:
        time.sleep(max(0.0, self._recorded_at + _GATHER_SECONDS - time.monotonic()))
        with self._changed:
            items, self._unrecorded = self._unrecorded, []
        self._recorded_at = time.monotonic()
        uploads = [item for item in items if isinstance(item, Upload)]
        list(self._pool.map(self._make_room, (upload for upload in uploads if upload.is_taken)))
        merged = self._journal.add(as_line(item.record) if isinstance(item, Upload) else item for item in items)
        self._release(_ROW_BYTES * (len(items) - len(uploads)))
        for upload in uploads:
            self._start(self._pool, self._upload, upload)
        self.delete(merged)

    def _upload(self, upload: Upload) -> None:
        try:
            for name, content in upload.files.items():
                self._store.put(_joined(upload.record["path"], name), content, replace=False)
        except FileExistsError:  # it has appeared since the bucket was listed
            upload.is_taken, upload.clashes = True, upload.clashes + 1
            if upload.clashes == _MOST_CLASHES:
                place = self._store.where(upload.record["path"])
                raise CannotWrite(f"Something else keeps writing {place}. Stop it, and run again.") from None
            self._enqueue(upload)
        else:
            self._release(upload.size)

    def _names_at(self, path: str, is_song: bool) -> list[str]:
        if is_song:
            return [found.name.rpartition("/")[2] for found in self._store.list(path)]
        return [""] if self._store.exists(path) else []

    def _make_room(self, upload: Upload) -> None:
        path, is_song = upload.record["path"], "" not in upload.files
        digests = {name: self._store.sha256(_joined(path, name)) for name in self._names_at(path, is_song)}
        if digests and not (_vouches_for(upload.earlier, digests) or _vouches_for(upload.record, digests)):
            names = (f"{path}.kept-{number}" for number in itertools.count(1))
            kept = upload.record["kept"] = next(name for name in names if not self._names_at(name, is_song))
            for name in digests:
                self._store.copy(_joined(path, name), _joined(kept, name))
            reason = "has changed since it was made" if upload.earlier else "is not in this folder's records"
            log.warning("%s %s, so it is kept as %s.", self._store.where(path), reason, kept.rpartition("/")[2])
        for name in digests:
            self._store.delete(_joined(path, name))
