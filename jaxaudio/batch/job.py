"""A batch job from start to end: read the manifest, see what is missing, have it made, and record it."""

import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

from jaxaudio.asr import Transcriber
from jaxaudio.audio.encoders import FORMATS
from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.input.columns import Entry, Names
from jaxaudio.batch.input.manifest import Manifest
from jaxaudio.batch.input.model import check_shared_voice, describe_model
from jaxaudio.batch.input.rows import Row, RowMaker, id_of
from jaxaudio.batch.input.voices import VoicePool
from jaxaudio.batch.layouts import Layout, Output
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.quality import TakeRules, Takes
from jaxaudio.batch.records import failure_record
from jaxaudio.batch.row_index import RowIndex
from jaxaudio.batch.storage import CannotWrite
from jaxaudio.batch.summary import Summary
from jaxaudio.batch.workers import cluster, local
from jaxaudio.batch.workers.dispatch import Dispatcher, describe
from jaxaudio.errors import JaxAudioError, check_choice, check_number, warn
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model
from jaxaudio.models.local_files import model_files
from jaxaudio.models.registry import DEFAULT_MODEL, open_model
from jaxaudio.models.speech import SpeechModel
from jaxaudio.models.speech_request import MAX_SEED

_WARNINGS_SHOWN = 10


def run_batch(
    manifest: PathLike,
    output: PathLike | None = None,
    model: Model | PathLike = DEFAULT_MODEL,
    *,
    format: str | None = None,
    sample_rate: int | None = None,
    loudness: float | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    lexicon: PathLike | Mapping[str, str] | None = None,
    columns: Names | None = None,
    keep: Names | None = None,
    voices: PathLike | None = None,
    layout: str = "files",
    rows_per_file: int | None = None,
    listen: Transcriber | str | None = None,
    max_wer: float | None = None,
    retries: int = 0,
    shard: str | tuple[int, int] | None = None,
    ray: str | None = None,
    workers: int | None = None,
    dry_run: bool = False,
    on_progress: Callable[[Summary], None] | None = None,
    **options: Any,
) -> Summary:
    """Make every row of `manifest` that the folder `output` lacks. A bad row is recorded, and the others go on.

    `model` is what `load` takes, with its `options`, or what it returned. `settings` are request fields for the rows
    that leave them out. `shard` is "I/N", counted from 0, and `ray` the address of a cluster. `workers` is how many
    to ask that cluster for, whether or not it has the machines yet. `manifest` and `output` may be addresses.
    """
    check_choice("format", format, FORMATS)
    check_number("seed", seed, 0, MAX_SEED, whole=True)
    check_number("workers", workers, 1, cluster.MAX_WORKERS, whole=True)
    if workers and ray is None:
        raise JaxAudioError(
            "--workers is for a Ray cluster. Add --ray, or choose this machine's devices with --device."
        )
    if output is None and not dry_run:
        raise JaxAudioError("Give the folder for the audio, as in: jaxaudio batch rows.csv -o out")
    rules, arrangement = TakeRules(listen, max_wer, retries), Layout(layout, rows_per_file)
    table, job = Manifest(manifest, columns, keep), _Job(_parse_shard(shard), on_progress)
    opened = _without_weights(model, options, on_cluster=ray is not None)
    shaping = Shaping(format or ("wav" if isinstance(opened, SpeechModel) else "flac"), sample_rate, loudness)
    rules.check(opened)
    facts = describe_model(opened, fingerprint=not dry_run)
    settings = {**(settings or {}), **({} if lexicon is None else {"lexicon": lexicon})}
    pool = None if voices is None else VoicePool(voices, output)
    maker = RowMaker(facts, table.folder, shaping, seed or 0, settings, pool)
    check_shared_voice(opened, maker.shared_request)
    entries = table.read(maker.columns)
    job.summary.is_noise = opened.is_noise
    try:
        with closing(job.row_index), ExitStack() as stack:
            if output is None or dry_run:
                job.read(entries, maker, opened, None)
                return job.progress()
            folder = arrangement.output(output, job.shard, job.row_index, opened.is_noise, table, shaping, rules)
            job.summary.results = str(folder.results)
            job.row_index.add_input(table.location, "the manifest")
            for path in maker.shared_files():
                job.row_index.add_input(path, "the job's own recording, score or lexicon")
            for file in model_files(opened):
                job.row_index.add_input(file, "a file of the model")
            stack.enter_context(folder.opened())
            job.read(entries, maker, opened, folder)
            folder.read_ended()
            if count := job.row_index.pending_count:
                if opened is not model:
                    opened.warn_if_noise()
                connection = None if ray is None else stack.enter_context(cluster.connected(ray))
                takes = Takes(rules, folder.staging)
                dispatcher = stack.enter_context(closing(Dispatcher(job.row_index.pending(), count, takes)))
                if connection is None:
                    local.start_workers(
                        model, options, count, folder.staging, shaping, dispatcher.reports, rules.listen
                    )
                else:
                    assert not isinstance(model, Model)
                    weights = cluster.Weights(facts.fingerprint, cluster.chosen_files(opened))
                    assignment = cluster.Assignment(
                        model, options, weights, count, folder.staging, shaping, os.getcwd(), rules.listen
                    )
                    need = opened.plan_for(opened.options.batch_size or opened.ladders["batch"].top).peak
                    stack.enter_context(cluster.staffed(connection, assignment, need, workers, dispatcher.reports))
                job.make(dispatcher, folder)
    except sqlite3.OperationalError as error:
        raise JaxAudioError(f"Cannot keep the job's temporary file: {error}. Free space, or set TMPDIR.") from error
    return job.progress()


