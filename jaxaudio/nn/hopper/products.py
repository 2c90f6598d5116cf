"""The products of a transformer's blocks on Hopper, with the layer norms and the residual sums inside them.

A norm needs whole rows, and a tile has only part of each. So the product that writes the residual stream also writes
it times the norm's gain, and each tile's sums. The next product applies the mean and the deviation to its own result.

Each multiprocessor takes tile after tile, up to a count of rows that is known only at run time. One warp fetches, and
two warpgroups take turns: one multiplies while the other finishes its tile.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import vector

from jaxaudio.nn.hopper.matrix import COLUMNS, MATRIX, ROWS, SETTINGS, STRIP, TILED, WIDTH, read, spread, write
from jaxaudio.nn.storage import einsum

TILE = 128
_PAIR = 2  # blocks that share the fetching of their rows
_STAGES = 6  # turns in flight


class Residual(NamedTuple):
    """The residual stream, ready for the next layer norm."""

    tiles: jax.Array  # float32 [rows / 128, width / 128, 2048, 8], in the order that a warp reads fastest
    scaled: jax.Array  # [rows, width], times the norm's gain
    sums: jax.Array  # [width / 128, 2, rows]: of each tile's values, and of their squares

    @classmethod
    def of(cls, h: jax.Array, gain: jax.Array) -> "Residual":
        """`h` is float32 [rows, width], with rows in eights."""
        parts = in_whole_tiles(h).reshape(-1, h.shape[1] // TILE, TILE)
        sums = jnp.stack([parts.sum(2).T, (parts * parts).sum(2).T], 1)
        strips = parts.reshape(len(parts) // TILE, TILE, -1, STRIP).swapaxes(1, 2)
        return cls(strips.reshape(len(strips), len(sums), -1, STRIP), (h * gain).astype(jnp.bfloat16), sums)

    @property
    def values(self) -> jax.Array:
        rows, width = self.scaled.shape
        return self.tiles.reshape(len(self.tiles), -1, TILE, STRIP).swapaxes(1, 2).reshape(-1, width)[:rows]


def in_whole_tiles(x: jax.Array) -> jax.Array:
    """Only the copy engine stops at the last row."""
    return jnp.pad(x, [(0, -len(x) % TILE)] + [(0, 0)] * (x.ndim - 1))


# Given a tile's row and column, it calls the third argument with the first value of the sum, and returns the result.
_Tile = Callable[[jax.Array, jax.Array, Callable[[jax.Array], jax.Array]], jax.Array]


def _span(tile: jax.Array) -> Any:
    return pl.ds(tile * TILE, TILE)


def _in_one_of(refs: Sequence[Any], tiles: int, column: jax.Array, act: Callable[[Any, jax.Array], None]) -> None:
    """`refs` lie side by side, with so many `tiles` each. It acts on the one that holds `column`."""
    for index, ref in enumerate(refs):
        pl.when(len(refs) == 1 or jax.lax.div(column, tiles) == index)(partial(act, ref, column - index * tiles))


def _each_tile(compute: _Tile, x: Any, weights: Any, rows: jax.Array, outs: Any, scratch: tuple[Any, ...]) -> None:
    """Each group has its own barriers for arrivals, since it must see every phase of those that it waits on."""
    x_slots, weight_slots, out_slots, has_arrived, is_free = scratch
    pair, group, pairs = jax.lax.axis_index("pair"), jax.lax.axis_index("group"), jax.lax.axis_size("pair")
    turns, columns, member = x.shape[1] // WIDTH, weights[0].shape[0] // TILE, jax.lax.axis_index("member")
    across = len(weights) * columns // _PAIR
    count = jax.lax.div(jax.lax.div(rows + (TILE - 1), TILE) * across - pair + (pairs - 1), pairs)

    def place_of(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.lax.div(pair + index * pairs, across), jax.lax.rem(pair + index * pairs, across) * _PAIR + member

    def fetch_tile(index: jax.Array) -> None:
        row, column = place_of(index)

        def fetch_turn(weight: Any, column: jax.Array, turn: jax.Array) -> None:
            slot, inputs = jax.lax.rem(index * turns + turn, _STAGES), pl.ds(turn * WIDTH, WIDTH)
            pl.when(index * turns + turn >= _STAGES)(lambda: plgpu.barrier_wait(is_free.at[slot]))
            barrier = has_arrived.at[jax.lax.rem(index, 2) * _STAGES + slot]
            plgpu.copy_gmem_to_smem(x.at[_span(row), inputs], x_slots.at[slot], barrier, collective_axes="member")
            plgpu.copy_gmem_to_smem(weight.at[_span(column), inputs], weight_slots.at[slot], barrier)

        _in_one_of(weights, columns, column, lambda *place: pl.loop(0, turns)(partial(fetch_turn, *place)))

    def fetch() -> None:
        pl.loop(0, count)(fetch_tile)
        # A block must outlast the other's signals to it.
        pl.loop(0, jnp.minimum(count * turns, _STAGES))(lambda slot: plgpu.barrier_wait(is_free.at[slot]))

    def multiply(index: jax.Array, product: Any) -> None:
        def free(turn: Any) -> None:
            plgpu.barrier_arrive(is_free.at[jax.lax.rem(index * turns + turn, _STAGES)])

        @pl.loop(0, turns)
        def _(turn: jax.Array) -> None:
            slot = jax.lax.rem(index * turns + turn, _STAGES)
            plgpu.barrier_wait(has_arrived.at[group * _STAGES + slot])
            plgpu.wgmma(product, x_slots.at[slot], weight_slots.at[slot].transpose((1, 0)))
            plgpu.wgmma_wait(1)
            pl.when(turn > 0)(lambda: free(turn - 1))

        plgpu.wgmma_wait(0)
        free(turns - 1)

    def finish_tile(index: jax.Array) -> None:
        row, column = place_of(index)
        result = compute(row, column, lambda first: pl.run_state(partial(multiply, index))(plgpu.ACC.init(first)))
        result, slot = result.astype(out_slots.dtype), out_slots.at[group]

        def store(start: int, out: Any, column: jax.Array) -> None:
            plgpu.copy_smem_to_gmem(slot, out.at[_span(row), pl.ds(column * TILE + start, WIDTH)])

        for start in range(0, TILE, WIDTH):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            slot[...] = result[:, start : start + WIDTH]
            plgpu.commit_smem()
            _in_one_of(outs, columns, column, partial(store, start))

    @pl.when(group == 2)
    def _fetch() -> None:
        plgpu.set_max_registers(40, action="decrease")
        plgpu.warp_map(lambda warp: pl.when(warp == 0)(fetch))

    @pl.when(group < 2)
    def _compute() -> None:
        plgpu.set_max_registers(232, action="increase")
        pl.loop(group, count, step=2)(finish_tile)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _launch(body: Callable[..., None], out_type: Any, multiprocessors: int, *operands: Any) -> Any:
    slots = [plgpu.SMEM((count, TILE, WIDTH), jnp.bfloat16, transforms=TILED) for count in (_STAGES, _STAGES, 2)]
    is_free = plgpu.ClusterBarrier(collective_axes=("member",), num_barriers=_STAGES)
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=[*slots, plgpu.Barrier(num_arrivals=2, num_barriers=2 * _STAGES), is_free],
        grid=(multiprocessors // _PAIR,),
        grid_names=("pair",),
        cluster=(_PAIR,),
        cluster_names=("member",),
        num_threads=3,
        thread_name="group",
        compiler_params=SETTINGS,
    )(*operands)


def _swap_neighbours(x: jax.Array) -> jax.Array:
    swap = plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, MATRIX))
    return swap(lambda _, x: x._pointwise(lambda pair: vector.shuffle(pair, pair, [1, 0])))(x)


def normed_vectors(gain: jax.Array, offset: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    """For `normed_products`, from the norm's gain and offset, each [steps, width]."""
    products = einsum("spi,oi->spo", jnp.stack([gain, offset], 1).astype(weight.dtype), weight)
    return products + jnp.arange(2)[:, None] * bias


