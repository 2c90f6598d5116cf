"""From a manifest's entries to checked requests, each with its id, its seed and its place in the output folder."""

import functools
import hashlib
import json
import os
import pickle
import re
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.addresses import is_address, shown
from jaxaudio.batch.input.columns import REFERENCE, Entry, column_name
from jaxaudio.batch.input.fingerprints import digest_of, digest_of_file, settings_made
from jaxaudio.batch.input.recordings import EmbeddedRecording, Recordings, RemoteRecording
from jaxaudio.batch.input.tables import MISSING
from jaxaudio.batch.input.voices import VoicePool
from jaxaudio.batch.locations import location_of, named_in_cell, read_whole
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, decode_text, identity
from jaxaudio.models.base import Model
from jaxaudio.models.speech import SpeechModel
from jaxaudio.runtime.lru import LruCache
from jaxaudio.text.lexicon import Lexicon

_MAX_NAME_BYTES, _MAX_ID_BYTES = 240, 1000
_MAX_SCORE_BYTES = 1 << 20
_FILE_FIELDS = ("voice", "source")
_PATH_COLUMNS = (*_FILE_FIELDS, "abc_path")
_SONG_COLUMNS = ("tags", "abc_path", "prompt", "lang", "eval_index", "clip_id")  # upstream's, besides the fields
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,30})(?:[.,]00?)?")
# R's form, exact up to its 15 digits. A spreadsheet's 1.2E+11, with a capital, has been rounded.
_POWER_OF_TEN = re.compile(r"\d(?:[.,]\d{1,14})?e\+(?:0\d|1[0-4])")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_CHARACTERS_SPOKEN, _CHARACTERS_SUNG = 15, 6  # in a second; only the order of rows depends on them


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
    replaces: bool = False  # something is at its path now
    kept: str | None = None  # where that was moved, if it was the user's
    columns: dict[str, Any] = field(default_factory=dict)  # those that --keep names
    voice_name: str | None = None  # as the user wrote it, or its name in the pool

    @property
    def text(self) -> str:
        return self.request.text if hasattr(self.request, "text") else self.request.lyrics

    @property
    def extra_bytes(self) -> int:
        """About what it holds besides its text."""
        embedded = (found for found in self._recordings().values() if isinstance(found, EmbeddedRecording))
        return sum(len(found.content) for found in embedded) + (len(pickle.dumps(self.columns)) if self.columns else 0)

    def local_request(self) -> Any:
        """What a model takes: the request, with the content of each recording that is not a file."""
        contents = {name: recording.read() for name, recording in self._recordings().items()}
        return replace(self.request, **contents) if contents else self.request

    def _recordings(self) -> dict[str, RemoteRecording | EmbeddedRecording]:
        given = {name: getattr(self.request, name, None) for name in _FILE_FIELDS}
        return {name: value for name, value in given.items() if isinstance(value, RemoteRecording | EmbeddedRecording)}


