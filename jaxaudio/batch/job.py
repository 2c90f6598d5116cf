"""A batch job from start to end: read the manifest, see what is missing, have it made, and record it."""

import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxaudio.asr import Transcriber, check_transcriber
from jaxaudio.audio.encoders import FORMATS
from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.input.columns import Names
from jaxaudio.batch.input.manifest import Manifest
from jaxaudio.batch.input.model import check_shared_voice, describe_model
from jaxaudio.batch.input.rows import RowMaker
from jaxaudio.batch.input.voices import VoicePool
from jaxaudio.batch.output.encode import song_file
from jaxaudio.batch.output.layout import OutputSettings
from jaxaudio.batch.quality import TakeRules, Takes
from jaxaudio.batch.store import is_address
from jaxaudio.batch.summary import Summary
from jaxaudio.batch.supply import Order, Supply, in_own_process
from jaxaudio.batch.workers import cluster, local
from jaxaudio.batch.workers.device import Setup
from jaxaudio.batch.workers.dispatch import Dispatcher
from jaxaudio.batch.workers.remote import Assignment, Weights, chosen_files
from jaxaudio.errors import JaxAudioError, check_choice, check_number
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model, warn_if_noise
from jaxaudio.models.local_files import model_files
from jaxaudio.models.registry import DEFAULT_MODEL, open_model
from jaxaudio.models.speech import SpeechModel, why_no_words
from jaxaudio.models.speech_request import MAX_SEED
from jaxaudio.process import ProcessLost

LARGE_MANIFEST_BYTES = 128 << 10  # about a thousand rows
_MANY_ROWS = 1 << 30  # for a manifest whose length is not known yet
_BUCKETS = ("s3://", "gs://", "gcs://")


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

    The keywords are the flags of `jaxaudio batch`, with `settings` for `--set` and `columns` for `--column`. `model` is
    a loaded model, or what `load` takes with its `options`. `listen` may also be a function from an `Audio` to its
    transcript. `on_progress` is called with the `Summary` so far. `manifest` and `output` may be URLs.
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
    if listen is not None:
        if reason := why_no_words(opened):
            raise JaxAudioError(reason)
        check_transcriber(rules.listen or "")
    facts = describe_model(opened, fingerprint=not dry_run)
    settings = {**(settings or {}), **({} if lexicon is None else {"lexicon": lexicon})}
    pool = None if voices is None else VoicePool(voices, output)
    maker = RowMaker(facts, table.folder, shaping, seed or 0, settings, pool)
    check_shared_voice(opened, maker.shared_request)
    inputs = [(path, "the job's own recording, score or lexicon") for path in maker.shared_files()]
    inputs += [(str(file), "a file of the model") for file in model_files(opened) if location]
    wanted = replace(wanted, format=shaping.format, song_file=song_file(shaping), is_noise=opened.is_noise)
    order = Order(table, maker, replace(wanted, has_local_speech=facts.is_speech and ray is None), rules, inputs)

    def start_workers(stack: ExitStack, rows: int, staging: Path | None, dispatcher: Dispatcher) -> None:
        setup, reports = Setup(staging, shaping, rules.listen), dispatcher.reports
        if opened is not model:
            warn_if_noise(opened)
        connection = None if ray is None else stack.enter_context(cluster.connected(ray))
        stack.enter_context(closing(dispatcher))
        if connection is None:
            local.start_workers(model, options, rows, setup, reports, helpers)
            return
        assert not isinstance(model, Model)
        weights = Weights(facts.fingerprint, chosen_files(opened))
        assignment = Assignment(model, options, setup, os.getcwd(), weights)
        need = opened.memory_plan(opened.options.batch_size or opened.ladders["batch"].top).peak
        stack.enter_context(cluster.staffed(connection, assignment, need, workers, rows, reports))

    with ExitStack() as stack:
        helpers = None
        if ray is None and _deserves_a_process(order, voices):
            if opened is model:  # with no weights to wait for, they start while the manifest's process does
                helpers = stack.enter_context(closing(local.start_helpers(opened, shaping)))
            supply = stack.enter_context(in_own_process(order))
        else:
            supply = Supply(order, lambda row: opened.check(row.local_request()))
        return _run(supply, rules, start_workers, _Progress(started, on_progress))


def _deserves_a_process(order: Order, voices: PathLike | None) -> bool:
    """Whether the manifest is large, and all that the job reads and writes is the same from another process."""
    manifest, output = order.manifest.location, order.output.location
    is_shared = output and (not is_address(output) or output.startswith(_BUCKETS)) and not is_address(voices)
    is_file = os.path.isfile(manifest) and not manifest.startswith(("/dev/", "/proc/"))  # not, say, standard input
    is_large = is_file and os.path.getsize(manifest) > LARGE_MANIFEST_BYTES
    return bool(is_shared and is_large and local.spare_cores() and not callable(order.rules.listen))


class _Progress:
    def __init__(self, started: float, on_progress: Callable[[Summary], None] | None) -> None:
        self._started, self._on_progress = started, on_progress

    def show(self, summary: Summary, dispatcher: Dispatcher | None) -> Summary:
        """Only a job that has had rows to make shows progress."""
        summary.wall_seconds = time.perf_counter() - self._started
        if dispatcher:
            summary.workers, summary.padding = dict(dispatcher.made), dispatcher.padding_shares()
            if self._on_progress:
                self._on_progress(summary)
        return summary


def _run(supply: Supply, rules: TakeRules, start_workers: Callable[..., None], progress: _Progress) -> Summary:
    """Workers start only once there is a row for them, so a finished job loads no weights."""
    dispatcher = None
    try:
        while not (delivery := supply.exchange([], 1)).rows and delivery.to_come:
            pass
        if delivery.rows:
            staging = supply.staging()
            dispatcher = running = Dispatcher(Takes(rules, staging))
            with ExitStack() as stack:
                start_workers(stack, int(min(1 + delivery.to_come, _MANY_ROWS)), staging, running)
                while delivery.rows or delivery.to_come or running.unfinished:
                    running.hand_out(delivery.rows, delivery.to_come)
                    is_starved = delivery.to_come and running.room
                    ended = running.collect(0.005 if is_starved else 1)
                    delivery = supply.exchange([outcome for _, outcome in ended], running.room)
                    progress.show(delivery.summary, running)
    except BaseException:
        with suppress(ProcessLost):
            summary = supply.close(True)
            with suppress(BaseException):  # the first error is the one to report
                progress.show(summary, dispatcher)
        raise
    return progress.show(supply.close(False), dispatcher)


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
