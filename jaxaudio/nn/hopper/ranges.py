"""`attend_ranges` on Hopper, for heads of 64 or 128: flash attention, with one tile of queries and one head to a block.

A block's two warpgroups take half of its queries each, and share the keys. A head is held in parts of 64. With one
part and 128 registers, two blocks share a multiprocessor, so that one group's softmax overlaps another's products.
"""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaudio.nn.hopper.matrix import (
    COLUMNS,
    MATRIX,
    ROWS,
    SETTINGS,
    STRIP,
    WIDTH,
    Views,
    read,
    shared_tiles,
    spread,
    write,
)
from jaxaudio.nn.storage import HIDDEN

_QUERIES, _KEYS = 64, 64  # of a warpgroup, and in a turn
_STAGES, _LAG = 4, 2  # turns in flight, and how long after its turn a slot is filled again


def _attend_ranges(queries: Any, keys: Any, values: Any, tiles: Any, bounds: Any, pages: Any, *rest: Any) -> None:
    out, *slots, has_queries, has_keys, is_free = rest
    tile, group = jax.lax.axis_index("tile"), jax.lax.axis_index("group")
    own, key_slots, value_slots = Views(*(view.at[group] for view in slots[0])), Views(*slots[1]), Views(*slots[2])
    parts = range(own.plain.shape[0])
    head = [pl.ds((jax.lax.axis_index("head") * len(parts) + part) * WIDTH, WIDTH) for part in parts]
    scale = math.log2(math.e) / math.sqrt(len(parts) * WIDTH)
    first, in_tile, low, shared, high = (tiles[tile, index] for index in range(5))
    first, count = first + group * _QUERIES, in_tile - group * _QUERIES
    stride = _KEYS if pages is None else keys.shape[1]
    turns = jax.lax.div(high - low + (stride - 1), stride)

    def start_of(turn: jax.Array) -> jax.Array:
        """The last turn steps back, since the keys past `high` are the next row's, and zero times NaN is NaN."""
        start = low + turn * stride
        return jnp.maximum(jnp.minimum(start, high - _KEYS), low) if pages is None else start

    def fetch(turn: jax.Array) -> None:
        slot, start = jax.lax.rem(turn, _STAGES), start_of(turn)
        # Past the end of a page the copy engine gives zeros. Pallas allows that only if the start is not a constant.
        page = () if pages is None else (pages[jax.lax.div(start, stride)],)
        rows = *page, pl.ds(start if pages is None else 0 * start, _KEYS)
        for (source, views), part in itertools.product(((keys, key_slots), (values, value_slots)), parts):
            plgpu.copy_gmem_to_smem(source.at[(*rows, head[part])], views.copied.at[slot, part], has_keys.at[slot])

    def refill(turn: jax.Array) -> None:
        @pl.when((group == 0) & (turn >= 0) & (turn + _STAGES < turns))
        def _refill() -> None:
            plgpu.barrier_wait(is_free.at[jax.lax.rem(turn, _STAGES)])
            fetch(turn + _STAGES)

    def masked(scores: jax.Array, turn: jax.Array, is_shared: bool) -> jax.Array:
        place = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX)
        if is_shared:
            return scores if stride == _KEYS else jnp.where(place < stride, scores, -jnp.inf)
        starts, ends = (read(bounds.at[tile, index, pl.ds(group * _QUERIES, _QUERIES)], ROWS) for index in range(2))
        starts = jnp.maximum(starts, low + turn * stride) - start_of(turn)
        ends = jnp.minimum(ends - start_of(turn), stride)
        return jnp.where((place >= spread(starts, 0, place)) & (place < spread(ends, 0, place)), scores, -jnp.inf)

    def absorb(is_shared: bool, turn: jax.Array, running: tuple[Any, ...]) -> tuple[Any, ...]:
        (peak, totals, mixed), slot = running, jax.lax.rem(turn, _STAGES)
        plgpu.barrier_wait(has_keys.at[slot])
        if pages is None and not is_shared:
            pl.when(high - low < _KEYS)(clear)

        def multiply(product: Any) -> jax.Array:
            for part in parts:
                plgpu.wgmma(product, own.tiled.at[part], key_slots.tiled.at[slot, part].transpose((1, 0)))
            refill(turn - _LAG)
            return product[...]

        scores = masked(pl.run_scoped(multiply, plgpu.ACC((_QUERIES, _KEYS), jnp.float32)), turn, is_shared)
        new_peak = jnp.maximum(peak, scores.max(axis=1) * scale)
        shares, decay = jnp.exp2(scores * scale - spread(new_peak, 0, scores)), jnp.exp2(peak - new_peak)
        # Each thread sums its own shares, and they exchange the sums once, at the end.
        totals = sum((shares[:, at : at + STRIP] for at in range(0, _KEYS, STRIP)), totals * spread(decay, 0, totals))
        narrow = shares.astype(values.dtype)

        def added(part: int) -> jax.Array:
            add = pl.run_state(lambda product: plgpu.wgmma(product, narrow, value_slots.tiled.at[slot, part]))
            return add(plgpu.ACC.init(mixed[part] * spread(decay, 0, mixed[part])))

        mixed = list(map(added, parts))
        plgpu.barrier_arrive(is_free.at[slot])
        pl.when(in_tile <= _QUERIES)(lambda: plgpu.barrier_arrive(is_free.at[slot]))  # for the group with no queries
        return new_peak, totals, mixed

    def clear() -> None:
        """A short row has no room to step back."""

        @pl.loop(high - low, _KEYS)
        def _(row: jax.Array) -> None:
            zeros = plgpu.layout_cast(jnp.zeros(WIDTH, values.dtype), COLUMNS)
            for part in parts:
                write(value_slots.plain.at[0, part, row], zeros, COLUMNS)

        plgpu.commit_smem()

    def store(part: int, result: jax.Array) -> None:
        @pl.when(count >= _QUERIES)
        def _copy_all() -> None:
            own.tiled.at[part][...] = result
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(own.copied.at[part], out.at[pl.ds(first, _QUERIES), head[part]])

        @pl.when(count < _QUERIES)
        def _copy_rows() -> None:
            write(own.plain.at[part], result)
            plgpu.commit_smem()

            @pl.loop(0, count)
            def _(row: jax.Array) -> None:
                plgpu.copy_smem_to_gmem(own.plain.at[part, pl.ds(row, 1)], out.at[pl.ds(first + row, 1), head[part]])

    @pl.when(count > 0)
    def _attend() -> None:
        for part in parts:
            source = queries.at[pl.ds(first, _QUERIES), head[part]]
            plgpu.copy_gmem_to_smem(source, own.copied.at[part], has_queries.at[group])
        pl.loop(0, jnp.where(group == 0, jnp.minimum(_STAGES, turns), 0))(fetch)
        totals, zeros = (plgpu.layout_cast(jnp.zeros((_QUERIES, size), jnp.float32), MATRIX) for size in (STRIP, WIDTH))
        running = plgpu.layout_cast(jnp.full(_QUERIES, HIDDEN, jnp.float32), ROWS), totals, [zeros] * len(parts)
        unmasked = jax.lax.div(shared - low, stride)
        plgpu.barrier_wait(has_queries.at[group])
        running = jax.lax.fori_loop(0, unmasked, partial(absorb, True), running)
        _, totals, mixed = jax.lax.fori_loop(unmasked, turns, partial(absorb, False), running)
        inverse = spread(1 / (totals.sum(axis=1) + 1e-30), 0, zeros)
        for part in parts:
            store(part, (mixed[part] * inverse).astype(out.dtype))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


