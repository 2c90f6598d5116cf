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

from jaxaudio.nn.hopper.matrix import (
    COLUMNS,
    MATRIX,
    SETTINGS,
    WIDTH,
    Views,
    from_row,
    load,
    read,
    shared_tiles,
    spread,
)

_STEPS = 128  # in a tile
_REACH = 64  # the earlier inputs that it can read
_STAGES = {64: 4, 128: 3}  # weights in flight, by a tile's outputs
_TAPS = 16


def _tile(
    groups: int,
    row: jax.Array,
    first: jax.Array,
    x: Any,
    weight: Any,
    vectors: Any,
    spacing: Any,
    residual: Any,
    *rest: Any,
) -> None:
    *outs, windows, weight_slots, has_window, has_weights = rest
    windows, weight_slots = Views(*windows), Views(*weight_slots)
    outputs = outs[0].shape[2] // jax.lax.axis_size("outputs")
    first_output, stages = jax.lax.axis_index("outputs") * outputs, _STAGES[outputs]
    blocks = x.shape[2] // groups // WIDTH  # in one tap
    first_block = jax.lax.div(first_output, outs[0].shape[2] // groups) * blocks
    taps, dilation, left, adds = (spacing[index] for index in range(4))

    def fetch_window(block: Any) -> None:
        """The copy engine gives zeros before and after the signal."""
        source = x.at[row, pl.ds(first - left, _STEPS + _REACH), pl.ds((first_block + block) * WIDTH, WIDTH)]
        plgpu.copy_gmem_to_smem(source, windows.copied.at[jax.lax.rem(block, 2)], has_window.at[jax.lax.rem(block, 2)])

    def fetch_weights(turn: Any) -> None:
        slot, inputs = jax.lax.rem(turn, stages), (jax.lax.rem(turn, taps) * blocks + jax.lax.div(turn, taps)) * WIDTH
        source = weight.at[pl.ds(first_output, outputs), pl.ds(inputs, WIDTH)]
        plgpu.copy_gmem_to_smem(source, weight_slots.copied.at[pl.ds(slot * outputs, outputs)], has_weights.at[slot])

    def multiply(product: Any) -> jax.Array:
        @pl.loop(0, blocks)
        def _(block: jax.Array) -> None:
            plgpu.barrier_wait(has_window.at[jax.lax.rem(block, 2)])

            @pl.loop(0, taps)
            def _(tap: jax.Array) -> None:
                turn = block * taps + tap
                slot = jax.lax.rem(turn, stages)
                plgpu.barrier_wait(has_weights.at[slot])
                factors = weight_slots.tiled.at[pl.ds(slot * outputs, outputs)].transpose((1, 0))
                plgpu.wgmma(product, from_row(windows, jax.lax.rem(block, 2), tap * dilation, _STEPS), factors)
                plgpu.wgmma_wait(1)  # which frees the slots of the turn before
                pl.when((turn > 0) & (turn + stages <= blocks * taps))(lambda: fetch_weights(turn + stages - 1))
                if blocks > 1:
                    pl.when((tap == 0) & (block + 1 < blocks))(lambda: fetch_window(block + 1))

        return product[...]

    fetch_window(0)
    pl.loop(0, jnp.minimum(stages, blocks * taps))(fetch_weights)
    total = pl.run_scoped(multiply, plgpu.ACC((_STEPS, outputs), jnp.float32))
    parts = range(outputs // WIDTH)

    def place(ref: Any, part: int) -> Any:
        return ref.at[row, pl.ds(first, _STEPS), pl.ds(first_output + part * WIDTH, WIDTH)]

    def store(values: jax.Array, slots: Views, index: Any, out: Any) -> None:
        slots.tiled.at[index][...] = values.astype(out.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(slots.copied.at[index], out)

    def finish(part: int) -> None:
        y, window = total[:, part * WIDTH : (part + 1) * WIDTH], (part, pl.ds(0, _STEPS))
        columns = pl.ds(first_output + part * WIDTH, WIDTH)

        def along(vector: Any) -> jax.Array:
            return spread(read(vector.at[columns], COLUMNS), 1, y)

        bias, snake = vectors
        y += along(bias)
        if residual is None:
            return store(y, windows, window, place(outs[0], part))

        def with_residual(y: jax.Array) -> jax.Array:
            plgpu.barrier_wait(has_window.at[part])
            y += load(windows.tiled.at[window], layout=MATRIX).astype(y.dtype)
            store(y, windows, window, place(outs[0], part))
            return y

        y = jax.lax.cond(adds == 1, with_residual, lambda y: y, y)
        sine = jnp.sin(y * along(snake.at[0]))
        return store(
            y + along(snake.at[1]) * sine * sine, weight_slots, pl.ds(part * _STEPS, _STEPS), place(outs[1], part)
        )

    @pl.when(residual is not None and adds == 1)
    def _fetch_residual() -> None:
        for part in parts:
            plgpu.copy_gmem_to_smem(place(residual, part), windows.copied.at[part, :_STEPS], has_window.at[part])

    for part in parts:
        finish(part)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def convolved(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array,
    dilation: int,
    padding: tuple[int, int],
    groups: int,
    lengths: jax.Array | None = None,
    snake: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> list[jax.Array]:
    """`x` [batch, time, in] by `weight` [out, taps * in / groups]. Each group's channels come in 64s.

    Past `lengths` [batch], the results may be anything.

    With the factors [2, out] of a `snake`, the result has the shape of `x`, and its activation follows it. The result
    itself is then written only if it has a `residual` added to it.

    A kernel is slow to lower. So layers of one width share one: their weights are padded, and the rest is an array.
    """
    inputs = x.shape[2] // groups
    taps = weight.shape[1] // inputs
    padded = jnp.pad(weight, ((0, 0), (0, -taps % _TAPS * inputs)))
    steps = x.shape[1] + sum(padding) - (taps - 1) * dilation
    spacing = jnp.array([taps, dilation, padding[0], residual is not None])
    if snake is None:
        return _launch(x, padded, (bias, None), spacing, lengths, None, steps, groups)
    return _launch(x, padded, (bias, snake), spacing, lengths, x if residual is None else residual, steps, groups)


@partial(jax.jit, static_argnames=("steps", "groups"))
def _launch(
    x: jax.Array,
    weight: jax.Array,
    vectors: Any,
    spacing: jax.Array,
    lengths: Any,
    residual: Any,
    steps: int,
    groups: int,
) -> list[jax.Array]:
    outputs = math.gcd(len(weight) // groups, 128)
    windows = 1 if outputs == x.shape[2] // groups == WIDTH else 2
    slots = [shared_tiles(rows, x.dtype) for rows in ((windows, _STEPS + _REACH), (_STAGES[outputs] * outputs,))]

    def convolve(lengths: Any, *refs: Any) -> None:
        row, first = jax.lax.axis_index("row"), jax.lax.axis_index("steps") * _STEPS
        pl.when(lengths is None or first < lengths[row])(lambda: _tile(groups, row, first, *refs))

    return plgpu.kernel(
        convolve,
        out_type=[jax.ShapeDtypeStruct((len(x), steps, len(weight)), x.dtype)] * (1 if residual is None else 2),
        scratch_types=[*slots, plgpu.Barrier(num_barriers=2), plgpu.Barrier(num_barriers=_STAGES[outputs])],
        grid=(len(x), pl.cdiv(steps, _STEPS), len(weight) // outputs),
        grid_names=("row", "steps", "outputs"),
        compiler_params=SETTINGS,
    )(lengths, x, weight, vectors, spacing, residual)
