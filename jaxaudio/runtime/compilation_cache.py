"""Compiled programs on disk, found by a key that needs no tracing.

A stale entry would give wrong audio, so the key covers all that shapes a program. Loading an entry runs its code, so
only files that nobody else could have written are read.
"""

import functools
import hashlib
import logging
import os
import pickle
import platform
import re
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from jaxaudio.errors import warn
from jaxaudio.runtime.describe import LiveCode, digest, files_digest
from jaxaudio.runtime.devices import cache_folder, cpu_features, host_cpu
from jaxaudio.runtime.memory import parse_size
from jaxaudio.runtime.shared_lock import device_lock

log = logging.getLogger(__name__)
FOLDER_VARIABLE, SIZE_VARIABLE = "JAXAUDIO_CACHE", "JAXAUDIO_CACHE_SIZE"
_ENTRY = re.compile(r"[0-9a-f]{64}\.(program|\w+\.partial)")
_COMPILER_VARIABLES = re.compile(r"XLA_FLAGS|LIBTPU_INIT_ARGS|MOSAIC_\w+|NVIDIA_TF32_OVERRIDE")
_COMPILER_PACKAGES = re.compile(r"(jax|jaxlib|jax_\w+|flax|numpy|libtpu\w*|nvidia_\w+)-.*\.dist-info")
# JAX's options that shape no program, or that `own_settings` fixes. Any other is part of the key.
_IDLE_OPTIONS = re.compile(r"cache|_log|traceback|dump|guard|promotion|platform|_devices$|default_device|dispatch")


@functools.cache
def _versions() -> list[Any]:
    """Of what traces and compiles. Their folders' names give them in a fraction of `importlib.metadata`'s time."""
    names = (path.name for folder in sys.path for path in Path(folder).glob("*.dist-info"))
    plugins = [module for name, module in list(sys.modules.items()) if re.fullmatch(r"jax_cuda.*\._versions", name)]
    cudnn = [plugin.cudnn_get_version() for plugin in plugins]  # which may be the system's, and no package
    return [sys.version, jax.__version__, set(filter(_COMPILER_PACKAGES.fullmatch, names)), cudnn]


@functools.cache
def _processor() -> Any:
    """XLA compiles for its instructions, and splits loops by its number of cores."""
    return sorted(cpu_features()) or platform.node(), host_cpu()


def shaping_options() -> dict[str, Any]:
    """Ask on the thread that would trace, since JAX's options are each thread's own."""
    return {name: value for name, value in jax.config.values.items() if not _IDLE_OPTIONS.search(name)}


def _surroundings(device: jax.Device) -> list[Any]:
    hardware = _processor() if device.platform == "cpu" else getattr(device, "compute_capability", None)
    options = {name: value for name, value in shaping_options().items() if value}
    variables = {(name, value) for name, value in os.environ.items() if _COMPILER_VARIABLES.fullmatch(name)}
    runtime = device.id, device.device_kind, device.client.platform_version
    return [_versions(), hardware, runtime, sorted(options.items()), variables]


_live_code = functools.cache(LiveCode)


class Source:
    """What one model's programs are traced from: `identity` is all that they close over, `modules` hold their code."""

    def __init__(self, identity: Any, modules: list[str]) -> None:
        self._identity, self._code = identity, _live_code(*modules)
        self._files = [files_digest(package) for package in sorted({module.partition(".")[0] for module in modules})]
        self._lock = threading.Lock()

    @functools.cached_property
    def _model(self) -> str:
        return digest(self._identity)

    def digest(self) -> str:
        with self._lock:  # the first call works out what the rest reuse
            return digest([self._files, self._code.digest(), self._model])


def loaded(code: tuple[bytes, Any, Any], device: jax.Device) -> jax.stages.Compiled:
    """From what `serialize` returned."""
    with device_lock.shared():
        return serialize_executable.deserialize_and_load(*code, device.client, [device])


def _is_private(status: os.stat_result) -> bool:
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