@partial(jax.jit, static_argnames="width")
def attend_tiles(
    queries: jax.Array, keys: jax.Array, values: jax.Array, tiles: jax.Array, bounds: jax.Array, pages: Any, width: int
) -> jax.Array:
    """The first three are [frames, heads * width]. `tiles` and `bounds` are those of `KeyRanges`.

    With `pages`, the keys and values are [pages, at most 64 frames, heads * width], and each row has whole pages.
    """
    parts = width // WIDTH
    own, slots = (shared_tiles(shape, values.dtype) for shape in ((2, parts, _QUERIES), (_STAGES, parts, _KEYS)))
    counts = (parts, 2), (2 * parts, _STAGES), (2, _STAGES)
    barriers = [plgpu.Barrier(num_arrivals=arrivals, num_barriers=count) for arrivals, count in counts]
    return plgpu.kernel(
        _attend_ranges,
        out_type=jax.ShapeDtypeStruct(queries.shape, values.dtype),
        scratch_types=[own, slots, slots, *barriers],
        grid=(len(tiles), queries.shape[1] // width),
        grid_names=("tile", "head"),
        num_threads=2,
        thread_name="group",
        compiler_params=replace(SETTINGS, unsafe_no_auto_barriers=True),
    )(queries, keys, values, tiles, bounds, pages)
