"""Songs that are made into folders, each stage saved as it finishes, so that stopping loses only the running one."""

import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.output.encode import song_file
from jaxaudio.errors import JaxAudioError, check_number, warn
from jaxaudio.files import LOCK, Inputs, check_writable, identity, locked, reachable, read_bytes, write_bytes
from jaxaudio.models.speech_request import MAX_SEED
from jaxaudio.models.yue2.recipe.stages import SongJob
from jaxaudio.models.yue2.request import SongRequest
from jaxaudio.models.yue2.song import PROGRESS, SongResult, holds_song, replaced_files, write_progress, write_stage
from jaxaudio.runtime.engine import Engine

MAX_TAKES = 1000
_OTHER_OPEN_FILES = 256
_LEFTOVERS = (LOCK, "failure.json", ".*.partial")  # of a run, ours or upstream's, that finished no stage


@dataclass(frozen=True)
class SongFolder:
    path: Path
    request: SongRequest
    earlier: SongResult | None  # what the folder holds


def new_takes(output: Path, request: SongRequest, count: int, resume: bool, locks: ExitStack) -> list[SongFolder]:
    """One song goes to `output/<id>`, as upstream's does. Several go to `<id>-1`, `<id>-2` and so on.

    No other run gets these folders until `locks` is closed.
    """
    check_number("--count", count, 1, MAX_TAKES, whole=True)
    output = reachable(output)
    if count == 1:
        requests = {output if holds_song(output) else output / request.id: request}
    else:
        seeds = {f"{request.id}-{i + 1}": (request.seed + i) & MAX_SEED for i in range(count)}
        requests = {output / id: replace(request, id=id, seed=seed) for id, seed in seeds.items()}
    _hold(requests, locks)
    return [_take(folder, one, resume) for folder, one in requests.items()]


def _hold(folders: Collection[Path], locks: ExitStack) -> None:
    """A folder is looked into only once it is held, or what was seen could change."""
    with suppress(ImportError, ValueError, OSError):  # each lock is an open file, and a process may get only 256
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := len(folders) + _OTHER_OPEN_FILES):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    for folder in folders:
        busy = f"Another run is writing {folder}. Wait for it, or choose another folder or --id."
        locks.enter_context(locked(folder / LOCK, busy))


def _take(folder: Path, request: SongRequest, resume: bool) -> SongFolder:
    check_writable(folder / PROGRESS)
    is_song = holds_song(folder)
    if resume and is_song:
        return SongFolder(folder, request, SongResult.load(folder))
    leftovers = (*_LEFTOVERS, PROGRESS) if is_song else _LEFTOVERS
    if any(not any(map(path.match, leftovers)) for path in folder.glob("*")):
        remedy = "Add --resume to continue its song, or choose" if is_song else "Choose"
        raise JaxAudioError(f"{folder} is not empty. {remedy} another folder or --id.")
    return SongFolder(folder, request, None)


def saved_takes(
    output: Path, id: str | None, amended: Callable[[SongRequest], SongRequest], locks: ExitStack
) -> list[SongFolder]:
    """The song in `output`, or those in its subfolders, each under its own saved request."""
    output = reachable(output)
    found = [output] if holds_song(output) else sorted(filter(holds_song, output.glob("*/")))
    wanted = [folder for folder in found if id is None or folder in (output, output / id)]
    folders = {identity(folder): folder for folder in wanted}.values()  # a link to a song is not a second song
    if not folders:
        raise JaxAudioError(f"{output} holds no song to resume. Give a request, or --style and --lyrics.")
    _hold(folders, locks)
    songs = {folder: SongResult.load(folder) for folder in folders}
    return [SongFolder(folder, amended(song.request), song) for folder, song in songs.items()]


def check_replaceable(takes: Mapping[SongJob, SongFolder], inputs: Inputs) -> None:
    """Refuse, before the work, to replace a file that is an input or is not the song's own."""
    for job, take in takes.items():
        for stage in job.song.stages_left[:1]:
            for path in replaced_files(stage, take.path):
                inputs.check(path, "Give a copy of it.")


def record(engine: Engine, takes: Mapping[SongJob, SongFolder]) -> Iterator[tuple[SongJob, tuple[str, ...]]]:
    """Run the jobs together. Yields each one that has progressed, with the stages that were just saved."""
    written = {job: len(take.earlier.stages) if take.earlier else 0 for job, take in takes.items()}
    for job, take in takes.items():
        if job.song.stages_left:
            write_progress(job.song, take.path)
        engine.add(job)
    while engine.busy:
        for job in engine.step():
            stages = job.song.stages[written[job] :]
            for stage in stages:
                write_stage(job.song, stage, takes[job].path)
            written[job] += len(stages)
            yield job, stages


def write_shaped(folder: Path, shaping: Shaping) -> None:
    """Beside the song's own file, and from it, so that a resumed run gives the same bytes and changes nothing."""
    if shaping == Shaping("flac"):
        return
    audio, path = SongResult.load(folder).audio, folder / song_file(shaping)
    assert audio
    content = shaping.encode(audio.samples, audio.sample_rate, lambda message: warn(f"{path}: {message}"))
    if path.is_file() and read_bytes(path, len(content) + 1) == content:
        return
    if os.path.lexists(path):
        names = (f"{path}.kept-{number}" for number in itertools.count(1))
        try:
            kept = path.rename(next(itertools.filterfalse(os.path.lexists, names)))
            warn(f"{path} held other audio, which is kept as {kept.name}.")
        except OSError as error:
            raise JaxAudioError(f"Cannot write {path}: {error.strerror}.") from error
    write_bytes(path, content)
