"""A model's weights on the device, in parts that are read on first use and can be replaced."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import jax

from jaxaudio.runtime.guest import own_settings
from jaxaudio.runtime.shared_lock import device_lock, device_put

Builder = Callable[[], Any]  # reads one part onto the default device


class WeightStore:
    """With `one_at_a_time`, only the part in use is on the device, and the rest wait in host memory."""

    def __init__(self, device: jax.Device | None, shapes: Mapping[str, Any], one_at_a_time: bool = False) -> None:
        self.shapes = shapes  # each part with shapes in place of arrays, which is enough to compile
        self.on_device: dict[str, Any] = {}
        self._device, self.one_at_a_time = device, one_at_a_time
        self._builders: dict[str, Builder] = {}
        self._on_host: dict[str, Any] = {}
        self._watchers: list[tuple[str, Callable[[Any], None]]] = []
        self._lock = threading.RLock()
        self._part_locks = {part: self._lock if one_at_a_time else threading.RLock() for part in shapes}

    def watch(self, part: str, bind: Callable[[Any], None]) -> None:
        """`bind` gets the part, or its shapes while it is not on the device: now, and at each change."""
        with self._lock:
            self._watchers.append((part, bind))
            bind(self.on_device.get(part, self.shapes[part]))

    def replace(self, builders: Mapping[str, Builder]) -> None:
        """Forget these parts. Each is built when it is next needed."""
        for part, builder in builders.items():
            with self._part_locks[part], self._lock:
                self._evict(part)
                self._on_host.pop(part, None)
                self._builders[part] = builder

    @contextmanager
    def holding(self, part: str) -> Iterator[Any]:
        with self._part_locks[part] if self.one_at_a_time or part not in self.on_device else nullcontext():
            if part not in self.on_device:
                self._bring(part)
            yield self.on_device[part]

    def get(self, part: str) -> Any:
        with self.holding(part) as weights:
            return weights

    @own_settings()
    def _bring(self, part: str) -> None:
        for other in list(self.on_device) if self.one_at_a_time else ():
            self._evict(other)
        if part in self._on_host:
            weights = device_put(self._on_host[part], self._device)
        else:
            with jax.default_device(self._device), device_lock.shared():
                weights = jax.block_until_ready(self._builders[part]())  # no transfer outlasts the lock
            del self._builders[part]
            if self.one_at_a_time:
                self._on_host[part] = jax.device_get(weights)
        with self._lock:
            self._bind(part, weights)
            self.on_device[part] = weights

    def _evict(self, part: str) -> None:
        if self.on_device.pop(part, None) is not None:
            self._bind(part, self.shapes[part])

    def _bind(self, part: str, weights: Any) -> None:
        for watched, bind in self._watchers:
            if watched == part:
                bind(weights)
