"""The store that holds a job's output, at a path or at a URL such as s3://bucket/name."""

import errno
import math
import os
import re
import shutil
import stat
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, locked, resolved, sha256_of

JOURNAL_PART = re.compile(r"\.(results(?:-\d+-of-\d+)?)\.journal-[0-9a-f]{12}-\d+\.jsonl")
_STAGED_NAME = re.compile(r"[0-9a-f]{12}-\d+(\.old)?|spooled-\d+|records")
RUN_AGAIN = "run the same command again; the rows that are finished are kept."
_PROTOCOL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)(?:://|::(?=.*://))")  # one letter would be a Windows drive
_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*")
EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}  # by protocol


def protocol_of(text: object) -> str | None:
    match = _PROTOCOL.match(text) if isinstance(text, str) else None
    return match[1].lower() if match else None


def is_address(text: object) -> bool:
    return protocol_of(text) is not None


def shown(text: object) -> str:
    """Return the text without the passwords and signatures of its URLs."""
    return _QUERY.sub(r"\1", _PASSWORD.sub("", str(text)))


def plain_form(address: str) -> str:
    """Normalise a URL, so that gs:// and gcs://, or a cached and a direct URL, compare equal."""
    protocol, _, path = shown(address).rpartition("::")[2].partition("://")
    return f"{EXTRAS.get(protocol.lower(), protocol.lower())}://{path.strip('/')}"


class CannotWrite(JaxAudioError):
    """A fault of the output and not of one row, so the job stops."""


def cannot_write(folder: Path, error: OSError) -> CannotWrite:
    remedy = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Put that right"
    return CannotWrite(f"Cannot write to {folder}: {error.strerror or error}. {remedy} and {RUN_AGAIN}")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def clear_staging(staging: Path) -> None:
    """Remove a staging folder, unless it holds files that no job wrote."""
    with suppress(OSError):
        for path in staging.iterdir():
            if _STAGED_NAME.fullmatch(path.name):
                with suppress(OSError):
                    remove(path)
        staging.rmdir()


def inside(path: str, name: str) -> str:
    """The object that a key of `Store.sizes` or `Store.digests` stands for."""
    return f"{path}/{name}" if name else path


class Share(NamedTuple):
    """The rows that a job makes, as in --shard I/N. A job without that flag has a `total` of 0."""

    part: int = 0
    total: int = 0

    @classmethod
    def named_in(cls, name: str) -> Self:
        """The share of the job that wrote a results file, journal part, staging folder or lock."""
        match = re.search(r"results-(\d+)-of-(\d+)", name)
        return cls(int(match[1]), int(match[2])) if match else cls()

    @property
    def stem(self) -> str:
        return f"results-{self.part}-of-{self.total}" if self.total else "results"

    def has(self, position: int) -> bool:
        return not self.total or position % self.total == self.part

    def overlaps(self, other: "Share") -> bool:
        return (self.part - other.part) % math.gcd(self.total or 1, other.total or 1) == 0

    def covers(self, other: "Share") -> bool:
        return (other.total or 1) % (self.total or 1) == 0 and self.has(other.part)


class Store(ABC):
    """A folder in which each object appears whole or not at all. Names are relative, with forward slashes.

    Any thread may call any method, but only one may append. A fault is an `OSError` or a `CannotWrite`.
    """

    folder: Path | None = None  # if it is on a disk
    staging: Path  # for files that are still being written; it exists while the store is open

    @abstractmethod
    def where(self, name: str = "") -> str:
        """The full path or URL, to show to the user."""

    @abstractmethod
    def opened(self, share: Share, layout: str) -> AbstractContextManager[None]:
        """Hold the store for one job. This refuses a job that overlaps a running one, or has another layout."""

    @abstractmethod
    def list(self, prefix: str = "", deep: bool = False) -> Iterator[tuple[str, int]]:
        """The name and size of each object that starts with `prefix`. A folder on a disk ends with a slash."""

    @abstractmethod
    def sizes(self, path: str) -> dict[str, int] | None:
        """What has the name `path`: one object under "", a folder's entries by name, or None."""

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A seekable file to read, or FileNotFoundError."""

    @abstractmethod
    def put(self, name: str, source: Path | bytes, replace: bool = True) -> None:
        """Store bytes, or use up a staged file. Without `replace`, a taken name is a FileExistsError."""

    @abstractmethod
    def append(self, name: str, lines: Iterable[str]) -> None:
        """Add lines to a results file. In a bucket, they go into journal parts beside it."""

    @abstractmethod
    def move(self, name: str, to: str) -> None: ...

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete an object or an empty folder, which need not exist."""

    @abstractmethod
    def check_name(self, name: str) -> None:
        """Refuse a row's name that cannot be stored here."""

    def digests(self, path: str) -> dict[str, str]:
        """Like `sizes`, with each object's SHA-256."""
        return {name: self._digest(inside(path, name)) for name in self.sizes(path) or ()}

    def _digest(self, name: str) -> str:
        with self.open(name) as file:
            return sha256_of(file)

    def journal_parts(self) -> Iterable[str]:
        """The objects that `append` has added, which the caller deletes once it has replaced the results file."""
        return ()

    def new_path(self) -> Path:
        return self.staging / f"spooled-{uuid.uuid4().int}"

    def abandon(self) -> None:  # noqa: B027
        """Stop waiting for a server that does not answer."""

    @contextmanager
    def _locked(self, folder: Path, prefix: str, share: Share, layout: str) -> Iterator[None]:
        """Each job takes a lock of its own, and then tries those of the jobs that it cannot run beside."""
        own, ending = f"{prefix}.{share.stem}.{layout}.lock", f".{layout}.lock"
        busy = f"Another job is writing {self}. Wait for it, or give the jobs one layout and --shard I/N with one N."
        with locked(folder / own, busy):
            for path in folder.glob(f"{prefix}.results*.lock"):
                if path.name != own and (share.overlaps(Share.named_in(path.name)) or not path.name.endswith(ending)):
                    with locked(path, busy):
                        pass
            yield

    def __str__(self) -> str:
        return self.where()


