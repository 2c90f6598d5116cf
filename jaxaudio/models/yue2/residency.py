"""Which weights are on the device. With the memory saver, one stage's are, and the rest wait in host memory."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import jax

from jaxaudio.runtime.program import Program, Programs


class Residency:
    """Programs start out bound to `shapes`, the surveyed parts, so they can compile before any weight is read."""

    def __init__(self, programs: Programs, shapes: Mapping[str, Any], saver: bool) -> None:
        self.programs, self.shapes = programs, shapes
        self.builders: Mapping[str, Callable[[], Any]] = {}  # each reads one part onto the default device
        self.on_device: set[str] = set()
        self._saver = saver
        self._on_host: dict[str, Any] = {}
        self._users: list[tuple[str, Program, Callable[[Any], Any]]] = []
        self._lock = threading.RLock()

    def program(
        self,
        name: str,
        function: Callable,
        part: str,
        select: Callable[[Any], Any] = lambda part: part,
        donate: Sequence[int] = (),
    ) -> Program:
        """A program over what `select` picks from `part`. Call it within `holding(part)`."""
        program = self.programs.add(name, function, select(self.shapes[part]), donate)
        self._users.append((part, program, select))
        return program

    @contextmanager
    def holding(self, part: str) -> Iterator[None]:
        with self._lock if self._saver or part not in self.on_device else nullcontext():
            if part not in self.on_device:
                self._bring(part)
            yield

    def _bring(self, part: str) -> None:
        if self._saver and self.on_device:
            leaving = self.on_device.pop()
            self._bind(leaving, self.shapes[leaving])
        if part in self._on_host:
            weights = jax.device_put(self._on_host[part], self.programs.device)
        else:
            with jax.default_device(self.programs.device):
                weights = self.builders[part]()
            if self._saver:
                self._on_host[part] = jax.device_get(weights)
        self._bind(part, weights)
        self.on_device.add(part)

    def _bind(self, part: str, weights: Any) -> None:
        for used, program, select in self._users:
            if used == part:
                program.bind(select(weights))
