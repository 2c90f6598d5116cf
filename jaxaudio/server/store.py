"""What outlives the server's process: uploaded voices and songs, each in a folder of its own."""

import logging
import secrets
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.files import check_writable, read_json, write_json, written_whole
from jaxaudio.runtime.memory import in_units
from jaxaudio.server.errors import ApiError, request_id, without_paths

log = logging.getLogger(__name__)
Record = dict[str, Any]  # holds at least id, model and created_at
_RECORD = "record.json"
_DELETED = "deleted.json"  # the record of a folder that only waits for its readers
_VERSION = 1


class Store:
    """Paths are built only from ids that this class made, never from what a client sent."""

    def __init__(self, data: Path, kind: str) -> None:
        self._folder, self._kind = data.absolute() / f"{kind}s", kind
        self._records: dict[str, Record] = {}
        self.lock = threading.RLock()
        self._readers: Counter[str] = Counter()
        self._readers_lock = threading.Lock()  # never held across a write, so the event loop may take it
        check_writable(self._folder / _RECORD)
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in list(self._folder.glob(f"{kind}_*/{_DELETED}")):
            with suppress(JaxAudioError):
                self._remove(_read_record(path)["id"])
        for path in sorted(self._folder.glob(f"{kind}_*/{_RECORD}")):
            try:
                self._records[path.parent.name] = _read_record(path)
            except JaxAudioError as error:
                warn(f"Leaving out a {kind}. {error}")

    def new_record(self, model: str, **facts: Any) -> Record:
        """Ids sort by age."""
        now = time.time_ns()
        id_ = f"{self._kind}_{now // 1000:014x}{secrets.token_hex(6)}"
        return {"id": id_, "model": model, "created_at": now // 10**9, **facts}

    def records(self) -> list[Record]:
        """Oldest first."""
        return [record for _, record in sorted(self._records.copy().items())]

    def get(self, id_: str) -> Record:
        if record := self._records.get(id_):
            return record
        raise ApiError(f"There is no {self._kind} with the id {id_!r:.100}.", 404, f"{self._kind}_not_found")

    def folder(self, id_: str) -> Path:
        """Open its files only while `holding` it."""
        return self._folder / self.get(id_)["id"]

    @contextmanager
    def holding(self, id_: str) -> Iterator[Path]:
        """Its folder, whose files stay until the block ends, even if it is deleted meanwhile."""
        with self._readers_lock:
            folder = self.folder(id_)
            self._readers[id_] += 1
        try:
            yield folder
        finally:
            with self._readers_lock:
                self._readers -= Counter([id_])
                is_unused = id_ not in self._readers and id_ not in self._records
            if is_unused:
                self._remove(id_)

    def put(self, record: Record, write_files: Callable[[Path], None] = lambda folder: None) -> None:
        self.write(record, write_files)
        self.remember(record)

    def write(self, record: Record, write_files: Callable[[Path], None] = lambda folder: None) -> None:
        """Store the files and then the record, so that the earlier record is valid until the files are whole."""
        place = self._folder / record["id"]
        try:
            with nullcontext(place) if place.exists() else written_whole(place) as folder:
                folder.mkdir(exist_ok=True)
                write_files(folder)
                write_json(folder / _RECORD, {"version": _VERSION, "record": record})
        except (JaxAudioError, OSError) as error:
            raise self._failure(error) from error

    def require_space(self, size: int) -> None:
        """Refuse to go on unless the disk has `size` bytes free."""
        if (free := shutil.disk_usage(self._folder).free) < size:
            raise self._failure(
                f"Its disk has {in_units(free)} free, and needs {in_units(size)} for this {self._kind} and any that "
                f"are under way. Delete some {self._kind}s, or free some space."
            )

    def _failure(self, cause: object) -> ApiError:
        message = f"The server cannot keep the {self._kind}. {cause}"
        log.error("%s %s", request_id.get(), message)
        return ApiError(without_paths(message), 500, "storage_failed")

    def remember(self, record: Record) -> None:
        """What this process answers with."""
        self._records[record["id"]] = record

    def delete(self, id_: str) -> None:
        with self.lock:
            folder = self.folder(id_)
            with suppress(OSError):  # on a full disk, deleting must still work
                (folder / _RECORD).replace(folder / _DELETED)
            with self._readers_lock:
                del self._records[id_]
                is_unused = id_ not in self._readers
            if is_unused:
                self._remove(id_)

    def _remove(self, id_: str) -> None:
        shutil.rmtree(self._folder / id_, ignore_errors=True)


def _read_record(path: Path) -> Record:
    match read_json(path):
        case {"version": version, "record": {"id": path.parent.name, "model": str()} as record} if version == _VERSION:
            return record
    raise JaxAudioError(f"{path} is damaged, or comes from a later release of jaxaudio.")
