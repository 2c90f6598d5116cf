"""A journal of records in a bucket, where nothing can be appended to: each addition is an object of its own."""

import re
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxaudio.batch.records import Record, read_records
from jaxaudio.batch.storage import Store

PART_NAME = re.compile(r"\.(results(?:-\d+-of-\d+)?)\.journal-[0-9a-f]{12}-\d+\.jsonl")
_MERGED = 16  # parts of one level become one of the next, so that a job of any length leaves few to read


class _Part(NamedTuple):
    name: str
    start: int  # in the journal
    level: int


class BucketJournal:
    """For one thread at a time. `folder` holds a local copy, so that nothing is read back or kept in memory."""

    def __init__(self, store: Store, stem: str, folder: Path) -> None:
        self._store, self._prefix = store, f".{stem}.journal-{uuid.uuid4().hex[:12]}"
        self._whole, self._part = folder / "journal", folder / "part"
        self._whole.touch()
        self._parts: list[_Part] = []
        self._count = 0

    def add(self, records: Iterable[str]) -> list[str]:
        """Returns once they are in the bucket, with the names of the parts that are no longer needed."""
        with self._whole.open("a+b") as whole:
            start, level, merged = whole.tell(), 0, []
            whole.writelines(record.encode() for record in records)
            if whole.tell() == start:
                return []
            while [part.level for part in self._parts[1 - _MERGED :]] == [level] * (_MERGED - 1):
                start, level = self._parts[1 - _MERGED].start, level + 1
                merged += [self._parts.pop().name for _ in range(_MERGED - 1)]
            whole.seek(start)
            with self._part.open("wb") as part:
                part.writelines(whole)
        self._count += 1
        self._parts.append(_Part(f"{self._prefix}-{self._count:09d}.jsonl", start, level))
        self._store.put(self._parts[-1].name, self._part)
        return merged

    def records(self) -> Iterator[tuple[Record, str]]:
        return read_records(self._whole)

    def names(self) -> list[str]:
        return [part.name for part in self._parts]
