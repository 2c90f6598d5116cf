"""`attend_ranges` on Hopper, for heads of 64: flash attention, with one tile of queries and one head to a block.

A block is a single warpgroup. Several share a multiprocessor, so one's softmax overlaps another's products.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaudio.nn.hopper.matrix import MATRIX, SETTINGS, WIDTH, Views, load, shared_tiles, spread

_BLOCK, _STAGES = 64, 2  # keys in a turn, and turns in flight; with more, fewer blocks share a multiprocessor
_SCALE = math.log2(math.e) / math.sqrt(WIDTH)
_ROWS = MATRIX.reduce(1)


def _attend_ranges(queries: Any, keys: Any, values: Any, tiles: Any, bounds: Any, out: Any, *scratch: Any) -> None:
    (own, key_slots, value_slots), (has_queries, has_block) = (Views(*each) for each in scratch[:3]), scratch[3:]
    size, (stages, block, _) = own.plain.shape[0], key_slots.plain.shape
    tile, head = jax.lax.axis_index("tile"), pl.ds(jax.lax.axis_index("head") * WIDTH, WIDTH)
    first, count, low, shared, high = (tiles[tile, index] for index in range(5))
    turns = jax.lax.div(high - low + (block - 1), block)

    def fetch(turn: Any, slot: Any) -> None:
        @pl.when(turn < turns)
        def _fetch() -> None:
            for source, slots in ((keys, key_slots), (values, value_slots)):
                rows = source.at[pl.ds(low + turn * block, block), head]
                plgpu.copy_gmem_to_smem(rows, slots.copied.at[slot], has_block.at[slot])

    def absorb(limits: list[jax.Array], turn: jax.Array, running: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (peak, total, mixed), slot, start = running, jax.lax.rem(turn, stages), low + turn * block
        key, value = key_slots.tiled.at[slot], value_slots.tiled.at[slot]
        plgpu.barrier_wait(has_block.at[slot])

        def multiply(product: Any) -> jax.Array:
            plgpu.wgmma(product, own.tiled, key.transpose((1, 0)))
            return product[...]

        scores = pl.run_scoped(multiply, plgpu.ACC((size, block), jnp.float32))
        if limits:
            place = start + plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX)
            is_seen = (place >= spread(limits[0], 0, place)) & (place < spread(limits[1], 0, place))
            scores = jnp.where(is_seen, scores, -jnp.inf)

            @pl.when(start + block > high)
            def _clear() -> None:  # the rest are the next row's, and zero times NaN is NaN
                is_own = plgpu.broadcasted_iota(jnp.int32, value.shape, 0, layout=MATRIX) < high - start
                value[...] = jnp.where(is_own, load(value, layout=MATRIX), 0)
                plgpu.commit_smem()

        new_peak = jnp.maximum(peak, scores.max(axis=1) * _SCALE)
        shares, decay = jnp.exp2(scores * _SCALE - spread(new_peak, 0, scores)), jnp.exp2(peak - new_peak)
        total, narrow = total * decay + shares.sum(axis=1), shares.astype(values.dtype)
        add = pl.run_state(lambda product: plgpu.wgmma(product, narrow, value))
        mixed = add(plgpu.ACC.init(mixed * spread(decay, 0, mixed)))
        fetch(turn + stages, slot)
        return new_peak, total, mixed

    @pl.when(count > 0)
    def _attend() -> None:
        plgpu.copy_gmem_to_smem(queries.at[pl.ds(first, size), head], own.copied, has_queries)
        for slot in range(stages):
            fetch(slot, slot)
        peak, total = (plgpu.layout_cast(jnp.full(size, value, jnp.float32), _ROWS) for value in (-1e30, 0))
        running = peak, total, plgpu.layout_cast(jnp.zeros(own.plain.shape, jnp.float32), MATRIX)
        limits = [load(bounds.at[tile, index], layout=_ROWS, optimized=False) for index in range(2)]
        unmasked = jax.lax.div(shared - low, block)
        plgpu.barrier_wait(has_queries)
        running = jax.lax.fori_loop(0, unmasked, partial(absorb, []), running)
        _, total, mixed = jax.lax.fori_loop(unmasked, turns, partial(absorb, limits), running)
        own.plain[...] = (mixed * spread(1 / (total + 1e-30), 0, mixed)).astype(out.dtype)
        plgpu.commit_smem()
        pl.when(count == size)(lambda: plgpu.copy_smem_to_gmem(own.plain, out.at[pl.ds(first, size), head]))

        @pl.loop(0, jnp.where(count < size, count, 0))
        def _copy_row(row: jax.Array) -> None:
            plgpu.copy_smem_to_gmem(own.plain.at[pl.ds(row, 1)], out.at[pl.ds(first + row, 1), head])

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


@jax.jit
def attend_tiles(
    queries: jax.Array, keys: jax.Array, values: jax.Array, tiles: jax.Array, bounds: jax.Array
) -> jax.Array:
    """The first three are [frames, heads * 64]. `tiles` and `bounds` are those of `KeyRanges`."""
    slots = shared_tiles((_STAGES, _BLOCK), values.dtype)
    barriers = plgpu.Barrier(), plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES)
    return plgpu.kernel(
        _attend_ranges,
        out_type=jax.ShapeDtypeStruct(queries.shape, values.dtype),
        scratch_types=[shared_tiles(bounds.shape[2:], values.dtype), slots, slots, *barriers],
        grid=(len(tiles), queries.shape[1] // WIDTH),
        grid_names=("tile", "head"),
        compiler_params=SETTINGS,
    )(queries, keys, values, tiles, bounds)
