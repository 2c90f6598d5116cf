"""The files layout on a disk, with its results file.

While a job runs, that file is a journal. A row's record is appended before its file is moved into place, and counts
only if the file is there at the recorded size. So after a kill at any moment, no file is unrecorded or wrongly trusted.
"""

import errno
import functools
import itertools
import logging
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from jaxaudio.batch.files_layout import FilesLayout
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Outcome, size_of_folder
from jaxaudio.batch.ownership import clear_staging, is_cut_short, is_untouched, move_aside, remove
from jaxaudio.batch.quality import TakeRules
from jaxaudio.batch.records import RESULTS_NAME, as_line, read_records, results_stem
from jaxaudio.batch.row_index import RowIndex
from jaxaudio.batch.storage import LocalStore, cannot_write
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import locked, resolved
from jaxaudio.models.yue2.song import LOCK, holds_song

log = logging.getLogger(__name__)
_MOVERS = 4  # threads; on shared storage, each rename is a round trip
_FAULTS_OF_A_NAME = {errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY, errno.ENAMETOOLONG, errno.EINVAL}


def _sample_rate(path: str) -> int | None:
    """For a record from before they had one."""
    import soundfile

    with suppress(soundfile.SoundFileError):
        return soundfile.info(f"{path}/audio.flac" if os.path.isdir(path) else path).samplerate
    return None


