"""What all layouts share: the results files, and the rule for when an earlier run's row is still valid."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxaudio.batch.output.index import Index, storable
from jaxaudio.batch.output.records import LAYOUTS, RESULTS_NAME, Record, as_line, other_layout, parse_records
from jaxaudio.batch.output.writer import Result, Writer
from jaxaudio.batch.store import JOURNAL_PART, Share, Store
from jaxaudio.errors import JaxAudioError, check_choice, check_number
from jaxaudio.files import sha256_of

if TYPE_CHECKING:
    from jaxaudio.batch.input.rows import Row
    from jaxaudio.batch.quality import TakeRules

_RUNNING = re.compile(r"\.results-\d+-of-\d+\.running")  # marks a job with --shard until it has ended


@dataclass(frozen=True)
class OutputSettings:
    """Checked when it is made."""

    location: str | None  # None for a dry run
    layout: str = "files"
    rows_per_file: int | None = None
    shard: tuple[int, int] | None = None
    format: str = "wav"
    song_file: str = "audio.flac"  # the one of a song's files that a shard holds
    is_noise: bool = False
    manifest: str = ""  # its path or address
    manifest_rows: int | None = None  # about how many it has
    has_local_speech: bool = False  # workers on this machine make it, so they can leave it in any staging folder

    def __post_init__(self) -> None:
        check_choice("--layout", self.layout or "", LAYOUTS)
        check_number("--rows-per-file", self.rows_per_file, 1, whole=True)
        if self.layout == "files" and self.rows_per_file is not None:
            raise JaxAudioError("--rows-per-file is for shards. Add --layout parquet or --layout webdataset.")

    @property
    def share(self) -> Share:
        return Share(*self.shard or ())


def is_log(name: str) -> bool:
    return bool(RESULTS_NAME.fullmatch(name) or JOURNAL_PART.fullmatch(name))


class Layout(ABC):
    """`write` runs on the writer's thread, and may not use the index. All else runs on the job's thread.

    While a job runs, its results file is a journal. When it ends, that gives way to one record for each row.
    """

    def __init__(self, settings: OutputSettings, rules: "TakeRules", store: Store, index: Index) -> None:
        self.settings, self.rules, self.store, self.index = settings, rules, store, index
        self.share, self.writer = settings.share, Writer(store, self.write)
        self.results, self._earlier = f"{self.share.stem}.jsonl", f".{self.share.stem}.earlier.jsonl"
        self._results_digest = ""  # while the file is as it was read
        self._old_names: list[str] = []  # of the logs and marks that go when this job ends

    @abstractmethod
    def read(self) -> Iterable[str]:
        """List the store, and yield the names at its top."""

    @abstractmethod
    def place_of(self, record: Record) -> str | None:
        """The place under which the index keeps a record from a log, or None if resuming does not need it."""

    @abstractmethod
    def look_up(self, row: "Row") -> tuple[Record, bool]:
        """The row's earlier record, if any, and whether it is valid. This sets the row's `revision` and `replaces`."""

    @abstractmethod
    def after_reading(self, has_held_rows: bool) -> None:
        """Called once the whole manifest is read, and before any row that `replaces` something is made."""

    @abstractmethod
    def check_replaceable(self, row: "Row") -> None:
        """Refuse a row if what it replaces must stay. All of the job's inputs are known by now."""

    @abstractmethod
    def with_audio(self, source: str, rows: Iterable["Row"]) -> Iterator[tuple["Row", bytes]]:
        """Finished rows with their stored audio. `source` is what `source_of` gave for their records."""

    @abstractmethod
    def source_of(self, record: Record) -> str:
        """A name for the rows whose audio is best read together."""

    @abstractmethod
    def write(self, results: list[Result]) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """Store what `write` has kept back."""

    @abstractmethod
    def finish(self) -> None:
        """End a job whose rows have all been settled."""

    def open(self) -> None:
        for name in (self.results, self._earlier):
            self.check_is_no_input(name, "Move it, or choose another output folder.")
        listed = [name for name in self.read() if is_log(name) or _RUNNING.fullmatch(name)]
        names = list(filter(is_log, listed))
        if self.store.folder and self.results not in names:
            names.append(self.results)  # the disk may ignore case, and hold a user's file under another spelling
        self.read_logs(names)
        self._old_names = [name for name in listed if self._is_ours(name)]
        if self.share.total:
            self.store.put(mark := f".{self.share.stem}.running", b"")
            self._old_names.append(mark)

    def close(self) -> None:
        self.writer.close()

    def _is_ours(self, name: str) -> bool:
        """A job takes over the journal parts and the marks of killed jobs whose rows it covers."""
        if RESULTS_NAME.fullmatch(name):
            return name in (self.results, self._earlier)
        return self.share.covers(Share.named_in(name))

    def read_logs(self, names: Iterable[str]) -> None:
        """Every job's records count, so that a job can go on with another number of shards."""
        for name in sorted(names, key=lambda name: (not name.startswith("."), self._is_ours(name), name)):
            try:
                self._read_log(name)
            except FileNotFoundError:  # of another job, which has merged it or has just ended
                if match := JOURNAL_PART.fullmatch(name):
                    with suppress(FileNotFoundError):
                        self._read_log(f"{match[1]}.jsonl")

    def _read_log(self, name: str) -> None:
        def placed(records: Iterable[tuple[Record, str]]) -> Iterator[tuple[str, Record, str]]:
            for record, line in records:
                if record["status"] != "error":
                    self.check_layout(record.get("layout", "files"))
                    if (place := self.place_of(record)) is not None:
                        yield place, record, line

        with self.store.open(name) as file:
            if name == self.results:
                self._results_digest = sha256_of(file)
                file.seek(0)
            self.index.add_records(placed(parse_records(file, self.store.where(name))), name, self._is_ours(name))

    def check_layout(self, found: str) -> None:
        if found != self.settings.layout:
            raise other_layout(self.store, found, self.settings.layout)

    def check_is_no_input(self, name: str, remedy: str) -> None:
        if role := self.index.role_of_input(where := self.store.where(name)):
            raise JaxAudioError(f"{where} would be replaced, but it is {role}. {remedy}")

    def stands(self, earlier: Record, row: "Row") -> bool:
        """Whether making the row again would be no use, provided that its audio is whole."""
        if earlier.get("fingerprint") != row.fingerprint:
            return False
        if earlier["status"] == "rejected":
            return earlier.get("checks") == self.rules.key
        return not self.rules.would_reject(earlier.get("flags"), earlier.get("word_error_rate"))

    def journal_lines(self, results: Iterable[Result]) -> list[str]:
        """The results' records as lines, which the caller adds to the journal."""
        lines = []
        for result in results:
            result.line, self._results_digest = as_line(result.record), ""
            lines.append(result.line)
        return lines

    def settle(self, results: list[Result]) -> None:
        """Note results that are stored."""
        self.index.add_results(
            (
                result.record["line"],
                storable(result.record["id"]),
                None if result.record["status"] == "error" else self.place_of(result.record) or "",
                result.line or as_line(result.record),
            )
            for result in results
        )

    def write_results(self) -> None:
        """Replace the journal, and then tell other jobs that this one has ended.

        Rows that have left the manifest are remembered, so that a run on part of it does not cost the rest. In this
        order, each record is in some log at every moment.
        """
        has_leftovers, had_leftovers = any(self.index.leftovers()), self._earlier in self._old_names
        if has_leftovers:
            self.store.put(self._earlier, self.writer.staged(self.index.leftovers(also_from=self._earlier)))
        if sha256_of(results := self.writer.staged(self.index.results())) != self._results_digest:
            self.store.put(self.results, results)
        if has_leftovers and had_leftovers:
            self.store.put(self._earlier, self.writer.staged(self.index.leftovers()))
        kept = (self.results, self._earlier if has_leftovers else "")
        old = [name for name in self._old_names if name not in kept]
        self.writer.each(self.store.delete, [*old, *self.store.journal_parts()])

    def other_jobs(self) -> tuple[list[str], set[Share]]:
        """The logs of the other jobs, and the shares of those that are running or were killed."""
        names = [name for name, _ in itertools.chain(self.store.list("results"), self.store.list(".results"))]
        logs = sorted(name for name in names if is_log(name) and not self._is_ours(name))
        return logs, {Share.named_in(name) for name in names if _RUNNING.fullmatch(name) and not self._is_ours(name)}
