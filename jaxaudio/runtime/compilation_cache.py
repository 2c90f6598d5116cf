"""JAX's persistent compilation cache, made to recover from damage.

JAX writes an entry in place and never replaces one, so an entry cut short by a kill or a full disk would warn and
compile again on every run. It has no public hook for this, so its two functions that read and write are wrapped.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache as jax_cache

_MIN_COMPILE_TIME, _JAX_MIN_COMPILE_TIME = "jax_persistent_cache_min_compile_time_secs", 1.0


def enable_compilation_cache(default_folder: Path) -> None:
    """Call once. A folder or a minimum compile time that the user has set stays."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(default_folder))
        is_default = jax.config.values[_MIN_COMPILE_TIME] == _JAX_MIN_COMPILE_TIME
        if is_default and _MIN_COMPILE_TIME.upper() not in os.environ:
            jax.config.update(_MIN_COMPILE_TIME, 0)
    jax_cache.get_executable_and_time = functools.partial(_read, jax_cache.get_executable_and_time)
    jax_cache.put_executable_and_time = functools.partial(_write, jax_cache.put_executable_and_time)


def _remove(key: str) -> bool:
    try:
        Path(jax.config.values["jax_compilation_cache_dir"], f"{key}-cache").unlink()
    except OSError:  # read-only, remote, or never written
        return False
    return True


def _read(read: Callable, cache_key: str, *arguments: Any, **options: Any) -> Any:
    try:
        return read(cache_key, *arguments, **options)
    except Exception:  # each decompressor, and XLA, has its own error type
        if not _remove(cache_key) or jax.config.values["jax_raise_persistent_cache_errors"]:
            raise
        return None, None  # a miss: JAX compiles, and writes the entry


def _write(write: Callable, cache_key: str, *arguments: Any, **options: Any) -> None:
    try:
        write(cache_key, *arguments, **options)
    except OSError:
        _remove(cache_key)
        raise
