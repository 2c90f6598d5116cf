"""The layouts that pack rows into Parquet or WebDataset shards.

New rows always go into new shards. When they are all stored, the copies that they replace leave the old ones.
"""

import hashlib
import json
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxaudio.batch.output.collection import Collection, Gone
from jaxaudio.batch.output.drafts import Draft
from jaxaudio.batch.output.formats import Format, Parquet, WebDataset
from jaxaudio.batch.output.index import Index, storable
from jaxaudio.batch.output.layout import Layout, OutputSettings
from jaxaudio.batch.output.ledgers import Header, ShardName, entry_line
from jaxaudio.batch.output.records import Record, as_line, failed_row_record, json_value, own_fields, parse_records
from jaxaudio.batch.output.writer import Commit, Result
from jaxaudio.batch.store import Share, Store
from jaxaudio.errors import JaxAudioError

if TYPE_CHECKING:
    from jaxaudio.batch.input.rows import Row
    from jaxaudio.batch.quality import TakeRules

log = logging.getLogger(__name__)
DEFAULT_ROWS, DEFAULT_BYTES = 1000, 512 << 20
# Without it, `datasets` goes by the commonest ending in the folder, which may be that of the results files.
CARD = ".huggingface.yaml"
_CARD_TEXT = 'configs:\n- config_name: default\n  data_files:\n  - split: train\n    path: "part-*.{}"\n'
_FACTS, _LISTENED_FACTS = ["seconds", "voice", "seed", "flags"], ["transcript", "word_error_rate"]
_NOT_DECODED = ("aac", "pcm", "ulaw", "alaw")  # endings that `datasets` does not take for audio
_encode = json.JSONEncoder(default=json_value).encode
_TABLES = """
    -- This job's rows, as they have ended. `columns` are the kept ones of a row that may have to move.
    CREATE TABLE wanted (
        id TEXT PRIMARY KEY, line INTEGER, status TEXT, file TEXT, fingerprint TEXT, revision INTEGER, digest TEXT,
        columns BLOB
    ) WITHOUT ROWID;
    CREATE TABLE homes (id TEXT PRIMARY KEY, family TEXT, file TEXT) WITHOUT ROWID;
    CREATE TABLE moves (id TEXT PRIMARY KEY, file TEXT, to_hold INTEGER, digest TEXT, record TEXT);
    CREATE INDEX moves_by_file ON moves (file);
"""
# Where each row stays, which must be copied to a new shard or a held one, and which copies must then go. Of equally
# good copies the first by name stays, so jobs that share a row never remove each other's.
_PLAN = """
    DELETE FROM homes; DELETE FROM moves; DELETE FROM stale;
    INSERT INTO homes SELECT id, min(family), live.file FROM wanted JOIN live USING (id, fingerprint, revision, digest)
        WHERE status = 'ok' AND NOT is_held GROUP BY id;
    INSERT OR IGNORE INTO moves SELECT id, live.file, 0, wanted.digest, results.record
        FROM wanted JOIN live USING (id, fingerprint, revision) JOIN results USING (line, id)
        WHERE status = 'ok' AND id NOT IN (SELECT id FROM homes);
    INSERT OR IGNORE INTO moves SELECT id, live.file, 1, live.digest, record FROM wanted JOIN live USING (id)
        WHERE status = 'error' AND NOT EXISTS (
            SELECT 1 FROM live AS held WHERE held.id = live.id AND held.is_held AND held.fingerprint = live.fingerprint
        );
    INSERT OR IGNORE INTO stale SELECT live.family, id FROM wanted JOIN live USING (id) LEFT JOIN homes USING (id)
        WHERE CASE status WHEN 'ok' THEN homes.family != live.family WHEN 'error' THEN NOT is_held ELSE 1 END;
"""


