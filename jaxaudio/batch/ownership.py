"""Telling what a job wrote in its output folder from what is the user's, which is never removed."""

import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxaudio.batch.output.encode import digest_of_folder, size_of_folder
from jaxaudio.models.yue2.song import LOCK, own_files

_STAGED_NAME = re.compile(r"[0-9a-f]{12}-\d+(\.old)?|records")
_EARLY_COPIES = ("audio.wav", "audio.mp3", "audio.opus")  # what a song whose record has no digest may have beside it


def is_untouched(path: Path, record: Mapping[str, Any]) -> bool:
    """Whether `path` is just what `record` says was written. Early records have a size but no digest."""
    if not record or path.is_symlink():
        return False
    if path.is_dir():
        entries = set(path.iterdir()) - {path / LOCK}
        if any(entry.is_symlink() or not entry.is_file() for entry in entries):
            return False
        if "sha256" in record:
            return digest_of_folder(path) == record["sha256"]
        copies = {path / name for name in _EARLY_COPIES}
        return size_of_folder(path) == record.get("bytes") and entries - copies == set(own_files(path))
    if not path.is_file() or path.stat().st_size != record.get("bytes"):
        return False
    with path.open("rb") as file:
        return "sha256" not in record or hashlib.file_digest(file, "sha256").hexdigest() == record["sha256"]


def is_cut_short(path: Path, record: Mapping[str, Any]) -> bool:
    """An editor would have put the new length in a WAV file's header. Other formats cannot be told from an edit."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size >= record.get("bytes", 0):
        return False
    with path.open("rb") as file:
        return file.read(8) in (b"", b"RIFF" + ((record["bytes"] - 8) % 2**32).to_bytes(4, "little"))


def move_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.kept-{number}") for number in itertools.count(1))
    return path.rename(next(itertools.filterfalse(os.path.lexists, names)))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def clear_staging(staging: Path) -> None:
    with suppress(OSError):
        for path in staging.iterdir():
            if _STAGED_NAME.fullmatch(path.name):
                with suppress(OSError):
                    remove(path)
        staging.rmdir()
