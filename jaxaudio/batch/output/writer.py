"""The one way in which rows reach a store: first their records, then their objects, on a thread of its own.

A record counts only if its objects are there at the recorded size. So after a kill at any moment, no object is
unrecorded or wrongly trusted.
"""

import errno
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from jaxaudio.batch.output.records import RESULTS_NAME, Record
from jaxaudio.batch.store import Store

if TYPE_CHECKING:
    from jaxaudio.batch.input.rows import Row

T = TypeVar("T")
R = TypeVar("R")
MOST_BYTES = 128 << 20  # that wait or are being stored; past it, the job waits for the store
GATHER_SECONDS = 0.2  # between the journal parts in a bucket
REQUESTS = 16  # to a bucket at a time
ROW_BYTES = 32 << 10  # what a row counts for besides its audio, so that tiny rows are bounded too
_SLOW_SECONDS = 0.001  # for one call; on shared storage, each rename is a round trip
_BACKGROUND_COMMITS = 2  # so the disk holds these shards and the one that is being filled
_FAULTS_OF_A_NAME = {errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY, errno.ENAMETOOLONG, errno.EINVAL}


@dataclass(slots=True)
class Result:
    """A row that has ended. A layout may change its record while it stores the audio."""

    record: Record
    row: "Row | None" = None
    content: Mapping[str, Path | bytes] = field(default_factory=dict)  # new audio under "", or a song's files by name
    earlier: Record = field(default_factory=dict)  # of what the audio replaces
    line: str = ""  # the record as JSON, once it is final
    digest: str = ""  # of the columns that a shard holds for it
    is_counted: bool = False  # in the summary
    size: int = 0  # of its content


class Commit(NamedTuple):
    log: str  # the results file, which the lines are added to, or a shard's ledger, which they make up
    lines: Iterable[str]
    objects: Mapping[str, Path | bytes]
    replace: bool = False  # as in `Store.put`


class Writer:
    """Calls `write` with all the results that have gathered since its last call."""

    def __init__(self, store: Store, write: Callable[[list[Result]], None]) -> None:
        self._store, self._write = store, write
        self._thread = ThreadPoolExecutor(1, "writer")
        self._requests = ThreadPoolExecutor(REQUESTS, "request")
        self._background = ThreadPoolExecutor(_BACKGROUND_COMMITS, "commit")
        self._commits: deque[Future[None]] = deque()
        self._changed = threading.Condition()
        self._waiting: list[Result] = []
        self._written: list[Result] = []
        self._bytes = 0
        self._failure: BaseException | None = None
        self._next_write = 0.0

    def submit(self, results: list[Result]) -> None:
        """Blocks only when the store has fallen behind."""
        size = _size(results)
        with self._changed:
            self._wait_for(lambda: self._bytes < MOST_BYTES)
            if results and not self._waiting:
                self._thread.submit(self._write_waiting)
            self._waiting += results
            self._bytes += size

    def written(self) -> list[Result]:
        """The results that have been written since the last call."""
        with self._changed:
            written, self._written = self._written, []
        return written

    def drain(self) -> None:
        """Wait until all results are written. The writer's thread then rests, so the caller may write too."""
        with self._changed:
            self._wait_for(lambda: not self._bytes)

    def close(self) -> None:
        for threads in (self._thread, self._background, self._requests):
            threads.shutdown(cancel_futures=threads is not self._background)  # a commit closes its shard

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._failure or condition())
        if self._failure:
            raise self._failure

    def _write_waiting(self) -> None:
        if not self._store.folder:
            time.sleep(max(0.0, self._next_write - time.monotonic()))
            self._next_write = time.monotonic() + GATHER_SECONDS
        with self._changed:
            results, self._waiting = self._waiting, []
        size, failure = _size(results), self._failure
        try:
            if not failure:
                self.wait_for_commits(_BACKGROUND_COMMITS)
                self._write(results)
        except BaseException as error:
            failure = error
        with self._changed:
            self._written += [] if failure else results
            self._bytes, self._failure = self._bytes - size, failure
            self._changed.notify_all()

    def each(self, call: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Call the store for each item. Threads would only slow a local disk, so they start when calls are slow."""
        answers: list[R] = []
        started = time.perf_counter()
        for item in items if self._store.folder else ():
            answers.append(call(item))
            if time.perf_counter() - started > _SLOW_SECONDS * (len(answers) + 8):
                break
        return answers + list(self._requests.map(call, items[len(answers) :]))

    def commit(self, commit: Commit) -> dict[str, OSError]:
        """Store the log, then the objects. Returns the errors of the objects that could not take their names."""

        def put(name: str) -> OSError | None:
            try:
                self._store.put(name, commit.objects[name], commit.replace)
            except OSError as error:
                if not isinstance(error, FileExistsError) and error.errno not in _FAULTS_OF_A_NAME:
                    raise
                return error
            return None

        if RESULTS_NAME.fullmatch(commit.log):
            self._store.append(commit.log, commit.lines)
        else:
            self._store.put(commit.log, self.staged(commit.lines), commit.replace)
        names = list(commit.objects)
        return {name: error for name, error in zip(names, self.each(put, names), strict=True) if error}

    def start_commit(self, prepare: Callable[[], Commit]) -> None:
        """Prepare and commit in the background. Any object's error is then a fault of the job."""

        def run() -> None:
            for error in self.commit(prepare()).values():
                raise error

        self.wait_for_commits(_BACKGROUND_COMMITS - 1)
        self._commits.append(self._background.submit(run))

    def wait_for_commits(self, unfinished: int = 0) -> None:
        while self._commits and (len(self._commits) > unfinished or self._commits[0].done()):
            self._commits[0].result()
            self._commits.popleft()

    def staged(self, lines: Iterable[str]) -> Path:
        """A new file in the staging folder, for `Store.put`."""
        with (path := self._store.new_path()).open("w", 1 << 18, "utf-8", "replace", newline="") as file:
            file.writelines(lines)
        return path


def _size(results: list[Result]) -> int:
    return sum(ROW_BYTES + result.size for result in results)
