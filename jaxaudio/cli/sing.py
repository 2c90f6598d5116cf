"""jaxaudio sing"""

import json
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from jaxaudio.audio.encoders import FORMATS
from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.output.encode import song_file
from jaxaudio.cli.common import (
    Json,
    LoadOptions,
    Loudness,
    ModelName,
    SampleRate,
    Seed,
    err,
    print_json,
    with_song_load_flags,
)
from jaxaudio.cli.song_folders import SongFolder, check_replaceable, new_takes, record, saved_takes, write_shaped
from jaxaudio.errors import JaxAudioError, check_number, warn
from jaxaudio.files import Inputs, PathLike, read_json, read_text
from jaxaudio.models.base import warn_if_noise
from jaxaudio.models.registry import open_model
from jaxaudio.models.yue2.model import TRUNCATED, YuE2
from jaxaudio.models.yue2.recipe.stages import SongJob
from jaxaudio.models.yue2.request import SongRequest
from jaxaudio.models.yue2.song import SongResult

_CODES_PER_SECOND = 25
_SAMPLING_HELP = "such as temperature=0.8,top_k=50."


def _lyrics(given: str | None, file: Path | None) -> str | None:
    if given is not None and file is not None:
        raise JaxAudioError("Give --lyrics or --lyrics-file, not both.")
    # A mistyped file name must be an error, and not a song.
    if given and (os.path.isfile(given) or re.fullmatch(r"[^\n]*\.(txt|lrc|md)", given, re.IGNORECASE)):
        return read_text(given)
    return read_text(file) if file else given


def _sampling(flag: str, text: str | None) -> dict[str, Any]:
    try:
        pairs = (setting.split("=") for setting in (text or "").replace(",", " ").split())
        return {name: json.loads(value) for name, value in pairs}
    except ValueError as error:
        raise JaxAudioError(f"{flag} takes settings {_SAMPLING_HELP}") from error


def _overridden(mapping: Any, flags: dict[str, Any], base: Path | None) -> SongRequest:
    if isinstance(mapping, dict):
        replaced = {other for name, other in (("style", "tags"), ("abc", "abc_path")) if name in flags}
        mapping = {key: value for key, value in mapping.items() if key not in replaced}
        for name, value in flags.items():
            before = mapping.get(name)
            mapping[name] = before | value if isinstance(before, dict) and isinstance(value, dict) else value
    return SongRequest.from_json(mapping, base)


def _score_file(request: Path | None, mapping: Any) -> Path | None:
    name = mapping.get("abc_path")
    return request.parent / name.replace("\\", "/") if request and isinstance(name, str) else None


def _opening(folder: Path | None, seconds: float | None) -> tuple[SongResult | None, np.ndarray | None]:
    """The song to continue from, and the codes that are kept of it."""
    if folder is None:
        if seconds is not None:
            raise JaxAudioError("--keep-seconds goes with --continue-from.")
        return None, None
    song = SongResult.load(folder)
    if song.codes is None:
        raise JaxAudioError(f"The song in {folder} has no codes yet. Finish it with --resume.")
    check_number("--keep-seconds", seconds, 0, len(song.codes) / _CODES_PER_SECOND)
    return song, song.codes if seconds is None else song.codes[: round(seconds * _CODES_PER_SECOND)]


def _make(model: YuE2, takes: dict[SongJob, SongFolder]) -> None:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as progress:
        bars = {job: progress.add_task(job.request.id, total=None) for job in takes}
        for job, stages in record(model.engine, takes):
            done, most = job.progress
            progress.update(bars[job], description=f"{job.request.id}: {job.stage}", completed=done, total=most or None)
            for stage in stages:
                err.print(f"{takes[job].path}: saved the {stage} stage ({job.song.timing.get(stage, 0):.1f} s).")


def _summary(job: SongJob, take: SongFolder, file: str) -> dict[str, Any]:
    song = job.song
    facts = {name: getattr(song, name) for name in ("stages", "abc_truncated", "semantic_truncated", "is_noise")}
    facts["audio"] = song.audio and str(take.path / file)
    seconds = song.audio and song.audio.seconds
    return {"path": str(take.path), "id": job.request.id, "seed": job.request.seed, "seconds": seconds, **facts}