def _parse_shard(shard: str | tuple[int, int] | None) -> tuple[int, int] | None:
    if shard is None:
        return None
    written = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", written.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise JaxAudioError(f"A shard is I/N with I from 0 to N - 1, such as 0/8, not {written!r:.60}.")
    return int(match[1]), int(match[2])


def _without_weights(model: Model | PathLike, options: dict[str, Any], on_cluster: bool) -> Model:
    """What checks the rows."""
    if not isinstance(model, Model):
        device = "cpu" if on_cluster else local.local_devices(options.get("device"))[0]
        return open_model(model, **options | {"device": device})
    if on_cluster or options:
        raise JaxAudioError("A loaded model has its device and options already. Pass the model's name instead.")
    return model


class _Job:
    def __init__(self, shard: tuple[int, int] | None, on_progress: Callable[[Summary], None] | None) -> None:
        self.shard, self._on_progress = shard, on_progress
        self.summary, self.row_index = Summary(), RowIndex()
        self._started = time.perf_counter()

    def progress(self) -> Summary:
        self.summary.wall_seconds = time.perf_counter() - self._started
        return self.summary

    def read(self, entries: Iterator[Entry], maker: RowMaker, model: Model, folder: Output | None) -> None:
        """Sort this shard's rows into bad, made and pending. Without a folder, only check them."""
        index, count = self.shard or (0, 1)
        for position, entry in enumerate(entries):
            id = id_of(entry)
            first = entry.line if entry.problem else self.row_index.claim(id, entry.line)
            for path in maker.files_named(entry.values):  # other shards' rows too
                self.row_index.add_input(path, f"line {entry.line}'s own recording or score")
            if position % count != index:
                continue
            self.summary.rows += 1
            row = None
            try:
                row = maker.row(entry)
                if first != entry.line:
                    raise JaxAudioError(
                        f"The id {id} is a duplicate of the one on line {first}. Give each row its own."
                    )
                if folder and folder.is_made(row):
                    self.summary.skipped += 1
                elif row.replaces:
                    self.row_index.hold(row)
                else:
                    self._accept(row, model, folder)
            except Exception as error:
                self._refuse(id, entry.line, error, row, folder, entry.columns)
        for row in self.row_index.held():
            try:
                assert folder
                folder.check_replaceable(row)
                self._accept(row, model, folder)
            except Exception as error:
                self._refuse(row.id, row.line, error, row, folder)

    def _accept(self, row: Row, model: Model, folder: Output | None) -> None:
        if not self.row_index.pending_count:  # workers check the rest; bad rows alone should load no weights
            model.check(row.local_request())
        if folder:
            self.row_index.add_pending(row)

    def _refuse(
        self,
        id: str,
        line: int,
        error: Exception,
        row: Row | None,
        folder: Output | None,
        columns: Mapping[str, Any] | None = None,
    ) -> None:
        """Whatever one row raises fails that row alone, as it does in a worker."""
        if isinstance(error, sqlite3.OperationalError | CannotWrite):
            raise error
        record = self._failure(id, line, describe(error), row, columns)
        if folder:
            folder.append([record])

    def _failure(
        self, id: str, line: int, error: str, row: Row | None, columns: Mapping[str, Any] | None = None
    ) -> str:
        message = f"Line {line}: {error}"
        self.summary.count_failure(message)
        return failure_record(id, line, message, row, columns)

    def make(self, dispatcher: Dispatcher, folder: Output) -> None:
        summary = self.summary

        def record(ended: list[tuple[Row, Outcome]]) -> None:
            staged = [(row, outcome) for row, outcome in ended if not outcome.error]
            failures = [(row, outcome.error) for row, outcome in ended if outcome.error]
            for (row, outcome), error in zip(staged, folder.commit(staged), strict=True):
                if error:
                    failures.append((row, error))
                else:
                    summary.count(outcome)
                    if outcome.warning and summary.warned <= _WARNINGS_SHOWN:
                        warn(f"Line {row.line}: {outcome.warning}")
            folder.append(self._failure(row.id, row.line, error, row) for row, error in failures)
            summary.workers = dict(dispatcher.made)
            if self._on_progress:
                self._on_progress(self.progress())

        dispatcher.run(record)
        summary.padding = dispatcher.padding_shares()
