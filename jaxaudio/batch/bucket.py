"""The store in a bucket, and what the errors of fsspec's drivers mean to a user."""

import errno
import hashlib
import inspect
import itertools
import logging
import math
import mimetypes
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from types import MethodType
from typing import Any, BinaryIO, NamedTuple, TypeVar

from jaxaudio.batch.store import (
    EXTRAS,
    RUN_AGAIN,
    CannotWrite,
    LocalStore,
    Share,
    Store,
    clear_staging,
    is_address,
    plain_form,
    protocol_of,
    shown,
)
from jaxaudio.errors import JaxAudioError, import_extra
from jaxaudio.files import PathLike, resolved, sha256_of

log = logging.getLogger(__name__)
T = TypeVar("T")
_Page = tuple[list[tuple[str, int]], str | None]  # keys with their sizes, and the token of the next page
PATIENCE_SECONDS = 300.0  # for a server that stops while a job runs
FIRST_PATIENCE_SECONDS = 3.0  # for one that has never answered, which is more likely a wrong address
CONNECTIONS = 32
_MERGED = 16  # journal parts of one level become one of the next, so that a job of any length leaves few to read
_SLOWEST_UPLOAD = 20_000  # bytes a second; a server that takes none would otherwise hold an upload for ever
_UPLOAD_PART_BYTES = 16 << 20  # the drivers hold several parts of a large file in memory
_MAX_KEY_BYTES = 1024 - 32  # the limit of S3 and of Google, less room for a song's files or a kept copy
_KEY_ADVICE = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and what that key may do.",
    "gcs": "Check GOOGLE_APPLICATION_CREDENTIALS, or the machine's service account, and what that account may do.",
}
# The drivers are optional, so their errors are told by name.
_NO_KEY = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "GoogleAuthError"}
_NO_ANSWER = {
    "ConnectionError",
    "TimeoutError",
    "HTTPClientError",
    "IncompleteRead",
    "ResponseParserError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ChecksumError",
    "TransportError",
}
_BUSY_STATUSES = {408, 429, 500, 502, 503, 504}
_BUSY_CODES = {"RequestTimeout", "ConditionalRequestConflict", "IncompleteBody"}


def open_address(address: str, **options: Any) -> tuple[Any, str]:
    """The fsspec file system, and the path within it."""
    import fsspec

    protocol = protocol_of(address) or ""
    if extra := EXTRAS.get(protocol):
        import_extra(f"{extra}fs", extra)
    with explained(address):
        return fsspec.url_to_fs(protocol + address[len(protocol) :], **options)