@partial(jax.jit, static_argnames=("eps", "multiprocessors"))
def normed_products(
    h: Residual,
    weights: Sequence[jax.Array],
    vectors: jax.Array,
    work: jax.Array,
    rotation: tuple[jax.Array, jax.Array] | None,
    eps: float,
    multiprocessors: int,
) -> list[jax.Array]:
    """The layer norm of `h`, times each of `weights` [out, width]. `work` is the count of rows, and the step to take.

    `vectors` [steps, 2, all outs] are the products of the norm's gain, and of its offset with the bias added. Without a
    `rotation`, a GELU follows. With one, the first 64 queries and keys turn, by positions [rows] and signed rates [64].
    """
    outputs, width = weights[0].shape

    def normed(x: Any, sums: Any, weights: Any, vectors: Any, work: Any, rotation: Any, *rest: Any) -> None:
        step = work[1]

        def compute(row: jax.Array, column: jax.Array, multiply: Any) -> jax.Array:
            of_gain, offset = (read(vectors.at[step, index, _span(column)], COLUMNS) for index in range(2))
            mean, square = (
                sum(read(sums.at[part, index, _span(row)], ROWS) for part in range(width // TILE)) * (1 / width)
                for index in range(2)
            )
            factor = jax.lax.rsqrt(jnp.maximum(square - mean * mean, 0) + eps)
            y = plgpu.layout_cast(jnp.zeros((TILE, TILE), jnp.float32), MATRIX)
            y = multiply(spread(jnp.negative(mean), 0, y) * spread(of_gain, 1, y)) * spread(factor, 0, y) + spread(
                offset, 1, y
            )
            if rotation is None:
                half = 0.5 * y
                return half + half * jnp.tanh(y * (0.7978845608 + 0.0356774081 * (y * y)))

            def turned(head: jax.Array) -> jax.Array:
                positions, frequencies = read(rotation[0].at[_span(row)], ROWS), read(rotation[1], COLUMNS)
                angles = spread(positions, 0, head) * spread(frequencies, 1, head)
                return head * jnp.cos(angles) + _swap_neighbours(head) * jnp.sin(angles)

            is_turned = (column == 0) | (column == outputs // TILE)
            return jnp.concatenate([jax.lax.cond(is_turned, turned, lambda head: head, y[:, :WIDTH]), y[:, WIDTH:]], 1)

        _each_tile(compute, x, weights, work[0], rest[: len(weights)], rest[len(weights) :])

    out_type = [jax.ShapeDtypeStruct((len(h.scaled), outputs), jnp.bfloat16) for _ in weights]
    return _launch(normed, out_type, multiprocessors, h.scaled, h.sums, weights, vectors, work, rotation)


def residual_vectors(gate: jax.Array, bias: jax.Array, gain: jax.Array) -> jax.Array:
    """For `residual_product`, from the gate and the next norm's gain, each [steps, width].

    The sum starts from h / gate, so that `h` needs no registers of its own. A gate of zero becomes a negligible one.
    """
    gate = jnp.where(jnp.abs(gate) < 2**-40, 2**-40, gate)
    return jnp.stack([1 / gate, jnp.broadcast_to(bias, gate.shape), gate, gain], 1)


@partial(jax.jit, static_argnames="multiprocessors")
def residual_product(
    h: Residual, x: jax.Array, weight: jax.Array, vectors: jax.Array, work: jax.Array, multiprocessors: int
) -> Residual:
    """h + gate · (x · weight + bias)."""

    def residual(
        old: Any, x: Any, weight: Any, vectors: Any, work: Any, new: Any, out: Any, sums: Any, *scratch: Any
    ) -> None:
        step = work[1]

        def compute(row: jax.Array, column: jax.Array, multiply: Any) -> jax.Array:
            def along(index: int) -> jax.Array:
                return spread(read(vectors.at[step, index, _span(column)], COLUMNS), 1, before)

            strips, starts = read(old.at[row, column]), range(TILE // STRIP)
            before = jnp.concatenate([strips[start * TILE : (start + 1) * TILE] for start in starts], 1)
            h = multiply(before * along(0) + along(1)) * along(2)
            gain = along(3)
            write(new.at[row, column], jnp.concatenate([h[:, at * STRIP : (at + 1) * STRIP] for at in starts]))
            for index, terms in enumerate((h, h * h)):
                write(sums.at[column, index, _span(row)], terms.sum(axis=1), ROWS)
            return h * gain

        _each_tile(compute, x, [weight], work[0], [out], scratch)

    out_type = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in h]
    return Residual(*_launch(residual, out_type, multiprocessors, h.tiles, x, weight, vectors, work))
