"""A manifest's columns: which of them give which fields of a request, and which are carried into the output."""

import difflib
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxaudio.errors import JaxAudioError, warn

REFERENCE = "_reference"  # a real recording of the text, for scoring
# The keys of a record, and the names that shards and an audio folder's metadata add. No kept column can have one.
RESERVED = frozenset(
    {"version", "id", "id_from", "line", "status", "error", "warning", "text", "voice", "seed", "is_noise"}
    | {"path", "layout", "kept", "bytes", "sha256", "file_digests", "fingerprint", "revision"}
    | {"seconds", "sample_rate", "segments", "truncated"}
    | {"flags", "checks", "attempts", "transcript", "word_error_rate", "reference_words"}
    | {"audio", "file_name", "__key__", "__url__"}
)
_NEEDED_FIELDS = ("text", "source", "lyrics")  # every row has one of these
_NAMES_LISTED = 100  # in messages; each row of JSON may bring new keys
_ABSENT = object()

Names = str | Iterable[str] | Mapping[str, str | None]  # "a,b=c", a list of such strings, or {"b": "c"}


class Entry(NamedTuple):
    """One row as it was written."""

    line: int
    values: dict[str, Any]
    problem: str | None = None  # why it cannot be read
    is_seed_tts: bool = False
    columns: Mapping[str, Any] = {}  # the kept ones


@functools.lru_cache(256)
def column_name(written: str) -> str:
    return re.sub(r"[\s-]+", "_", written.strip().lower())


def name_pairs(flag: str, names: Names | None) -> list[tuple[str, str | None]]:
    """Each name, and what follows its `=`, if it has one."""
    try:
        if isinstance(names, Mapping):
            pairs = list(names.items())
        else:
            written = names if isinstance(names, str) else ",".join(names or ())
            parts = (part.partition("=") for part in written.split(",") if part.strip())
            pairs = [(name, other if sign else None) for name, sign, other in parts]
        stripped = [(name.strip(), other and column_name(other)) for name, other in pairs]
    except (TypeError, AttributeError):
        raise JaxAudioError(f"{flag} takes names of columns, not {names!r:.60}.") from None
    if not all(name for name, _ in stripped):
        raise JaxAudioError(f"{flag} needs a name before each =, and got {names!r:.60}.")
    return stripped


def mapped_columns(columns: Names | None) -> dict[str, str]:
    """The column of each field that `--column` names. An empty one means that no column gives the field."""
    mapped: dict[str, str] = {}
    for field, name in name_pairs("--column", columns):
        if name is None and not isinstance(columns, Mapping):
            raise JaxAudioError(f"--column takes FIELD=NAME, such as text=sentence, not {field!r:.60}.")
        if mapped.setdefault(column_name(field), name or "") != (name or ""):
            raise JaxAudioError(f"--column gives {field:.60} twice. Choose one column for it.")
    return mapped


def kept_columns(keep: Names | None) -> dict[str, str]:
    """The manifest's column for each name in the output."""
    kept: dict[str, str] = {}
    for name, other in name_pairs("--keep", keep):
        column = other or column_name(name)
        if column_name(name) in RESERVED:
            raise JaxAudioError(
                f"The output has its own {column_name(name)}, so a kept column cannot have that name. "
                f"Give it another, as in --keep original_{column_name(name).strip('_')}={column}."
            )
        if not name.isprintable():
            raise JaxAudioError(f"--keep cannot name a column {name!r:.60}, which holds a control character.")
        same = next((earlier for earlier in kept if earlier.lower() == name.lower()), name)
        if kept.setdefault(same, column) != column:
            raise JaxAudioError(f"--keep gives two columns the name {name:.60}. Give one of them another.")
    return kept


@functools.lru_cache(256)
def _path_keys(name: str) -> list[str]:
    """Split a path into nested values, such as supervisions[0].text."""
    return re.findall(r"[^.\[\]]+", name) or [name]


def _nested(value: Any, steps: Iterable[str]) -> Any:
    for step in steps:
        if isinstance(value, list) and step.isdecimal() and int(step[:10]) < len(value):
            value = value[int(step[:10])]
        elif isinstance(value, dict):
            value = next((inner for key, inner in value.items() if column_name(key) == step), _ABSENT)
        else:
            return _ABSENT
    return value


