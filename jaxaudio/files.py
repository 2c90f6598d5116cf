"""Reading text, and writing files atomically without replacing the user's inputs."""

import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from jaxaudio.errors import JaxAudioError

PathLike = str | os.PathLike[str]
LOCK = ".jaxaudio.lock"  # there while a run holds the folder
_STAGING = ".jaxaudio.partial"
_NOT_CONTENT = {LOCK, _STAGING, "lost+found"}


def resolved(path: PathLike) -> Path:
    """Where a write to `path` lands: links are followed, and `..` undoes a folder even if that is missing."""
    return Path(os.path.realpath(path))


def reachable(path: PathLike) -> Path:
    """A name under which what is written to `path` can be read: `path` itself, unless `..` undoes a missing folder."""
    steps_back = (place for place in (Path(path), *Path(path).parents) if place.name == "..")
    return Path(path) if all(map(os.path.exists, steps_back)) else resolved(path)


def identity(path: PathLike) -> Hashable:
    """Equal for all names of one file or folder, hard links included. It need not exist."""
    place = os.path.realpath(path)
    try:
        status = os.stat(place)
    except OSError:
        return place
    return (status.st_dev, status.st_ino) if status.st_ino else place  # some file systems number no files


def is_stream(path: PathLike) -> bool:
    """Whether it is a device or a pipe, which is written to and never replaced."""
    with suppress(OSError):
        mode = os.stat(path).st_mode
        return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode)
    return False


class Inputs:
    """What a command reads, and so must not replace. A folder means the files that are already in it."""

    def __init__(self, paths: Iterable[PathLike | None] = ()) -> None:
        self._names: dict[Hashable, PathLike] = {}
        self._has_folders = False
        for path in filter(None, paths):
            self.add(path)

    def add(self, path: PathLike) -> None:
        if not is_stream(path):
            self._names.setdefault(identity(path), path)
            self._has_folders |= os.path.isdir(path)

    def check(self, output: PathLike, remedy: str = "Choose another name for the output.") -> None:
        if source := self._names.get(identity(output)):
            raise JaxAudioError(f"Writing {output} would replace {source}, which is an input. {remedy}")
        if self._has_folders and (target := resolved(output)).is_file():
            folders = (self._names.get(identity(parent)) for parent in target.parents)
            if folder := next(filter(None, folders), None):
                raise JaxAudioError(f"Writing {output} would replace a file of {folder}, which is an input. {remedy}")


@contextmanager
def locked(path: PathLike, busy: str) -> Iterator[None]:
    """Hold the lock file `path`, or fail at once with the message `busy`. The system frees a killed run's lock.

    The file is removed afterwards, and so are the folders that were made for it, if they are still empty.
    """
    from filelock import FileLock, Timeout

    file = resolved(Path(path).parent) / Path(path).name
    made = [folder for folder in file.parents if not os.path.exists(folder)]
    lock = FileLock(file, blocking=False, thread_local=False)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except (Timeout, FileNotFoundError):  # the second: another run has just removed the folder
        raise JaxAudioError(busy) from None
    except OSError:
        pass  # some network file systems have no locks, and a folder that cannot be written fails later
    held = identity(file)  # the block may move the folder, and another run then make a lock of its own here
    try:
        yield
    finally:
        with suppress(OSError):
            if stat.S_ISREG((status := file.lstat()).st_mode) and not status.st_size and identity(file) == held:
                file.unlink()  # while it is held, so that it is no other run's
        lock.release()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


@contextmanager
def _writing(path: PathLike, temporary: Path) -> Iterator[None]:
    """Report a failure to write `path`, and remove whatever is left at `temporary`."""
    try:
        yield
    except OSError as error:
        raise JaxAudioError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def written_whole(path: PathLike) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds.

    A file that is replaced passes on its permissions, and its owner and group where the system allows that.
    """
    target = resolved(path)
    temporary = target.parent / f".{uuid.uuid4().hex}.partial"
    with _writing(path, temporary):
        if stream := next(filter(is_stream, (Path(path), target)), None):  # a rename would replace /dev/null itself
            yield stream
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        if replaced := target.is_file() and target.stat():
            temporary.touch(0o600)  # the new content may be as private as the old
        yield temporary
        if replaced:
            _copy_access(replaced, temporary)
        os.replace(temporary, target)


def _copy_access(source: os.stat_result, path: Path) -> None:
    with suppress(OSError, AttributeError):  # Windows has no owners of this kind
        os.chown(path, -1, source.st_gid)
        os.chown(path, source.st_uid, -1)
    allowed = 0o777 if path.stat().st_gid == source.st_gid else 0o707  # another group must not gain access
    with suppress(OSError):  # some file systems have no permissions
        path.chmod(source.st_mode & allowed)


def check_new_folder(path: PathLike) -> None:
    """Refuse a place that holds anything but what a killed `new_folder`, or a new file system, leaves there."""
    target = resolved(path)
    try:
        is_taken = target.exists() and (not target.is_dir() or set(os.listdir(target)) - _NOT_CONTENT)
    except OSError as error:
        raise JaxAudioError(f"Cannot write {path}: {error.strerror}.") from error
    if is_taken:
        raise JaxAudioError(f"{path} already exists. Choose a new or empty folder.")


@contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """Yield a temporary folder, whose entries move into the new or empty folder `path` if the block succeeds.

    `path` itself is never replaced, since it may be a mount point, the working folder, or private.
    """
    target = resolved(path)
    temporary = target / _STAGING
    with locked(target / LOCK, f"Another run is writing {path}. Wait for it, or choose another folder."):
        check_new_folder(path)
        with _writing(path, temporary):
            shutil.rmtree(temporary, ignore_errors=True)  # a killed run's
            temporary.mkdir(parents=True)
            yield temporary
            if set(os.listdir(target)) - _NOT_CONTENT:
                raise OSError("other files have been put there meanwhile")
            for entry in sorted(temporary.iterdir(), key=Path.is_file):  # a manifest goes last
                entry.rename(target / entry.name)


def check_writable(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuse a place where no file can be written, or that is one of `inputs`, before the work that would fill it."""
    if is_stream(path):
        return
    target = resolved(path)
    if os.path.exists(target):  # listing the inputs may take time
        Inputs(inputs).check(path)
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


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Report a failure to read `path`."""
    try:
        yield
    except OSError as error:
        raise JaxAudioError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_bytes(source: PathLike | bytes, count: int) -> bytes:
    """At most the first `count` bytes of a file, given by path or by content."""
    if isinstance(source, bytes):
        return source[:count]
    with reading(source), open(source, "rb") as file:
        return file.read(count)


def sha256_of(source: PathLike | IO[bytes]) -> str:
    """The SHA-256 of a file's content in hexadecimal. The file is given by path, or open and at its start."""
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            return sha256_of(file)
    return hashlib.file_digest(source, "sha256").hexdigest()  # type: ignore[call-overload]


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


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=1, ensure_ascii=False) + "\n").encode()


def write_json(path: PathLike, value: object) -> None:
    write_bytes(path, json_bytes(value))
