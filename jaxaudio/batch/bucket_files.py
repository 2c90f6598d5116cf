"""The files layout in a bucket. It is listed once, and from then on the job asks it nothing about a row."""

import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from jaxaudio.batch.audio_folder import text_lines
from jaxaudio.batch.bucket_journal import PART_NAME, BucketJournal
from jaxaudio.batch.bucket_uploads import Upload, Uploader
from jaxaudio.batch.files_layout import FilesLayout
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.quality import TakeRules
from jaxaudio.batch.records import RESULTS_NAME, parse_records
from jaxaudio.batch.row_index import RowIndex
from jaxaudio.batch.storage import BucketStore, cannot_write
from jaxaudio.errors import JaxAudioError

_MAX_NAME_BYTES = 1024 - 32  # the limit of S3 and of Google, less room for a song's files or a kept copy
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE objects (folder TEXT, name TEXT, size INTEGER, PRIMARY KEY (folder, name)) WITHOUT ROWID;
"""


class BucketFiles(FilesLayout):
    staging = None  # workers send bytes
    _store: BucketStore

    def __init__(
        self,
        store: BucketStore,
        shard: tuple[int, int] | None,
        row_index: RowIndex,
        is_noise: bool,
        rules: TakeRules | None = None,
    ) -> None:
        super().__init__(store, shard, row_index, is_noise, rules)
        self._results, self._earlier = f"{self._stem}.jsonl", f".{self._stem}.earlier.jsonl"
        self.results = store.where(self._results)
        self._longest_path = _MAX_NAME_BYTES - len(str(store).partition("://")[2].partition("/")[2].encode())

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder for one run. If the run succeeds, the journal gives way to one record for each row."""
        with ExitStack() as stack:
            self._store.check()
            stack.enter_context(self._store.locked(self._stem, self._busy))
            for name in (self._results, self._earlier):
                self._check_is_no_input(self._store.where(name), "Move it, or choose another output folder.")
            self._listing = stack.enter_context(closing(sqlite3.connect("")))
            self._listing.executescript(_TABLES)
            with self._writing():
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxaudio-")))
                self._journal = BucketJournal(self._store, self._stem, scratch)
                old_parts = self._read_earlier_runs()
            self._uploader = stack.enter_context(closing(Uploader(self._store, self._journal)))
            yield
            with self._writing():
                self._uploader.wait()
                self._tidy(scratch / "records", old_parts)
                self._write_metadata()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # the bucket's own faults are explained already
            raise cannot_write(Path(tempfile.gettempdir()), error) from error

    def _read_earlier_runs(self) -> list[str]:
        """Every shard's records count. Returns the parts of the journal that this shard's earlier runs left."""
        found = ((*name.rpartition("/")[::2], size) for name, size in self._store.list(deep=True))
        self._listing.executemany("INSERT OR REPLACE INTO objects VALUES (?, ?, ?)", found)
        query = "SELECT name FROM objects WHERE folder = '' AND lower(name) LIKE '%.jsonl'"
        names = [name for (name,) in self._listing.execute(query)]
        self._check_layout(names)
        parts = [name for name in names if (match := PART_NAME.fullmatch(name)) and match[1] == self._stem]
        ours = {self._earlier, self._results, *parts}
        for name in sorted(names, key=lambda name: (name in ours, name)):
            if RESULTS_NAME.fullmatch(name) or PART_NAME.fullmatch(name):
                self._read_records(name, name in ours)
        return parts

    def _read_records(self, name: str, is_ours: bool) -> None:
        try:
            with self._store.open(name) as file:
                self._remember(parse_records(text_lines(file), self._store.where(name)), is_ours)
        except FileNotFoundError:  # of another shard, which is running or has just ended
            if match := PART_NAME.fullmatch(name):
                self._read_records(f"{match[1]}.jsonl", is_ours)

    def _sizes(self, row: Row) -> dict[str, int]:
        """Of what had the row's name when the job began: speech under "", or a song's files by name."""
        if row.path == row.id:
            return dict(self._listing.execute("SELECT name, size FROM objects WHERE folder = ?", [row.path]))
        query = "SELECT '', size FROM objects WHERE folder = ? AND name = ?"
        return dict(self._listing.execute(query, row.path.rpartition("/")[::2]))

    def is_made(self, row: Row) -> bool:
        """If an earlier run made `row`, its record is kept. If not, the row learns whether its name is taken."""
        self._check_name(row)
        if len(row.path.encode()) > self._longest_path or "?versionId=" in row.path or "?generation=" in row.path:
            raise JaxAudioError(f"The id {row.id:.100} cannot name an object in {self._store}. Choose a plainer one.")
        earlier, sizes = self._earlier_record(row), self._sizes(row)
        row.revision, row.replaces = earlier.get("revision", 0) + 1, bool(sizes)
        if not sizes or not self._stands(earlier, row):
            return False
        size, digests = earlier.get("bytes", 0), earlier.get("file_digests", {})
        is_whole = sizes[""] == size if "" in sizes else sum(sizes.values()) >= size and digests.keys() <= sizes.keys()
        if is_whole:
            self._settle(earlier, row, **({"file_digests": digests} if digests else {}))
        return is_whole

    def check_replaceable(self, row: Row) -> None:
        """Refuse a row if what has its name must stay where it is. All of the job's inputs must be known by now."""
        target, names = self._store.where(row.path), self._sizes(row)
        for name in names:
            self._check_is_no_input(f"{target}/{name}" if name else target, "Choose another id or output folder.")
        if row.path == row.id and not self._earlier_record(row):
            raise JaxAudioError(
                f"{target} holds objects that the records do not know. Move them, or choose another id."
            )

    def append(self, records: Iterable[str]) -> None:
        with self._writing():
            self._uploader.add(records)

    def commit(self, finished: list[tuple[Row, Outcome]]) -> list[str | None]:
        """Hand the results to the uploader. If it fails, a later call or the end of `opened` stops the job."""
        uploads = [
            Upload(self._record(row, outcome), outcome.files, self._earlier_record(row), row.replaces)
            for row, outcome in finished
        ]
        with self._writing():
            self._uploader.add(uploads)
        return [None] * len(finished)

    def _tidy(self, temporary: Path, old_parts: list[str]) -> None:
        self._row_index.settle((record["line"], record["path"], text) for record, text in self._journal.records())
        # Rows that have left the manifest are remembered. In this order, each record is somewhere at every moment.
        merged = self._journal.add(self._row_index.leftovers())
        self._put_records(self._results, self._row_index.results(), temporary)
        if next(self._row_index.leftovers(), None):
            self._put_records(self._earlier, self._row_index.leftovers(), temporary)
        else:
            merged.append(self._earlier)
        self._uploader.delete([*old_parts, *merged, *self._journal.names()])
        self._uploader.wait()

    def _put_records(self, name: str, records: Iterable[str], temporary: Path) -> None:
        with temporary.open("w", encoding="utf-8", newline="") as file:
            file.writelines(records)
        self._store.put(name, temporary)
