"""jaxaudio batch"""

import logging
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from datetime import timedelta
from typing import Annotated

import jax
import typer
from rich.progress import BarColumn, Progress, TextColumn

from jaxaudio.audio.encoders import FORMATS
from jaxaudio.batch import Summary, run_batch
from jaxaudio.batch.output.records import LAYOUTS
from jaxaudio.cli.common import (
    Json,
    LexiconFile,
    LoadOptions,
    Loudness,
    ModelName,
    SampleRate,
    err,
    print_json,
    with_song_load_flags,
)
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.registry import DEFAULT_MODEL

_LOG_SECONDS = 30  # between lines, where standard error is a file and can show no bar
_RATE_SECONDS = 300  # rates look back this far at most, so that loading and compiling soon stop counting


class _Meter:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bar = progress.add_task("Reading the manifest", total=None)
        self._marks: deque[tuple[float, int, float]] = deque(maxlen=_RATE_SECONDS)  # time, rows, seconds of audio
        self._logged = time.monotonic()
        self.summary = Summary()  # the latest

    def update(self, summary: Summary) -> None:
        now, done, total = time.monotonic(), summary.done, max(summary.total or 0, summary.rows)
        self.summary = summary
        if not self._marks or now - self._marks[-1][0] >= 1:
            self._marks.append((now, done, summary.audio_seconds))
        then, done_then, audio_then = self._marks[0]
        text = f"{done:,} of {total:,} rows" + f", {summary.failed:,} failed" * bool(summary.failed)
        if done > done_then:
            rate, speed = (done - done_then) / (now - then), (summary.audio_seconds - audio_then) / (now - then)
            left = timedelta(seconds=round((total - done) / rate))
            text += f", {rate:,.2f} rows/s, {speed:,.1f}× real time, {left} left"
        self._progress.update(self._bar, description=text, completed=done, total=total)
        if self._progress.disable and now - self._logged >= _LOG_SECONDS:
            self._logged = now
            err.print(text)


def shared_settings(voice: str | None, assignments: list[str]) -> dict[str, str]:
    settings = {} if voice is None else {"voice": voice}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise JaxAudioError(f"--set takes NAME=VALUE, such as speed=1.2, not {assignment!r}.")
        settings[name] = value
    return settings


def _counts(summary: Summary) -> str:
    counts = f"{summary.made:,} made, {summary.skipped:,} already done, {summary.failed:,} failed"
    return counts + f", {summary.rejected:,} rejected" * bool(summary.rejected)


@contextmanager
def _metered() -> Iterator[_Meter]:
    """Show progress, and on Ctrl-C say where the job stands."""
    bar = BarColumn(), TextColumn("{task.description}")
    meter = _Meter(progress := Progress(*bar, console=err, transient=True, disable=not err.is_terminal))
    try:
        with progress:
            yield meter
    except KeyboardInterrupt:
        summary = meter.summary
        total = max(summary.total or 0, summary.rows)
        stands = f"at {summary.done:,} of {total:,} rows: {_counts(summary)}" if total else "before any row was made"
        err.print(f"Stopped {stands}. Run the same command again to finish.", style="yellow")
        raise typer.Exit(130) from None


def _report(summary: Summary, dry_run: bool) -> None:
    for error in summary.errors:
        err.print(error, style="red")
    if unshown := summary.failed - len(summary.errors):
        err.print(f"... and {unshown:,} more.", style="red")
    if dry_run:
        err.print(f"Checked {summary.rows:,} rows: {summary.rows - summary.failed:,} good, {summary.failed:,} bad.")
        return
    err.print(f"{summary.rows:,} rows: {_counts(summary)}. Results: {summary.results}")
    if summary.made:
        audio, wall = summary.audio_seconds, summary.wall_seconds
        err.print(f"{audio:,.1f} s of audio in {wall:,.1f} s, start-up included: {audio / wall:,.1f}× real time.")
        shares = ", ".join(f"{stage} {share:.0%}" for stage, share in summary.padding.items())
        err.print(f"Compute spent on padding: {shares}.")
    for line in summary.quality_lines():
        err.print(line)
    if summary.truncated:
        err.print(f"{summary.truncated:,} rows reached a length limit; their records say `truncated`.", style="yellow")
    if summary.warned:
        err.print(f"{summary.warned:,} rows missed the loudness; their records have a `warning`.", style="yellow")


@with_song_load_flags
def batch(
    options: LoadOptions,
    manifest: Annotated[str, typer.Argument(help="JSON Lines, CSV, TSV, Parquet or a list, as a path or URL.")],
    output: Annotated[str | None, typer.Option("--output", "-o", help="A folder, or an s3:// or gs:// URL.")] = None,
    model: ModelName = DEFAULT_MODEL,
    format: Annotated[str | None, typer.Option(help=f"{', '.join(FORMATS)}; wav for speech by default.")] = None,
    sample_rate: SampleRate = None,
    loudness: Loudness = None,
    seed: Annotated[
        int, typer.Option(help="The job's seed. A row without one derives its own from it and its id.")
    ] = 0,
    voice: Annotated[str | None, typer.Option(help="The voice of each row that has none.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="Set a field in the rows that leave it empty; may be repeated."
        ),
    ] = None,
    lexicon: LexiconFile = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            "--column", metavar="FIELD=NAME", help="Take a field from a column's name, number or nested path."
        ),
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Columns to carry into the output; NEW=OLD renames one.")
    ] = None,
    voices: Annotated[str | None, typer.Option(metavar="FOLDER", help="A pool of voices for rows with none.")] = None,
    layout: Annotated[str, typer.Option(help=f"How rows are stored: {', '.join(LAYOUTS)}.")] = "files",
    rows_per_file: Annotated[int | None, typer.Option(help="Rows in each shard; 1,000 by default.")] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Transcribe each row with this Whisper model: a hub id or folder."),
    ] = None,
    max_wer: Annotated[
        float | None,
        typer.Option(help="With --listen: the highest word error rate that passes, from 0 to 1; 0.2 by default."),
    ] = None,
    retries: Annotated[int, typer.Option(help="How often to make a flagged row again, up to 100.")] = 0,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Make every Nth row; I counts from 0.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT or auto.")] = None,
    workers: Annotated[int | None, typer.Option(help="With --ray: how many workers to ask the cluster for.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check every row, and load no weights.")] = False,
    as_json: Json = False,
) -> None:
    """Make every row of a manifest, on all devices. Run it again to resume. Exits with 1 if some rows fail."""
    if ray is not None:
        jax.config.update("jax_platforms", "cpu")  # this machine's accelerators are for its actors
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # it logs a traceback for each error that we explain
    with redirect_stdout(sys.stderr), _metered() as meter:  # Ray prints its notices where --json goes
        summary = run_batch(
            manifest,
            output,
            model,
            format=format,
            sample_rate=sample_rate,
            loudness=loudness,
            seed=seed,
            settings=shared_settings(voice, assignments or []),
            lexicon=lexicon,
            columns=columns,
            keep=keep,
            voices=voices,
            layout=layout,
            rows_per_file=rows_per_file,
            listen=listen,
            max_wer=max_wer,
            retries=retries,
            shard=shard,
            ray=ray,
            workers=workers,
            dry_run=dry_run,
            on_progress=meter.update,
            **options,
        )
    _report(summary, dry_run)
    if as_json:
        print_json(asdict(summary))
    if summary.failed:
        raise typer.Exit(1)
