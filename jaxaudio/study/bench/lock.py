"""The lock that keeps a benchmark from being timed while another one compiles."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxaudio.errors import JaxAudioError
from jaxaudio.runtime.devices import cache_folder


@contextmanager
def holding(path: Path | None, *, alone: bool) -> Iterator[None]:
    """Wait for the lock at `path`, or else the user's own. The system frees that of a process that is killed.

    With flock, unlike filelock's ReadWriteLock, a process that waits to measure keeps no other from compiling.
    """
    if sys.platform == "win32":
        if path:
            raise JaxAudioError("--lock needs flock, which Windows lacks.")
        yield
        return
    import fcntl

    path = path or cache_folder() / "bench.lock"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    except OSError as error:
        raise JaxAudioError(f"Cannot write {path}: {error.strerror}.") from error
    with file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
