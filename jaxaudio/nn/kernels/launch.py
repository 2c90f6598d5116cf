"""How a kernel is launched."""

import warnings
from collections.abc import Callable
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

# JAX says so on every lowering. Where the backend is gone, `kernels_available` keeps this module from being imported.
warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")


def launch(
    kernel: Callable, name: str, grid: tuple[int, ...], outputs: Any, warps: int, stages: int = 1, **more: Any
) -> Callable:
    """Every reference is a whole array; a kernel picks its own part by `program_id`."""

    def named(*references: Any) -> None:
        kernel(*references)

    named.__name__ = name
    settings = triton.CompilerParams(num_warps=warps, num_stages=stages)
    return pl.pallas_call(named, outputs, grid=grid, name=name, compiler_params=settings, **more)
