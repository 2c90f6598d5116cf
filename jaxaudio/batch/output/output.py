"""A job's output from start to end: which rows it lacks, and recording them as they are made."""

import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from jaxaudio.batch.bucket import open_store
from jaxaudio.batch.input.rows import id_of
from jaxaudio.batch.output import records
from jaxaudio.batch.output.files import FilesLayout
from jaxaudio.batch.output.index import Index
from jaxaudio.batch.output.layout import Layout, OutputSettings
from jaxaudio.batch.output.records import Record
from jaxaudio.batch.output.shards import ShardLayout
from jaxaudio.batch.output.writer import Result
from jaxaudio.batch.store import CannotWrite, cannot_write, is_address, shown
from jaxaudio.batch.summary import Summary
from jaxaudio.errors import JaxAudioError, describe, warn
from jaxaudio.files import PathLike, resolved

if TYPE_CHECKING:
    from jaxaudio.batch.input.columns import Entry
    from jaxaudio.batch.input.rows import Row, RowMaker
    from jaxaudio.batch.output.encode import Outcome
    from jaxaudio.batch.quality import TakeRules

FIRST_WINDOW_ROWS, WINDOW_ROWS = 512, 4096  # windows double, so that the first rows start at once
_WINDOW_SECONDS = 2_000_000  # of expected audio, which bounds the text that a window holds
_WINDOW_BYTES = 64 << 20  # of kept values, embedded recordings and stored audio
_WINDOW_VOICES = 32  # half of what a model keeps encoded
_STEP_ENTRIES = 256  # of the manifest, between chances for the caller to feed workers and show progress
_WINDOW_STEPS = 64  # that a window waits to fill, when most rows are finished
_WARNINGS_SHOWN = 10


def in_running_order(rows: "list[Row]") -> "list[Row]":
    """Longest first, so that neighbours share rungs and the job ends on short rows.

    More voices than the model keeps would be encoded again and again, so then each voice's rows stay together.
    """
    by_voice = len({row.voice for row in rows}) > _WINDOW_VOICES
    return sorted(rows, key=lambda row: (row.voice if by_voice else "", -row.expected_seconds))


def _windows(rows: "Iterable[Row | None]", patience: int) -> "Iterator[list[Row]]":
    """Each None among the rows gives an empty window, or ends a window that has waited through `patience` of them."""
    window: list[Row] = []
    most, seconds, size, pauses = min(FIRST_WINDOW_ROWS, WINDOW_ROWS), 0.0, 0, 0
    for row in rows:
        if row:
            window.append(row)
            seconds, size = seconds + row.expected_seconds, size + row.extra_bytes + len(row.audio or b"")
        pauses += bool(window) and not row
        if len(window) == most or seconds > _WINDOW_SECONDS or size > _WINDOW_BYTES or pauses > patience:
            yield in_running_order(window)
            window, most, seconds, size, pauses = [], min(most + len(window), WINDOW_ROWS), 0.0, 0, 0
        elif not row:
            yield []
    if window:
        yield in_running_order(window)


class _OtherManifest(JaxAudioError):
    pass


