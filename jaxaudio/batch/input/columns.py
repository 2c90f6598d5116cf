"""A manifest's columns: which of them give which fields of a request, and which are carried into the output."""

import difflib
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxaudio.errors import JaxAudioError, warn

REFERENCE = "_reference"  # a real recording of the text, for scoring
_NEEDED_FIELDS = ("text", "source", "lyrics")  # every row has one of these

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


class Columns:
    """`fields` says of each field whether the job's settings give it.

    `mapped` has the columns of fields that go by other names, and `kept` those of the names in the output.
    """

    def __init__(self, fields: Mapping[str, bool], mapped: Mapping[str, str], kept: Mapping[str, str]) -> None:
        for field, name in mapped.items():
            if field not in fields:
                hint = f"Did you mean {name}={field:.60}?" if name in fields else f"There are {', '.join(fields)}."
                raise JaxAudioError(f"--column takes FIELD=NAME, and there is no field {field:.60}. {hint}")
        self.fields, self.mapped, self.kept = fields, mapped, kept
        unmapped = {field: field for field in fields if field not in mapped.values()}
        self.of_field = {field: name for field, name in (unmapped | dict(mapped)).items() if name}
        self.named = [name for name in dict.fromkeys([*mapped.values(), *kept.values()]) if name]  # must be there
        self.used = {*self.of_field.values(), *self.named}
        self.needed = {self.of_field[field] for field in _NEEDED_FIELDS if field in self.of_field}
        self.main_field = "text" if "text" in fields else "lyrics"
        self._has_choices = bool(mapped or kept)

    def entry(self, line: int, cells: Mapping[str, Any], problem: str | None = None) -> Entry:
        """From a row's cells, by the manifest's names."""
        values = {field: cells[name] for field, name in self.of_field.items() if name in cells}
        return Entry(line, values, problem, columns={kept: cells.get(name) for kept, name in self.kept.items()})

    def json_entry(self, line: int, cells: dict[str, Any], problem: str | None) -> Entry:
        """An unknown key stays, for the row to be refused, unless the user has chosen among the keys."""
        return self.entry(line, cells, problem) if self._has_choices else Entry(line, cells, problem)

    def check_json_keys(self, source: str, keys: list[str]) -> None:
        if self._has_choices:
            self.check(source, keys)
        else:
            self._check_present(source, keys)

    def missing(self, source: str, name: str, found: str) -> JaxAudioError:
        """`found` is a sentence on what the manifest does have."""
        if name in self.named:
            flag = "--column" if name in self.mapped.values() else "--keep"
            return JaxAudioError(f"{source} has no column {name:.60}, which {flag} names. {found}")
        remedy = f"Say which column holds the {self.main_field}, with --column {self.main_field}=NAME."
        return JaxAudioError(f"{source} has no column {name}. {found} {remedy}")

    def _check_present(self, source: str, names: list[str]) -> None:
        absent = [name for name in self.named if name not in names]
        is_shared = any(self.fields.get(field) for field in _NEEDED_FIELDS)
        if absent or (self.needed.isdisjoint(names) and not is_shared):
            found = f"It has {', '.join(filter(None, names)) or 'none':.300}."
            raise self.missing(source, absent[0] if absent else self.main_field, found)

    def check(self, source: str, names: list[str]) -> None:
        """A spreadsheet may have columns for people to read, but a misspelt one would spoil every row."""
        self._check_present(source, names)
        known = {"", *self.used, *self.fields}
        unknown = [name for name in names if name not in known and not name.startswith("_")]
        unfilled = set(self.fields) - set(names) - set(self.mapped)
        for name in unknown:
            if meant := difflib.get_close_matches(name, unfilled, 1, 0.75):
                raise JaxAudioError(
                    f"{source} has the unknown column {name:.60}. Rename it {meant[0]}, or add "
                    f"--column {meant[0]}={name:.60}. To ignore it, rename it _{name:.60}, or add --column {meant[0]}="
                )
        if unknown:
            warn(
                f"Ignoring the column {', '.join(unknown):.200} of {source}; --keep carries columns into the output. "
                f"The fields are {', '.join(self.fields)}."
            )
        if repeated := {name for name in self.used if names.count(name) > 1}:
            raise JaxAudioError(f"{source} has the column {', '.join(sorted(repeated))} twice. Remove one.")
