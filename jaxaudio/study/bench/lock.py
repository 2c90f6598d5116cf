"""The lock with which several benchmarks share one device."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxaudio.errors import JaxAudioError


@contextmanager
def holding(path: Path | None, *, alone: bool) -> Iterator[None]:
    """Wait for the lock, if there is one. The system frees that of a process that is killed.

    With flock, unlike filelock's ReadWriteLock, a process that waits to measure keeps no other from compiling.
    """
    if path is None:
        yield
        return
    if sys.platform == "win32":
        raise JaxAudioError("--lock needs flock, which Windows lacks.")
    import fcntl

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    except OSError as error:
        raise JaxAudioError(f"Cannot write {path}: {error.strerror}.") from error
    with file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
