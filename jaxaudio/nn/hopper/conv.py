"""A convolution over a long signal on Hopper, as one product whose left tiles are read at each tap's offset.

cuDNN takes seconds to choose its kernel for each shape, one shape at a time, and a vocoder has dozens for each rung.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaudio.nn.hopper.matrix import MATRIX, SETTINGS, WIDTH, Views, load, shared_tiles, spread

_STEPS, _STAGES = 128, 3  # in a tile, and turns in flight
_TAPS = 16


def _convolve(groups: int, x: Any, weight: Any, bias: Any, spacing: Any, out: Any, *scratch: Any) -> None:
    x_slots, weight_slots, has_arrived = Views(*scratch[0]), Views(*scratch[1]), scratch[2]
    (stages, steps, _), outputs = x_slots.plain.shape, weight_slots.plain.shape[1]
    row, first, first_output = (jax.lax.axis_index(name) for name in ("row", "steps", "outputs"))
    first, first_output = first * steps, first_output * outputs
    blocks = x.shape[2] // groups // WIDTH  # in one tap
    first_block = jax.lax.div(first_output, out.shape[2] // groups) * blocks
    turns, dilation, left = spacing[0] * blocks, spacing[1], spacing[2]

    def fetch(turn: Any) -> None:
        """The copy engine gives zeros before and after the signal."""
        slot, times = jax.lax.rem(turn, stages), pl.ds(first - left + jax.lax.div(turn, blocks) * dilation, steps)
        channels = pl.ds((first_block + jax.lax.rem(turn, blocks)) * WIDTH, WIDTH)
        factors = weight.at[pl.ds(first_output, outputs), pl.ds(turn * WIDTH, WIDTH)]
        for source, slots in ((x.at[row, times, channels], x_slots), (factors, weight_slots)):
            plgpu.copy_gmem_to_smem(source, slots.copied.at[slot], has_arrived.at[slot])

    def multiply(product: Any) -> jax.Array:
        @pl.loop(0, turns)
        def _(turn: jax.Array) -> None:
            slot = jax.lax.rem(turn, stages)
            plgpu.barrier_wait(has_arrived.at[slot])
            plgpu.wgmma(product, x_slots.tiled.at[slot], weight_slots.tiled.at[slot].transpose((1, 0)))
            plgpu.wgmma_wait(1)  # which frees the slot of the turn before
            pl.when((turn > 0) & (turn + stages <= turns))(lambda: fetch(turn + stages - 1))

        return product[...]

    pl.loop(0, jnp.minimum(stages, turns))(fetch)
    total = pl.run_scoped(multiply, plgpu.ACC((steps, outputs), jnp.float32))
    total += spread(load(bias.at[pl.ds(first_output, outputs)], layout=MATRIX.reduce(0), optimized=False), 1, total)
    for slot, start in enumerate(range(0, outputs, WIDTH)):
        x_slots.tiled.at[slot][...] = total[:, start : start + WIDTH].astype(out.dtype)
        plgpu.commit_smem()
        place = out.at[row, pl.ds(first, steps), pl.ds(first_output + start, WIDTH)]
        plgpu.copy_smem_to_gmem(x_slots.copied.at[slot], place)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def convolved(
    x: jax.Array, weight: jax.Array, bias: jax.Array, dilation: int, padding: tuple[int, int], groups: int
) -> jax.Array:
    """`x` [batch, time, in] by `weight` [out, taps * in / groups]. Each group's channels come in 64s.

    A kernel is slow to lower. So layers of one width share one: their weights are padded, and the rest is an array.
    """
    inputs = x.shape[2] // groups
    taps = weight.shape[1] // inputs
    padded = jnp.pad(weight, ((0, 0), (0, -taps % _TAPS * inputs)))
    steps = x.shape[1] + sum(padding) - (taps - 1) * dilation
    return _launch(x, padded, bias, jnp.array([taps, dilation, padding[0]]), steps, groups)


@partial(jax.jit, static_argnames=("steps", "groups"))
def _launch(x: jax.Array, weight: jax.Array, bias: jax.Array, spacing: jax.Array, steps: int, groups: int) -> jax.Array:
    outputs = math.gcd(len(weight) // groups, 128)
    slots = [shared_tiles((_STAGES, rows), x.dtype) for rows in (_STEPS, outputs)]

    def convolve(*refs: Any) -> None:
        _convolve(groups, *refs)

    return plgpu.kernel(
        convolve,
        out_type=jax.ShapeDtypeStruct((len(x), steps, len(weight)), x.dtype),
        scratch_types=[*slots, plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES)],
        grid=(len(x), pl.cdiv(steps, _STEPS), len(weight) // outputs),
        grid_names=("row", "steps", "outputs"),
        compiler_params=SETTINGS,
    )(x, weight, bias, spacing)