class Columns:
    """The columns of the manifest `source`, as far as it has been read.

    `fields` maps each field to whether the job's settings give it. `mapped` has the columns of the fields that
    `--column` names, and `kept` has the column for each name in the output.
    """

    def __init__(
        self, source: str, fields: Mapping[str, bool], mapped: Mapping[str, str], kept: Mapping[str, str]
    ) -> None:
        for field, name in mapped.items():
            if field not in fields:
                hint = f"Did you mean {name}={field:.60}?" if name in fields else f"There are {', '.join(fields)}."
                raise JaxAudioError(f"--column takes FIELD=NAME, and there is no field {field:.60}. {hint}")
        self.source, self.fields, self.mapped, self.kept = source, fields, mapped, kept
        unmapped = {field: field for field in fields if field not in mapped.values()}
        self.of_field = {field: name for field, name in (unmapped | dict(mapped)).items() if name}
        self.named = [name for name in dict.fromkeys([*mapped.values(), *kept.values()]) if name]  # must be there
        self.used = {*self.of_field.values(), *self.named, *(_path_keys(name)[0] for name in self.named)}
        self.needed = {self.of_field[field] for field in _NEEDED_FIELDS if field in self.of_field}
        self.main_field = "text" if "text" in fields else "lyrics"
        self._paths = [name for name in self.named if _path_keys(name) != [name]]
        self._unseen = list(self.named)
        self._lacks_text = not any(map(fields.get, _NEEDED_FIELDS)) and self.needed.isdisjoint(self.named)
        self._seen: dict[str, None] = {}
        self._reported: set[str] = set()
        self._topics: set[str] = set()

    @property
    def are_found(self) -> bool:
        return not self._unseen and not self._lacks_text

    def entry(self, line: int, cells: dict[str, Any], problem: str | None = None) -> Entry:
        """From a row's cells, by the manifest's names."""
        for path in self._paths:
            if path not in cells and (value := _nested(cells, _path_keys(path))) is not _ABSENT:
                cells[path] = value
                self._unseen = [name for name in self._unseen if name != path]
        values = {field: cells[name] for field, name in self.of_field.items() if name in cells}
        return Entry(line, values, problem, False, {kept: cells.get(name) for kept, name in self.kept.items()})

    def see(self, names: Sequence[str]) -> str | None:
        """Note the names of a header or of one row's keys. Returns a message if one is repeated or misspelt."""
        self._unseen = [name for name in self._unseen if name not in names]
        self._lacks_text &= self.needed.isdisjoint(names)
        self._seen.update((name, None) for name in names if name and len(self._seen) < _NAMES_LISTED)
        if repeated := {name for name in self.used if names.count(name) > 1}:
            return f"has the column {', '.join(sorted(repeated))} twice. Remove one."
        unfilled = self.fields.keys() - {*names, *self.mapped}
        for name in filter(self._is_unknown, names):
            # A name with a further word, such as normalized_text, is no misspelling. But voice_id is surely the voice.
            candidates = [field for field in unfilled if field.count("_") >= name.count("_") or field == "voice"]
            if meant := difflib.get_close_matches(name[:60], candidates, 1, 0.75):
                self._seen.pop(name, None)  # it is refused, and not ignored
                return (
                    f"has the unknown column {name:.60}. Rename it {meant[0]}, or add --column {meant[0]}={name:.60}. "
                    f"To ignore it, rename it _{name:.60}, or add --column {meant[0]}="
                )
        return None

    def see_header(self, names: Sequence[str]) -> None:
        problem = self.see(names)
        self._check_found([name for name in self._unseen if _path_keys(name)[0] not in names])
        if problem:
            raise JaxAudioError(f"{self.source} {problem}")

    def report(self) -> None:
        """Refuse a manifest in which a column was not found, and warn once of each column that is not used."""
        self._check_found(self._unseen)
        if unknown := [name for name in self._seen if self._is_unknown(name) and name not in self._reported]:
            self._reported.update(unknown)
            warn(
                f"Ignoring the column {', '.join(unknown):.200} of {self.source}. --keep carries columns into the "
                f"output, and --column FIELD=NAME reads one as a field. The fields are {', '.join(self.fields)}."
            )

    def warn_once(self, topic: str, message: str) -> None:
        """The start of a manifest is read twice."""
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)

    def missing(self, name: str, found: str) -> JaxAudioError:
        """`found` is a sentence on what the manifest does have."""
        if name in self.named:
            flag = "--column" if name in self.mapped.values() else "--keep"
            return JaxAudioError(f"{self.source} has no column {name:.60}, which {flag} names. {found}")
        return JaxAudioError(
            f"{self.source} has no column {name}. {found} Say which column holds the {name}, with "
            f"--column {name}=NAME. A nested value is named by its path, as in items[0].{name}."
        )

    def _check_found(self, absent: list[str]) -> None:
        if absent or self._lacks_text:
            raise self.missing([*absent, self.main_field][0], f"It has {', '.join(self._seen) or 'none':.300}.")

    def _is_unknown(self, name: str) -> bool:
        is_place = name.isdecimal() and any(map(str.isdecimal, self.needed))
        return not (name in self.used or name in self.fields or name[:1] in ("", "_") or is_place)
