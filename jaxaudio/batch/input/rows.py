"""From a manifest's entries to checked requests, each with its id, its seed and its place in the output folder."""

import functools
import hashlib
import json
import operator
import os
import pickle
import re
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING as NO_DEFAULT
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from jaxaudio.batch.input.columns import REFERENCE, Entry, column_name
from jaxaudio.batch.input.locations import VOICE_ENDINGS, location_of, named_in_cell, read_whole
from jaxaudio.batch.input.model import ModelFacts, digest_of
from jaxaudio.batch.input.voices import REMEMBERED, Recording, Recordings, VoicePool, remembered
from jaxaudio.batch.store import is_address, shown
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, decode_text
from jaxaudio.models.speech_request import MAX_CHARACTERS
from jaxaudio.tables import MISSING, number, whole_number
from jaxaudio.text.lexicon import Lexicon

if TYPE_CHECKING:
    from jaxaudio.audio.shaping import Shaping

_MAX_NAME_BYTES, _MAX_ID_BYTES = 240, 1000
_MAX_SCORE_BYTES = 1 << 20
_FILE_FIELDS = ("voice", "source")
_PATH_COLUMNS = (*_FILE_FIELDS, "abc_path")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_ROOT = re.compile(r"([A-Za-z]:(?=/))?(\.{0,2}/)*")
_NO_FILE_NAME = re.compile(r"\\|(^|/)(\.|/|$)")


@dataclass(slots=True)
class Row:
    line: int
    id: str
    path: str  # within the output folder
    request: Any
    fingerprint: str
    voice: str  # rows with the same one share an encoded voice
    expected_seconds: float
    revision: int = 1  # how many times its path will have been written
    replaces: bool = False  # it takes the place of something in the output
    id_from: str | None = None  # the manifest, if the id is only a line number in it
    columns: dict[str, Any] = field(default_factory=dict)  # those that --keep names
    voice_name: str | None = None  # as the user wrote it, or its name in the pool
    audio: bytes | None = None  # of a finished row that only needs a transcript

    def __reduce__(self) -> tuple[Any, ...]:
        return Row, _values_of_row(self)  # several times faster than the default for slots

    @property
    def text(self) -> str:
        return self.request.text if hasattr(self.request, "text") else self.request.lyrics

    @property
    def extra_bytes(self) -> int:
        """About what it holds besides its text."""
        recorded = sum(len(recording.source) for recording in self._recordings().values())
        return recorded + (len(pickle.dumps(self.columns)) if self.columns else 0)

    def local_request(self) -> Any:
        """What a model takes: the request, with the content of each recording that is not a file."""
        contents = {name: recording.read() for name, recording in self._recordings().items()}
        return replace(self.request, **contents) if contents else self.request

    def _recordings(self) -> dict[str, Recording]:
        return {name: value for name in _FILE_FIELDS if type(value := getattr(self.request, name, None)) is Recording}


_values_of_row = operator.attrgetter(*(known.name for known in fields(Row)))


