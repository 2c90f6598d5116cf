"""A lock that many threads can share, and one can hold alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class SharedLock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sharing = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._sharing += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharing -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Those who share go first: they come and go, and nobody should queue behind a long compilation."""
        with self._changed:
            self._changed.wait_for(lambda: not self._sharing)
            yield


# A program with cuDNN's attention can crash the process, or have its stream capture broken, if another thread launches
# work during its first run. That run holds this alone; other runs, compiling and the building of weights share it.
device_lock = SharedLock()
