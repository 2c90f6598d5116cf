"""The device's own bandwidth and arithmetic rates: the best that simple programs reach on it."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxaudio.nn.storage import einsum
from jaxaudio.study.bench.cost import Cost

_TRIES = 5


def _best_seconds(function: Callable[..., jax.Array], arguments: tuple[jax.Array, ...], calls: int) -> float:
    """Several calls are queued at once, which hides an accelerator's launch time."""
    compiled, times = jax.jit(function), []
    for _ in range(_TRIES + 1):
        started = time.perf_counter()
        jax.block_until_ready([compiled(*arguments) for _ in range(calls)])
        times.append((time.perf_counter() - started) / calls)
    return min(times)


class Limits:
    """Each rate is measured when it is first needed."""

    def __init__(self, device: jax.Device) -> None:
        self._device = device
        self._on_cpu = device.platform == "cpu"
        self._calls = 1 if self._on_cpu else 4
        self._bandwidth = 0.0
        self._rates: dict[str, float] = {}

    def bytes_per_s(self) -> float:
        if not self._bandwidth:
            matrix = jnp.ones((1 << 16 if self._on_cpu else 1 << 17, 2048), jnp.float32, device=self._device)
            read = (lambda x: x @ x[0]) if self._on_cpu else (lambda x: x.sum(-1))
            self._bandwidth = matrix.nbytes / _best_seconds(read, (matrix,), self._calls)
        return self._bandwidth

    def operations_per_s(self, dtype: str) -> float:
        if dtype not in self._rates:
            side = 1024 if self._on_cpu else 4096 if dtype == "float32" else 8192
            matrix = jnp.ones((side, side), dtype, device=self._device)
            result = jnp.int32 if dtype.startswith("int") else jnp.float32 if self._on_cpu else dtype
            seconds = _best_seconds(lambda a, b: einsum("ri,oi->ro", a, b, result), (matrix, matrix), self._calls)
            self._rates[dtype] = 2 * side**3 / seconds
        return self._rates[dtype]

    def least_seconds(self, cost: Cost) -> tuple[float, float]:
        """What a call would take if only its bytes counted, and if only its operations did."""
        arithmetic = sum(count / self.operations_per_s(dtype) for dtype, count in cost.operations.items())
        return cost.bytes / self.bytes_per_s(), arithmetic

    def measured(self) -> dict[str, Any]:
        return {"bytes_per_s": self._bandwidth, "operations_per_s": dict(self._rates)} if self._bandwidth else {}
