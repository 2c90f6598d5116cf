"""The layout with a file, or a song's folder, for each row. It removes only what a job wrote."""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING

from jaxaudio.batch.output import metadata
from jaxaudio.batch.output.encode import record_digest
from jaxaudio.batch.output.layout import Layout
from jaxaudio.batch.output.ledgers import ShardName
from jaxaudio.batch.output.records import RESULTS_NAME, Record, failed_row_record
from jaxaudio.batch.output.writer import Commit, Result
from jaxaudio.batch.store import CannotWrite, Share, inside
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import LOCK, locked

if TYPE_CHECKING:
    from jaxaudio.batch.input.rows import Row

log = logging.getLogger(__name__)
_MOST_CLASHES = 4


def _matches_record(record: Record, digests: Mapping[str, str]) -> bool:
    """Whether the objects are the record's own, or the part of them that a kill has left."""
    return record_digest(digests) == record.get("sha256") or digests.items() <= record.get("file_digests", {}).items()


class FilesLayout(Layout):
    def read(self) -> Iterator[str]:
        """A bucket is listed once, and from then on the job asks it nothing about a finished row."""
        self._metadata = metadata.Metadata(self.store, self.index)
        if self.store.folder:
            names: Iterable[str] = (name for name, _ in self.store.list())
        else:
            self.index.add_objects(self.store.list(deep=True))
            names = self.index.column("SELECT name FROM objects WHERE folder = ''")
        for name in names:
            if name.startswith(".") and (shard := ShardName.of(name)):  # a killed job may have left no other sign
                self.check_layout(shard.layout)
            yield name

    def place_of(self, record: Record) -> str | None:
        return record["path"]

    def _sizes(self, path: str) -> dict[str, int] | None:
        return self.store.sizes(path) if self.store.folder else self.index.sizes(path)

    def _digests(self, path: str) -> dict[str, str]:
        return {name: digest for name, digest in self.store.digests(path).items() if name != LOCK}

    def look_up(self, row: "Row") -> tuple[Record, bool]:
        first = row.path.partition("/")[0]
        if RESULTS_NAME.fullmatch(first) or first.lower() == metadata.NAME:
            raise JaxAudioError(f"The id {row.id} is the name of a results file or of the metadata. Choose another.")
        self.store.check_name(row.path)
        earlier, sizes = self.index.record(row.id, row.path), self._sizes(row.path)
        row.revision = earlier.get("revision", 0) + 1
        # Even if its file is gone, the metadata may list a changed row with its old text.
        row.replaces = sizes is not None or earlier.get("fingerprint", row.fingerprint) != row.fingerprint
        if not (sizes and self.stands(earlier, row) and _is_whole(earlier, sizes)):
            return earlier, False
        if "sha256" not in earlier and sum(sizes.values()) == earlier["bytes"]:
            earlier["sha256"] = record_digest(self._digests(row.path))
        if "sample_rate" not in earlier:
            earlier["sample_rate"] = self._sample_rate(inside(row.path, "" if "" in sizes else "audio.flac"))
        return earlier, True

    def _sample_rate(self, name: str) -> int | None:
        import soundfile

        with suppress(soundfile.SoundFileError, FileNotFoundError), self.store.open(name) as file:
            return soundfile.info(file).samplerate
        return None

    def after_reading(self, has_held_rows: bool) -> None:
        if has_held_rows and self.index.value("SELECT 1 FROM records"):
            self._write_metadata()  # without those rows, so that a kill leaves no new audio under an old text

    def check_replaceable(self, row: "Row") -> None:
        sizes = self._sizes(row.path)
        for name in {"", *sizes} if sizes is not None else ():
            self.check_is_no_input(inside(row.path, name), "Choose another id or output folder.")
        self._check_folder(row, sizes, self.index.record(row.id, row.path))

    def _check_folder(self, row: "Row", sizes: Mapping[str, int] | None, earlier: Record) -> None:
        if sizes is None or "" in sizes:
            return
        from jaxaudio.models.yue2.song import holds_song

        where, folder = self.store.where(row.path), self.store.folder
        if row.path != row.id or not (earlier or (folder and holds_song(folder / row.path))):
            raise JaxAudioError(f"{where} is a folder that holds no song. Move it, or choose another id.")
        if inner := next((name for name in sizes if name.endswith("/")), None):  # it may hold other rows' songs
            raise JaxAudioError(f"{where} holds the folder {inner[:-1]}. Move that, or choose another id.")

    def source_of(self, record: Record) -> str:
        return "files"

    def with_audio(self, source: str, rows: Iterable["Row"]) -> Iterator[tuple["Row", bytes]]:
        for row in rows:
            with self.store.open(row.path) as file:
                audio = file.read()
            yield row, audio

    def write(self, results: list[Result]) -> None:
        for result in results:
            if result.content and "" not in result.content:  # a kill can leave part of a song, which these identify
                files = ((name, part) for name, part in result.content.items() if isinstance(part, bytes))
                result.record["file_digests"] = {name: hashlib.sha256(part).hexdigest() for name, part in files}
        # Room is made first, or a kill could leave the old file under the new record.
        taken = [result for result in results if result.content and result.row and result.row.replaces]
        for _ in range(_MOST_CLASHES):
            self.writer.each(self._make_room, taken)
            results = taken = self._commit(results)
            if not results:
                return
        where = self.store.where(results[0].row.path if results[0].row else "")
        raise CannotWrite(f"Something else keeps writing {where}. Stop it, and run again.")

    def _commit(self, results: list[Result]) -> list[Result]:
        """Returns those that must be recorded again, as their names were taken meanwhile or cannot be used."""
        objects = {
            inside(result.record["path"], name): part for result in results for name, part in result.content.items()
        }
        errors = self.writer.commit(Commit(self.results, self.journal_lines(results), objects))
        again = []
        for result in results if errors else ():
            names = (inside(result.record["path"], name) for name in result.content)
            if error := next(filter(None, map(errors.get, names)), None):
                again.append(result)
                if not isinstance(error, FileExistsError):
                    where = self.store.where(result.record["path"])
                    _fail(result, f"Cannot write {where}: {error.strerror}. Choose another id.")
        return again

    def _make_room(self, result: Result) -> None:
        if not result.content:
            return
        assert result.row
        path, sizes = result.row.path, self.store.sizes(result.row.path)
        is_folder = sizes is not None and "" not in sizes
        try:
            self._check_folder(result.row, sizes, result.earlier or ({} if self.store.folder else result.record))
            with self._song_locked(path) if is_folder else nullcontext():
                self._clear(path, result)
        except CannotWrite:
            raise
        except JaxAudioError as error:
            _fail(result, str(error))
        else:
            if is_folder and self.store.folder:
                with suppress(OSError):  # a file has appeared in it, which the next attempt keeps aside
                    self.store.delete(path)

    def _song_locked(self, path: str) -> AbstractContextManager[None]:
        busy = f"Another run is writing {self.store.where(path)}. Run again when it ends."
        return locked(self.store.folder / path / LOCK, busy) if self.store.folder else nullcontext()

    def _clear(self, path: str, result: Result) -> None:
        """Delete what has the name `path` if a job wrote it, and otherwise move it aside."""
        digests, where = self._digests(path), self.store.where(path)
        is_ours = _matches_record(result.earlier, digests) or _matches_record(result.record, digests)
        if not is_ours and digests.get("") and self._is_truncated_wav(path, result.earlier.get("bytes", 0)):
            log.warning("%s was cut short, and has been made again.", where)
        elif not is_ours:
            names = (f"{path}.kept-{number}" for number in itertools.count(1))
            kept = result.record["kept"] = next(name for name in names if self.store.sizes(name) is None)
            for name in digests:
                self.store.move(inside(path, name), inside(kept, name))
            reason = "may have changed since it was made" if result.earlier else "is not in this folder's records"
            log.warning("%s %s, so it is kept as %s.", where, reason, kept.rpartition("/")[2])
            return
        for name in digests:
            self.store.delete(inside(path, name))

    def _is_truncated_wav(self, path: str, recorded_size: int) -> bool:
        """Whether a WAV file is shorter than its header says. In other formats, truncation looks like an edit."""
        if (self.store.sizes(path) or {}).get("", recorded_size) >= recorded_size:
            return False
        with self.store.open(path) as file:
            return file.read(8) in (b"", b"RIFF" + ((recorded_size - 8) % 2**32).to_bytes(4, "little"))

    def settle(self, results: list[Result]) -> None:
        super().settle(results)
        self._metadata.add(result.record for result in results)

    def flush(self) -> None:
        """Each row is stored as it comes."""

    def finish(self) -> None:
        self.write_results()
        self._write_metadata()
        if not self.share.total:
            self._metadata.warn_of_empty_splits()

    def _write_metadata(self) -> None:
        """With --shard, it also lists the rows of the other jobs, unless those are running or were killed."""
        if not self.share.total:
            self._metadata.write()
            return
        seen = None
        while (others := self.other_jobs()) != seen:  # one that starts or ends meanwhile may write before this one
            logs, unfinished = seen = others
            self.read_logs(logs)
            self._metadata.set_others(self._others_records(unfinished))
            self._metadata.write()

    def _others_records(self, unfinished: set[Share]) -> Iterator[Record]:
        query = (
            "SELECT record, line, position FROM ids JOIN records USING (id) "
            "WHERE place IN (id, id || '.' || ?) AND log LIKE 'results%'"
        )
        for text, line, position in self.index.database.execute(query, [self.settings.format]):
            if (share := Share(position % self.share.total, self.share.total)) != self.share:
                record = json.loads(text)
                # On a disk, a killed job's results file may name files that are not there.
                if share not in unfinished and (not self.store.folder or self.store.sizes(record["path"])):
                    yield record | {"line": line}


def _is_whole(record: Record, sizes: Mapping[str, int]) -> bool:
    """A song's folder may have gained files of the user's."""
    if "" in sizes:
        return sizes[""] == record["bytes"]
    return sum(sizes.values()) >= record["bytes"] and record.get("file_digests", {}).keys() <= sizes.keys()


def _fail(result: Result, error: str) -> None:
    assert result.row
    result.record, result.content = failed_row_record(result.row, error), {}
