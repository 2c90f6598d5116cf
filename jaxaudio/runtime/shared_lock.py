"""The lock that keeps other work off the device while a program runs for the first time."""

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax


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


# On its first run, cuDNN's attention captures the device's stream. A launch or a `device_put` from another thread joins
# that capture, and the process crashes. So that run holds this alone, and all such work shares it.
device_lock = SharedLock()
_transfers: deque[weakref.ref[jax.Array]] = deque(maxlen=1024)


def device_put(arrays: Any, place: Any) -> Any:
    """`jax.device_put`, kept apart from first runs."""
    with device_lock.shared():
        placed = jax.device_put(arrays, place)
        _transfers.extend(map(weakref.ref, jax.tree.leaves(placed)))
    return placed


@contextmanager
def device_to_itself() -> Iterator[None]:
    """A transfer goes on after `device_put` returns, so those are waited for too."""
    with device_lock.alone():
        while _transfers:
            if (array := _transfers.pop()()) is not None and not array.is_deleted():
                array.block_until_ready()
        yield