@with_song_load_flags
def sing(
    options: LoadOptions,
    request: Annotated[Path | None, typer.Argument(help="A request as JSON. Flags override its keys.")] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="Each song gets a folder here, named by its id.")
    ] = ...,  # type: ignore[assignment]
    model: ModelName = "yue2",
    style: Annotated[str | None, typer.Option(help="The language, genre, instruments, voice and tempo.")] = None,
    lyrics: Annotated[str | None, typer.Option(help="The lyrics, or a file that holds them.")] = None,
    lyrics_file: Annotated[Path | None, typer.Option(help="A UTF-8 file of lyrics.")] = None,
    abc: Annotated[Path | None, typer.Option("--abc", "--abc-file", help="Your own score, in ABC notation.")] = None,
    cot: Annotated[str | None, typer.Option(help="The score to plan: full (default), melody or off.")] = None,
    seed: Seed = None,
    id: Annotated[str | None, typer.Option(help="The name of the song's folder; by default, song.")] = None,
    cfg_scale: Annotated[
        float | None, typer.Option(help="Guidance, 0 to 20; 1 (none), or 1.01 with --cot off.")
    ] = None,
    abc_sampling: Annotated[str | None, typer.Option(help=f"Sampling of the score, {_SAMPLING_HELP}")] = None,
    semantic_sampling: Annotated[str | None, typer.Option(help=f"Sampling of the codes, {_SAMPLING_HELP}")] = None,
    steps: Annotated[int | None, typer.Option(help="Steps of the acoustic solver; by default 32.")] = None,
    force_seconds: Annotated[float | None, typer.Option(help="Make exactly this many seconds of audio.")] = None,
    count: Annotated[int, typer.Option(help="Make this many takes as one batch, with consecutive seeds.")] = 1,
    stop_after: Annotated[str | None, typer.Option(help="The last stage to run: plan, semantic or latents.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue what the output folder holds.")] = False,
    continue_from: Annotated[
        Path | None, typer.Option(help="A saved song's folder: make a new song that begins with its score and codes.")
    ] = None,
    keep_seconds: Annotated[
        float | None, typer.Option(help="For --continue-from: how much of that song to keep; by default all of it.")
    ] = None,
    format: Annotated[str, typer.Option(help=f"{', '.join(FORMATS)}; written beside audio.flac.")] = "flac",
    sample_rate: SampleRate = None,
    loudness: Loudness = None,
    as_json: Json = False,
) -> None:
    """Turn a style and lyrics into a song. The default seed is upstream's, 831001."""
    shaping = Shaping(format, sample_rate, loudness)
    file = song_file(shaping)
    flags = {
        "style": style,
        "lyrics": _lyrics(lyrics, lyrics_file),
        "abc": abc and read_text(abc),
        "cot": cot,
        "seed": seed,
        "id": id,
        "cfg_scale": cfg_scale,
        "abc_sampling": _sampling("--abc-sampling", abc_sampling),
        "semantic_sampling": _sampling("--semantic-sampling", semantic_sampling),
        "steps": steps,
        "force_seconds": force_seconds,
        "stop_after": stop_after,
    }
    flags = {name: value for name, value in flags.items() if value not in (None, {})}
    given = read_json(request) if request else {}
    if continue_from and (request or resume):
        raise JaxAudioError("--continue-from has the saved song's request. Leave out the request file and --resume.")
    source, codes = _opening(continue_from, keep_seconds)
    if source:
        given = source.request.to_json()
    with ExitStack() as locks:
        if resume and request is None and not {"style", "lyrics"} <= flags.keys():
            flags.pop("id", None)
            takes = saved_takes(output, id, lambda saved: _overridden(saved.to_json(), flags, None), locks)
        else:
            wanted = _overridden(given, flags, request.parent if request else None)
            takes = new_takes(output, wanted, count, resume, locks)
        singer = open_model(model, **options)
        if not isinstance(singer, YuE2):
            raise JaxAudioError(f"{singer.name} makes speech, not songs. Use `jaxaudio speak`.")
        jobs = {singer.prepare(take.request, earlier=take.earlier or source, codes=codes): take for take in takes}
        read: list[PathLike | None] = [request, _score_file(request, given), lyrics, lyrics_file, abc]
        check_replaceable(jobs, Inputs(path for path in read if path and os.path.isfile(path)))
        if any(job.song.stages_left for job in jobs):
            singer.load()
            warn_if_noise(singer)
        for job, take in jobs.items() if source else ():  # or --resume, after a kill, would plan another score
            job.song.save(take.path)
        _make(singer, jobs)
        for job, take in jobs.items():
            if job.song.audio:
                write_shaped(take.path, shaping)
    for job, take in jobs.items():
        if job.song.truncated:
            warn(f"{take.path}: {TRUNCATED}")
        if audio := job.song.audio:
            err.print(f"The song is {take.path / file}: {audio.seconds:.1f} s, seed {job.request.seed}.")
    if as_json:
        print_json({"model": singer.name, "songs": [_summary(job, take, file) for job, take in jobs.items()]})
    if errors := [job.error for job in jobs if job.error]:
        raise errors[0]
