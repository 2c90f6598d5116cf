"""The files that `torch.save` writes, read without PyTorch and without running anything from them.

Python's unpickler is not used even with its imports restricted: a few crafted bytes make it allocate gigabytes or hash
for ever. The opcodes that a dictionary of tensors needs are interpreted here, and every other one is refused.
"""

import io
import math
import pickletools
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxaudio.errors import JaxAudioError

MAX_PICKLE_BYTES = 8 << 20
_MAX_BROADCAST = 1 << 20  # values in a view that repeats its storage
_DICTIONARY, _TENSOR = "collections OrderedDict", "torch._utils _rebuild_tensor_v2"
# What trainers save beside the weights. Each stands for its first argument, and nothing is called or hashed.
_WRAPPERS = ("torch Size", "torch._utils _rebuild_parameter", "__builtin__ set", "builtins set")
_TYPES = {"Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": ml_dtypes.bfloat16, "Bool": "?"}
_TYPES |= {"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1"}
_STORAGES = {f"torch {name}Storage": np.dtype(kind) for name, kind in _TYPES.items()}  # type: ignore[call-overload]
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "NONE"}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
# What zipfile, pickletools and the stack machine below raise on a damaged file.
_DAMAGE = (zipfile.BadZipFile, struct.error, ValueError, TypeError, LookupError, AttributeError, EOFError)
_DAMAGE += (OSError, OverflowError, RuntimeError)  # type: ignore[assignment]


class _NotTensors(ValueError):
    """The file may be whole, but it needs code to be read."""


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype
    count: int


@dataclass(frozen=True)
class View:
    """A tensor that has not been read. The offset and strides count values."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.storage, _Storage) or not len(self.shape) == len(self.strides) <= 16:
            raise ValueError("a tensor is malformed")
        if not all(type(size) is int and 0 <= size < 2**40 for size in (self.offset, *self.shape, *self.strides)):
            raise ValueError("a tensor has an impossible size")
        count = self.storage.count
        if self.span and (self.offset + self.span > count or math.prod(self.shape) > max(count, _MAX_BROADCAST)):
            raise ValueError("a tensor reaches outside its storage")

    @property
    def span(self) -> int:
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else reach + 1


def _text(value: Any) -> str:
    """Only strings are hashed or compared: doing either to nested tuples can take exponential time."""
    if not isinstance(value, str):
        raise ValueError("a name is not a string")
    return value


def _key(value: Any) -> str:
    return str(value) if type(value) is int else _text(value)  # an optimizer numbers its entries


def _global(name: str) -> str:
    if name not in (_DICTIONARY, _TENSOR, *_WRAPPERS, *_STORAGES):
        raise _NotTensors(f"it asks for {name.replace(' ', '.'):.80}, and only tensors are allowed")
    return name


def _call(function: Any, arguments: tuple) -> Any:
    if _text(function) == _TENSOR:
        return View(arguments[0], arguments[1], arguments[2], arguments[3])
    if function == _DICTIONARY and not arguments:
        return {}
    if function in _WRAPPERS:
        return arguments[0] if arguments else ()
    raise ValueError("it makes a call that builds no tensor")


def _storage(reference: tuple) -> _Storage:
    _, kind, key, _device, count = reference
    if type(count) is not int:
        raise ValueError("a storage is malformed")
    return _Storage(_text(key), _STORAGES[_text(kind)], count)


def _unpickle(code: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def take(count: int | None = None) -> list[Any]:
        """The top `count` entries, or those since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        taken = stack[start:]
        del stack[start:]
        return taken

    argument: Any
    for opcode, argument, _ in pickletools.genops(code):
        match name := opcode.name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE":
                stack.append(tuple(take(_TUPLE_SIZES.get(name))))
            case "SETITEM" | "SETITEMS":
                items = take(2 if name == "SETITEM" else None)
                stack[-1].update(zip(map(_key, items[::2]), items[1::2], strict=True))
            case "APPEND" | "APPENDS":
                items = take(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_global(argument or " ".join(take(2))))
            case "REDUCE":
                stack.append(_call(*take(2)))
            case "BINPERSID":
                stack.append(_storage(stack.pop()))
            case "BUILD":  # a state dict's `_metadata`
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"it uses the pickle opcode {name}, which tensors do not need")
    return stack.pop()


def _shapes(content: Any) -> dict[str, tuple[int, ...]]:
    entries = content.items() if isinstance(content, dict) else ()
    return {name: tuple(view.shape) for name, view in entries if isinstance(view, View)}


class TorchFile:
    """`content` is the saved dictionary, with a `View` for each tensor. `shapes` lists those at its top level."""

    def __init__(self, source: Path | bytes) -> None:
        self._source = source
        with self._archive() as archive:
            self._size = len(source) if isinstance(source, bytes) else source.stat().st_size
            self._folder = archive.namelist()[0].partition("/")[0]
            if f"{self._folder}/byteorder" in archive.namelist() and self._bytes(archive, "byteorder", 6) != b"little":
                raise ValueError("it was saved on a big-endian machine")
            code = self._bytes(archive, "data.pkl", MAX_PICKLE_BYTES + 1)
            if len(code) > MAX_PICKLE_BYTES:
                raise ValueError(f"its index is over {MAX_PICKLE_BYTES >> 20} MiB")
            self.content: dict[str, Any] = _unpickle(code)
            if not isinstance(self.content, dict):
                raise ValueError("it holds no dictionary of tensors")
        self.shapes = _shapes(self.content)

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        source = self._source
        try:
            with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
                yield archive
        except _DAMAGE as error:
            label = "The file" if isinstance(source, bytes) else source
            remedy = "Is the download or copy complete?"
            if isinstance(error, _NotTensors):
                remedy = "If it is a training checkpoint, save the model's state_dict() alone with torch.save."
            raise JaxAudioError(f"{label} cannot be read as PyTorch tensors: {error!s:.200}. {remedy}") from error

    def _bytes(self, archive: zipfile.ZipFile, name: str, count: int, start: int = 0) -> bytes:
        entry = archive.getinfo(f"{self._folder}/{name}")
        if entry.compress_type != zipfile.ZIP_STORED or max(entry.file_size, entry.compress_size) > self._size:
            raise ValueError(f"its entry {name} is compressed or cut short")
        with archive.open(entry) as file:
            file.seek(start)
            return file.read(count)

    def values(self, view: View) -> np.ndarray:
        """Read-only, and laid out as it was saved."""
        dtype = view.storage.dtype
        with self._archive() as archive:
            start, size = view.offset * dtype.itemsize, view.span * dtype.itemsize
            content = self._bytes(archive, f"data/{view.storage.key}", size, start)
            if len(content) != size:
                raise ValueError("a storage is shorter than its tensor")
            return np.ndarray(view.shape, dtype, content, strides=[step * dtype.itemsize for step in view.strides])

    def read(self, name: str) -> np.ndarray:
        return self.values(self.content[name])


def open_torch_weights(path: Path) -> TorchFile:
    """A state dict, or the one in a DeepSpeed checkpoint."""
    file = TorchFile(path)
    if shapes := _shapes(file.content.get("module")):
        file.content, file.shapes = file.content["module"], shapes
    elif key := next((key for key in ("model", "state_dict") if _shapes(file.content.get(key))), None):
        # It may lack frozen networks, and the weights to use may be its averaged ones.
        raise JaxAudioError(
            f"{path} is a training state, with its tensors under {key!r}. "
            "Use the weights that the run exported: for Pocket TTS, its model.safetensors."
        )
    return file
