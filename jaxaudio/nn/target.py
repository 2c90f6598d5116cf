"""What the program being traced is for. Layers read this to pick the form that is fastest there."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import numpy as np

# In the order they are computed. A block's output is its input plus its attention's and its MLP's outputs.
INSIDE_A_BLOCK = ("input", "q", "k", "v", "attention", "mlp")
MOST_TRITON_ROWS = 64  # a GPU's larger products are cuBLAS's


@dataclass(eq=False)
class ProbeSink:
    """Programs compile anew for each sink, so one sink serves many captures, each with its own receiver."""

    names: frozenset[str]
    receiver: Callable[[str, np.ndarray], None] | None = None

    def __call__(self, name: str, value: np.ndarray) -> None:
        if receiver := self.receiver:
            receiver(name, value)


@dataclass
class Target:
    platform: str  # "cpu", "gpu" or "tpu"
    probe_sink: ProbeSink | None = None
    kernels: Literal["compiled", "interpreted"] | None = None  # whether the Pallas kernels serve decode steps
    flash_attention: bool = False  # whether the card has cuDNN's fused attention
    multiprocessors: int = 132
    fast_loops: bool = False  # see `Backend.fast_loops`
    is_plain: bool = False  # no program of ours: the caller's own code is running a plain network
    matrix_kernels: bool = False  # see `Backend.matrix_kernels`
    # Set while tracing. On the CPU the two forms of product over narrow weights need opposite compiler options.
    has_convolution: bool = False
    has_fused_matvec: bool = False
    has_narrow_matmul: bool = False
    has_flash_attention: bool = False
    has_large_products: bool = False  # an ODE stage
    product_rows: int = 0  # the most in an accelerator's matrix products, and the storage types of those
    storages: frozenset[str] = frozenset()

    @property
    def likely_multiprocessors(self) -> int:
        """For kernels whose blocks may wait their turn for room. Under MPS the count is not known."""
        return self.multiprocessors or 132


_current: ContextVar[Target | None] = ContextVar("target", default=None)


def target() -> Target:
    return _current.get() or Target(jax.default_backend(), is_plain=True)


def has_callers_precision() -> bool:
    """Whether a plain network is running under its caller's `jax.default_matmul_precision`."""
    return target().is_plain and bool(jax.config.jax_default_matmul_precision)  # type: ignore[attr-defined]


@contextmanager
def tracing_for(new: Target) -> Iterator[Target]:
    token = _current.set(new)
    try:
        yield new
    finally:
        _current.reset(token)


def probe(name: str, value: jax.Array) -> jax.Array:
    """Offer an intermediate value to whoever is capturing. With no sink it adds nothing to the program."""
    if (sink := target().probe_sink) and name in sink.names:
        is_on_one_device = jax.typeof(value).sharding.mesh.size <= 1  # JAX cannot order callbacks across several
        jax.debug.callback(partial(sink, name), value, ordered=is_on_one_device)
    return value


def block_names(stack: str, count: int) -> list[str]:
    """What `probe_block` offers for a stack of blocks."""
    return [f"{stack}.{index}{part}" for index in range(count) for part in (*(f".{p}" for p in INSIDE_A_BLOCK), "")]


def is_probed(names: Iterable[str]) -> bool:
    sink = target().probe_sink
    return sink is not None and not sink.names.isdisjoint(names)


def is_probed_inside(stack: str, count: int) -> bool:
    return is_probed(name for name in block_names(stack, count) if name[-1].isalpha())


def probe_block(name: str, output: jax.Array, inside: Sequence[jax.Array] = ()) -> jax.Array:
    """Blocks share one trace, so each returns its values of INSIDE_A_BLOCK, which are named here."""
    for part, value in zip(INSIDE_A_BLOCK, inside, strict=False):
        probe(f"{name}.{part}", value)
    return probe(name, output)
