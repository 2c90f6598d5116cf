"""Songs that are made into folders, each stage saved as it finishes, so that stopping loses only the running one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.files import check_writable
from jaxaudio.models.speech_request import MAX_SEED
from jaxaudio.models.yue2 import saved
from jaxaudio.models.yue2.engine import SongJob
from jaxaudio.models.yue2.request import SongRequest
from jaxaudio.models.yue2.song import SongResult
from jaxaudio.runtime.engine import Engine

MAX_TAKES = 1000
_LEFTOVERS = (saved.PROGRESS, "failure.json", ".*.partial")  # of a run, ours or upstream's, that finished no stage


@dataclass(frozen=True)
class Take:
    folder: Path
    request: SongRequest
    earlier: SongResult | None  # what the folder holds


def new_takes(output: Path, request: SongRequest, count: int, resume: bool) -> list[Take]:
    """One song goes to `output/<id>`, as upstream's does. Several go to `<id>-1`, `<id>-2` and so on."""
    check_number("--count", count, 1, MAX_TAKES, whole=True)
    if count == 1:
        return [_take(output if saved.holds_song(output) else output / request.id, request, resume)]
    requests = [replace(request, id=f"{request.id}-{i + 1}", seed=(request.seed + i) & MAX_SEED) for i in range(count)]
    return [_take(output / one.id, one, resume) for one in requests]


def _take(folder: Path, request: SongRequest, resume: bool) -> Take:
    check_writable(folder / saved.PROGRESS)
    if resume and saved.holds_song(folder):
        return Take(folder, request, SongResult.load(folder))
    if any(not any(map(path.match, _LEFTOVERS)) for path in folder.glob("*")):
        remedy = "Add --resume to continue its song, or choose" if saved.holds_song(folder) else "Choose"
        raise JaxAudioError(f"{folder} is not empty. {remedy} another folder or --id.")
    return Take(folder, request, None)


def saved_takes(output: Path, id: str | None, amended: Callable[[SongRequest], SongRequest]) -> list[Take]:
    """The song in `output`, or those in its subfolders, each under its own saved request."""
    folders = [output] if saved.holds_song(output) else sorted(filter(saved.holds_song, output.glob("*/")))
    songs = {folder: SongResult.load(folder) for folder in folders if id is None or folder in (output, output / id)}
    if not songs:
        raise JaxAudioError(f"{output} holds no song to resume. Give a request, or --style and --lyrics.")
    return [Take(folder, amended(song.request), song) for folder, song in songs.items()]


def record(engine: Engine, takes: Mapping[SongJob, Take]) -> Iterator[tuple[SongJob, tuple[str, ...]]]:
    """Run the jobs together. Yields each one that has progressed, with the stages that were just saved."""
    written = {job: len(take.earlier.stages) if take.earlier else 0 for job, take in takes.items()}
    for job, take in takes.items():
        if job.song.stages_left:
            saved.write_progress(job.song, take.folder)
        engine.add(job)
    while engine.busy:
        for job in engine.step():
            stages = job.song.stages[written[job] :]
            for stage in stages:
                saved.write_stage(job.song, stage, takes[job].folder)
            written[job] += len(stages)
            yield job, stages
