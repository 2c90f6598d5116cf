"""Where a job's output goes: a folder on a disk or in a bucket, in which a file appears whole or not at all."""

import errno
import hashlib
import logging
import mimetypes
import os
import shutil
import tempfile
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from jaxaudio.batch.addresses import EXTRAS, answer_in, is_address, may_pass, open_address, protocol_of, reason, shown
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, locked, resolved

log = logging.getLogger(__name__)
T = TypeVar("T")
PATIENCE_SECONDS = 300.0  # for a server that stops while a job runs
FIRST_PATIENCE_SECONDS = 3.0  # for one that has never answered, which is more likely a wrong address
CONNECTIONS = 32
_SLOWEST_UPLOAD = 20_000  # bytes a second; a server that takes none would otherwise hold an upload for ever
_PART_BYTES = 16 << 20  # the drivers hold several parts of a large file in memory
_RUN_AGAIN = "run the same command again; the rows that are finished are kept."


class CannotWrite(JaxAudioError):
    """The output folder's fault and not a row's, so the job stops."""


def cannot_write(folder: Path, error: OSError) -> CannotWrite:
    remedy = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Put that right"
    return CannotWrite(f"Cannot write to {folder}: {error.strerror or error}. {remedy} and {_RUN_AGAIN}")


class Stored(NamedTuple):
    name: str  # within the store, with forward slashes
    size: int


class Store(ABC):
    """Any thread may call any method. A fault of the store is a `CannotWrite`."""

    folder: Path | None = None  # if it is on a disk

    @abstractmethod
    def where(self, name: str = "") -> str:
        """The full path or address, to show to the user."""

    @abstractmethod
    def list(self, folder: str = "", deep: bool = False) -> Iterator[Stored]:
        """The files in `folder`, which need not exist, in any order."""

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A seekable file to read, or FileNotFoundError."""

    @abstractmethod
    def put(self, name: str, content: bytes | Path, replace: bool = True) -> None:
        """A file given as `content` stays where it is. Without `replace`, a taken name is a FileExistsError."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """It need not exist."""

    @abstractmethod
    def locked(self, name: str, busy: str) -> AbstractContextManager[None]:
        """Keep other jobs out, or fail with the message `busy`. For a bucket, only this machine's jobs."""

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def check(self) -> None:
        """Fail now if the job could not list, write or delete later."""
        name = f".{uuid.uuid4().hex}.partial"
        next(self.list(name), None)
        self.put(name, b"")
        self.delete(name)

    def __str__(self) -> str:
        return self.where()


def open_store(output: PathLike) -> "LocalStore | BucketStore":
    if not is_address(output):
        return LocalStore(resolved(output))
    address = str(output)
    if protocol_of(address) == "file":
        return LocalStore(resolved(open_address(address)[1]))
    if protocol_of(address) not in (*EXTRAS, "memory"):  # elsewhere, a kill may leave half a file
        raise JaxAudioError(f"Cannot write to {shown(address)}. The output is a folder, or starts with s3:// or gs://.")
    return BucketStore(address)


