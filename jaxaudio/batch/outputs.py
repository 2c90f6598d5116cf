"""Writing a row's result into the staging folder, from which the job moves it into place."""

import errno
import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

from jaxaudio.audio.shaping import Shaping
from jaxaudio.audio.sound import Audio
from jaxaudio.batch.fingerprints import digest_of_file
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.yue2.song import LOCK

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)  # Windows would translate line ends


class Outcome(NamedTuple):
    """What a worker has to say of one row."""

    line: int
    error: str | None = None
    staged: str = ""  # its name in the staging folder
    size: int = 0
    seconds: float = 0.0
    truncated: bool = False
    sha256: str = ""
    warning: str = ""


class CannotWrite(JaxAudioError):
    """The output folder's fault and not a row's, so the job stops."""


def cannot_write(folder: Path, error: OSError) -> CannotWrite:
    remedy = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Put that right"
    return CannotWrite(
        f"Cannot write to {folder}: {error.strerror or error}. {remedy} and run the same command again; "
        "the rows that are finished are kept."
    )


def size_of_folder(folder: Path | str) -> int:
    with os.scandir(folder) as entries:
        return sum(entry.stat().st_size for entry in entries if entry.is_file())


def digest_of_folder(folder: Path) -> str:
    listing = sorted((path.name, digest_of_file(path)) for path in folder.iterdir() if path.name != LOCK)
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def _write_file(path: str, content: bytes) -> None:
    """Three system calls, since after each one this thread must wait its turn for the interpreter."""
    descriptor = os.open(path, _NEW_FILE, 0o666)
    try:
        rest = memoryview(content)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    finally:
        os.close(descriptor)


def song_file(shaping: Shaping) -> str:
    """The name of the audio that was asked for. A song's own file stays as the model made it."""
    is_own_name_taken = shaping.format == "flac" and shaping != Shaping("flac")
    return "audio.shaped.flac" if is_own_name_taken else f"audio.{shaping.format}"


def stage(line: int, result: Any, staging: Path, name: str, shaping: Shaping) -> Outcome:
    """`result` is speech, which becomes a file, or a song, which becomes a folder."""
    path = f"{staging}/{name}"
    warnings: list[str] = []
    try:
        if isinstance(result, Audio):
            content = shaping.encode(result.samples, result.sample_rate, warnings.append)
            _write_file(path, content)
            size, seconds, digest = len(content), result.seconds, hashlib.sha256(content).hexdigest()
        else:
            result.save(path)
            if (audio := result.audio) and shaping != Shaping("flac"):
                content = shaping.encode(audio.samples, audio.sample_rate, warnings.append)
                _write_file(f"{path}/{song_file(shaping)}", content)
            size, seconds, digest = size_of_folder(path), audio.seconds if audio else 0.0, digest_of_folder(Path(path))
        return Outcome(line, None, name, size, seconds, result.truncated, digest, " ".join(warnings))
    except (OSError, JaxAudioError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if isinstance(cause, OSError):
            raise cannot_write(staging.parent, cause) from error
        raise
