"""A shard that is being filled in the staging folder.

Copying audio is most of a job's writing. So each shard has a thread for it, and may finish while the next is filled.
"""

import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxaudio.batch.output.formats import Format, Sample
from jaxaudio.batch.output.ledgers import Header, ShardName
from jaxaudio.batch.output.records import Record
from jaxaudio.batch.output.writer import ROW_BYTES
from jaxaudio.batch.store import Store

_MOST_HELD_BYTES = 32 << 20  # of memory, by the rows that wait for the thread. Staged audio waits on the disk.


def _taken(audio: Path | bytes) -> bytes:
    """A staged file is used up."""
    if isinstance(audio, bytes):
        return audio
    content = audio.read_bytes()
    audio.unlink()
    return content


class Draft:
    def __init__(self, name: ShardName, store: Store, format: Format, facts: list[str]) -> None:
        self.name, self.file_name, self.path = name, name.file, store.new_path()
        self.rows = self.bytes = 0
        self._file, self._facts, self._schema = format.create(self.path, facts), facts, format.schema
        self._entries = tempfile.TemporaryFile("w+", 1 << 18, "utf-8", newline="", dir=store.staging)  # noqa: SIM115
        self._thread = ThreadPoolExecutor(1, "shard")
        self._waiting: deque[tuple[Future[None], int]] = deque()  # with the memory that each holds
        self._held = 0

    def add(self, record: Record, entry: str, columns: Mapping[str, Any], audio: Path | bytes) -> None:
        """`entry` is the row's line in the ledger. This may raise the error of an earlier row."""
        fields = record["id"], record["text"], {name: record.get(name) for name in self._facts}, columns
        held = ROW_BYTES + sum(len(value) for value in (audio, *columns.values()) if isinstance(value, str | bytes))
        self._entries.write(entry)
        self._waiting.append((self._thread.submit(lambda: self._file.add(Sample(*fields, _taken(audio)))), held))
        self.rows, self._held = self.rows + 1, self._held + held
        self.bytes += len(audio) if isinstance(audio, bytes) else record["bytes"]
        self._wait(_MOST_HELD_BYTES)

    def _wait(self, most_held: int) -> None:
        while self._waiting and (self._held > most_held or self._waiting[0][0].done()):
            self._waiting[0][0].result()  # an error stays, so that a shard that lacks a row is never closed
            self._held -= self._waiting.popleft()[1]

    def close(self, job: str) -> Header:
        try:
            self._wait(0)
        except BaseException:
            self.discard()
            raise
        self._thread.shutdown()
        digest = self._file.close()
        return Header(job, self.rows, self.path.stat().st_size, digest, self._facts, self._schema)

    def ledger(self, header: Header) -> Iterator[str]:
        with self._entries:
            self._entries.seek(0)
            yield header.line()
            yield from self._entries

    def discard(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        with suppress(OSError), self._entries:
            self._file.close()
