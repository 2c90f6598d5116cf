"""Descriptions of values and of live code that are equal in any two processes where they mean the same."""

import dataclasses
import enum
import functools
import hashlib
import importlib
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice, re.Pattern, PurePath, np.dtype)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_CONSTANT = re.compile(r"_?[A-Z][A-Z0-9_]*")


class Indescribable(Exception):
    """The value has state that Python cannot see, such as a lock."""


def digest(value: Any) -> str:
    try:
        return hashlib.sha256(describe(value).encode()).hexdigest()
    except RecursionError as error:
        raise Indescribable("it refers to itself") from error


def describe(value: Any) -> str:
    """Like `repr`, with no addresses and nothing left out. A bound method's object is left to the caller."""
    kind = type(value)
    if isinstance(value, (*_PLAIN, enum.Enum, np.generic)):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"{kind.__qualname__}({','.join(map(describe, value))})"
    if isinstance(value, set | frozenset):
        return describe(sorted(map(describe, value)))
    if isinstance(value, Mapping):
        return describe(list(value.items()))
    if isinstance(value, jax.ShapeDtypeStruct):
        return f"{value.dtype}{value.shape}"
    if isinstance(value, np.ndarray | jax.Array):
        return f"{value.dtype}{value.shape}{hashlib.sha256(np.asarray(value).tobytes()).hexdigest()}"
    if isinstance(value, jax.tree_util.PyTreeDef):
        return describe((value.node_data(), value.children()))
    if isinstance(value, CodeType):
        return describe((value.co_code, value.co_consts, value.co_names, value.co_varnames))
    if isinstance(value, MethodType):
        return describe(value.__func__)
    if isinstance(value, functools.partial):
        return describe((value.func, value.args, value.keywords))
    if isinstance(value, FunctionType) and not _is_library(value.__module__):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return describe((value.__qualname__, value.__code__, value.__defaults__, value.__kwdefaults__, cells))
    if isinstance(value, ModuleType) or (callable(value) and hasattr(value, "__name__")):
        return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', value.__name__)}"
    if dataclasses.is_dataclass(value):
        return describe((kind, [getattr(value, field.name) for field in dataclasses.fields(value)]))
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if not name.startswith("__")]
    if not (slots or hasattr(value, "__dict__")):
        raise Indescribable(kind.__qualname__)
    return describe((kind, getattr(value, "__dict__", None), [getattr(value, name, None) for name in slots]))


@functools.cache
def _is_library(module: str | None) -> bool:
    """Whether it is installed, and no part of jaxaudio. Such code is known by its name and version."""
    if module is None or module.partition(".")[0] == "jaxaudio" or module not in sys.modules:
        return module is None
    spec = getattr(sys.modules[module], "__spec__", None)
    origin = getattr(spec, "origin", None) or ""
    return origin in ("built-in", "frozen") or origin.startswith(_LIBRARY_FOLDERS) or "site-packages" in origin


@functools.cache
def files_digest(package: str) -> str:
    """Of a top-level package's Python files, which covers those that are imported only while a program is traced."""
    module = sys.modules[package]
    files = [file for folder in getattr(module, "__path__", ()) for file in sorted(Path(folder).rglob("*.py"))]
    return digest([hashlib.sha256(file.read_bytes()).digest() for file in files if file.is_file()])


def _function_in(member: Any) -> FunctionType | None:
    """Inside any descriptors and decorators."""
    while member is not None and not isinstance(member, type | ModuleType):
        if isinstance(member, property | functools.cached_property):
            member = member.fget if isinstance(member, property) else member.func
        elif isinstance(member, FunctionType) and not hasattr(member, "__wrapped__"):
            return member
        else:
            member = getattr(member, "__wrapped__", None)
    return None


def _member(name: str, value: Any) -> str:
    """Of a module or a class. Objects that change as the process runs, such as loggers and locks, count by type."""
    function = _function_in(value)
    is_fixed = isinstance(value, (*_PLAIN, tuple, type, FunctionType)) or dataclasses.is_dataclass(value)
    try:
        return describe((value if is_fixed or _CONSTANT.fullmatch(name) else type(value), function))
    except (Indescribable, RecursionError):
        return describe((type(value), function and function.__code__))


class LiveCode:
    """The functions and constants of some modules, and of all that they use, as they are in memory.

    Files would not do: a notebook's cell has none, a user may patch a layer, and a file may change after its import.
    """

    def __init__(self, *modules: str) -> None:
        self._modules, self._packages = modules, {module.partition(".")[0] for module in modules}
        self._digest, self._bound, self._codes = "", list[tuple[Any, str, Any]](), list[tuple[Any, CodeType]]()

    def digest(self) -> str:
        """Quick while nothing has changed."""
        is_same = all(space.get(name) is value for space, name, value in self._bound)
        if not (self._digest and is_same and all(function.__code__ is code for function, code in self._codes)):
            members = list(self._members())
            self._digest = digest(sorted(f"{describe(home)}.{name}={_member(name, it)}" for home, name, it in members))
            self._bound = [(vars(home), name, value) for home, name, value in members]
            self._codes = [(found, found.__code__) for *_, value in members if (found := _function_in(value))]
        return self._digest

    def _members(self) -> Iterator[tuple[Any, str, Any]]:
        waiting: list[Any] = list(map(importlib.import_module, self._modules))
        seen = set(waiting)
        while waiting:
            for name, value in list(vars(owner := waiting.pop()).items()):
                if name.startswith("__") and (name == "__repr__" or not isinstance(value, FunctionType)):
                    continue
                yield owner, name, value
                waiting += (new := self._homes(value) - seen)
                seen |= new

    def _homes(self, value: Any) -> set[Any]:
        """The module that `value` is or comes from, and a class itself, unless they are a library's."""
        if not (isinstance(value, ModuleType) or callable(value)):
            return set()
        name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        if name not in sys.modules or (name.partition(".")[0] not in self._packages and _is_library(name)):
            return set()
        is_package = hasattr(sys.modules[name], "__path__")  # whose members depend on what has been imported
        return {*([] if is_package else [sys.modules[name]]), *([value] if isinstance(value, type) else [])}
