"""The layout with a file or a song's folder for each row: what it does alike on a disk and in a bucket."""

import json
import re
from collections.abc import Iterable

from jaxaudio.batch import audio_folder
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.quality import TakeRules
from jaxaudio.batch.records import (
    RESULTS_NAME,
    Record,
    as_line,
    check_layout,
    other_layout,
    refreshed,
    results_stem,
    stays_rejected,
    success_fields,
)
from jaxaudio.batch.row_index import RowIndex
from jaxaudio.batch.storage import Store
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike

_OTHER_LAYOUT = re.compile(r"\.(parquet|webdataset)-.*\.jsonl")


class FilesLayout:
    def __init__(
        self, store: Store, shard: tuple[int, int] | None, row_index: RowIndex, is_noise: bool, rules: TakeRules | None
    ) -> None:
        self._store, self._shard, self._row_index, self._is_noise = store, shard, row_index, is_noise
        self._rules = rules or TakeRules()
        self._stem = results_stem(shard)
        self._busy = f"Another job is writing {store.where(f'{self._stem}.jsonl')}. Wait for it, or use --shard."

    def read_ended(self) -> None:
        """Each row was judged as it was read, so nothing is left to do."""

    def _check_layout(self, names: Iterable[str]) -> None:
        """A job of another layout that was killed has left no results file yet."""
        if match := next(filter(None, map(_OTHER_LAYOUT.fullmatch, names)), None):
            raise other_layout(self._store, match[1], "files")

    def _remember(self, records: Iterable[tuple[Record, str]], is_ours: bool) -> None:
        for record, text in records:
            check_layout(record, "files", self._store)
            if record["path"]:
                self._row_index.remember(record["path"], record.get("revision", 0), text, is_ours)

    def _earlier_record(self, row: Row) -> Record:
        return json.loads(self._row_index.earlier_record(row.path) or "{}")

    def _check_name(self, row: Row) -> None:
        first = row.path.partition("/")[0]
        if RESULTS_NAME.fullmatch(first):
            raise JaxAudioError(f"The id {row.id} is the name of a results file. Choose another.")
        if first.lower() == audio_folder.NAME:
            raise JaxAudioError(f"The id {row.id} is the name of the folder's metadata. Choose another.")

    def _check_is_no_input(self, place: PathLike, remedy: str) -> None:
        if role := self._row_index.role_of_input(place):
            raise JaxAudioError(f"{place} would be replaced, but it is {role}. {remedy}")

    def _stands(self, earlier: Record, row: Row) -> bool:
        """Whether the take of an earlier run will do, if its file is whole."""
        if earlier.get("status") == "rejected":
            return stays_rejected(earlier, row, self._rules.key)
        fails_now = self._rules.would_reject(earlier.get("flags"), earlier.get("word_error_rate"))
        return earlier.get("fingerprint") == row.fingerprint and not fails_now

    def _settle(self, earlier: Record, row: Row, **facts: object) -> None:
        self._row_index.settle([(row.line, row.path, as_line(refreshed(earlier, row) | facts))])

    def _record(self, row: Row, outcome: Outcome) -> Record:
        """A rejected row's best take has its file too, for the user to hear."""
        return success_fields(row, outcome, self._is_noise, self._rules.key, path=row.path)

    def _write_metadata(self) -> None:
        audio_folder.write_metadata(self._store, self._shard, self._row_index)
