"""A row's result as files: in the staging folder, from which the job moves them into place, or else as bytes."""

import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxaudio.audio.shaping import Shaping
from jaxaudio.audio.sound import Audio, Timing
from jaxaudio.batch.store import cannot_write
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import sha256_of


class Attempt(NamedTuple):
    """One attempt at making a row."""

    seed: int | None
    flags: tuple[str, ...]
    word_error_rate: float | None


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
    sample_rate: int | None = None  # as written; a song that stops before its audio has none
    segments: tuple[Timing, ...] = ()
    flags: tuple[str, ...] = ()
    transcript: str | None = None
    word_error_rate: float | None = None
    words: int = 0  # that the rate is a share of
    attempts: tuple[Attempt, ...] = ()  # every take in order, if there was more than one or the row is rejected
    seed: int | None = None
    rejected: bool = False  # no take passed, and this is the best
    files: Mapping[str, bytes] = {}  # with no staging folder: speech under "", or a song's files by name


def record_digest(digests: Mapping[str, str]) -> str:
    """The `sha256` that a record gives for one file, whose digest is under "", or for a song's files by name."""
    return digests.get("") or hashlib.sha256(ascii(sorted(digests.items())).encode()).hexdigest()


def song_file(shaping: Shaping) -> str:
    """The name of the audio that was asked for. A song's own file stays as the model made it."""
    is_own_name_taken = shaping.format == "flac" and shaping != Shaping("flac")
    return "audio.shaped.flac" if is_own_name_taken else f"audio.{shaping.format}"


def _speech(line: int, audio: Audio, path: str | None, shaping: Shaping) -> Outcome:
    warnings: list[str] = []
    content = shaping.encode(audio.samples, audio.sample_rate, warnings.append)
    if path:
        Path(path).write_bytes(content)
    return Outcome(
        line,
        size=len(content),
        seconds=audio.seconds,
        truncated=audio.truncated,
        sha256=hashlib.sha256(content).hexdigest(),
        warning=" ".join(warnings),
        sample_rate=shaping.rate_for(audio.sample_rate),
        segments=audio.segments,
        files={} if path else {"": content},
    )


def _song(line: int, song: Any, path: str, shaping: Shaping) -> Outcome:
    warnings: list[str] = []
    song.save(path)
    if (audio := song.audio) and shaping != Shaping("flac"):
        Path(path, song_file(shaping)).write_bytes(shaping.encode(audio.samples, audio.sample_rate, warnings.append))
    files = list(Path(path).iterdir())
    return Outcome(
        line,
        size=sum(file.stat().st_size for file in files),
        seconds=audio.seconds if audio else 0.0,
        truncated=song.truncated,
        sha256=record_digest({file.name: sha256_of(file) for file in files}),
        warning=" ".join(warnings),
        sample_rate=shaping.rate_for(audio.sample_rate) if audio else None,
    )


def _song_as_bytes(line: int, song: Any, shaping: Shaping) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="jaxaudio-") as folder:  # a song can only save itself to a folder
        outcome = _song(line, song, folder, shaping)
        return outcome._replace(files={path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())})


def stage(line: int, result: Any, staging: Path | None, name: str, shaping: Shaping) -> Outcome:
    """`result` is speech, which becomes a file, or a song, which becomes a folder."""
    is_speech = isinstance(result, Audio)
    try:
        if staging is None:
            return _speech(line, result, None, shaping) if is_speech else _song_as_bytes(line, result, shaping)
        return (_speech if is_speech else _song)(line, result, f"{staging}/{name}", shaping)._replace(staged=name)
    except (OSError, JaxAudioError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if isinstance(cause, OSError):
            raise cannot_write(staging.parent if staging else Path(tempfile.gettempdir()), cause) from error
        raise
