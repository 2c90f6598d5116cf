"""The two widening products of a Qwen3 layer on Hopper, with what follows each applied to its tiles in registers.

Each multiprocessor takes tile after tile, up to a count of rows that is known only at run time. Later rows of the
result are not written. A pair of blocks takes two tiles, one above the other, and shares the fetching of their weights.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaudio.nn.hopper.matrix import COLUMNS, WIDTH, read, spread
from jaxaudio.nn.hopper.pipeline import HEAD, HEIGHT, SETTINGS, Ring, divide_work, normed, swiglu, tiles
from jaxaudio.nn.sizes import Heads

_GROUPS, _PAIRS, _STAGES = 2, 66, 4
_BAND = 8  # columns of tiles that are finished before the next, so that their weights stay in the L2 cache
TILE = 2 * HEAD  # the rows of a pair, and the weight's rows in a tile
Multiply = Callable[[], jax.Array]
# From the function that multiplies, a warpgroup's first row and the tile's column, to each 128 columns of the result.
_Finish = Callable[..., Iterable[jax.Array]]


def _each_tile(finish: _Finish, is_gated: bool, x: Any, weight: Any, count: Any, *refs: Any) -> None:
    """A tile has two halves of 128 columns: neighbours, or if `is_gated`, one from each half of the weight."""
    *more, out, x_slots, weight_slots, out_slots, ring = refs
    pair, member = jax.lax.axis_index("pair"), jax.lax.axis_index("member")
    down, across, turns = jax.lax.div(count[0] + (TILE - 1), TILE), weight.shape[0] // TILE, x.shape[1] // WIDTH
    own, band = jax.lax.div(down * across - pair + (_PAIRS - 1), _PAIRS), math.gcd(across, _BAND)

    def place_of(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        tile = pair + index * _PAIRS
        row = jax.lax.rem(jax.lax.div(tile, band), down) * TILE + member * (_GROUPS * HEIGHT)
        return row, jax.lax.div(tile, band * down) * band + jax.lax.rem(tile, band)

    def copy_tile(index: jax.Array) -> None:
        row, column = place_of(index)

        @pl.loop(0, turns)
        def _(turn: jax.Array) -> None:
            (slot, barrier), inputs = ring.to_fill(index * turns + turn), pl.ds(turn * WIDTH, WIDTH)
            plgpu.copy_gmem_to_smem(x.at[pl.ds(row, _GROUPS * HEIGHT), inputs], x_slots.at[slot], barrier)
            for half in range(2):
                start = (column + half * across if is_gated else 2 * column + half) * HEAD
                source, place = weight.at[pl.ds(start, HEAD), inputs], weight_slots.at[slot, pl.ds(half * HEAD, HEAD)]
                plgpu.copy_gmem_to_smem(source, place, barrier, collective_axes="member")

    def copy() -> None:
        pl.loop(0, own)(copy_tile)
        # A block must outlast the other's signals to it.
        pl.loop(0, jnp.minimum(own * turns, _STAGES))(lambda slot: plgpu.barrier_wait(ring.is_free.at[slot]))

    def multiply(group: jax.Array, index: jax.Array, product: Any) -> jax.Array:
        @pl.loop(index * turns, (index + 1) * turns)
        def _(turn: jax.Array) -> None:
            slot = ring.to_read(turn)
            rows = x_slots.at[slot, pl.ds(group * HEIGHT, HEIGHT)]
            plgpu.wgmma(product, rows, weight_slots.at[slot].transpose((1, 0)))
            plgpu.wgmma_wait(1)
            pl.when(turn > index * turns)(lambda: ring.release(turn - 1))

        y = product[...]
        ring.release((index + 1) * turns - 1)
        return y

    def finish_tile(group: jax.Array, index: jax.Array) -> None:
        (row, column), total = place_of(index), plgpu.ACC((HEIGHT, TILE), jnp.float32)
        row, product = row + group * HEIGHT, partial(pl.run_scoped, partial(multiply, group, index), total)
        for number, result in enumerate(finish(product, row, column, *more)):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            out_slots[group] = result.astype(out.dtype)
            plgpu.commit_smem()
            outputs = pl.ds(column * (out.shape[1] // across) + number * HEAD, HEAD)
            plgpu.copy_smem_to_gmem(out_slots.at[group], out.at[pl.ds(row, HEIGHT), outputs])

    def work(group: jax.Array) -> None:
        pl.loop(0, own)(partial(finish_tile, group))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    divide_work(_GROUPS, copy, work)


def _product(name: str, finish: _Finish, is_gated: bool, x: jax.Array, weight: jax.Array, *more: jax.Array) -> Any:
    def kernel(*refs: Any) -> None:
        _each_tile(finish, is_gated, *refs)

    kernel.__name__ = name
    is_free = plgpu.ClusterBarrier(collective_axes=("member",), num_arrivals=_GROUPS, num_barriers=_STAGES)
    slots = (_STAGES, _GROUPS * HEIGHT, WIDTH), (_STAGES, TILE, WIDTH), (_GROUPS, HEIGHT, HEAD)
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((len(x), len(weight) // (1 + is_gated)), x.dtype),
        scratch_types=[*(tiles(shape, x.dtype) for shape in slots), Ring.of(_STAGES, 3, 1)._replace(is_free=is_free)],
        grid=(_PAIRS,),
        grid_names=("pair",),
        cluster=(2,),
        cluster_names=("member",),
        num_threads=_GROUPS + 1,
        thread_name="group",
        compiler_params=SETTINGS,
    )(x, weight, *more)


@jax.jit
def gated_product(x: jax.Array, weight: jax.Array, count: jax.Array) -> jax.Array:
    """The SwiGLU of the first `count` [1] rows of `x`."""

    def finish(multiply: Multiply, row: jax.Array, column: jax.Array) -> Iterator[jax.Array]:
        yield swiglu(multiply())

    return _product("gated_product", finish, True, x, weight, count)


@partial(jax.jit, static_argnames=("heads", "eps"))
def rotated_product(
    x: jax.Array,
    weight: jax.Array,
    count: jax.Array,
    gains: tuple[jax.Array, jax.Array],
    rotation: jax.Array,
    heads: Heads,
    eps: float,
) -> jax.Array:
    """Queries, keys and values. The first two are normed, with their `gains`, and then turned.

    `rotation` [2, rows, 64] holds the cosines and the sines.
    """

    def finish(multiply: Multiply, row: jax.Array, column: jax.Array, rotation: Any, *gains: Any) -> Iterator[Any]:
        cos, sin = (read(rotation.at[part, pl.ds(row, HEIGHT)]) for part in range(2))  # they arrive during the product
        y, is_turned = multiply(), 2 * column < heads.queries + heads.key_values

        def turned(head: jax.Array) -> jax.Array:
            query_gain, key_gain = (read(gain, COLUMNS) for gain in gains)
            head = normed(head, eps) * spread(jnp.where(2 * column < heads.queries, query_gain, key_gain), 1, head)
            a, b = head[:, :WIDTH], head[:, WIDTH:]
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], 1).astype(x.dtype)

        for head in (y[:, :HEAD], y[:, HEAD:]):
            yield jax.lax.cond(is_turned, turned, lambda head: head.astype(x.dtype), head)

    return _product("rotated_product", finish, False, x, weight, count, rotation, *gains)