def default_seed(job_seed: int, id: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{job_seed}:{id}".encode()).digest()[:4], "big")


def _whole(value: Any) -> Any:
    """pandas writes whole numbers with gaps among them as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def id_of(entry: Entry) -> str:
    """A corpus may use its recordings' paths as ids. One that would lead out of the output folder loses its root."""
    written = _whole(entry.values.get("id"))
    id = str(entry.line) if written in (None, "") else str(written).strip()
    if id[:1] not in "./" and "\\" not in id and id[1:3] != ":/":
        return id
    path = id.replace("\\", "/")
    if is_recording := path.lower().endswith(VOICE_ENDINGS):
        path = os.path.splitext(path)[0]
    return _ROOT.sub("", path, count=1) if is_recording or path[:1] == "/" or path[1:3] == ":/" else id


def _check_id(entry: Entry, id: str) -> None:
    if type(_whole(entry.values.get("id"))) not in (str, int, type(None)):
        raise JaxAudioError(f"id must be text or a whole number, not {id:.60}.")
    if _NO_FILE_NAME.search(id) or not id.isprintable():
        raise JaxAudioError(
            f"The id {id!r:.100} cannot name a file inside the output folder. "
            "No part of it may be empty, start with a dot, or hold a backslash or a control character."
        )
    if len(encoded := id.encode()) > _MAX_ID_BYTES or max(map(len, encoded.split(b"/"))) > _MAX_NAME_BYTES:
        raise JaxAudioError(f"The id is too long for a file name. The limit is {_MAX_NAME_BYTES} bytes.")


def _as_type(name: str, kind: Any, value: Any) -> Any:
    """A cell as its field's type. What cannot be read stays as it is, for the request to refuse."""
    if not isinstance(value, str):
        return _whole(value) if kind is int else value
    if kind is Mapping:
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    if kind not in (bool, int, float):
        return value
    if value in MISSING:  # quoted or not, it is no number
        return None
    read = _TRUTH.get(value.lower()) if kind is bool else whole_number(value) if kind is int else number(value, name)
    return value if read is None else read


def _plain_type(hint: Any) -> Any:
    """`int` for `int | None`, and `Mapping` for any mapping."""
    return Mapping if typing.get_origin(hint) is Mapping else next(iter(typing.get_args(hint)), hint)


def _is_hub_audio(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and value.keys() <= {"bytes", "path"}


def _content_or_path(value: Any) -> Any:
    return value.get("bytes") or value.get("path") if _is_hub_audio(value) else value


def _voice_name(written: Any) -> str | None:
    name = written.get("path") if _is_hub_audio(written) else written
    if not name or not isinstance(name, str | os.PathLike):
        return None
    return shown(name) if "://" in (name := os.fspath(name)) else name


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    return {
        known.name: known.default if known.default_factory is NO_DEFAULT else known.default_factory()
        for known in fields(kind)
    }


def _changed_fields(settings: Any) -> dict[str, Any]:
    """Only those that differ from their defaults, so that a field added later changes no fingerprint."""
    kind: type = type(settings)
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, default in _defaults(kind).items()
        if (value := getattr(settings, name)) != default
    }


class RowMaker:
    """`base` is the manifest's folder, and `settings` apply to the rows that leave them out. It can be pickled."""

    def __init__(
        self,
        model: ModelFacts,
        base: PathLike,
        shaping: "Shaping",
        seed: int,
        settings: Mapping[str, Any],
        pool: VoicePool | None = None,
    ) -> None:
        self._model, self._base, self._format, self._seed, self._pool = model, base, shaping.format, seed, pool
        self._shaped = {name: value for name, value in _changed_fields(shaping).items() if name != "format"}
        hints = typing.get_type_hints(model.request_type)
        self._types = {known.name: _plain_type(hints[known.name]) for known in fields(model.request_type)}
        self._types.pop("lexicon", None)  # the job's alone
        self.columns = dict.fromkeys(["id", *self._types, *model.other_keys], False)
        self._recordings = Recordings()
        self._locations: LRUCache[str, str] = LRUCache(REMEMBERED)  # by what a cell says
        self._scores: LRUCache[str, str] = LRUCache(64)
        settings = {column_name(name): value for name, value in settings.items()}
        self._lexicon_source = settings.pop("lexicon", None) if model.is_speech else None
        self._settings = self._read(settings, is_cell=False)
        self.columns |= dict.fromkeys(self._settings, True)
        self._shared_files = list(self.files_named(settings, is_cell=False))
        self._shared_voice_name = _voice_name(settings.get("voice"))
        if self._lexicon_source is not None:
            self._settings["lexicon"] = Lexicon.of(self._lexicon_source)
        if self._settings.keys() & {"id", "seed"}:
            raise JaxAudioError("Rows cannot share an id or a seed. Give the job's seed as --seed.")
        if pool and not model.is_speech:
            raise JaxAudioError(f"{model.name} makes songs, which have no voice. Leave --voices out.")
        if pool and self._settings.keys() & {"voice", "voice_text"}:
            raise JaxAudioError(
                "--voices gives each row without a voice its recording and transcript. Leave out --voice and "
                "voice_text, and put each transcript in a .txt file beside its recording."
            )
        self._trial = {"text": "Hi."} if model.is_speech else {"style": "", "lyrics": ""}
        self.shared_request, _ = self._request(self._trial)  # so a bad setting gets one message, not one for each row

    def shared_files(self) -> Iterator[str]:
        yield from self._shared_files
        if self._pool:
            yield from self._pool.files()
        if isinstance(self._lexicon_source, str | os.PathLike):
            yield os.fspath(self._lexicon_source)

    def files_named(self, values: Mapping[str, Any], is_cell: bool = True) -> Iterator[str]:
        """Whether or not the row that they are from is good."""
        for name in (*_PATH_COLUMNS, REFERENCE):
            value = _content_or_path(values[name]) if name in values else None
            if value and isinstance(value, str | os.PathLike) and not self._is_voice_name(name, value):
                with suppress(JaxAudioError):  # its row says so
                    yield self._located(value, is_cell)

    def _is_voice_name(self, name: str, value: Any) -> bool:
        return name == "voice" and value in self._model.voice_names

    def as_written(self, entry: Entry) -> dict[str, str | None]:
        """The `text` and `voice` for the record of an entry that could not become a row."""
        text = entry.values.get(self._model.text_field, self._settings.get(self._model.text_field))
        voice = _voice_name(entry.values.get("voice")) or self._shared_voice_name
        return {"text": text if isinstance(text, str) and len(text) <= MAX_CHARACTERS else None, "voice": voice}

    def row(self, entry: Entry) -> Row:
        if entry.problem:
            raise JaxAudioError(entry.problem)
        id, model = id_of(entry), self._model
        _check_id(entry, id)
        values = self._read(entry.values, is_cell=True)
        values.pop("id", None)
        if "seed" not in values:
            values["seed"] = default_seed(self._seed, id)
        voice_name = _voice_name(entry.values["voice"]) if "voice" in values else self._shared_voice_name
        if not model.is_speech:
            values["id"] = id
        elif self._pool and "voice" not in values:
            voice_name = self._pool.draw(self._seed, id)
            values["voice"] = self._pool.location(voice_name)
            values["voice_text"] = None if "voice_text" in model.lacks else self._pool.transcript(voice_name)
        elif entry.is_seed_tts and "voice_text" in model.lacks:
            values.pop("voice_text", None)
        try:
            request, digests = self._request(values)
        except JaxAudioError as error:
            raise JaxAudioError(f"{error}{self._advice(values, error)}") from error
        voice = getattr(request, "voice", None) or ""
        return Row(
            entry.line,
            id,
            f"{id}.{self._format}" if model.is_speech else id,
            request,
            digest_of([model.fingerprint, self._format, _changed_fields(request) | digests | self._shaped]),
            getattr(voice, "digest", voice),
            request.force_seconds or len(getattr(request, model.text_field)) / model.characters_per_second,
            columns=dict(entry.columns),
            voice_name=voice_name,
        )

    def _advice(self, values: Mapping[str, Any], error: JaxAudioError) -> str:
        """A data set's own column, such as split or source, may have a field's name and another meaning."""
        for name in values.keys() - {"id", "voice", *self._trial}:
            try:
                self._request(self._trial | {name: values[name]})
            except JaxAudioError as own:
                if own.args == error.args:
                    return f" If your column {name} means something else, add --column {name}="
        return ""

    def _read(self, written: Mapping[str, Any], is_cell: bool) -> dict[str, Any]:
        """The values that are given, in their fields' types, and with each path as a location."""
        values = {}
        for name, value in written.items():
            if name in _FILE_FIELDS:
                value = _content_or_path(value)
            if value is None or name[:1] == "_" or (value == "" and name not in ("style", "lyrics")):
                continue
            if name not in self.columns:
                raise JaxAudioError(f"There is no field {name!r:.60}. There are {', '.join(self.columns)}.")
            if name not in _PATH_COLUMNS:
                value = _as_type(name, self._types.get(name), value)
            elif isinstance(value, str | os.PathLike):
                value = value if self._is_voice_name(name, value) else self._located(value, is_cell)
            elif not (isinstance(value, bytes) and name in _FILE_FIELDS):
                raise JaxAudioError(f"{name} must be a name or a path, not {value!r:.60}.")
            if value is not None:
                values[name] = value
        if "abc_path" in values and "abc" not in values and is_address(values["abc_path"]):
            values["abc"] = remembered(self._scores, values.pop("abc_path"), _read_score)
        return values

    def _located(self, value: PathLike, is_cell: bool) -> str:
        """A cell's path starts from the manifest's folder, and one that the command gives from the working folder."""
        if is_cell:
            return remembered(self._locations, value, lambda written: named_in_cell(self._base, written))
        return location_of(value) if is_address(value) else named_in_cell(Path.cwd(), os.fspath(value))

    def _request(self, values: Mapping[str, Any]) -> tuple[Any, dict[str, str]]:
        """Return the request, and the digests of its recordings and lexicon, for its fingerprint."""
        kind: Any = self._model.request_type
        given = dict(self._settings)
        if not self._model.is_speech:
            for names in ({"style", "tags"}, {"abc", "abc_path"}):  # a row's own replaces the job's under either name
                if values.keys() & names:
                    given = {name: value for name, value in given.items() if name not in names}
            return kind.from_json(given | dict(values), Path()), {}  # abc_path is absolute by now
        if "voice" in values:  # a transcript belongs to its recording
            given.pop("voice_text", None)
        given.update(values)
        if not isinstance(given.get("text", ""), str):
            raise JaxAudioError(f"text must be a string, not {given['text']!r:.60}.")
        for name in self._model.lacks.intersection(given):
            if given[name] is not None:
                raise JaxAudioError(f"{self._model.name} has no setting {name}. Leave it out, or use another model.")
        digests = {"lexicon": given["lexicon"].digest} if "lexicon" in given else {}
        for name in _FILE_FIELDS:
            if name in given and not self._is_voice_name(name, given[name]):
                given[name], digest = self._recordings.of(given[name])
                if digest:
                    digests[name] = digest
                elif name == "source":  # only the model knows every way to name a voice
                    raise JaxAudioError(f"The source {given[name]:.300} is not a file.")
        return kind(**given), digests


def _read_score(address: str) -> str:
    return decode_text(read_whole(address, _MAX_SCORE_BYTES), shown(address))
