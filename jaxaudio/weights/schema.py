"""Config data as dataclasses. Unknown keys, missing keys and wrong types are errors that name their place."""

import dataclasses
import types
import typing
from typing import Any, TypeVar

from jaxaudio.errors import JaxAudioError

Config = TypeVar("Config")
# Far above any real size or count, and low enough that a mistyped one is refused before it is used.
_LARGEST = 1 << 20


def parse(kind: type[Config], data: object, place: str) -> Config:
    if not isinstance(data, dict):
        raise JaxAudioError(f"{place} must be a mapping of settings.")
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    if unknown := [str(key) for key in data if key not in fields]:
        raise JaxAudioError(f"{place} has unknown keys: {', '.join(unknown)}.")
    required = (name for name, field in fields.items() if field.default is field.default_factory is dataclasses.MISSING)
    if missing := [name for name in required if name not in data]:
        raise JaxAudioError(f"{place} lacks the keys {', '.join(missing)}.")
    return kind(**{key: _value(fields[key].type, value, f"{place}: {key}") for key, value in data.items()})


def _value(kind: Any, value: object, place: str) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _value(parts[0], value, place)
    if dataclasses.is_dataclass(kind):
        return parse(typing.cast(type, kind), value, place)
    if origin is tuple and isinstance(value, list) and value:
        return tuple(_value(parts[0], entry, place) for entry in value)
    if origin is dict and isinstance(value, dict):
        return {_value(parts[0], key, place): _value(parts[1], entry, place) for key, entry in value.items()}
    if origin is typing.Literal and value in parts:
        return value
    if kind is float and type(value) in (int, float):
        return value
    if type(value) is kind and (kind is not int or 0 <= typing.cast(int, value) <= _LARGEST):
        return value
    expected = " or ".join(map(str, parts)) if origin is typing.Literal else f"a valid {(origin or kind).__name__}"
    shown = type(value).__name__ if isinstance(value, list | dict) else f"{value!r:.60}"
    raise JaxAudioError(f"{place} must be {expected}, not {shown}.")