class ShardLayout(Layout):
    def __init__(
        self,
        settings: OutputSettings,
        rules: "TakeRules",
        store: Store,
        index: Index,
        kept_types: Callable[[], Mapping[str, Any]],
    ) -> None:
        is_parquet = settings.layout == "parquet"
        self._format: Format = Parquet(settings.format, kept_types) if is_parquet else WebDataset(settings.format)
        if not is_parquet and settings.format in _NOT_DECODED:
            log.warning("`datasets` loads %s as plain bytes. For audio, use wav, flac, mp3 or opus.", settings.format)
        super().__init__(settings, rules, store, index)
        self._shards = Collection(self, self._format)
        index.database.executescript(_TABLES)
        self._drafts: dict[bool, Draft] = {}  # by whether the shard is a held one
        self._committed: list[tuple[ShardName, Header]] = []
        self._supersedes = False  # old copies will be deleted, so new shards must first be safe from a power cut

    def read(self) -> Iterable[str]:
        self._shards.refresh()
        self._lone_ledgers = self._shards.lone_ledgers
        headers = [header for _, header in sorted(self._shards.whole.items())]
        self._facts = headers[0].facts if headers else _FACTS + _LISTENED_FACTS * (self.rules.listen is not None)
        self._has_other_schema = any(self._may_differ(header) for header in headers)
        return self._shards.other_names

    def _may_differ(self, header: Header) -> bool:
        return self.settings.layout == "parquet" and header.schema != self._format.schema

    def place_of(self, record: Record) -> str | None:
        """The ledgers say what is in the shards. The logs add rejections, and what later runs have learnt of a row."""
        return "" if record["status"] == "rejected" or "transcript" in record or "id_from" in record else None

    def look_up(self, row: "Row") -> tuple[Record, bool]:
        try:
            row.text.encode()
        except UnicodeEncodeError:
            raise JaxAudioError("The text has half of a surrogate pair, which a shard cannot hold.") from None
        logged, copies = self.index.record(row.id, ""), []
        query = "SELECT file, record FROM live WHERE id = ? ORDER BY revision DESC, is_held"
        for file, line in self.index.database.execute(query, [row.id]) if self._shards.whole else ():
            copy = json.loads(line)
            is_same_take = all(logged.get(name) == copy[name] for name in ("status", "fingerprint", "sha256"))
            copies.append(copy | (logged if is_same_take else {}) | {"path": file, "revision": copy["revision"]})
        row.revision = max(record.get("revision", 0) for record in (logged, *copies)) + 1
        row.replaces = self._has_other_schema
        records = [*copies, logged] if logged.get("status") == "rejected" else copies
        if standing := next((record for record in records if self.stands(record, row)), None):
            return standing, True
        self._supersedes |= bool(copies)
        return copies[0] if copies else {}, False

    def after_reading(self, has_held_rows: bool) -> None:
        """The job's own rows can move to its kept columns. Rows that are not in its manifest cannot."""
        query = "SELECT DISTINCT file FROM live WHERE NOT is_held AND id NOT IN (SELECT id FROM ids)"
        files = set(self.index.column(query)) if self._has_other_schema else ()
        others = {header.schema: shard for shard, header in self._shards.whole.items() if shard.file in files}
        for schema, shard in others.items():
            if schema is None:
                with self.store.open(shard.file) as file:
                    schema = self._format.schema_in(file)
            if schema != self._format.schema:
                raise JaxAudioError(
                    f"{self.store} holds rows that are not in this manifest, with the kept columns {schema:.300}. This "
                    f"job's are {self._format.schema:.300}, so the shards could not be read together. Use another "
                    "folder, or one manifest with all the rows."
                )

    def check_replaceable(self, row: "Row") -> None:
        """A row has no file of its own."""

    def source_of(self, record: Record) -> str:
        return record["path"]

    def with_audio(self, source: str, rows: Iterable["Row"]) -> Iterator[tuple["Row", bytes]]:
        waiting = {row.id: row for row in rows}
        while waiting:
            try:
                with self._shards.opened(source) as file:
                    found = ((id, audio) for id, audio in self._format.audio_in(file) if id in waiting)
                    yield from ((waiting.pop(id), audio) for id, audio in found)
            except Gone:
                self._shards.refresh()
            query = "SELECT file FROM live WHERE id = ? AND file != ?"
            if waiting and not (source := self.index.value(query, next(iter(waiting)), source)):
                raise self._lost(len(waiting))

    def _lost(self, count: int) -> JaxAudioError:
        return JaxAudioError(
            f"The shards of {count:,} rows left {self.store} while the job ran. Run the same command again."
        )

    def _digest(self, record: Record, columns: Mapping[str, Any]) -> str:
        """A digest of what a shard stores for a row, apart from its id, text and audio."""
        held = [self._format.schema, columns, *(record.get(name) for name in self._facts)]
        return hashlib.sha256(_encode(held).encode()).hexdigest()[:32]

    def write(self, results: list[Result]) -> None:
        logged = []
        for result in results:
            record, row = result.record, result.row
            audio = result.content.get("", result.content.get(self.settings.song_file))
            if isinstance(audio, bytes) and "" not in result.content:  # of a song's audio, not of its other files
                record |= {"bytes": len(audio), "sha256": hashlib.sha256(audio).hexdigest()}
            if not (row and result.content and record["status"] == "ok"):
                if isinstance(audio, Path):
                    audio.unlink()
                logged.append(result)
            elif audio is not None:
                result.digest = self._digest(record, row.columns)
                result.line = self._add(record, result.digest, row.columns, audio)
            else:
                problem = "The song stops before its audio, which is all that a shard holds. Use --layout files."
                result.record = failed_row_record(row, problem)
                logged.append(result)
        if logged:
            self.writer.commit(Commit(self.results, self.journal_lines(logged), {}))

    def _add(
        self, record: Record, digest: str, columns: Mapping[str, Any], audio: Path | bytes, hold: bool = False
    ) -> str:
        """Add a row to the shard that is being filled. Sets its record's path, and returns the record's line."""
        if not (draft := self._drafts.get(hold)):
            draft = self._drafts[hold] = Draft(self._shards.new_name(hold), self.store, self._format, self._facts)
        record["path"] = draft.file_name
        line = as_line(record)
        draft.add(record, entry_line(digest, as_line(own_fields(record)) if columns else line), columns, audio)
        most_rows = self.settings.rows_per_file
        if draft.rows == (most_rows or DEFAULT_ROWS) or (not most_rows and draft.bytes >= DEFAULT_BYTES):
            self._commit(hold)
        return line

    def _commit(self, hold: bool) -> None:
        draft, supersedes = self._drafts[hold], self._supersedes

        def closed() -> Commit:
            self._committed.append((draft.name, header := draft.close(self.share.stem)))
            return Commit(draft.name.ledger, draft.ledger(header), {draft.file_name: draft.path}, supersedes)

        self.writer.start_commit(closed)
        del self._drafts[hold]

    def flush(self) -> None:
        for hold in list(self._drafts):
            self._commit(hold)
        self.writer.wait_for_commits()
        while self._committed:
            self._shards.add_shard(*self._committed.pop())

    def close(self) -> None:
        super().close()
        for draft in self._drafts.values():
            draft.discard()

    def settle(self, results: list[Result]) -> None:
        super().settle(results)
        self._shards.add_copies((new.record["path"], new.digest, new.record, new.line) for new in results if new.digest)
        # The id of a row that failed may be a duplicate of another row's.
        for conflict, failed in (("REPLACE", False), ("IGNORE", True)):
            wanted = (self._wanted(result) for result in results if (result.record["status"] == "error") == failed)
            self.index.database.executemany(f"INSERT OR {conflict} INTO wanted VALUES (?, ?, ?, ?, ?, ?, ?, ?)", wanted)

    def _wanted(self, result: Result) -> tuple[Any, ...]:
        record, digest, columns = result.record, result.digest, None
        if result.row and record["status"] == "ok" and not digest:
            digest, columns = self._digest(record, result.row.columns), pickle.dumps(result.row.columns)
        take = record["path"], record.get("fingerprint"), record.get("revision")
        return storable(record["id"]), record["line"], record["status"], *take, digest, columns

    def finish(self) -> None:
        self.index.database.execute(
            "DELETE FROM wanted WHERE status = 'error' AND id IN (SELECT id FROM ids) "
            "AND line NOT IN (SELECT line FROM ids)"
        )
        self._supersedes = True
        while self._move_rows() or self._shards.tidy():  # no copy is removed until all that must move are stored
            pass
        if lost := self.index.value(
            "SELECT count(*) FROM wanted WHERE status = 'ok' AND id NOT IN (SELECT id FROM homes)"
        ):
            raise self._lost(lost)
        if not self.share.total:
            self._shards.remove_empty_versions()
            query = "SELECT count(*) FROM live WHERE NOT is_held AND id NOT IN (SELECT id FROM wanted)"
            if others := self.index.value(query):
                log.warning("The shards also hold %s rows that have left the manifest.", f"{others:,}")
        self._shards.remove_lone_ledgers(self._lone_ledgers)
        if CARD not in self._shards.other_names:  # one that is there may be the user's
            self.store.put(CARD, _CARD_TEXT.format(self._format.ending).encode())
        self._follow_moves()
        self.write_results()
        while self._update_other_results():
            pass

    def _move_rows(self) -> bool:
        """Copy the rows whose columns have changed, and hold the audio of those that now fail. Returns if any did."""
        self._shards.refresh()
        self._shards.remove_damaged()
        self.index.database.executescript(_PLAN)
        files = list(self.index.column("SELECT DISTINCT file FROM moves ORDER BY file"))
        query = (
            "SELECT to_hold, moves.digest, record, columns FROM moves JOIN wanted USING (id) "
            "WHERE id = ? AND moves.file = ?"
        )
        for source in files:
            with suppress(Gone), self._shards.opened(source) as file:
                for id, audio in self._format.audio_in(file):
                    for hold, digest, line, columns in self.index.database.execute(query, (id, source)).fetchall():
                        record = own_fields(json.loads(line))
                        line = self._add(record, digest, pickle.loads(columns) if columns else {}, audio, bool(hold))
                        self._shards.add_copies([(record["path"], digest, record, line)])
        self.flush()
        return bool(files)

    def _follow_moves(self) -> None:
        """Give each of this job's results the shard that has its row now."""
        self.index.database.create_function(
            "with_path", 2, lambda line, path: as_line(json.loads(line) | {"path": path})
        )
        self.index.database.execute(
            "UPDATE results SET record = with_path(record, (SELECT file FROM homes WHERE id = results.id)) "
            "WHERE line IN (SELECT line FROM wanted JOIN homes USING (id) WHERE homes.file != wanted.file)"
        )

    def _update_other_results(self) -> bool:
        """Correct the results files of ended jobs that name a deleted shard. Returns whether to look again.

        This job's own file is among them if another job has changed the shards since it was written.
        """
        (logs, unfinished), before = self.other_jobs(), set(self._shards.whole)
        if self.share.total:
            self._shards.refresh()
        names = [name for name in logs if name.startswith("results") and Share.named_in(name) not in unfinished]
        has_changed = set(self._shards.whole) != before
        files = {None, *(shard.file for shard in self._shards.whole)}
        for name in [*names, self.results] if has_changed else names:
            with suppress(FileNotFoundError), self.store.open(name) as file:
                if all(record["path"] in files for record, _ in parse_records(file, name)):
                    continue
                file.seek(0)
                records = parse_records(file, name)
                updated = self.writer.staged(
                    line if old["path"] in files else self._current(old) for old, line in records
                )
                file.close()  # Windows replaces no open file
                self.store.put(name, updated)
                has_changed = True
        return has_changed and bool(self.share.total)

    def _current(self, old: Record) -> str:
        """The line of another job's record, for the audio that its row has now."""
        query = "SELECT file, record FROM live WHERE id = ? AND NOT is_held ORDER BY revision DESC"
        file, line = self.index.database.execute(query, [old["id"]]).fetchone() or (None, None)
        if line and (new := json.loads(line))["sha256"] != old["sha256"]:
            kept = {name: value for name, value in old.items() if name not in own_fields(old)}
            old = own_fields(new) | {"line": old["line"]} | kept
        return as_line(old | {"path": file})
