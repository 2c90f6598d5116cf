"""Kernels that XLA compiles for one GPU program, and reuses for others.

Programs that differ only in their cache's capacity have nearly all their kernels in common, and generating those is two
thirds of compiling. XLA can keep them in a file, but does not lock it, so each compilation gets its own copy.
"""

import tempfile
import threading
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

_ENTRIES, _KERNEL, _SHARED_BYTES = 1, 2, 4  # fields of XLA's CompilationCacheProto, of a map entry, and of a kernel
# XLA's file omits a kernel's TMA descriptors, and a kernel that needs them then crashes. TMA copies tiles through
# shared memory, so a kernel with less of that than a tile has none.
_LEAST_TILE_BYTES = 16


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """The integer that starts at `at`, and where it ends."""
    if message[at] < 128:
        return message[at], at + 1
    higher, end = _varint(message, at + 1)
    return higher << 7 | message[at] & 127, end


def _fields(message: bytes) -> Iterator[tuple[int, Any, bytes]]:
    """The number, value and encoding of each field of a protocol buffer that has only integers and strings."""
    end = 0
    while (start := end) < len(message):
        tag, end = _varint(message, start)
        integer, end = _varint(message, end)
        if tag & 7 not in (0, 2):
            raise ValueError(f"A field has the wire type {tag & 7}.")
        end += integer if (is_string := tag & 7 == 2) else 0
        yield tag >> 3, message[end - integer : end] if is_string else integer, message[start:end]


def _is_reusable(entry: bytes) -> bool:
    [kernel] = (value for number, value, _ in _fields(entry) if number == _KERNEL)
    return all(value < _LEAST_TILE_BYTES for number, value, _ in _fields(kernel) if number == _SHARED_BYTES)


def _reusable(file: bytes) -> bytes:
    return b"".join(whole for number, value, whole in _fields(file) if number != _ENTRIES or _is_reusable(value))


class SharedKernels:
    def __init__(self) -> None:
        self._kept: dict[Hashable, bytes] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    @contextmanager
    def options(self, group: Hashable) -> Iterator[dict[str, str]]:
        """The compiler's options for one program of `group`. Others wait for the first, and reuse its tuning too."""
        with tempfile.TemporaryDirectory() as folder, ExitStack() as as_the_first:
            as_the_first.enter_context(self._locks.setdefault(group, threading.Lock()))
            file = Path(folder, "kernels")
            if (kept := self._kept.get(group)) is not None:
                as_the_first.close()
            if kept:
                file.write_bytes(kept)
            yield {"xla_gpu_kernel_cache_file": str(file)}
            if kept is None:
                self._kept[group] = b""
                with suppress(OSError, ValueError, TypeError, LookupError):  # no file, or another format
                    self._kept[group] = _reusable(file.read_bytes())

    def clear(self) -> None:
        self._kept.clear()
