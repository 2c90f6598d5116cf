"""Writing a row's result into the staging folder, from which the job moves it into place."""

import errno
import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

from jaxaudio.audio.sound import Audio
from jaxaudio.batch.fingerprints import digest_of_file
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.yue2.song import LOCK

FORMATS = ("wav", "flac", "mp3", "opus")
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


def stage(line: int, result: Any, staging: Path, name: str, format: str | None) -> Outcome:
    """`result` is speech, which becomes a file, or a song, which becomes a folder."""
    path = f"{staging}/{name}"
    try:
        if isinstance(result, Audio):
            content = result.encode(format or "wav")
            _write_file(path, content)
            digest = hashlib.sha256(content).hexdigest()
            return Outcome(line, None, name, len(content), result.seconds, result.truncated, digest)
        result.save(path)
        if result.audio and format not in (None, "flac"):
            result.audio.save(f"{path}/audio.{format}")
        seconds = result.audio.seconds if result.audio else 0.0
        return Outcome(line, None, name, size_of_folder(path), seconds, result.truncated, digest_of_folder(Path(path)))
    except (OSError, JaxAudioError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if isinstance(cause, OSError):
            raise cannot_write(staging.parent, cause) from error
        raise