@contextmanager
def explained(address: str) -> Iterator[None]:
    """Turn whatever a driver raises into one message."""
    try:
        yield
    except JaxAudioError:
        raise
    except Exception as error:
        raise JaxAudioError(f"Cannot read {shown(address)}: {_reason(error, address)}") from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _kinds(error: BaseException) -> set[str]:
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def _http_status_of(error: BaseException) -> tuple[int | None, str]:
    """The HTTP status behind an error, and S3's code for it."""
    for cause in _causes(error):
        if isinstance(response := getattr(cause, "response", None), dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code", "")
        if isinstance(status := getattr(cause, "status", None) or getattr(cause, "code", None), int):
            return status, ""
    return (403 if str(error).startswith("Forbidden") else None), ""  # gcsfs gives that one as text alone


def _is_transient(error: BaseException) -> bool:
    """Whether the same request may succeed later."""
    status, code = _http_status_of(error)
    return status in _BUSY_STATUSES or code in _BUSY_CODES or bool(_kinds(error) & _NO_ANSWER)


def _reason(error: BaseException, address: str) -> str:
    """The cause and the remedy, as the end of a sentence."""
    extra = EXTRAS.get(protocol_of(address) or "", "")
    status, code = _http_status_of(error)
    said = " ".join(shown(error).split()).rstrip(".")[:300] or type(error).__name__
    if code == "NoSuchBucket":
        return "there is no such bucket. Check its name, or create it."
    if _is_transient(error):
        endpoint = os.environ.get("AWS_ENDPOINT_URL") if extra == "s3" else None
        setting = f" and AWS_ENDPOINT_URL ({shown(endpoint)})" if endpoint else ""
        return f"the server is not answering ({said}). Check the network{setting}."
    advice = _KEY_ADVICE.get(extra, "Check the credentials.")
    if _kinds(error) & _NO_KEY:
        return f"there is no key to use ({said}). {advice}"
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
        return f"the server refused the key ({code or said}). {advice}"
    if isinstance(error, FileNotFoundError):
        return "there is no such bucket or file." if extra else "there is no such file."
    return f"{said}."


def open_store(output: PathLike) -> Store:
    if not is_address(output):
        return LocalStore(resolved(output))
    address = str(output)
    if protocol_of(address) == "file":
        return LocalStore(resolved(open_address(address)[1]))
    if protocol_of(address) not in (*EXTRAS, "memory"):  # elsewhere, a kill may leave half a file
        raise JaxAudioError(f"Cannot write to {shown(address)}. The output is a folder, or starts with s3:// or gs://.")
    return BucketStore(address)


class _JournalPart(NamedTuple):
    name: str
    start: int  # in the local copy of the journal
    level: int


class BucketStore(Store):
    def __init__(self, address: str) -> None:
        self._address = address.rstrip("/")
        if address.partition("://")[2][:1] in ("", "/"):
            raise JaxAudioError(
                f"{shown(address)} names no bucket. Write it as {protocol_of(address)}://BUCKET/FOLDER."
            )
        self._driver = EXTRAS.get(protocol_of(address) or "")
        options = {"config_kwargs": _s3_config()} if self._driver == "s3" else {}
        self._files, root = open_address(address, skip_instance_cache=True, use_listings_cache=False, **options)
        self._root = root.rstrip("/") + "/"
        self._turn_off_driver_retries()
        self._has_answered, self._can_create = False, True
        self._abandoned, self._warned_at = threading.Event(), -math.inf
        self._run, self._part_numbers = uuid.uuid4().hex[:12], itertools.count(1)
        self._parts: list[_JournalPart] = []

    def _turn_off_driver_retries(self) -> None:
        """`_call` does the waiting. gcsfs ignores `retries`: its decorators try six times, and log a traceback."""
        self._files.retries = 1
        for name in ("_request", "_get_file_request", "_get_file_concurrent") if self._driver == "gcs" else ():
            if method := getattr(type(self._files), name, None):
                setattr(self._files, name, MethodType(inspect.unwrap(method), self._files))

    def where(self, name: str = "") -> str:
        return shown(self._address) + (name and f"/{name}")

    @contextmanager
    def opened(self, share: Share, layout: str) -> Iterator[None]:
        """The lock is on this machine, since one in the bucket would outlive a killed job."""
        place = ascii([os.environ.get("AWS_ENDPOINT_URL"), plain_form(self._address)])
        temporary, prefix = Path(tempfile.gettempdir()), f"jaxaudio-{hashlib.sha256(place.encode()).hexdigest()[:32]}"
        with self._locked(temporary, prefix, share, layout):
            probe = f".{share.stem}.probe"  # a key that cannot list, write or delete fails now, and not hours later
            next(self.list(probe), None)
            self.put(probe, b"")
            self.delete(probe)
            self._has_answered = True
            for left_by_a_kill in temporary.glob(f"{prefix}.{share.stem}.partial-*"):
                clear_staging(left_by_a_kill)
            self.staging = Path(tempfile.mkdtemp(prefix=f"{prefix}.{share.stem}.partial-"))
            try:
                yield
            finally:
                clear_staging(self.staging)

    def abandon(self) -> None:
        self._abandoned.set()

    def _call(self, request: Callable[[], T], *passed: type[OSError]) -> T:
        """Make a request, and repeat it while the server is away. Errors of the types `passed` are raised as such."""
        import tenacity

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_delay(PATIENCE_SECONDS if self._has_answered else FIRST_PATIENCE_SECONDS)
            | tenacity.stop_when_event_set(self._abandoned),
            wait=tenacity.wait_exponential(multiplier=0.1, max=2),
            before_sleep=self._warn_of_waiting,
            reraise=True,
        )
        try:
            return retrying(request)
        except Exception as error:
            status, code = _http_status_of(error)
            if status == 412 and FileExistsError in passed:
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from error
            if isinstance(error, passed) and code != "NoSuchBucket":
                raise
            then = f" Then {RUN_AGAIN}" if self._has_answered else ""
            raise CannotWrite(f"Cannot write to {self}: {_reason(error, self._address)}{then}") from error

    def _warn_of_waiting(self, _: object) -> None:
        if self._has_answered and time.monotonic() > self._warned_at + PATIENCE_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("A request to %s failed. The job tries again for up to %d s.", self, PATIENCE_SECONDS)

    def list(self, prefix: str = "", deep: bool = False) -> Iterator[tuple[str, int]]:
        """Page by page, since the drivers' `find` holds every object in memory."""
        bucket, _, root = self._root.partition("/")
        page_at = {"s3": self._s3_page, "gcs": self._gcs_page}.get(self._driver or "", self._memory_page)
        token: str | None = None
        while True:
            objects, token = self._call(partial(page_at, bucket, root + prefix, "" if deep else "/", token))
            # Consoles mark a folder with an empty object.
            yield from ((key[len(root) :], size) for key, size in objects if not key.endswith("/"))
            if not token:
                return

    def _s3_page(self, bucket: str, prefix: str, delimiter: str, token: str | None) -> _Page:
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": delimiter, "ContinuationToken": token}
        page = self._files.call_s3("list_objects_v2", **{name: value for name, value in query.items() if value})
        return [(found["Key"], found["Size"]) for found in page.get("Contents", ())], page.get("NextContinuationToken")

    def _gcs_page(self, bucket: str, prefix: str, delimiter: str, token: str | None) -> _Page:
        query = {"prefix": prefix or None, "delimiter": delimiter or None, "pageToken": token}
        page = self._files.call("GET", "b/{}/o", bucket, json_out=True, **query)
        return [(found["name"], int(found["size"])) for found in page.get("items", ())], page.get("nextPageToken")

    def _memory_page(self, bucket: str, prefix: str, delimiter: str, token: str | None) -> _Page:
        folder = f"{bucket}/{prefix}".rpartition("/")[0]
        found = self._files.find(folder, maxdepth=1 if delimiter else None, detail=True)
        sizes = ((path.removeprefix(f"{bucket}/"), facts["size"]) for path, facts in found.items())
        return [(key, size) for key, size in sizes if key.startswith(prefix)], None

    def sizes(self, path: str) -> dict[str, int] | None:
        try:
            facts = self._call(lambda: self._files.info(self._root + path), FileNotFoundError)
        except FileNotFoundError:
            return None
        if facts["type"] == "file":
            return {"": facts["size"]}
        return {name[len(path) + 1 :]: size for name, size in self.list(f"{path}/")} or None

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        copy = self.new_path()
        try:
            self._call(lambda: self._files.get_file(self._root + name, str(copy)), FileNotFoundError)
            with copy.open("rb") as file:
                yield file
        finally:
            copy.unlink(missing_ok=True)

    def put(self, name: str, source: Path | bytes, replace: bool = True) -> None:
        if replace:
            self._call(lambda: self._upload(name, source, "overwrite"))
        else:
            self._create(name, source)
        if isinstance(source, Path):
            source.unlink()

    def _create(self, name: str, source: Path | bytes) -> None:
        tries = 0

        def upload() -> None:
            nonlocal tries
            tries += 1
            if not self._can_create and self.sizes(name):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            self._upload(name, source, "create" if self._can_create else "overwrite")

        was_conditional = self._can_create
        try:
            self._call(upload, FileExistsError)
        except FileExistsError:  # a try whose answer was lost may have arrived
            if tries == 1 or self._digest(name) != sha256_of(source if isinstance(source, Path) else BytesIO(source)):
                raise
        except CannotWrite as error:
            if _http_status_of(error)[0] != 501 or not was_conditional:
                raise
            self._can_create = False  # some servers that speak S3 have no conditional writes
            self._create(name, source)

    def _upload(self, name: str, source: Path | bytes, mode: str) -> None:
        options: dict[str, Any] = {"mode": mode}
        if self._driver:
            size = source.stat().st_size if isinstance(source, Path) else len(source)
            options |= {"timeout": 60 + size / _SLOWEST_UPLOAD, "chunksize": _UPLOAD_PART_BYTES}
            if kind := mimetypes.guess_type(name)[0]:
                options["ContentType" if self._driver == "s3" else "content_type"] = kind
        if isinstance(source, Path):
            self._files.put_file(str(source), self._root + name, **options)
        else:
            self._files.pipe_file(self._root + name, source, **options)

    def append(self, name: str, lines: Iterable[str]) -> None:
        """Parts are merged from a local copy of the journal, so that nothing is read back or kept in memory."""
        parts, path, merged = self._parts, self.new_path(), []
        with (self.staging / "records").open("a+b") as journal, path.open("wb") as part:
            start, level = journal.tell(), 0
            journal.writelines(line.encode() for line in lines)
            while [earlier.level for earlier in parts[1 - _MERGED :]] == [level] * (_MERGED - 1):
                start, level = parts[1 - _MERGED].start, level + 1
                merged += [parts.pop().name for _ in range(_MERGED - 1)]
            journal.seek(start)
            shutil.copyfileobj(journal, part)
        new = f".{name.removesuffix('.jsonl')}.journal-{self._run}-{next(self._part_numbers):09d}.jsonl"
        parts.append(_JournalPart(new, start, level))
        self.put(new, path)
        for old in merged:
            self.delete(old)

    def journal_parts(self) -> Iterable[str]:
        return [part.name for part in self._parts]

    def move(self, name: str, to: str) -> None:
        self._call(lambda: self._files.cp_file(self._root + name, self._root + to), FileNotFoundError)
        self.delete(name)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda: self._files.rm_file(self._root + name), FileNotFoundError)

    def check_name(self, name: str) -> None:
        key = self._root.partition("/")[2] + name
        if len(key.encode()) > _MAX_KEY_BYTES or "?versionId=" in name or "?generation=" in name:
            raise JaxAudioError(f"{name:.100} cannot name an object in {self}. Choose a plainer id.")


def _s3_config() -> dict[str, Any]:
    import fsspec

    users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}, **users}
