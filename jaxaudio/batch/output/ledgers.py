"""A shard's name, and its ledger: a hidden file that lists its rows, and is stored before it.

A shard counts only if it has the size that its ledger gives. Neither is ever changed. To lose rows, a shard is
written again as another version, under a new name.
"""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, Self

from jaxaudio.batch.output.records import Record, as_line
from jaxaudio.errors import JaxAudioError

VERSION = 2
_EMPTY = "empty"
_STEM = rf"(?P<family>(?:part|held)-\d{{5,}}-[0-9a-f]{{12}})(?:-(?P<version>[0-9a-f]{{8}}|{_EMPTY}))?"
_LEDGER = re.compile(rf"\.(?P<layout>parquet|webdataset)-{_STEM}\.jsonl")
_SHARD = re.compile(rf"\.?{_STEM}\.(?P<ending>parquet|tar)(?:\.held)?")
_ENDINGS = {"parquet": "parquet", "webdataset": "tar"}


class ShardName(NamedTuple):
    layout: str
    family: str  # all the versions of a shard share it
    version: str = ""

    @classmethod
    def new(cls, layout: str, number: int, is_held: bool) -> Self:
        """Random, so that jobs that run side by side need not agree on names."""
        return cls(layout, f"{'held' if is_held else 'part'}-{number:05}-{secrets.token_hex(6)}")

    @classmethod
    def of(cls, name: str) -> Self | None:
        """The shard whose file or ledger has this name."""
        if match := _LEDGER.fullmatch(name):
            return cls(match["layout"], match["family"], match["version"] or "")
        if match := _SHARD.fullmatch(name):
            layout = next(layout for layout, ending in _ENDINGS.items() if ending == match["ending"])
            shard = cls(layout, match["family"], match["version"] or "")
            return shard if shard.file == name else None
        return None

    def next_version(self, rows: int) -> Self:
        return self._replace(version=secrets.token_hex(4) if rows else _EMPTY)

    @property
    def number(self) -> int:
        return int(self.family.split("-")[1])

    @property
    def is_held(self) -> bool:
        """It is hidden from readers, and holds the earlier audio of rows that now fail."""
        return self.family.startswith("held")

    @property
    def is_empty(self) -> bool:
        """A version with no rows is only a ledger. It tells slower jobs that the whole family is gone."""
        return self.version == _EMPTY

    @property
    def _stem(self) -> str:
        return f"{self.family}-{self.version}" if self.version else self.family

    @property
    def file(self) -> str:
        name = f"{self._stem}.{_ENDINGS[self.layout]}"
        return f".{name}.held" if self.is_held else name

    @property
    def ledger(self) -> str:
        return f".{self.layout}-{self._stem}.jsonl"


class Header(NamedTuple):
    """A ledger's first line."""

    writer: str  # the job, by the stem of its results file
    rows: int
    bytes: int
    sha256: str  # of the shard without its audio, which the records cover; in version 1, of the whole shard
    facts: list[str]  # the fields of a record that the shard has as columns
    schema: str | None  # of its kept columns; version 1 does not say
    version: int = VERSION

    def line(self) -> str:
        return as_line({"version": self.version} | self._asdict())


class DamagedLedger(Exception):
    pass


def entry_line(columns_digest: str, record_line: str) -> str:
    return f'["{columns_digest}", {record_line.rstrip()}]\n'


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        raise DamagedLedger from None


def read_header(ledger: BinaryIO, where: str) -> Header:
    fields = _parsed(ledger.readline())
    if isinstance(fields, dict) and fields.get("version", VERSION) not in (1, VERSION):
        raise JaxAudioError(f"{where} has format version {fields['version']}, not {VERSION}. Upgrade jaxaudio.")
    try:
        fields = {"facts": [], "schema": None} | fields
        return Header(*(fields[name] for name in Header._fields))
    except (KeyError, TypeError):
        raise DamagedLedger from None


def read_entries(lines: Iterable[bytes], header: Header) -> Iterator[tuple[str, Record]]:
    """The digest of each row's kept columns, and its record. Version 1 also lists rejected rows."""
    rows = 0
    for line in lines:
        match _parsed(line):
            case [str(digest), {"id": str(), "fingerprint": str(), "status": status} as record]:
                rows += status == "ok"
                yield digest, record
            case _:
                raise DamagedLedger
    if rows != header.rows:
        raise DamagedLedger
