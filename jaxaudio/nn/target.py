"""What the program being traced is for. Layers read this to pick the form that is fastest there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import numpy as np

ProbeSink = Callable[[str, np.ndarray], None]


@dataclass
class Target:
    platform: str  # "cpu", "gpu" or "tpu"
    probe_sink: ProbeSink | None = None
    kernels: Literal["compiled", "interpreted"] | None = None  # whether the Pallas kernels serve decode steps
    flash_attention: bool = False  # whether the card has cuDNN's fused attention
    multiprocessors: int = 132
    fast_loops: bool = False  # see `Backend.fast_loops`
    # Set while tracing. On the CPU the two forms of product over narrow weights need opposite compiler options.
    has_fused_matvec: bool = False
    has_narrow_matmul: bool = False
    has_flash_attention: bool = False
    has_kernels: bool = False


_current: ContextVar[Target | None] = ContextVar("target", default=None)


def target() -> Target:
    return _current.get() or Target(jax.default_backend())


@contextmanager
def tracing_for(new: Target) -> Iterator[Target]:
    token = _current.set(new)
    try:
        yield new
    finally:
        _current.reset(token)


def probe(name: str, value: jax.Array) -> jax.Array:
    """Offer an intermediate value to whoever is capturing. With no sink it adds nothing to the program."""
    if probe_sink := target().probe_sink:
        jax.debug.callback(partial(probe_sink, name), value, ordered=True)
    return value
