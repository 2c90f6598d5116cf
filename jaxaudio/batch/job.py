"""A batch job from start to end: read the manifest, see what is missing, have it made, and record it."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from jaxaudio.asr import Transcriber
from jaxaudio.audio.encoders import FORMATS
from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.input.columns import Names
from jaxaudio.batch.input.manifest import Manifest
from jaxaudio.batch.input.model import check_shared_voice, describe_model
from jaxaudio.batch.input.rows import Row, RowMaker
from jaxaudio.batch.input.voices import VoicePool
from jaxaudio.batch.output.encode import Outcome, song_file
from jaxaudio.batch.output.layout import OutputSettings
from jaxaudio.batch.output.output import Output
from jaxaudio.batch.quality import TakeRules, Takes
from jaxaudio.batch.summary import Summary
from jaxaudio.batch.workers import cluster, local
from jaxaudio.batch.workers.dispatch import Dispatcher
from jaxaudio.errors import JaxAudioError, check_choice, check_number
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model
from jaxaudio.models.local_files import model_files
from jaxaudio.models.registry import DEFAULT_MODEL, open_model
from jaxaudio.models.speech import SpeechModel
from jaxaudio.models.speech_request import MAX_SEED

_ROWS_AHEAD = 2048  # that are read from the manifest before workers ask for them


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
    started, rules, table = time.perf_counter(), TakeRules(listen, max_wer, retries), Manifest(manifest, columns, keep)
    location = None if output is None or dry_run else os.fspath(output)
    wanted = OutputSettings(location, layout, rows_per_file, _parse_shard(shard), manifest=table.location)
    opened = _without_weights(model, options, on_cluster=ray is not None)
    shaping = Shaping(format or ("wav" if isinstance(opened, SpeechModel) else "flac"), sample_rate, loudness)
    rules.check(opened)
    facts = describe_model(opened, fingerprint=not dry_run)
    settings = {**(settings or {}), **({} if lexicon is None else {"lexicon": lexicon})}
    pool = None if voices is None else VoicePool(voices, output)
    maker = RowMaker(facts, table.folder, shaping, seed or 0, settings, pool)
    check_shared_voice(opened, maker.shared_request)
    entries = table.read(maker.columns)
    wanted = replace(
        wanted, format=shaping.format, song_file=song_file(shaping), is_noise=opened.is_noise, manifest_rows=table.count
    )
    inputs = [(path, "the job's own recording, score or lexicon") for path in maker.shared_files()]
    inputs += [(str(file), "a file of the model") for file in model_files(opened) if location]
    with Output(wanted, rules, table.kept_types, inputs) as folder, ExitStack() as stack:
        summary = folder.summary
        windows = folder.pending(entries, maker, lambda row: opened.check(row.local_request()))
        if first := next(filter(None, windows), None):
            count = max(len(first), (summary.total or 0) - summary.done)
            if opened is not model:
                opened.warn_if_noise()
            connection = None if ray is None else stack.enter_context(cluster.connected(ray))
            dispatcher = stack.enter_context(closing(_Feeder(iter(first), len(first), Takes(rules, folder.staging))))
            if connection is None:
                local.start_workers(model, options, count, folder.staging, shaping, dispatcher.reports, rules.listen)
            else:
                assert not isinstance(model, Model)
                weights = cluster.Weights(facts.fingerprint, cluster.chosen_files(opened))
                assignment = cluster.Assignment(
                    model, options, weights, count, folder.staging, shaping, os.getcwd(), rules.listen
                )
                need = opened.plan_for(opened.options.batch_size or opened.ladders["batch"].top).peak
                stack.enter_context(cluster.staffed(connection, assignment, need, workers, dispatcher.reports))

            def record(ended: list[tuple[Row, Outcome]]) -> None:
                folder.record(ended)
                dispatcher.feed(windows)
                summary.workers, summary.wall_seconds = dict(dispatcher.made), time.perf_counter() - started
                if on_progress:
                    on_progress(summary)

            dispatcher.run(record)
            summary.padding = dispatcher.padding_shares()
    summary.wall_seconds = time.perf_counter() - started
    if on_progress and first:
        on_progress(summary)
    return summary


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


class _Feeder(Dispatcher):
    def feed(self, windows: Iterator[list[Row]]) -> None:
        """Take more rows, until enough wait or the manifest has none ready."""
        while self._unfinished < _ROWS_AHEAD and (window := next(windows, None)) is not None:
            self._returned += window
            self._unfinished += len(window)
            if not window and self._unfinished:
                break
        self._top_up()
