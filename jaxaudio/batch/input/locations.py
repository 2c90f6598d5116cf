"""Where a job's inputs are: an absolute path on this machine, or an fsspec URL."""

import io
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from jaxaudio.batch.bucket import explained, open_address
from jaxaudio.batch.store import is_address, protocol_of, shown
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, reading

# Adding an ending would add voices to users' pools, and so change their rows.
VOICE_ENDINGS = (
    *(".wav", ".w64", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".mp4", ".aac", ".webm", ".mka"),
    *(".aif", ".aiff", ".caf", ".au", ".safetensors"),
)
_WEB, _ARCHIVES = ("http", "https"), ("zip", "tar")
# These only read stored bytes. Others log in to machines, start programs, or unpickle what they find.
_IN_CELLS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf", *_WEB, *_ARCHIVES, "file", "memory")
_BLOCK_BYTES = 8 << 20


def location_of(given: PathLike) -> str:
    text = os.fspath(given)
    if not is_address(text):
        return text
    return open_address(text)[1] if protocol_of(text) == "file" and "::" not in text else text


def _split(address: str) -> tuple[str, str, str]:
    """Split a URL into its prefix, path and suffix: ("cache::zip://", "a/b.csv", "::s3://c/d.zip")."""
    protocols, marker, rest = address.partition("://")
    path, joint, later = rest.partition("::")
    return protocols + marker, path, joint + later


def _reader_of(address: str) -> str:
    """The protocol that the path belongs to."""
    return address.partition("://")[0].rpartition("::")[2].lower()


def name_of(location: str) -> str:
    if not is_address(location):
        return os.path.basename(location)
    path = _split(location)[1]
    return posixpath.basename(path.partition("?")[0] if _reader_of(location) in _WEB else path)


def folder_of(location: str) -> str:
    if not is_address(location):
        return str(Path(location).absolute().parent)
    before, path, after = _split(location)
    return before + posixpath.dirname(path.partition("?")[0] if _reader_of(location) in _WEB else path) + after


def joined(folder: PathLike, name: str) -> str:
    """`name` is a path, even if it looks like a URL."""
    if not is_address(folder) or os.path.isabs(name):
        return os.path.join(folder, name)
    before, path, after = _split(str(folder))
    reader = _reader_of(str(folder))
    host, _, inner = ("", "", path) if reader in _ARCHIVES or not path else path.partition("/")
    inner = posixpath.normpath(posixpath.join(inner, quote(name) if reader in _WEB else name))
    if "::" in name or inner.partition("/")[0] == "..":  # either would lead to another server
        raise JaxAudioError(f"The path {name!r:.200} leads out of {shown(folder)}. Write the recording's full address.")
    return before + (f"{host}/{inner}" if path and reader not in _ARCHIVES else inner) + after


def named_in_cell(folder: PathLike, written: str) -> str:
    """A manifest may be untrusted, so its cells can use fewer URL protocols than the command line can."""
    if not is_address(written):
        return joined(folder, written.replace("\\", "/"))
    if not all("://" in link and link.partition("://")[0].lower() in _IN_CELLS for link in written.split("::")):
        raise JaxAudioError(
            f"A manifest cannot name the address {shown(written):.200}. Use one of {', '.join(_IN_CELLS)}, "
            "or a path relative to the manifest."
        )
    return location_of(written)


def is_streamed(location: str) -> bool:
    """Whether the file must be read in order. Not every web server supports range requests."""
    return is_address(location) and _reader_of(location) in _WEB


@contextmanager
def opened(location: str) -> Iterator[io.BufferedReader]:
    """What goes wrong in reading it, too, becomes one message."""
    if not is_address(location):
        with reading(location), open(location, "rb") as local:
            yield local
        return
    files, path = open_address(location)
    # A driver's own read-ahead would fetch the columns of a Parquet file that are not wanted.
    options: dict[str, Any] = {"block_size": 0} if is_streamed(location) else {"cache_type": "none"}
    with explained(location):
        files.invalidate_cache()
        with files.open(path, "rb", **options) as file:
            if getattr(file, "size", None) == 0 and files.isdir(path):  # a bucket opens one as an empty file
                raise JaxAudioError(f"{shown(location)} is a folder. Name one file in it.")
            yield io.BufferedReader(file, 1 << 20)


def read_whole(location: str, max_bytes: int) -> bytes:
    content = bytearray()
    with opened(location) as file:
        while block := file.read(_BLOCK_BYTES):
            content += block
            if len(content) > max_bytes:
                raise JaxAudioError(f"{shown(location)} is larger than the limit of {max_bytes:,} bytes.")
    return bytes(content)


def files_under(folder: str) -> list[str]:
    """Their names within it, with forward slashes. Hidden ones, and those in hidden folders, are left out."""
    if is_address(folder):
        files, root = open_address(folder)
        with explained(folder):
            files.invalidate_cache()
            found = [name.removeprefix(root.rstrip("/")).lstrip("/") for name in files.find(root)]
        names = map(unquote, found) if is_streamed(folder) else found
        return [name for name in names if name and not any(part.startswith(".") for part in name.split("/"))]

    def refuse(error: OSError) -> None:
        raise JaxAudioError(f"Cannot read {error.filename}: {error.strerror}.") from error

    found = []
    for place, folders, plain in os.walk(folder, onerror=refuse, followlinks=True):
        above = {os.path.realpath(parent) for parent in Path(place, "_").parents}  # a link to one would never end
        folders[:] = [name for name in folders if name[0] != "." and os.path.realpath(Path(place, name)) not in above]
        found += [Path(place, name).relative_to(folder).as_posix() for name in plain if name[0] != "."]
    return found
