"""The NPU of the board this runs on, through rknn-toolkit-lite2. Needs only NumPy.

That package logs its failures instead of raising them, and frees nothing unless told to. This module hides both.
"""

import ctypes
import functools
import logging
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jaxaudio.errors import JaxAudioError, import_extra, warn
from jaxaudio.npu.contract import Shape
from jaxaudio.npu.residency import OutOfMemory
from jaxaudio.npu.settings import ANY_ONE_CORE, THREE_CORES

log = logging.getLogger(__name__)
LIBRARY = Path("/usr/lib/librknnrt.so")
DEVICE_TREE = Path("/proc/device-tree/compatible")
_INFO_ONLY = 0x100  # RKNN_FLAG_COLLECT_MODEL_INFO_ONLY
_QUERY_MEMORY = 6  # RKNN_QUERY_MEM_SIZE


@functools.cache
def _lite_type() -> Any:
    """Importing the package renames logging's levels for the whole process, so their names are put back."""
    aliases = logging.getLevelNamesMapping()
    names = {level: logging.getLevelName(level) for level in aliases.values()}
    try:
        return import_extra("rknnlite.api", "rknn", "It needs an ARM board with Python 3.11 or 3.12.").RKNNLite
    finally:
        for name, level in aliases.items():
            logging.addLevelName(level, name)
        for level, name in names.items():
            logging.addLevelName(level, name)


@contextmanager
def _logged_by(lite: Any) -> Iterator[list[str]]:
    """Collect what the package logs on this thread, in place of letting it print tracebacks."""
    messages: list[str] = []
    thread = threading.get_ident()

    def divert(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread:
            return True
        messages.append(record.getMessage())
        log.debug("rknnlite: %s", messages[-1])
        return False

    lite.rknn_log.logger.addFilter(divert)
    try:
        yield messages
    finally:
        lite.rknn_log.logger.removeFilter(divert)


def _cause(messages: list[str]) -> str:
    text = "\n".join(messages).strip()
    code = re.search(r"RKNN_ERR_\w+", text)
    return code[0] if code else text.rpartition("\n")[2] or "no reason given"


def _report_failed_runs(runtime: Any) -> None:
    """`inference` drops the status of the run itself, and would hand back the output of the one before."""
    run = runtime.run

    def checked(*arguments: Any) -> int:
        if (status := run(*arguments)) != 0:
            raise RuntimeError(f"rknn_run returned {status}")
        return status

    runtime.run = checked


class BoardEngine:
    """One engine in the NPU's memory."""

    def __init__(self, path: Path, core_mask: int) -> None:
        self._path = path
        self._lite = _lite_type()()
        self.release = weakref.finalize(self, self._lite.release)
        try:
            self._start(core_mask)
        except BaseException:
            self.release()  # a refused core mask leaves a context allocated
            raise

    def _start(self, core_mask: int) -> None:
        lite = self._lite
        with _logged_by(lite) as messages:
            try:
                started = lite.load_rknn(str(self._path)) == 0 and lite.init_runtime(core_mask=core_mask) == 0
            except AttributeError as error:  # from ctypes, for a function that the library lacks
                raise JaxAudioError(f"{LIBRARY} is too old for rknn-toolkit-lite2 ({error}). Update it.") from error
        # The runtime has its own copy now; this one would hold the file's size in host memory.
        lite.rknn_data = None
        if not started and _cause(messages) == "RKNN_ERR_MALLOC_FAIL":
            raise OutOfMemory(f"The NPU has no room for {self._path}. Use a shorter rung or a lower NPU budget.")
        if not started:
            raise JaxAudioError(
                f"The NPU refused {self._path} ({_cause(messages)}). "
                "Was it built for this chip and copied whole, and is librknnrt as new as the compiler?"
            )
        _report_failed_runs(lite.rknn_runtime)
        inputs, outputs = lite.rknn_runtime.get_in_out_num()
        self.inputs = [self._tensor(index, is_output=False) for index in range(inputs)]
        self.outputs = [self._tensor(index, is_output=True) for index in range(outputs)]

    def _tensor(self, index: int, is_output: bool) -> tuple[str, Shape]:
        attributes = self._lite.rknn_runtime.get_tensor_attr(index, is_output=is_output)
        return attributes.name.decode(errors="replace"), tuple(attributes.dims[: attributes.n_dims])

    def run(self, inputs: list[np.ndarray]) -> np.ndarray:
        """The runtime does not check shapes: the caller must."""
        with _logged_by(self._lite) as messages:
            outputs = self._lite.inference(inputs)
        if not outputs:
            raise JaxAudioError(f"{self._path} gave no result on the NPU ({_cause(messages)}).")
        return outputs[0]


class _MemorySize(ctypes.Structure):
    _fields_ = (("weights", ctypes.c_uint32), ("internal", ctypes.c_uint32), ("others", ctypes.c_uint64 * 7))


class Board:
    """With no `core_mask`, engines use three cores where the chip has them."""

    def __init__(self, core_mask: int | None = None) -> None:
        self._mask_was_chosen = core_mask is not None
        self.core_mask = THREE_CORES if core_mask is None else core_mask

    def require(self) -> None:
        if not (DEVICE_TREE.exists() and b"rockchip" in DEVICE_TREE.read_bytes()):
            raise JaxAudioError(
                f"This machine has no Rockchip NPU: {DEVICE_TREE} names no such chip. Leave out `rknn` to run on XLA. "
                "In a container on a board, map that file and /dev/dri/renderD129."
            )
        if not LIBRARY.exists():
            raise JaxAudioError(f"The NPU needs {LIBRARY}. Get it from github.com/airockchip/rknn-toolkit2.")
        _lite_type()

    def load(self, path: Path) -> BoardEngine:
        try:
            return BoardEngine(path, self.core_mask)
        except JaxAudioError as error:
            if isinstance(error, OutOfMemory) or self.core_mask == ANY_ONE_CORE:
                raise
        engine = BoardEngine(path, ANY_ONE_CORE)
        if self._mask_was_chosen:
            warn(f"The NPU refused the core mask {self.core_mask}, so engines run on one core of its choosing.")
        self.core_mask = ANY_ONE_CORE
        return engine

    def memory(self, path: Path) -> tuple[int, int] | None:
        """Bytes of weights and of working memory, each modulo 2³², if the driver can say. Allocates neither."""
        try:
            library = ctypes.CDLL(str(LIBRARY))
        except OSError:
            return None
        context, size = ctypes.c_uint64(), _MemorySize()
        if library.rknn_init(ctypes.byref(context), bytes(path), 0, _INFO_ONLY, None) != 0:  # size 0: a file's name
            return None
        status = library.rknn_query(context, _QUERY_MEMORY, ctypes.byref(size), ctypes.sizeof(size))
        library.rknn_destroy(context)
        return (size.weights, size.internal) if status == 0 and size.weights else None
