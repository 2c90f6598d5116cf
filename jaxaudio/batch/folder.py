"""The output folder and its results file.

While a job runs, that file is a journal. A row's record is appended before its file is moved into place, and counts
only if the file is there at the recorded size. So after a kill at any moment, no file is unrecorded or wrongly trusted.
"""

import errno
import fcntl
import functools
import json
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from jaxaudio.batch.ledger import Ledger
from jaxaudio.batch.outputs import Outcome, cannot_write, size_of_folder
from jaxaudio.batch.rows import FILE_FIELDS, Row
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.yue2.saved import holds_song

VERSION = 1
_MOVERS = 4  # threads; on shared storage, each rename is a round trip
_OPENING = '{"version": '
_RESULTS_NAME = re.compile(r"\.?results(-\d+-of-\d+)?(\.earlier)?\.jsonl", re.IGNORECASE)
_FAULTS_OF_A_NAME = {errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY, errno.ENAMETOOLONG, errno.EINVAL}


def _record(id: str, line: int, status: str, **facts: Any) -> str:
    blank = {"path": None, "seconds": None, "seed": None, "truncated": False, "error": None}
    return json.dumps({"version": VERSION, "id": id, "line": line, "status": status, **blank, **facts}) + "\n"


def failure_record(id: str, line: int, error: str, seed: int | None = None) -> str:
    return _record(id[:1000], line, "error", error=error, seed=seed)


def _read_records(path: Path, start: int = 0) -> Iterator[tuple[dict[str, Any], str]]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        file.seek(start)
        for text in file:
            try:
                record = json.loads(text)
            except ValueError:
                if _OPENING.startswith(text.strip("\0\n")[: len(_OPENING)]) or text[0] == "\0":
                    continue  # cut short by a kill, a power cut or a full disk
                record = None
            if not isinstance(record, dict) or not {"version", "line", "status", "path"} <= record.keys():
                raise JaxAudioError(f"{path} is not a results file of jaxaudio. Move it, or use another folder.")
            if record["version"] != VERSION:
                raise JaxAudioError(f"{path} has format version {record['version']}, not {VERSION}. Upgrade jaxaudio.")
            yield record, text.rstrip("\n") + "\n"


