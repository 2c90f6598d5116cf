"""Launching a phase. It also runs in plain JAX, one block after another, for tests on any device."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaudio.nn.kernels.tiles import Registers, Tile

Refs = Mapping[str, Any]


@dataclass(frozen=True)
class Block:
    number: Any
    is_compiled: bool

    def registers(self, tile: Tile) -> Registers:
        return Registers(tile, self.is_compiled)


class Phase(ABC):
    """It refers to arrays by name, and is hashable, so that equal layers are traced and compiled once."""

    @abstractmethod
    def blocks_wanted(self, refs: Refs) -> int: ...

    @abstractmethod
    def run(self, block: Block, refs: Refs) -> None: ...


@partial(jax.jit, static_argnames=("name", "phase", "outputs", "interpret"))
def launch(
    name: str,
    phase: Phase,
    inputs: dict[str, jax.Array],
    updated: dict[str, jax.Array],
    outputs: tuple[tuple[str, jax.ShapeDtypeStruct], ...],
    interpret: bool,
) -> dict[str, jax.Array]:
    """Returns the `outputs`, and the arrays that are `updated` in place."""
    fresh, kept = dict(outputs), {key: jax.new_ref(array) for key, array in updated.items()}
    blocks = phase.blocks_wanted({**inputs, **updated, **fresh})
    if interpret:
        kept |= {key: jax.new_ref(jnp.full(out.shape, jnp.nan, out.dtype)) for key, out in fresh.items()}
        refs = {key: jax.new_ref(array) for key, array in inputs.items()} | kept
        jax.lax.fori_loop(0, blocks, lambda number, _: phase.run(Block(number, False), refs), None)
        return {key: jax.freeze(ref) for key, ref in kept.items()}

    def kernel(*given: Any) -> None:
        refs = dict(zip(itertools.chain(inputs, fresh), given, strict=True))
        phase.run(Block(jax.lax.axis_index("block"), True), refs | kept)

    kernel.__name__ = name
    settings = plgpu.CompilerParams(
        approx_math=True, unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
    )
    grid: Any = {"grid": (blocks,), "grid_names": ("block",), "compiler_params": settings}
    made = plgpu.kernel(kernel, out_type=list(fresh.values()), **grid)(*inputs.values())
    return dict(zip(fresh, made, strict=True)) | {key: jax.freeze(ref) for key, ref in kept.items()}


def check_support() -> None:
    """Raises if this JAX cannot trace a kernel that changes an array in place, which JAX 0.10 cannot."""

    def changed(x: jax.Array) -> jax.Array:
        ref: Any = jax.new_ref(x)
        plgpu.kernel(lambda source: ref.set(source[...]), out_type=())(x)
        return jax.freeze(ref)

    jax.eval_shape(changed, jax.ShapeDtypeStruct((128,), jnp.float32))