def default_seed(job_seed: int, id: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{job_seed}:{id}".encode()).digest()[:4], "big")


def id_of(entry: Entry) -> str:
    written = entry.values.get("id")
    return str(entry.line) if written in (None, "") else str(written).strip()


def _check_id(entry: Entry, id: str) -> None:
    if type(entry.values.get("id")) not in (str, int, type(None)):
        raise JaxAudioError(f"id must be text or a whole number, not {id:.60}.")
    parts = id.split("/")
    if "\\" in id or not id.isprintable() or not all(part and part[0] != "." for part in parts):
        raise JaxAudioError(
            f"The id {id!r:.100} cannot name a file inside the output folder. "
            "No part of it may be empty, start with a dot, or hold a backslash or a control character."
        )
    if len(id.encode()) > _MAX_ID_BYTES or any(len(part.encode()) > _MAX_NAME_BYTES for part in parts):
        raise JaxAudioError(f"The id is too long for a file name. The limit is {_MAX_NAME_BYTES} bytes.")


def _from_cell(name: str, kind: Any, cell: str) -> Any:
    """A cell's text as its field's type. What cannot be read stays text, for the request to refuse."""
    try:
        if kind is bool:
            return _TRUTH.get(cell.lower(), cell)
        if kind is int:
            if _POWER_OF_TEN.fullmatch(cell) and (number := Decimal(cell.replace(",", "."))) == int(number):
                return int(number)
            return int(whole[1]) if (whole := _WHOLE_NUMBER.fullmatch(cell)) else cell
        if kind is float:
            if _THOUSANDS.fullmatch(cell):
                raise JaxAudioError(f"{name} is {cell}, which can be read in two ways. Use a decimal point.")
            return float(cell.replace(",", "."))
        return json.loads(cell) if kind is Mapping else cell
    except (ValueError, RecursionError):
        return cell


def _plain_type(hint: Any) -> Any:
    """`int` for `int | None`, and `Mapping` for any mapping."""
    return Mapping if typing.get_origin(hint) is Mapping else next(iter(typing.get_args(hint)), hint)


def _is_hub_audio(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and value.keys() <= {"bytes", "path"}


def _content_or_path(value: Any) -> Any:
    return value.get("bytes") or value.get("path") if _is_hub_audio(value) else value


def _voice_name(written: Any) -> str | None:
    name = written.get("path") if _is_hub_audio(written) else written
    return shown(os.fspath(name)) if name and isinstance(name, str | os.PathLike) else None


class RowMaker:
    """`settings` apply to the rows that leave them out. `salt` is what all the rows' fingerprints share."""

    def __init__(
        self,
        model: Model,
        base: PathLike,
        shaping: Shaping,
        seed: int,
        settings: Mapping[str, Any],
        salt: str,
        pool: VoicePool | None = None,
    ) -> None:
        self._model, self._base, self._format, self._seed, self._salt = model, base, shaping.format, seed, salt
        self._shaped = {name: value for name, value in settings_made(shaping).items() if name != "format"}
        self._speaker = model if isinstance(model, SpeechModel) else None
        self._voice_names = self._speaker.voice_names() if self._speaker else []
        hints = typing.get_type_hints(model.request_type)
        self._types = {known.name: _plain_type(hints[known.name]) for known in fields(model.request_type)}
        self._types.pop("lexicon", None)  # the job's alone
        self.columns = dict.fromkeys(["id", *self._types, *(() if self._speaker else _SONG_COLUMNS)], False)
        self._file_digest = functools.lru_cache(4096)(digest_of_file)
        self._identity = functools.lru_cache(4096)(identity)
        self._first_names: LruCache[str] = LruCache(4096)  # of voice files, by identity
        self._recordings, self._pool = Recordings(), pool
        self._score_at = functools.lru_cache(64)(lambda at: decode_text(read_whole(at, _MAX_SCORE_BYTES), shown(at)))
        settings = {column_name(name): value for name, value in settings.items()}
        self._lexicon_source = settings.pop("lexicon", None) if self._speaker else None
        self._settings = self._read(settings, None)
        self.columns |= dict.fromkeys(self._settings, True)
        self._shared_files = list(self._files_named(settings, None))
        self._shared_voice_name = _voice_name(settings.get("voice"))
        if self._lexicon_source is not None:
            self._settings["lexicon"] = Lexicon.of(self._lexicon_source)
        if self._settings.keys() & {"id", "seed"}:
            raise JaxAudioError("Rows cannot share an id or a seed. Give the job's seed as --seed.")
        self._check_settings()

    def _check_settings(self) -> None:
        """One message for a bad setting, and not one for every row."""
        if self._pool and not self._speaker:
            raise JaxAudioError(f"{self._model.name} makes songs, which have no voice. Leave --voices out.")
        if self._pool and self._settings.keys() & {"voice", "voice_text"}:
            raise JaxAudioError(
                "--voices gives each row without a voice its recording and transcript. Leave out --voice and "
                "voice_text, and put each transcript in a .txt file beside its recording."
            )
        trial = self._request({"text": "Hi."} if self._speaker else {"style": "", "lyrics": ""})
        if self._speaker:  # the rows may bring their own voices, so the model needs no default one
            SpeechModel.check(self._speaker, replace(trial, voice=trial.voice if isinstance(trial.voice, str) else b""))

    def shared_files(self) -> Iterator[str]:
        yield from self._shared_files
        if self._pool:
            yield from self._pool.files()
        if isinstance(self._lexicon_source, str | os.PathLike):
            yield os.fspath(self._lexicon_source)

    def files_named(self, values: Mapping[str, Any]) -> Iterator[str]:
        """Whether or not the row that they are from is good."""
        return self._files_named(values, self._base)

    def _files_named(self, values: Mapping[str, Any], base: PathLike | None) -> Iterator[str]:
        for name in (*_PATH_COLUMNS, REFERENCE):
            value = _content_or_path(values.get(name))
            if isinstance(value, str | os.PathLike) and value and not self._is_voice_name(name, value):
                with suppress(JaxAudioError):  # its row says so
                    yield self._located(value, base)

    def _is_voice_name(self, name: str, value: Any) -> bool:
        return name == "voice" and value in self._voice_names

    def row(self, entry: Entry) -> Row:
        if entry.problem:
            raise JaxAudioError(entry.problem)
        id = id_of(entry)
        _check_id(entry, id)
        values = self._read(entry.values, self._base)
        if "seed" not in values:
            values["seed"] = default_seed(self._seed, id)
        columns = dict(entry.columns)
        if not self._speaker:
            request = self._request({**values, "id": id})
            seconds = request.force_seconds or len(request.lyrics) / _CHARACTERS_SUNG
            return Row(entry.line, id, id, request, self._fingerprint(request), "", seconds, columns=columns)
        values.pop("id", None)
        voice_name = _voice_name(entry.values["voice"]) if "voice" in values else self._shared_voice_name
        if self._pool and "voice" not in values:
            voice_name = self._pool.draw(self._seed, id)
            values["voice"] = self._recording(self._pool.location(voice_name))
            values["voice_text"] = self._pool.transcript(voice_name) if "voice_text" in self._speaker.settings else None
        if entry.is_seed_tts and "voice_text" not in self._speaker.settings:
            values.pop("voice_text", None)
        if isinstance(voice := values.get("voice"), str) and voice not in self._voice_names and os.path.isfile(voice):
            # The model keeps voices by path, so all the names of one recording go by the first.
            values["voice"] = self._first_names.get(self._identity(voice), lambda: voice)
        request = self._request(values)
        seconds = request.force_seconds or len(request.text) / _CHARACTERS_SPOKEN
        path, fingerprint = f"{id}.{self._format}", self._fingerprint(request)
        voice_key = getattr(request.voice, "digest", request.voice or "")
        return Row(
            entry.line, id, path, request, fingerprint, voice_key, seconds, columns=columns, voice_name=voice_name
        )

    def _read(self, written: Mapping[str, Any], base: PathLike | None) -> dict[str, Any]:
        """`base` is the manifest's folder, or None for what the command itself gives."""
        values = {}
        for name, value in written.items():
            if name in _FILE_FIELDS:
                value = _content_or_path(value)
            if value is None or name.startswith("_") or (value == "" and name not in ("style", "lyrics")):
                continue
            if name not in self.columns:
                known = ", ".join(self.columns)
                raise JaxAudioError(f"There is no field {name!r:.60}. There are {known}; _names are ignored.")
            if self._types.get(name) in (int, float, bool) and value in MISSING:  # quoted or not, it is no number
                continue
            if name in _PATH_COLUMNS:
                value = self._file(name, value, base)
            elif isinstance(value, str):
                value = _from_cell(name, self._types.get(name), value)
            elif self._types.get(name) is int and isinstance(value, float) and value.is_integer() and value < 2**53:
                value = int(value)  # as pandas writes a column that has gaps
            values[name] = value
        if is_address(values.get("abc_path")) and "abc" not in values:
            values["abc"] = self._score_at(values.pop("abc_path"))
        return values

    def _file(self, name: str, value: Any, base: PathLike | None) -> Any:
        if isinstance(value, bytes) and name in _FILE_FIELDS:
            return self._recordings.of(value)
        if not isinstance(value, str | os.PathLike):
            raise JaxAudioError(f"{name} must be a name or a path, not {value!r:.60}.")
        if self._is_voice_name(name, value):
            return str(value)
        location = self._located(value, base)
        return self._recording(location) if name in _FILE_FIELDS else location

    def _located(self, value: PathLike, base: PathLike | None) -> str:
        if base is None and is_address(value):
            return location_of(value)
        return named_in_cell(Path.cwd() if base is None else base, os.fspath(value))

    def _recording(self, location: str) -> str | RemoteRecording:
        return self._recordings.at(location) if is_address(location) else location

    def _request(self, values: dict[str, Any]) -> Any:
        kind: Any = self._model.request_type
        settings = self._settings
        if not self._speaker:
            overridden = {"style", "tags"} if values.keys() & {"style", "tags"} else set()
            overridden |= {"abc", "abc_path"} if values.keys() & {"abc", "abc_path"} else set()
            shared = {name: value for name, value in settings.items() if name not in overridden}
            return kind.from_json(shared | values, Path())  # abc_path is absolute by now
        if "voice" in values:  # a transcript belongs to its recording
            settings = {name: value for name, value in settings.items() if name != "voice_text"}
        if not isinstance(values.get("text", ""), str):
            raise JaxAudioError(f"text must be a string, not {values['text']!r:.60}.")
        return kind(**settings | values)

    def _fingerprint(self, request: Any) -> str:
        made = settings_made(request)
        for name in _FILE_FIELDS:
            if isinstance(made.get(name), RemoteRecording | EmbeddedRecording):
                made[name] = made[name].digest
            elif name in made and made[name] not in self._voice_names and os.path.isfile(made[name]):
                made[name] = self._file_digest(made[name])
        if "lexicon" in made:
            made["lexicon"] = request.lexicon.digest
        return digest_of([self._salt, self._format, made | self._shaped])