class LocalStore(Store):
    folder: Path

    def __init__(self, folder: Path) -> None:
        self.folder, self._root = folder, os.path.join(folder, "")
        self._checked_folder = ""

    def where(self, name: str = "") -> str:
        return self._root + name if name else str(self.folder)

    @contextmanager
    def opened(self, share: Share, layout: str) -> Iterator[None]:
        self.staging = self.folder / f".{share.stem}.partial"
        with self._locked(self.folder, "", share, layout):
            for left_by_a_kill in self.folder.glob(".results*.partial"):
                if share.overlaps(Share.named_in(left_by_a_kill.name)):
                    clear_staging(left_by_a_kill)
            self.staging.mkdir(parents=True, exist_ok=True)
            try:
                yield
            finally:
                clear_staging(self.staging)

    def list(self, prefix: str = "", deep: bool = False) -> Iterator[tuple[str, int]]:
        folder, slash, start = prefix.rpartition("/")
        with os.scandir(self._root + folder) as entries:
            for entry in (entry for entry in entries if entry.name.startswith(start)):
                name = folder + slash + entry.name
                if not entry.is_dir():
                    with suppress(OSError):  # another job has just removed it, or it is a broken link
                        yield name, entry.stat().st_size
                elif deep:
                    yield from self.list(f"{name}/", deep)
                else:
                    yield f"{name}/", 0

    def sizes(self, path: str) -> dict[str, int] | None:
        try:
            status = os.stat(self._root + path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISDIR(status.st_mode):
            return {name[len(path) + 1 :]: size for name, size in self.list(f"{path}/")}
        return {"": status.st_size}

    def digests(self, path: str) -> dict[str, str]:
        return {"": ""} if os.path.islink(self._root + path) else super().digests(path)

    def _digest(self, name: str) -> str:
        """A job writes only plain files, so anything else gets a digest that matches no record."""
        return super()._digest(name) if stat.S_ISREG(os.lstat(self._root + name).st_mode) else ""

    def open(self, name: str) -> BinaryIO:
        return open(self._root + name, "rb")

    def put(self, name: str, source: Path | bytes, replace: bool = True) -> None:
        if isinstance(source, bytes):
            content, source = source, self.new_path()
            source.write_bytes(content)
        if replace:  # or a power cut could lose both the old content and the new
            with source.open("r+b") as file:
                os.fsync(file.fileno())
            with suppress(OSError):
                shutil.copymode(self._root + name, source)
        elif os.path.lexists(self._root + name):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        self._rename(source, self._root + name)

    def _rename(self, source: PathLike, target: str) -> None:
        try:
            os.replace(source, target)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(source, target)

    def append(self, name: str, lines: Iterable[str]) -> None:
        if content := "".join(lines).encode():
            with open(self._root + name, "a+b") as file:
                file.seek(max(0, file.tell() - 1))
                is_torn = file.read(1) not in (b"", b"\n")  # by a kill or a full disk
                file.write(b"\n" * is_torn + content)

    def move(self, name: str, to: str) -> None:
        self._rename(self._root + name, self._root + to)

    def delete(self, name: str) -> None:
        path = self._root + name
        with suppress(FileNotFoundError):
            (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)

    def check_name(self, name: str) -> None:
        if (folder := name.rpartition("/")[0]) not in ("", self._checked_folder):
            if not resolved(self._root + folder).is_relative_to(self.folder):
                raise JaxAudioError(f"{name} leads out of the output folder through a link. Choose another id.")
            self._checked_folder = folder