class LocalStore(Store):
    folder: Path

    def __init__(self, folder: Path, writer: str = "") -> None:
        """Jobs that may put one name at the same time need a `writer` each."""
        self.folder, self._writer = folder, writer

    @contextmanager
    def _faults(self, *passed: type[OSError]) -> Iterator[None]:
        try:
            yield
        except passed:
            raise
        except OSError as error:
            raise cannot_write(self.folder, error) from error

    def where(self, name: str = "") -> str:
        return str(self.folder / name)

    def list(self, folder: str = "", deep: bool = False) -> Iterator[Stored]:
        with self._faults(), suppress(FileNotFoundError), os.scandir(self.folder / folder) as entries:
            for entry in entries:
                name = f"{folder}/{entry.name}" if folder else entry.name
                if entry.is_file():
                    with suppress(FileNotFoundError):  # another shard has just removed it
                        yield Stored(name, entry.stat().st_size)
                elif deep and entry.is_dir(follow_symlinks=False):
                    yield from self.list(name, deep)

    def exists(self, name: str) -> bool:
        return os.path.lexists(self.folder / name)

    def open(self, name: str) -> BinaryIO:
        with self._faults(FileNotFoundError):
            return (self.folder / name).open("rb")

    def put(self, name: str, content: bytes | Path, replace: bool = True) -> None:
        target = self.folder / name
        # The same for each try, so that what a kill leaves is used up by the next.
        temporary = target.with_name(f".{hashlib.sha256(os.fsencode(self._writer + name)).hexdigest()[:32]}.partial")
        with self._faults():
            target.parent.mkdir(parents=True, exist_ok=True)
        with self._faults(FileExistsError):
            try:
                with temporary.open("wb") as file:
                    if isinstance(content, Path):
                        with content.open("rb") as source:
                            shutil.copyfileobj(source, file)
                    else:
                        file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                if not replace and os.path.lexists(target):
                    raise FileExistsError(target)
                temporary.replace(target)
            finally:
                temporary.unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        with self._faults():
            (self.folder / name).unlink(missing_ok=True)

    def locked(self, name: str, busy: str) -> AbstractContextManager[None]:
        return locked(self.folder / name, busy)


