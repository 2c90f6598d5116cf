"""Choosing how a job's output is laid out, and what the job needs of every kind."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.bucket_files import BucketFiles
from jaxaudio.batch.folder import OutputFolder
from jaxaudio.batch.input.manifest import Manifest
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.quality import TakeRules
from jaxaudio.batch.records import LAYOUTS
from jaxaudio.batch.row_index import RowIndex
from jaxaudio.batch.sharded import ShardedOutput
from jaxaudio.batch.storage import BucketStore, open_store
from jaxaudio.errors import JaxAudioError, check_choice, check_number
from jaxaudio.files import PathLike


class Output(Protocol):
    @property
    def results(self) -> Path | str:
        """Where the records are."""

    @property
    def staging(self) -> Path | None:
        """Where workers write. With None they send their bytes."""

    def opened(self) -> AbstractContextManager[None]: ...

    def is_made(self, row: Row) -> bool: ...

    def check_replaceable(self, row: Row) -> None: ...

    def append(self, records: Iterable[str]) -> None: ...

    def read_ended(self) -> None:
        """Every row has been seen, and no weights are loaded yet."""

    def commit(self, finished: list[tuple[Row, Outcome]]) -> list[str | None]:
        """For each, why it could not take its place, or None."""


@dataclass(frozen=True)
class Layout:
    """Checked when it is made."""

    name: str = "files"
    rows_per_file: int | None = None

    def __post_init__(self) -> None:
        check_choice("--layout", self.name or "", LAYOUTS)
        check_number("--rows-per-file", self.rows_per_file, 1, whole=True)
        if self.name == "files" and self.rows_per_file is not None:
            raise JaxAudioError("--rows-per-file is for shards. Add --layout parquet or --layout webdataset.")

    def output(
        self,
        location: PathLike,
        shard: tuple[int, int] | None,
        row_index: RowIndex,
        is_noise: bool,
        manifest: Manifest,
        shaping: Shaping,
        rules: TakeRules,
    ) -> Output:
        store = open_store(location)
        if self.name != "files":
            how = (self.name, self.rows_per_file, shaping, manifest.kept_types)
            return ShardedOutput(store, shard, row_index, is_noise, rules, *how)
        if isinstance(store, BucketStore):
            return BucketFiles(store, shard, row_index, is_noise, rules)
        return OutputFolder(store.folder, shard, row_index, is_noise, rules)
