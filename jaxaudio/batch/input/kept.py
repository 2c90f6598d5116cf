"""The columns that a job carries into its output: their names there, and one type for each over a whole text file."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxaudio.batch.input.columns import Names, column_name, name_pairs
from jaxaudio.batch.records import RESERVED
from jaxaudio.errors import JaxAudioError, warn

_MAX_DEPTH, _MAX_KEYS = 16, 1000  # of a column of JSON objects, past which it is no struct
# With a plus sign or a leading zero, digits are a code such as a telephone number, which a number would change.
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,18}")
_FRACTION = re.compile(r"-?(0|[1-9][0-9]{0,15})(\.[0-9]+)?([eE][+-][0-9]{1,3})?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")
_WORDS = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf}

# A type is None (only nulls so far), one of these names, a list of one type, or a dict of types.
_Type = Any
_BOOL, _INT, _LARGE_INT, _FLOAT, _TEXT, _MIXED = "bool", "int", "large int", "float", "text", "mixed"
_WIDER = {frozenset({_INT, _FLOAT}): _FLOAT, frozenset({_INT, _LARGE_INT}): _LARGE_INT}


class Cell(NamedTuple):
    """A table's cell, whose type is not known until the rest of its column has been read."""

    text: str
    has_decimal_comma: bool

    def value(self) -> Any:
        text = self.text
        if _WHOLE.fullmatch(text):
            return int(text)
        if self.has_decimal_comma and _THOUSANDS.fullmatch(text):
            return text  # it can be read in two ways
        number = text.replace(",", ".") if self.has_decimal_comma else text
        if _FRACTION.fullmatch(number) and math.isfinite(float(number)):
            return float(number)
        return _WORDS.get(text.lower(), text)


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


def _widened(kind: _Type, value: Any, depth: int = 0) -> _Type:
    """The narrowest type that holds `value` and all that `kind` does, without loss."""
    if value is None or kind == _MIXED:
        return kind
    if isinstance(value, list | dict):
        if depth == _MAX_DEPTH or not isinstance(kind, type(value) | None):
            return _MIXED
        if isinstance(value, list):
            inner = kind[0] if kind else None
            for item in value:
                inner = _widened(inner, item, depth + 1)
            return [inner]
        kind = kind or {}
        kind.update({key: _widened(kind.get(key), item, depth + 1) for key, item in value.items()})
        return kind if len(kind) <= _MAX_KEYS else _MIXED
    if type(value) is int:
        own = _INT if abs(value) <= 2**53 else _LARGE_INT if -(2**63) <= value < 2**63 else _MIXED
    else:
        own = {bool: _BOOL, float: _FLOAT, str: _TEXT}[type(value)]
    if kind in (None, own):
        return own
    return _WIDER.get(frozenset({kind, own}), _MIXED) if isinstance(kind, str) else _MIXED


def _is_text(kind: _Type) -> bool:
    return kind in (None, _TEXT, _MIXED, {})  # Parquet has no struct without fields


def _as_type(kind: _Type, value: Any) -> Any:
    if isinstance(value, Cell):
        value = value.text if _is_text(kind) else value.value()
    if value is None:
        return None
    if _is_text(kind):
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if isinstance(kind, list):
        return [_as_type(kind[0], item) for item in value]
    if isinstance(kind, dict):
        return {key: _as_type(kind[key], item) for key, item in value.items()}
    return float(value) if kind == _FLOAT else value


def _arrow_type(kind: _Type) -> Any:
    import pyarrow as pa

    if _is_text(kind):
        return pa.string()
    if isinstance(kind, list):
        return pa.list_(_arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pa.struct({key: _arrow_type(inner) for key, inner in kind.items()})
    return {_BOOL: pa.bool_(), _FLOAT: pa.float64()}.get(kind, pa.int64())


def _is_unicode(value: Any) -> bool:
    """JSON can write half of a surrogate pair, which no output could hold."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except (UnicodeEncodeError, RecursionError):
        return False
    return True


class InferredTypes:
    """Sees every row of a text file, and then gives each row's values in the types that fit them all."""

    def __init__(self, names: Iterable[str], source: str) -> None:
        self._types: dict[str, _Type] = dict.fromkeys(names)
        self._source = source

    def see(self, line: int, values: Mapping[str, Any]) -> str | None:
        """Returns why the row is bad, if it is."""
        for name, value in values.items():
            is_cell, before = isinstance(value, Cell), self._types[name]
            if not is_cell and not _is_unicode(value):
                return f"{name} is not valid Unicode, or is nested too deeply."
            self._types[name] = _widened(before, value.value() if is_cell else value)
            if self._types[name] == _MIXED and before != _MIXED and not (is_cell and before == _TEXT):
                warn(f"The column {name} of {self._source} is kept as text: no other type fits line {line} as well.")
        return None

    def typed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _as_type(kind, values.get(name)) for name, kind in self._types.items()}

    def arrow_types(self) -> dict[str, Any]:
        return {name: _arrow_type(kind) for name, kind in self._types.items()}
