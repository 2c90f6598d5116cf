"""Which engines stay in the NPU's memory."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.npu.contract import Tensors


class OutOfMemory(JaxAudioError):
    """The driver could not allocate an engine."""


class LoadedEngine(Protocol):
    inputs: Tensors
    outputs: Tensors

    def run(self, inputs: list[np.ndarray]) -> np.ndarray: ...

    @property
    def release(self) -> Callable[[], object]: ...


class Device(Protocol):
    """What runs engines. `Board` documents the methods."""

    def require(self) -> None: ...

    def load(self, path: Path) -> LoadedEngine: ...

    def memory(self, path: Path) -> tuple[int, int] | None: ...


def fit_together(costs_mib: Iterable[int], budget_mib: int) -> bool:
    return budget_mib == 0 or sum(costs_mib) <= budget_mib


class Residency:
    """Loaded engines by rung, within a budget. A budget of 0 never evicts."""

    def __init__(self, budget_mib: int) -> None:
        self.budget_mib = budget_mib
        self._engines: OrderedDict[int, tuple[LoadedEngine, int]] = OrderedDict()

    @property
    def costs(self) -> dict[int, int]:
        """MiB by resident rung, the least recently used first."""
        return {rung: cost for rung, (_, cost) in self._engines.items()}

    def get(self, rung: int, cost_mib: int, load: Callable[[], LoadedEngine]) -> LoadedEngine:
        while rung not in self._engines:
            if self._engines and not fit_together([*self.costs.values(), cost_mib], self.budget_mib):
                self._evict_oldest()
                continue
            try:
                self._engines[rung] = load(), cost_mib
            except OutOfMemory:
                # Costs are estimates and other programs share the NPU, so the driver has the last word.
                if not (self._engines and self.budget_mib):
                    raise
                self._evict_oldest()
        self._engines.move_to_end(rung)
        return self._engines[rung][0]

    def _evict_oldest(self) -> None:
        self.evict(next(iter(self._engines)))

    def evict(self, rung: int) -> None:
        self._engines.pop(rung)[0].release()

    def clear(self) -> None:
        while self._engines:
            self._evict_oldest()
