"""An output of Parquet or WebDataset shards, on a disk or in a bucket.

New rows always go into new shards. When they are all stored, the copies that they replace leave the old ones.
"""

import hashlib
import io
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch import records
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Outcome, song_file
from jaxaudio.batch.quality import TakeRules
from jaxaudio.batch.records import Record
from jaxaudio.batch.row_index import RowIndex
from jaxaudio.batch.shards.collection import Collection, Gone
from jaxaudio.batch.shards.formats import Format, Parquet, Sample, WebDataset
from jaxaudio.batch.shards.index import ShardIndex
from jaxaudio.batch.shards.ledger import ShardName, sha256_of
from jaxaudio.batch.shards.spool import UPLOADS, Packer, Spool
from jaxaudio.batch.storage import CannotWrite, Store
from jaxaudio.errors import JaxAudioError

log = logging.getLogger(__name__)
# Without it, `datasets` goes by the commonest ending in the folder, which may be that of the results files.
CARD = ".huggingface.yaml"
_CARD_TEXT = 'configs:\n- config_name: default\n  data_files:\n  - split: train\n    path: "part-*.{}"\n'


class ShardedOutput:
    staging = None  # workers send the audio itself

    def __init__(
        self,
        store: Store,
        shard: tuple[int, int] | None,
        row_index: RowIndex,
        is_noise: bool,
        rules: TakeRules,
        layout: str,
        rows_per_file: int | None,
        shaping: Shaping,
        kept_types: Callable[[], Mapping[str, Any]],
    ) -> None:
        self._store, self._row_index, self._is_noise = store, row_index, is_noise
        self._rules, self._rows_per_file = rules, rows_per_file
        self._has_every_row = shard is None
        self._stem, self._song_file = records.results_stem(shard), song_file(shaping)
        self._results_name = f"{self._stem}.jsonl"
        self.results = store.where(self._results_name)
        self._format: Format = (
            Parquet(shaping.format, kept_types) if layout == "parquet" else WebDataset(shaping.format)
        )
        self._spool = Spool(store, self._stem)
        self._results_digest = ""

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the output for one run. If the run succeeds, each row is then in one shard and has one record."""
        with ExitStack() as stack:
            self._store.check()
            busy = f"Another job is writing {self.results}. Wait for it, or use --shard."
            stack.enter_context(self._store.locked(f".{self._stem}.lock", busy))
            self._index = stack.enter_context(closing(ShardIndex()))
            self._shards = Collection(
                self._store, self._format, self._index, self._spool, self._remember, self._check_is_no_input
            )
            self._check_is_no_input(self._results_name)
            with self._spool.faults():
                self._shards.refresh()
                self._read_results()
            lone_ledgers = self._shards.lone_ledgers
            stack.enter_context(self._spool.opened())
            self._packer, self._holder = (
                stack.enter_context(closing(self._new_packer(held))) for held in (False, True)
            )
            try:
                yield
            except CannotWrite:
                raise
            except BaseException:
                with suppress(JaxAudioError), self._spool.faults():  # keep what is finished
                    self._flush()
                raise
            with self._spool.faults():
                self._finish()
                self._shards.remove_lone_ledgers(lone_ledgers & self._shards.lone_ledgers, self._stem)

    def _new_packer(self, is_held: bool) -> Packer:
        return Packer(self._spool, self._format, self._rows_per_file, partial(self._shards.new_name, is_held))

    def _check_is_no_input(self, name: str) -> None:
        if role := self._row_index.role_of_input(where := self._store.where(name)):
            raise JaxAudioError(f"{where} could be replaced, but it is {role}. Choose another output folder.")

    def _remember(self, shard: ShardName, digest: str, record: Record) -> None:
        if record["status"] == "ok":
            passes = not self._rules.would_reject(record["flags"], record.get("word_error_rate"))
            self._index.add_copy(shard, digest, record, passes)
        else:
            self._remember_rejection(record)

    def _remember_rejection(self, record: Record) -> None:
        if record["status"] == "rejected" and record.get("checks") == self._rules.key:
            self._index.add_rejection(record)

    def _read_results(self) -> None:
        """The ledgers say what is in the shards. These files add the rejected rows."""
        for name in sorted(self._shards.results_files):
            with suppress(FileNotFoundError), self._store.open(name) as file:
                if name == self._results_name:
                    self._results_digest = sha256_of(file)
                with io.TextIOWrapper(file, "utf-8-sig", "replace") as lines:
                    for record, _ in records.parse_records(lines, self._store.where(name)):
                        records.check_layout(record, self._format.layout, self._store)
                        self._remember_rejection(record)

    def _digest_of_columns(self, row: Row) -> str:
        columns = json.dumps([self._format.schema, row.columns], default=records.json_value)
        return hashlib.sha256(columns.encode()).hexdigest()[:32]

    def is_made(self, row: Row) -> bool:
        """Whether an earlier run made `row` or rejected it. If only its kept columns differ, its audio is reused."""
        try:
            row.text.encode()
        except UnicodeEncodeError:
            raise JaxAudioError("The text has half of a surrogate pair, which a shard cannot hold.") from None
        self._index.want(row, self._digest_of_columns(row))
        copies = self._index.copies_of(row)
        if any(fits for fits, _ in copies):
            return True
        row.revision = max((revision for _, revision in copies), default=0) + 1
        if rejection := self._index.rejection(row):
            self.append([records.as_line(records.refreshed(rejection, row))])
        return bool(rejection)

    def check_replaceable(self, row: Row) -> None:
        """A row has no file of its own."""

    def read_ended(self) -> None:
        """Nothing changes until the new rows are stored."""

    def append(self, lines: Iterable[str]) -> None:
        self._index.end(lines)

    def commit(self, finished: list[tuple[Row, Outcome]]) -> list[str | None]:
        """Add results to the shard that is being filled. For each, why it cannot go there, or None."""
        with self._spool.faults():
            self._spool.wait(UPLOADS)
            return [self._add(row, outcome) for row, outcome in finished]

    def _add(self, row: Row, outcome: Outcome) -> str | None:
        place: Record = {"path": None, "layout": self._format.layout}
        audio = outcome.files.get("")
        if audio is None and (audio := outcome.files.get(self._song_file)) is not None:
            place |= {"bytes": len(audio), "sha256": hashlib.sha256(audio).hexdigest()}  # not of the song's other files
        record = records.success_fields(row, outcome, self._is_noise, self._rules.key, **place)
        if outcome.rejected:
            self.append([records.as_line(record)])
            self._packer.add(record, "", None)
        elif audio is None:
            return "The song stops before its audio, which is all that a shard holds. Use --layout files."
        else:
            self._packer.add(record, self._digest_of_columns(row), Sample(row.id, row.text, row.columns, audio))
        return None

    def _flush(self) -> None:
        self._packer.flush()
        self._holder.flush()
        self._spool.wait()

    def _finish(self) -> None:
        for id, line in self._index.unread():
            if self._row_index.claim(id, line) == line:  # a duplicate's id belongs to another row
                self._index.want_nothing(id, line)
        while self._tidy_once():
            pass
        if lost := self._index.count_lost():
            raise JaxAudioError(
                f"The shards of {lost:,} rows left {self._store} while the job ran. Run the same command again."
            )
        if self._has_every_row:
            self._shards.remove_empty_versions()
            if others := self._index.count_others():
                log.warning("The shards also hold %s rows that have left the manifest.", f"{others:,}")
        self._write_card()
        self._write_results()

    def _write_card(self) -> None:
        """One that is there may be the user's."""
        if not self._store.exists(CARD):
            card = self._spool.new_path()
            card.write_text(_CARD_TEXT.format(self._format.ending))
            self._spool.put(CARD, card)

    def _tidy_once(self) -> bool:
        """Whether there was anything to do. No copy is removed until all that must be copied are stored."""
        self._flush()
        self._shards.refresh()
        self._shards.remove_damaged()
        self._index.plan()
        if files := self._index.files_to_move_from():
            for file in files:
                with suppress(Gone):
                    self._move_rows(file)
        elif families := self._index.untidy_families():
            self._shards.tidy(families)
        else:
            return False
        return True

    def _move_rows(self, file: str) -> None:
        """Copy the rows whose kept columns have changed, and put aside the audio of those that now fail."""
        shard = ShardName.of(file)
        assert shard
        with self._shards.opened(shard) as source:
            for id, audio in self._format.audio_in(source):
                if move := self._index.move(id, file):
                    to_hold, digest, record, text, columns = move
                    (self._holder if to_hold else self._packer).add(record, digest, Sample(id, text, columns, audio))

    def _write_results(self) -> None:
        self._row_index.settle(self._index.results())
        path = self._spool.new_path()
        with path.open("w+b") as file:
            file.writelines(line.encode() for line in self._row_index.results())
            file.seek(0)
            is_new = sha256_of(file) != self._results_digest
        if is_new:
            self._spool.put(self._results_name, path)
