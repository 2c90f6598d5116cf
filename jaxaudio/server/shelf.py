"""What outlives the server's process: uploaded voices and finished songs, each in a folder of its own."""

import secrets
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.files import check_writable, read_json, write_json, written_whole
from jaxaudio.server.refusal import Refusal

Record = dict[str, Any]  # holds at least id, model and created_at
_RECORD = "record.json"
_VERSION = 1


class Shelf:
    """Paths are built only from ids that this class made, never from what a client sent."""

    def __init__(self, data: Path, kind: str) -> None:
        self._folder, self._kind = data / f"{kind}s", kind
        self._records: dict[str, Record] = {}
        self.lock = threading.RLock()
        check_writable(self._folder / _RECORD)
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
        raise Refusal(f"There is no {self._kind} with the id {id_!r:.100}.", 404, f"{self._kind}_not_found")

    def folder(self, id_: str) -> Path:
        return self._folder / self.get(id_)["id"]

    def put(self, record: Record, write_files: Callable[[Path], None]) -> None:
        try:
            with written_whole(self._folder / record["id"]) as folder:
                write_json(folder / _RECORD, {"version": _VERSION, "record": record})
                write_files(folder)
        except JaxAudioError as error:
            raise Refusal(f"The server could not keep the {self._kind}. {error}", 500, "storage_failed") from error
        self.remember(record)

    def remember(self, record: Record) -> None:
        """Keep a record that has no files, until the process ends."""
        self._records[record["id"]] = record

    def delete(self, id_: str) -> None:
        with self.lock:
            shutil.rmtree(self.folder(id_), ignore_errors=True)
            del self._records[id_]


def _read_record(path: Path) -> Record:
    match read_json(path):
        case {"version": version, "record": {"id": path.parent.name, "model": str()} as record} if version == _VERSION:
            return record
    raise JaxAudioError(f"{path} is damaged, or comes from a later release of jaxaudio.")
