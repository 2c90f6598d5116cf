"""One type for each kept column of a text file, which fits all of its rows without loss."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from jaxaudio.errors import warn
from jaxaudio.tables import MISSING, Quoted

_MAX_DEPTH, _MAX_KEYS = 16, 1000  # of a column of JSON objects, past which it is no struct
_MAX_TEXT_DEPTH = 100  # of a value that is kept as JSON text
# With a plus sign, or a zero at either end, digits are a code such as +44, 007 or verse 3.10, which a number changes.
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,18}")
_FRACTION = re.compile(r"-?(0|[1-9][0-9]{0,15})(\.0|\.[0-9]*[1-9])?([eE][+-][0-9]{1,3})?")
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
        """The cell as a number or a truth value if it can be one. NA is None unless its column turns out to be text."""
        text = str(self.text)
        if text in MISSING and not isinstance(self.text, Quoted):
            return None
        if _WHOLE.fullmatch(text):
            return int(text)
        if self.has_decimal_comma and _THOUSANDS.fullmatch(text):
            return text  # it can be read in two ways
        number = text.replace(",", ".") if self.has_decimal_comma else text
        if _FRACTION.fullmatch(number) and Decimal(repr(float(number))) == Decimal(number):
            return float(number)
        return _WORDS.get(text.lower(), text)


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
        value = str(value.text) if _is_text(kind) else value.value()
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


def _can_be_kept(value: Any, depth: int = 0) -> bool:
    if isinstance(value, list | dict):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return depth < _MAX_TEXT_DEPTH and all(_can_be_kept(part, depth + 1) for part in parts)
    return not (isinstance(value, str) and re.search("[\ud800-\udfff]", value))  # JSON can write half of a pair


def problem_in(values: Mapping[str, Any]) -> str | None:
    """Why no output could hold a JSON row's kept values, if that is so."""
    bad = next((name for name, value in values.items() if not _can_be_kept(value)), None)
    return bad and f"{bad} is not valid Unicode, or is nested more than {_MAX_TEXT_DEPTH} deep."


class InferredTypes:
    """Sees every row of a text file, and then gives each row's values in the types that fit them all."""

    def __init__(self, names: Iterable[str], source: str) -> None:
        self._types: dict[str, _Type] = dict.fromkeys(names)
        self._source = source

    def see(self, line: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            is_cell, before = isinstance(value, Cell), self._types[name]
            self._types[name] = _widened(before, value.value() if is_cell else value)
            if self._types[name] == _MIXED and before != _MIXED and not (is_cell and before == _TEXT):
                warn(f"The column {name} of {self._source} is kept as text: no other type fits line {line} as well.")

    def typed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _as_type(kind, values.get(name)) for name, kind in self._types.items()}

    def arrow_types(self) -> dict[str, Any]:
        return {name: _arrow_type(kind) for name, kind in self._types.items()}
