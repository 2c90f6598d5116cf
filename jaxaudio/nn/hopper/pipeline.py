"""Tiles in shared memory, and pipelines in which one warpgroup copies them there for the others."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaudio.nn.hopper.matrix import TILED, spread

HEIGHT = 64  # the rows that a warpgroup multiplies
HEAD = 128  # the width of a head
# Every tile is handed over through a barrier, so the threads need not wait for each other at each copy too.
SETTINGS = plgpu.CompilerParams(
    approx_math=True, unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
)


def tiles(shape: tuple[int, ...], dtype: Any) -> Any:
    """Scratch memory for 16-bit values, which is copied from a row that is a multiple of 8."""
    return plgpu.SMEM(shape, dtype, transforms=TILED)


class Ring(NamedTuple):
    """The barriers of slots that are filled and read in turn."""

    is_full: Any
    is_free: Any

    @classmethod
    def of(cls, slots: int, copies: int, readers: int) -> "Ring":
        return cls(*(plgpu.Barrier(num_arrivals=count, num_barriers=slots) for count in (copies, readers)))

    def slot(self, turn: Any) -> Any:
        return jax.lax.rem(turn, self.is_full.shape[0])

    def to_fill(self, turn: Any) -> tuple[Any, Any]:
        """The slot, once it is free, and the barrier for its copies."""
        slot = self.slot(turn)
        pl.when(turn >= self.is_full.shape[0])(lambda: plgpu.barrier_wait(self.is_free.at[slot]))
        return slot, self.is_full.at[slot]

    def to_read(self, turn: Any) -> Any:
        plgpu.barrier_wait(self.is_full.at[slot := self.slot(turn)])
        return slot

    def release(self, turn: Any) -> None:
        plgpu.barrier_arrive(self.is_free.at[self.slot(turn)])


def divide_work(readers: int, copy: Callable[[], None], multiply: Callable[[jax.Array], None]) -> None:
    """The last warpgroup copies, and gives most of its registers to the others."""
    group, (few, many) = jax.lax.axis_index("group"), {2: (40, 232), 3: (32, 160)}[readers]

    @pl.when(group == readers)
    def _copy() -> None:
        plgpu.set_max_registers(few, action="decrease")
        copy()

    @pl.when(group < readers)
    def _multiply() -> None:
        plgpu.set_max_registers(many, action="increase")
        multiply(group)


def normed(x: jax.Array, eps: float) -> jax.Array:
    """The RMS norm of each row of a tile, with no gain."""
    return x * spread(jax.lax.rsqrt((x * x).sum(axis=1) * (1 / x.shape[1]) + eps), 0, x)


def swiglu(x: jax.Array) -> jax.Array:
    """Of a tile whose left half is the gate. The hyperbolic tangent is a single instruction."""
    half = 0.5 * x[:, : x.shape[1] // 2]
    return (half + half * jnp.tanh(half)) * x[:, x.shape[1] // 2 :]