class BucketStore(Store):
    def __init__(self, address: str) -> None:
        self._address = address.rstrip("/")
        if address.partition("://")[2][:1] in ("", "/"):
            raise JaxAudioError(
                f"{shown(address)} names no bucket. Write it as {protocol_of(address)}://BUCKET/FOLDER."
            )
        self._is_s3 = EXTRAS.get(protocol_of(address) or "") == "s3"
        options = {"config_kwargs": _s3_config()} if self._is_s3 else {}
        self._files, root = open_address(address, skip_instance_cache=True, use_listings_cache=False, **options)
        self._files.retries = 1  # _call does the waiting
        self._root = root.rstrip("/")
        self._has_answered, self._can_create = False, True
        self._abandoned = threading.Event()
        self._warned = -float("inf")

    def abandon(self) -> None:
        """Wait for the server no longer, on any thread."""
        self._abandoned.set()

    def _call(self, request: Callable[[], T], *passed: type[OSError]) -> T:
        deadline, pause = None, 0.1
        while True:
            try:
                answer = request()
            except Exception as error:
                status, code = answer_in(error)
                if status == 412 and FileExistsError in passed:
                    raise FileExistsError(str(error)) from error
                if isinstance(error, passed) and code != "NoSuchBucket":
                    raise
                deadline = deadline or self._begin_waiting(error)
                if not may_pass(error) or time.monotonic() >= deadline or self._abandoned.wait(pause):
                    then = f" Then {_RUN_AGAIN}" if self._has_answered else ""
                    raise CannotWrite(f"Cannot write to {self}: {reason(error, self._address)}{then}") from error
                pause = min(2 * pause, 2.0)
            else:
                return answer

    def _begin_waiting(self, error: Exception) -> float:
        now = time.monotonic()
        if not self._has_answered:
            return now + FIRST_PATIENCE_SECONDS
        if may_pass(error) and now > self._warned + PATIENCE_SECONDS:
            self._warned = now
            log.warning("A request to %s failed. The job tries again for up to %d s.", self, PATIENCE_SECONDS)
        return now + PATIENCE_SECONDS

    def check(self) -> None:
        super().check()
        self._has_answered = True

    def where(self, name: str = "") -> str:
        return shown(self._address) + (name and f"/{name}")

    def list(self, folder: str = "", deep: bool = False) -> Iterator[Stored]:
        prefix = f"{self._root}/{folder}/" if folder else f"{self._root}/"
        for path, size in self._s3_pages(prefix, deep) if self._is_s3 else self._found(prefix, deep):
            if path.startswith(prefix) and not path.endswith("/"):  # consoles mark a folder with an empty object
                yield Stored(path[len(self._root) + 1 :], size)

    def _found(self, prefix: str, deep: bool) -> Iterator[tuple[str, int]]:
        found = self._call(lambda: self._files.find(prefix, maxdepth=None if deep else 1, detail=True))
        return ((path, facts["size"]) for path, facts in found.items() if facts["type"] == "file")

    def _s3_pages(self, prefix: str, deep: bool) -> Iterator[tuple[str, int]]:
        """`find` would hold every object's facts in memory."""
        bucket, start, _ = self._files.split_path(prefix)
        query = {"Bucket": bucket, "Prefix": start, **({} if deep else {"Delimiter": "/"})}
        while True:
            page = self._call(lambda: self._files.call_s3("list_objects_v2", **query))
            yield from ((f"{bucket}/{found['Key']}", found["Size"]) for found in page.get("Contents", ()))
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def exists(self, name: str) -> bool:
        with suppress(FileNotFoundError):
            return self._call(lambda: self._files.info(f"{self._root}/{name}"), FileNotFoundError)["type"] == "file"
        return False

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        with tempfile.TemporaryDirectory(prefix="jaxaudio-") as folder:
            copy = os.path.join(folder, "copy")
            self._call(lambda: self._files.get_file(f"{self._root}/{name}", copy), FileNotFoundError)
            with open(copy, "rb") as file:
                yield file

    def read(self, name: str) -> bytes:
        return self._call(lambda: self._files.cat_file(f"{self._root}/{name}"), FileNotFoundError)

    def put(self, name: str, content: bytes | Path, replace: bool = True) -> None:
        if not replace and self._can_create:
            try:
                return self._create(name, content)
            except CannotWrite as error:
                if answer_in(error)[0] != 501:
                    raise
                self._can_create = False  # some servers that speak S3 have no conditional writes
        if not replace and self.exists(name):
            raise FileExistsError(self.where(name))
        self._call(lambda: self._upload(name, content, "overwrite"))

    def _create(self, name: str, content: bytes | Path) -> None:
        tries = []

        def upload() -> None:
            tries.append(name)
            self._upload(name, content, "create")

        try:
            self._call(upload, FileExistsError)
        except FileExistsError:  # a try whose answer was lost may have arrived
            if len(tries) == 1 or self.sha256(name) != _sha256(content):
                raise

    def _upload(self, name: str, content: bytes | Path, mode: str) -> None:
        options: dict[str, Any] = {"mode": mode}
        if self._files.async_impl:
            size = content.stat().st_size if isinstance(content, Path) else len(content)
            options |= {"timeout": 60 + size / _SLOWEST_UPLOAD, "chunksize": _PART_BYTES}
            if kind := mimetypes.guess_type(name)[0]:
                options["ContentType" if self._is_s3 else "content_type"] = kind
        if isinstance(content, Path):
            self._files.put_file(str(content), f"{self._root}/{name}", **options)
        else:
            self._files.pipe_file(f"{self._root}/{name}", content, **options)

    def sha256(self, name: str) -> str:
        with self.open(name) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    def copy(self, name: str, to: str) -> None:
        self._call(lambda: self._files.cp_file(f"{self._root}/{name}", f"{self._root}/{to}"), FileNotFoundError)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda: self._files.rm_file(f"{self._root}/{name}"), FileNotFoundError)

    def locked(self, name: str, busy: str) -> AbstractContextManager[None]:
        """A lock in the bucket would outlive a killed job."""
        place = ascii([os.environ.get("AWS_ENDPOINT_URL"), self._root, name])
        return locked(Path(tempfile.gettempdir(), f"jaxaudio-{hashlib.sha256(place.encode()).hexdigest()}.lock"), busy)


def _sha256(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _s3_config() -> dict[str, Any]:
    import fsspec

    users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}, **users}
