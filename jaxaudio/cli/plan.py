"""jaxaudio plan"""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.input.manifest import Manifest
from jaxaudio.batch.input.model import describe_model
from jaxaudio.batch.input.rows import RowMaker
from jaxaudio.batch.input.voices import VoicePool
from jaxaudio.cli.batch import shared_settings
from jaxaudio.cli.common import AsPlatform, Json, LoadOptions, ModelName, out, print_json, with_song_load_flags
from jaxaudio.errors import check_choice, check_number
from jaxaudio.models.registry import DEFAULT_MODEL, open_model
from jaxaudio.runtime.backend import Backend
from jaxaudio.study.planning.proposal import plan_ladders
from jaxaudio.study.planning.sample import read_sample

_SOURCES = {"force_seconds": "forced", "results": "from the results", "text": "estimated from the text"}


def _show(report: dict[str, Any]) -> None:
    current, proposed = report["current"], report["proposed"]
    sources = ", ".join(f"{share:.0%} {_SOURCES[name]}" for name, share in report["lengths_from"].items())
    out.print(f"{report['model']} on a {report['platform'].upper()}, at batch {report['batch_size']}")
    out.print(f"An estimate from {report['rows_rehearsed']:,} of {report['rows']:,} rows. Lengths: {sources}.")
    out.print("padding     current  proposed")
    for stage, share in current["padding"].items():
        out.print(f"{stage:10}{share:9.1%}{proposed['padding'][stage]:10.1%}")
    out.print(f"programs  {current['programs']:9}{proposed['programs']:10}")
    out.print(f'Current:  --rungs "{current["rungs"]}"')
    out.print(f'Proposed: --rungs "{proposed["rungs"]}"')


@with_song_load_flags
def plan(
    options: LoadOptions,
    manifest: Annotated[str, typer.Argument(help="The rows of a job, as `batch` takes them.")],
    model: ModelName = DEFAULT_MODEL,
    results: Annotated[
        Path | None, typer.Option(help="An earlier job's output folder or results file, which gives true lengths.")
    ] = None,
    programs: Annotated[
        int | None, typer.Option(help="The most programs to propose; by default, as many as the ladders have now.")
    ] = None,
    platform: AsPlatform = None,
    voice: Annotated[str | None, typer.Option(help="As for `batch`: the voice of rows that name none.")] = None,
    voices: Annotated[str | None, typer.Option(help="As for `batch`: a folder of voices to draw from.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", help="As for `batch`: NAME=VALUE for rows that leave it out.")
    ] = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="FIELD=NAME", help="As for `batch`: the column of a field.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Estimate a batch job's padding, and propose rungs that lower it. It reads no weights and compiles nothing."""
    check_choice("--as", platform, ("gpu", "tpu"))
    check_number("--programs", programs, 1, 100_000, whole=True)
    table, settings = Manifest(manifest, column), shared_settings(voice, assignments or [])
    opened = open_model(model, **options | ({"device": Backend.of(None, platform)} if platform else {}))
    pool = None if voices is None else VoicePool(voices, None)
    maker = RowMaker(describe_model(opened, fingerprint=False), table.folder, Shaping("wav"), 0, settings, pool)
    (print_json if as_json else _show)(plan_ladders(opened, read_sample(table, maker, results), programs))