class OutputFolder:
    def __init__(self, root: Path, shard: tuple[int, int] | None, ledger: Ledger, is_noise: bool) -> None:
        self.root, self._ledger, self._is_noise = root, ledger, is_noise
        name = "results-{}-of-{}".format(*shard) if shard else "results"
        self.results = root / f"{name}.jsonl"
        self.staging = root / f".{name}.partial"
        self._earlier = root / f".{name}.earlier.jsonl"
        self._is_inside = functools.lru_cache(1024)(self._resolves_inside)
        self._movers = ThreadPoolExecutor(_MOVERS, "move")

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder for one run. If the run succeeds, the journal gives way to one record for each row."""
        with ExitStack() as stack:
            with self._writing():
                self.root.mkdir(parents=True, exist_ok=True)
                self._journal = stack.enter_context(self.results.open("a+b", buffering=0))
                self._lock()
                self._read_earlier_runs()
                self._end_torn_line()
                shutil.rmtree(self.staging, ignore_errors=True)
                self.staging.mkdir(exist_ok=True)
                start = self._journal.seek(0, os.SEEK_END)
            stack.callback(shutil.rmtree, self.staging, ignore_errors=True)
            stack.enter_context(self._movers)
            yield
            with self._writing():
                self._tidy(start)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self.root, error) from error

    def _lock(self) -> None:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise JaxAudioError(f"Another job is writing {self.results}. Wait for it, or use --shard.") from None

    def _read_earlier_runs(self) -> None:
        """Every shard's records count, so that a job can go on with another number of shards."""
        with os.scandir(self.root) as entries:
            paths = [Path(entry) for entry in entries if _RESULTS_NAME.fullmatch(entry.name)]
        ours = (self._earlier, self.results)
        for path in sorted(paths, key=lambda path: (path in ours, path.name)):
            with suppress(FileNotFoundError):  # another shard has just removed it
                for record, text in _read_records(path):
                    if record["status"] == "ok":
                        self._ledger.remember(record["path"], record.get("revision", 0), text, path in ours)

    def _end_torn_line(self) -> None:
        size = self._journal.seek(0, os.SEEK_END)
        if size and os.pread(self._journal.fileno(), 1, size - 1) != b"\n":
            self.append(["\n"])

    def _resolves_inside(self, subfolder: str) -> bool:
        return Path(os.path.realpath(self.root / subfolder)).is_relative_to(os.path.realpath(self.root))

    def is_made(self, row: Row) -> bool:
        """If an earlier run made `row`, its record is kept. If not, the row learns what it will replace."""
        target = f"{self.root}/{row.path}"
        if _RESULTS_NAME.fullmatch(row.path.partition("/")[0]):
            raise JaxAudioError(f"The id {row.id} is the name of a results file. Choose another.")
        if "/" in row.path and not self._is_inside(row.path.rpartition("/")[0]):
            raise JaxAudioError(f"The id {row.id} leads out of the output folder through a link. Choose another.")
        record = self._ledger.earlier_record(row.path)
        earlier = json.loads(record) if record else {}
        row.revision = earlier.get("revision", 0) + 1
        try:
            found = os.stat(target)
        except OSError:
            return False
        is_folder, size = stat.S_ISDIR(found.st_mode), earlier.get("bytes", 0)
        if is_folder and not earlier and not holds_song(Path(target)):
            raise JaxAudioError(f"{target} is a folder that holds no song. Move it, or choose another id.")
        inputs = [path for name in FILE_FIELDS if (path := getattr(row.request, name, None)) and os.path.isabs(path)]
        if any(os.path.exists(path) and os.path.samefile(path, target) for path in inputs):
            raise JaxAudioError(f"{target} is this row's own recording. Choose another id or output folder.")
        is_whole = size_of_folder(target) >= size if is_folder else found.st_size == size
        if is_whole and earlier.get("fingerprint") == row.fingerprint:
            self._ledger.settle([(row.line, row.path, json.dumps(earlier | {"line": row.line}) + "\n")])
            return True
        row.replaces = True
        return False

    def append(self, records: Iterable[str]) -> None:
        rest = memoryview("".join(records).encode())
        with self._writing():
            while rest:
                rest = rest[self._journal.write(rest) :]

    def commit(self, finished: list[tuple[Row, Outcome]]) -> list[str | None]:
        """Record staged results and move them into place. For each, why it could not take its name, or None."""
        with self._writing():
            for row, outcome in finished:
                if row.replaces:  # first, or a kill could leave the old file under the new record
                    self._discard(row.path, f"{outcome.staged}.old")
            self.append(self._success_record(row, outcome) for row, outcome in finished)
            size = len(finished) // _MOVERS + 1
            shares = [finished[start : start + size] for start in range(0, len(finished), size)]
            moved = self._movers.map(lambda share: [self._move(*pair) for pair in share], shares)
            return [error for errors in moved for error in errors]

    def _discard(self, path: str, name: str) -> None:
        with suppress(FileNotFoundError):
            old = (self.root / path).replace(self.staging / name)
            if old.is_dir():
                shutil.rmtree(old, ignore_errors=True)
            else:
                old.unlink()

    def _success_record(self, row: Row, outcome: Outcome) -> str:
        facts = {"path": row.path, "seconds": outcome.seconds, "seed": row.request.seed, "truncated": outcome.truncated}
        identity = {"bytes": outcome.size, "fingerprint": row.fingerprint, "revision": row.revision}
        return _record(row.id, row.line, "ok", **facts, is_noise=self._is_noise, **identity)

    def _move(self, row: Row, outcome: Outcome) -> str | None:
        target = f"{self.root}/{row.path}"
        try:
            if "/" in row.path:
                os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(f"{self.staging}/{outcome.staged}", target)
        except OSError as error:
            if error.errno not in _FAULTS_OF_A_NAME:
                raise
            return f"Cannot write {target}: {error.strerror}. Choose another id."
        return None

    def _tidy(self, start: int) -> None:
        records = _read_records(self.results, start)
        self._ledger.settle((record["line"], record["path"], text) for record, text in records)
        # Rows that have left the manifest are remembered, so that a run on part of it does not cost the rest.
        self._rewrite(self._earlier, self._ledger.leftovers())
        if not self._earlier.stat().st_size:
            self._earlier.unlink()
        self._rewrite(self.results, self._ledger.results())

    def _rewrite(self, path: Path, records: Iterable[str]) -> None:
        temporary = self.staging / "records"
        with temporary.open("w", encoding="utf-8") as file:
            file.writelines(records)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
