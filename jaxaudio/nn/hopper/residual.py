"""SEANet's residual block on Hopper, in one pass over a long signal.

The signal is cut into stretches of a few steps. Each row of a tile is one stretch, and a block walks through their
steps together. So a tap's input is the tile of an earlier step, which is still in registers.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaudio.nn.hopper.matrix import MATRIX, SETTINGS, WIDTH, Views, load, shared_tiles, spread

STEPS = 16  # in a stretch
_STRETCHES, _STAGES = 64, 3  # in a tile, and steps in shared memory
_HISTORY = 2


def _elu(x: jax.Array, dtype: Any) -> jax.Array:
    return jnp.where(x > 0, x, jnp.exp2(x * math.log2(math.e)) - 1).astype(dtype)


def _product(inputs: Sequence[jax.Array], weight: Any, bias: Any) -> jax.Array:
    def multiply(product: Any) -> jax.Array:
        for index, part in enumerate(inputs):
            plgpu.wgmma(product, part, weight.at[:, pl.ds(index * part.shape[1], part.shape[1])].transpose((1, 0)))
        return product[...]

    total = pl.run_scoped(multiply, plgpu.ACC((_STRETCHES, weight.shape[0]), jnp.float32))
    return total + spread(load(bias, layout=MATRIX.reduce(0), optimized=False), 1, total)


def _residual(x: Any, first: Any, first_bias: Any, second: Any, second_bias: Any, out: Any, *scratch: Any) -> None:
    slots, (own_first, own_second, has_weights, has_step) = Views(*scratch[0]), scratch[1:]
    row, start = jax.lax.axis_index("row"), jax.lax.axis_index("stretches") * _STRETCHES
    parts = range(slots.plain.shape[1])

    def place(signal: Any, stretch: Any, step: Any, part: int) -> Any:
        return signal.at[row, pl.ds(stretch, _STRETCHES), pl.ds((step * len(parts) + part) * WIDTH, WIDTH)]

    def slot(step: Any) -> Any:
        return jax.lax.rem(step + _HISTORY, _STAGES)

    def fetch(step: Any, back: int = 0) -> None:
        """Steps before the first are the stretch before's. The copy engine gives zeros before the signal."""
        for part in parts:
            source = place(x, start - back, step + back * STEPS, part)
            plgpu.copy_gmem_to_smem(source, slots.copied.at[slot(step), part], has_step.at[slot(step)])

    def given(step: Any, part: int) -> jax.Array:
        return load(slots.tiled.at[slot(step), part], layout=MATRIX).astype(jnp.float32)

    def activated(step: Any) -> list[jax.Array]:
        plgpu.barrier_wait(has_step.at[slot(step)])
        return [_elu(given(step, part), x.dtype) for part in parts]

    def advance(step: jax.Array, earlier: list[jax.Array]) -> list[jax.Array]:
        taps = earlier + activated(step)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # which frees the slot of the step before
        pl.when(step + _STAGES - 1 < STEPS)(lambda: fetch(step + _STAGES - 1))
        added = _product([_elu(_product(taps, own_first, first_bias), x.dtype)], own_second, second_bias)
        for part in parts:
            total = given(step, part) + added[:, part * WIDTH : (part + 1) * WIDTH]
            slots.tiled.at[slot(step), part][...] = _elu(total, x.dtype)
        plgpu.commit_smem()
        for part in parts:
            plgpu.copy_smem_to_gmem(slots.copied.at[slot(step), part], place(out, start, step, part))
        return taps[len(parts) :]

    for step in range(-_HISTORY, 1):
        fetch(step, back=int(step < 0))
    for weight, own in ((first, own_first), (second, own_second)):
        plgpu.copy_gmem_to_smem(weight, own, has_weights)
    earlier = activated(-2) + activated(-1)
    fetch(1)
    plgpu.barrier_wait(has_weights)
    jax.lax.fori_loop(0, STEPS, advance, earlier)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _for_matrix_units(weight: jax.Array) -> Any:
    width = min(weight.shape[1], WIDTH)
    transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width)
    return plgpu.SMEM(weight.shape, weight.dtype, transforms=transforms)


@jax.jit
def activated_residual(
    x: jax.Array, first: jax.Array, first_bias: jax.Array, second: jax.Array, second_bias: jax.Array
) -> jax.Array:
    """elu(x + second(elu(first(elu(x))))) of `x` [batch, time, 64 or 128], whose time is whole stretches.

    `first` [hidden, 3 * channels] is a causal convolution of three taps, and `second` is [channels, hidden].
    """
    batch, time, channels = x.shape
    stretches = x.reshape(batch, time // STEPS, STEPS * channels)
    slots = shared_tiles((_STAGES, channels // WIDTH, _STRETCHES), x.dtype)
    barriers = plgpu.Barrier(num_arrivals=2), plgpu.Barrier(num_arrivals=channels // WIDTH, num_barriers=_STAGES)
    return plgpu.kernel(
        _residual,
        out_type=jax.ShapeDtypeStruct(stretches.shape, x.dtype),
        scratch_types=[slots, _for_matrix_units(first), _for_matrix_units(second), *barriers],
        grid=(batch, pl.cdiv(time // STEPS, _STRETCHES)),
        grid_names=("row", "stretches"),
        compiler_params=replace(SETTINGS, reduction_scratch_bytes=0),  # so that two blocks fit a multiprocessor
    )(stretches, first, first_bias, second, second_bias).reshape(x.shape)