class ExecutableCache:
    """One model's view of the folder."""

    def __init__(self, folder: Path, most_bytes: int, device: jax.Device, source: Source) -> None:
        self._folder, self._most_bytes, self._device, self._source = folder, most_bytes, device, source
        self._lock = threading.Lock()
        self._until_trim = 0  # bytes

    @classmethod
    def open(cls, device: jax.Device, source: Source) -> "ExecutableCache | None":
        """The user's, or None if it is turned off or cannot be used."""
        chosen = os.environ.get(FOLDER_VARIABLE)
        if chosen == "0" or not jax.config.values["jax_enable_compilation_cache"]:
            return None
        folder = Path(chosen).expanduser().absolute() if chosen else cache_folder() / "programs"
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not _is_private(folder.stat()):
                raise PermissionError("it must belong to you, and others must not be able to write to it")
        except OSError as error:
            remedy = f"Set {FOLDER_VARIABLE} to another folder, or to 0."
            warn(f"Compiled programs are not kept in {folder}: {error.strerror or error}. {remedy}")
            return None
        return cls(folder, parse_size(os.environ.get(SIZE_VARIABLE) or "2GiB"), device, source)

    def key(self, *program: Any) -> str:
        """Ask on the thread that would trace it, since JAX's options are each thread's own."""
        with self._lock:  # the first call works out what the rest reuse
            return digest([self._source.digest(), _surroundings(self._device), program])

    def has(self, key: str) -> bool:
        return (self._folder / f"{key}.program").exists()

    def read(self, key: str) -> tuple[jax.stages.Compiled, Any] | None:
        """The program and the note that was written with it."""
        path = self._folder / f"{key}.program"
        try:
            with path.open("rb") as file:
                is_private, checksum, content = _is_private(os.fstat(file.fileno())), file.read(32), file.read()
            if not is_private or checksum != _checksum(key, content):
                return None
            code, note = pickle.loads(content)
            compiled = loaded(code, self._device)
        except Exception as error:  # absent, or refused by pickle or XLA, which have many types of error
            log.debug("Not reading %s: %s", path, error)
            return None
        with suppress(OSError):
            os.utime(path)
        return compiled, note

    def write(self, key: str, compiled: jax.stages.Compiled, note: Any) -> None:
        try:
            content = pickle.dumps((serialize_executable.serialize(compiled), note))
            handle, partial = tempfile.mkstemp(".partial", f"{key}.", self._folder)
            try:
                with open(handle, "wb") as file:
                    file.write(_checksum(key, content) + content)
                os.replace(partial, self._folder / f"{key}.program")
            finally:
                Path(partial).unlink(missing_ok=True)
            self._until_trim -= len(content)
            if self._until_trim < 0:
                self._trim()
        except Exception as error:  # a full disk, or a backend that cannot serialise
            log.debug("Not keeping a program in %s: %s", self._folder, error)

    def _trim(self) -> None:
        """Remove the entries that were used longest ago. What a killed process left half written goes the same way."""
        entries = []
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):  # another process is trimming too
                entries += [(entry.stat(), entry.path)] if _ENTRY.fullmatch(entry.name) else []
        room = self._most_bytes
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            if (room := room - status.st_size) < 0:
                Path(path).unlink(missing_ok=True)
        self._until_trim = min(room, self._most_bytes // 16)  # other processes write too


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


_heard = threading.local()


@functools.cache
def _listen_to_jax() -> None:
    jax.monitoring.register_event_listener(lambda event, **_: getattr(_heard, "events", set()).add(event))


def compile_lowered(lowered: jax.stages.Lowered, options: dict[str, Any]) -> tuple[jax.stages.Compiled, bool]:
    """The program, and whether it surely did not come from the user's own JAX cache.

    On the CPU, one that did loses its code when it is serialised again, which shows only when it runs.
    """
    _listen_to_jax()
    _heard.events = events = set[str]()
    compiled = lowered.compile(options)
    asked, found = (f"/jax/compilation_cache/{name}" in events for name in ("compile_requests_use_cache", "cache_hits"))
    return compiled, not found and (asked or not jax.config.values["jax_compilation_cache_dir"])