class Output:
    """One run on one output, as a context manager. `inputs` are the paths that it must not replace, with their roles.

    If every pending row has been recorded, leaving the block writes the results. Otherwise it only stores the rows
    that are finished. With no location, as in a dry run, the rows are only checked.
    """

    def __init__(
        self,
        settings: OutputSettings,
        rules: "TakeRules",
        kept_types: Callable[[], Mapping[str, Any]] = dict,
        inputs: Iterable[tuple[PathLike, str]] = (),
    ) -> None:
        self._settings, self._rules, self._kept_types, self._inputs = settings, rules, kept_types, inputs
        self._store = None if settings.location is None else open_store(settings.location)
        part, total = settings.shard or (0, 1)
        expected = settings.manifest_rows and len(range(part, settings.manifest_rows, total))
        self.summary = Summary(is_noise=settings.is_noise, total=expected)
        self.staging: Path | None = None  # where workers leave their files; with None, they send bytes
        self._layout: Layout | None = None
        self._ended: list[Result] = []  # not yet submitted to the writer
        self._skipped: list[Result] = []  # not yet settled
        self._check: Callable[[Row], object] | None = None
        self._being_transcribed = 0
        self._to_remake: list[Row] = []  # finished rows whose transcripts have failed them
        self._warnings = 0
        self._has_all_rows = False

    def __enter__(self) -> Self:
        settings, store = self._settings, self._store
        with self._explained(), ExitStack() as stack:
            self._index = stack.enter_context(closing(Index()))
            for path, role in ((settings.manifest, "the manifest"), *self._inputs):
                self._index.add_input(path, role)
            if store:
                stack.enter_context(store.opened(settings.share, settings.layout))
                if settings.layout == "files":
                    self._layout = FilesLayout(settings, self._rules, store, self._index)
                else:
                    self._layout = ShardLayout(settings, self._rules, store, self._index, self._kept_types)
                if settings.has_local_speech or (store.folder and settings.layout == "files"):
                    self.staging = store.staging
                stack.enter_context(closing(self._layout)).open()
                self.summary.results = store.where(self._layout.results)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._stack, suppress(*[CannotWrite] if error else []), self._explained():
            if layout := self._layout:
                if error:
                    layout.store.abandon()
                self._hand_over()
                layout.writer.drain()
                self._hand_over()
                layout.flush()
                if not error and self._has_all_rows and self.summary.done == self.summary.rows:
                    layout.finish()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise CannotWrite(f"Cannot keep the job's temporary file: {error}. Free space, or set TMPDIR.") from error
        except OSError as error:
            folder = self._store and self._store.folder
            raise cannot_write(folder or Path(tempfile.gettempdir()), error) from error

    def pending(
        self, entries: "Iterable[Entry]", maker: "RowMaker", check: "Callable[[Row], object] | None" = None
    ) -> "Iterator[list[Row]]":
        """Windows of the rows to make, read from the manifest as they are needed. A window may be empty.

        `check` may refuse a row. It sees rows until one passes, so that bad rows alone load no weights. In a dry run
        it sees them all, and no row is pending. A row with `audio` is finished, and needs only a transcript.
        """
        self._check = check
        with self._explained():
            for window in _windows(self._rows(entries, maker), _WINDOW_STEPS * (self._settings.share.total or 1)):
                self._hand_over()
                yield window
            while self._being_transcribed or self._to_remake:
                rows, self._to_remake = self._to_remake, []
                yield list(filter(self._can_replace, rows))
            self._hand_over()
        self._has_all_rows = True

    def _rows(self, entries: "Iterable[Entry]", maker: "RowMaker") -> "Iterator[Row | None]":
        share, index, summary = self._settings.share, self._index, self.summary
        manifest = self._manifest_name()
        for position, entry in enumerate(entries):
            id = id_of(entry)
            first = entry.line if entry.problem else index.claim(id, entry.line, position)
            for path in maker.files_named(entry.values):  # other shards' rows too
                index.add_input(path, f"line {entry.line}'s own recording or score")
            if share.has(position):
                summary.rows += 1
                if row := self._new_row(entry, id, first, maker, manifest):
                    yield row
            if (position + 1) % _STEP_ENTRIES == 0:
                yield None
        summary.total = summary.rows
        if self._layout:
            yield from self._held_rows(self._layout)

    def _new_row(self, entry: "Entry", id: str, first_line: int, maker: "RowMaker", manifest: str) -> "Row | None":
        """The entry's row, if it can be made now. Otherwise it is recorded as bad, skipped, or held."""
        row = None
        try:
            row = maker.row(entry)
            if first_line != entry.line:
                raise JaxAudioError(
                    f"The id {id} is a duplicate of the one on line {first_line}. Give each row its own."
                )
            if entry.values.get("id") in (None, ""):
                row.id_from = manifest
            if self._layout and not self._can_start(row, self._layout):
                return None
            self._check_row(row)
            return row if self._layout else None
        except (sqlite3.OperationalError, CannotWrite, _OtherManifest):
            raise
        except Exception as error:  # whatever one row raises fails that row alone, as it does in a worker
            if row:
                self._fail(records.failed_row_record(row, describe(error)))
            else:
                written = maker.as_written(entry)
                self._fail(records.failure_record(id, entry.line, describe(error), written, entry.columns))
            return None

    def _check_row(self, row: "Row") -> None:
        if self._check:
            self._check(row)
            self._check = None if self._layout else self._check

    def _fail(self, record: Record) -> None:
        self.summary.count_failure(record["error"])
        if self._layout:
            self._ended.append(Result(record, is_counted=True))

    def _can_start(self, row: "Row", layout: Layout) -> bool:
        earlier, stands = layout.look_up(row)
        if not stands:
            self._check_manifest(earlier, row)
            if row.replaces:  # a later line may name what it replaces as an input
                self._index.hold(row)
            return not row.replaces
        if self._rules.listen is not None and "transcript" not in earlier and earlier["status"] == "ok":
            self._index.hold(row, layout.source_of(earlier))
        else:
            self._skipped.append(Result(records.refreshed(earlier, row), row))
        return False

    def _manifest_name(self) -> str:
        """Relative to the output where it can be, so that the two can move together."""
        manifest, folder = self._settings.manifest, self._store and self._store.folder
        if is_address(manifest):
            return shown(manifest)
        if folder and os.path.isfile(manifest):
            with suppress(ValueError):  # they are on different drives
                return Path(os.path.relpath(resolved(manifest), folder)).as_posix()
        return os.path.abspath(manifest) if os.path.isfile(manifest) else "a pipe"

    def _check_manifest(self, earlier: Record, row: "Row") -> None:
        """A line number is an id only within its own manifest, so it may not take the place of another's."""
        other = earlier.get("id_from", row.id_from)
        if row.id_from and other != row.id_from and earlier["fingerprint"] != row.fingerprint:
            raise _OtherManifest(
                f"{self._store} holds the rows of {other}. Neither manifest has ids, so line {row.line} would replace "
                "that one's audio. Give each manifest its own output folder. If it is the same manifest, put it back."
            )

    def _held_rows(self, layout: Layout) -> "Iterator[Row | None]":
        sources = self._index.held_sources()
        self._hand_over()
        layout.after_reading(bool(sources))
        for source in filter(None, sources):
            for row, audio in layout.with_audio(source, self._index.held(source)):
                row.audio = audio
                self._being_transcribed += 1
                yield row
        yield from filter(self._can_replace, self._index.held(""))

    def _can_replace(self, row: "Row") -> bool:
        assert self._layout
        try:
            self._layout.check_replaceable(row)
            self._check_row(row)
        except (sqlite3.OperationalError, CannotWrite):
            raise
        except Exception as error:
            self._fail(records.failed_row_record(row, describe(error)))
            return False
        return True

    def record(self, ended: "Iterable[tuple[Row, Outcome]]") -> None:
        """Hand over rows that are made, rejected or have failed. The summary counts each once it is written."""
        with self._explained():
            for row, outcome in ended:
                if row.audio is not None:
                    self._record_transcript(row, outcome)
                elif outcome.error:
                    self._fail(records.failed_row_record(row, outcome.error))
                else:
                    self._ended.append(self._made(row, outcome))
            self._hand_over()

    def _made(self, row: "Row", outcome: "Outcome") -> Result:
        if outcome.warning and self._warnings < _WARNINGS_SHOWN:
            self._warnings += 1
            warn(f"Line {row.line}: {outcome.warning}")
        record = records.made_record(row, outcome, self._settings.is_noise, self._rules.key, self._settings.layout)
        content = {"": self.staging / outcome.staged} if self.staging and outcome.staged else outcome.files
        return Result(record, row, content, self._index.record(row.id, row.path), size=outcome.size)

    def _record_transcript(self, row: "Row", outcome: "Outcome") -> None:
        assert self._layout
        self._being_transcribed -= 1
        row.audio = None
        earlier, stands = self._layout.look_up(row)
        if not stands:  # its file has gone meanwhile
            self._to_remake.append(row)
        elif outcome.error:  # its audio and its record stay, and the next run tries again
            self.summary.count_failure(f"Line {row.line}: {outcome.error}")
            self._skipped.append(Result(records.refreshed(earlier, row), row, is_counted=True))
        elif self._rules.would_reject(earlier.get("flags"), outcome.word_error_rate):
            self._to_remake.append(row)
        else:
            flags = list(self._rules.flags_of(earlier.get("flags") or (), outcome.word_error_rate))
            heard = earlier | records.transcript_fields(outcome) | {"flags": flags}
            self._ended.append(Result(records.refreshed(heard, row), row))

    def _hand_over(self) -> None:
        """Submit the rows that have ended, and settle those that are stored."""
        if not (layout := self._layout):
            return
        ended, self._ended = self._ended, []
        results, self._skipped = self._skipped + layout.writer.written(), []
        layout.settle(results)
        for result in results:
            if not result.is_counted:
                self.summary.count(result.record, is_new=bool(result.content))
        layout.writer.submit(ended)