class OutputFolder(FilesLayout):
    def __init__(
        self,
        root: Path,
        shard: tuple[int, int] | None,
        row_index: RowIndex,
        is_noise: bool,
        rules: TakeRules | None = None,
    ) -> None:
        name = results_stem(shard)
        super().__init__(LocalStore(root, name), shard, row_index, is_noise, rules)
        self.root = root
        self.results = root / f"{name}.jsonl"
        self.staging = root / f".{name}.partial"
        self._earlier = root / f".{name}.earlier.jsonl"
        self._lock = root / f".{name}.lock"
        self._is_inside = functools.lru_cache(1024)(self._resolves_inside)
        self._movers = ThreadPoolExecutor(_MOVERS, "move")

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder for one run. If the run succeeds, the journal gives way to one record for each row."""
        with ExitStack() as stack:
            with self._writing():
                self.root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(self._lock, self._busy))
                for path in (self.results, self._earlier):
                    self._check_is_no_input(path, "Move it, or choose another output folder.")
                self._read_earlier_runs()
                self._journal = stack.enter_context(self.results.open("a+b", buffering=0))
                self._end_torn_line()
                clear_staging(self.staging)
                self.staging.mkdir(exist_ok=True)
                start = self._journal.seek(0, os.SEEK_END)
            stack.callback(clear_staging, self.staging)
            stack.enter_context(self._movers)
            yield
            with self._writing():
                self._journal.close()  # Windows replaces no open file
                self._tidy(start)
            clear_staging(self.staging)  # which tells the other shards that this one has ended
            self._write_metadata()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self.root, error) from error

    def _read_earlier_runs(self) -> None:
        """Every shard's records count, so that a job can go on with another number of shards."""
        with os.scandir(self.root) as entries:
            names = [entry.name for entry in entries if entry.name.lower().endswith(".jsonl")]
        self._check_layout(names)
        paths = [self.root / name for name in names if RESULTS_NAME.fullmatch(name)]
        ours = (self._earlier, self.results)
        for path in sorted(paths, key=lambda path: (path in ours, path.name)):
            with suppress(FileNotFoundError):  # another shard has just removed it
                self._remember(read_records(path), path in ours)

    def _end_torn_line(self) -> None:
        if self._journal.seek(0, os.SEEK_END):
            self._journal.seek(-1, os.SEEK_END)
            if self._journal.read(1) != b"\n":
                self.append(["\n"])

    def _resolves_inside(self, subfolder: str) -> bool:
        return resolved(self.root / subfolder).is_relative_to(resolved(self.root))

    def is_made(self, row: Row) -> bool:
        """If an earlier run made `row`, its record is kept. If not, the row learns whether its name is taken."""
        target = f"{self.root}/{row.path}"
        self._check_name(row)
        if "/" in row.path and not self._is_inside(row.path.rpartition("/")[0]):
            raise JaxAudioError(f"The id {row.id} leads out of the output folder through a link. Choose another.")
        earlier = self._earlier_record(row)
        row.revision = earlier.get("revision", 0) + 1
        row.replaces = os.path.lexists(target)
        if not row.replaces or not self._stands(earlier, row):
            return False
        try:
            found, size = os.stat(target), earlier.get("bytes", 0)
            is_whole = size_of_folder(target) >= size if stat.S_ISDIR(found.st_mode) else found.st_size == size
        except OSError:
            return False
        if is_whole:
            self._settle(earlier if "sample_rate" in earlier else earlier | {"sample_rate": _sample_rate(target)}, row)
        return is_whole

    def check_replaceable(self, row: Row) -> None:
        """Refuse a row if what has its name must stay where it is. All of the job's inputs must be known by now."""
        target, remedy = self.root / row.path, "Choose another id or output folder."
        self._check_is_no_input(target, remedy)
        if not os.path.isdir(target):
            return
        try:
            entries = list(target.iterdir())
        except OSError as error:
            raise JaxAudioError(f"Cannot read {target}: {error.strerror}. {remedy}") from error
        if not (self._earlier_record(row) or holds_song(target)):
            raise JaxAudioError(f"{target} is a folder that holds no song. Move it, or choose another id.")
        for entry in entries:
            self._check_is_no_input(entry, remedy)
            if os.path.isdir(entry):  # it may hold other rows' songs
                raise JaxAudioError(f"{target} holds the folder {entry.name}. Move that, or choose another id.")

    def append(self, records: Iterable[str]) -> None:
        rest = memoryview("".join(records).encode())
        with self._writing():
            while rest:
                rest = rest[self._journal.write(rest) :]

    def commit(self, finished: list[tuple[Row, Outcome]]) -> list[str | None]:
        """Record staged results and move them into place. For each, why it could not take its name, or None."""
        with self._writing():
            # First, or a kill could leave the old file under the new record. Files can appear while a job runs.
            taken = self._on_movers(lambda row, _: os.path.lexists(f"{self.root}/{row.path}"), finished)
            errors: dict[int, str | None] = {}
            for row, outcome in itertools.compress(finished, taken):
                try:
                    self._make_room(row, outcome)
                except JaxAudioError as error:
                    errors[row.line] = str(error)
            ready = [(row, outcome) for row, outcome in finished if row.line not in errors]
            self.append(as_line(self._record(row, outcome)) for row, outcome in ready)
            errors.update(zip((row.line for row, _ in ready), self._on_movers(self._move, ready), strict=True))
            return [errors[row.line] for row, _ in finished]

    def _on_movers(self, action: Callable[[Row, Outcome], Any], finished: list[tuple[Row, Outcome]]) -> list[Any]:
        size = len(finished) // _MOVERS + 1
        shares = [finished[start : start + size] for start in range(0, len(finished), size)]
        done = self._movers.map(lambda share: [action(*pair) for pair in share], shares)
        return list(itertools.chain.from_iterable(done))

    def _make_room(self, row: Row, outcome: Outcome) -> None:
        self.check_replaceable(row)
        target, earlier = self.root / row.path, self._earlier_record(row)
        with suppress(FileNotFoundError), ExitStack() as lock:
            if is_folder := target.is_dir():
                lock.enter_context(locked(target / LOCK, f"Another run is writing {target}. Run again when it ends."))
            is_ours = is_untouched(target, earlier)
            if os.name == "nt":  # it moves no folder that has an open file, be that our lock or another run's
                lock.close()
            if is_ours:
                old = target.replace(self.staging / f"{outcome.staged}.old")  # a kill must not leave half a folder
                lock.close()
                remove(old)
            elif is_cut_short(target, earlier):
                target.unlink()
                log.warning("%s was cut short, and has been made again.", target)
            else:
                kept = move_aside(target)
                lock.close()
                if is_folder and not kept.is_symlink():
                    (kept / LOCK).unlink(missing_ok=True)  # it moved with the folder
                row.kept = kept.relative_to(self.root).as_posix()
                reason = "has changed since it was made" if earlier else "is not in this folder's records"
                log.warning("%s %s, so it is kept as %s.", target, reason, kept.name)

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
        records = read_records(self.results, start)
        self._row_index.settle((record["line"], record["path"], text) for record, text in records)
        # Rows that have left the manifest are remembered, so that a run on part of it does not cost the rest.
        self._rewrite(self._earlier, self._row_index.leftovers())
        if not self._earlier.stat().st_size:
            self._earlier.unlink()
        self._rewrite(self.results, self._row_index.results())

    def _rewrite(self, path: Path, records: Iterable[str]) -> None:
        temporary = self.staging / "records"
        with temporary.open("w", encoding="utf-8") as file:
            file.writelines(records)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
