"""Reading text and writing files whole, with errors a user can act on."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jaxaudio.errors import JaxAudioError

PathLike = str | os.PathLike[str]


@contextmanager
def written_whole(path: PathLike) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    if target.is_char_device() or target.is_fifo():  # a rename would replace /dev/null itself
        yield target
        return
    temporary = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        os.replace(temporary, target)
    except OSError as error:
        raise JaxAudioError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        with suppress(OSError):
            temporary.unlink()


def check_writable(path: PathLike) -> None:
    """Refuse a place where no file can be written, before the work that would fill it."""
    target = Path(path).absolute()
    nearest = next(place for place in (target, *target.parents) if os.path.exists(place))
    if (nearest == target) == nearest.is_dir() or not os.access(nearest, os.W_OK):
        kind = "a folder" if nearest == target and nearest.is_dir() else "not a folder that can be written to"
        raise JaxAudioError(f"Cannot write {path}: {nearest} is {kind}.")


def write_bytes(path: PathLike, content: bytes) -> None:
    with written_whole(path) as temporary:
        temporary.write_bytes(content)


def decode_text(content: bytes, source: object) -> str:
    """UTF-8, with or without a byte-order mark; any line ending becomes LF."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise JaxAudioError(f"{source} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise JaxAudioError(f"{source} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(source: PathLike | bytes, count: int) -> bytes:
    """At most the first `count` bytes of a file, given by path or by content."""
    if isinstance(source, bytes):
        return source[:count]
    try:
        with open(source, "rb") as file:
            return file.read(count)
    except OSError as error:
        raise JaxAudioError(f"Cannot read {source}: {error.strerror}.") from error


def read_text(path: PathLike, max_bytes: int = 64 << 20) -> str:
    content = read_bytes(path, max_bytes + 1)
    if len(content) > max_bytes:
        raise JaxAudioError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
    return decode_text(content, path)


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise JaxAudioError(f"{path} is not valid JSON: {error}.") from error


def write_json(path: PathLike, value: object) -> None:
    write_bytes(path, (json.dumps(value, indent=1, ensure_ascii=False) + "\n").encode())
