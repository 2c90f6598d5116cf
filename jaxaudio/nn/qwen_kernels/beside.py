"""Flash attention on Hopper, for heads of 128, over a KV cache and the queries' own keys. Neither is copied.

Three warpgroups share each block of keys. They take turns at the softmax, so two are always at the matrix units.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaudio.nn.attention import KeyValues
from jaxaudio.nn.hopper.pipeline import HEAD, HEIGHT, SETTINGS, Ring, divide_work, tiles
from jaxaudio.nn.hopper.softmax import Softmax, hidden_from, scores_of

BLOCK = 128  # keys in a turn
_GROUPS, _STAGES = 3, 2
_WAVE = 128  # tiles that run at once


def _place(count: jax.Array, heads: int) -> tuple[jax.Array, jax.Array]:
    """A tile's first query, and how many warpgroups it employs. The tiles of the last wave share what is left."""
    tile, wave = jax.lax.axis_index("tile"), pl.cdiv(_WAVE, heads)
    units = jax.lax.div(count + (BLOCK - 1), BLOCK) * (BLOCK // HEIGHT)
    full = jax.lax.div(units, _GROUPS * wave) * wave
    groups = jnp.where(tile < full, _GROUPS, jax.lax.div(units - _GROUPS * full + (wave - 1), wave))
    first = _GROUPS * full + (tile - full) * groups
    return first * HEIGHT, jnp.minimum(groups, units - first)


def _attend_beside(packed: Any, cache: Any, lengths: Any, out: Any, *scratch: Any) -> None:
    own, key_slots, value_slots, key_ring, value_ring, has_queries, has_turn = scratch
    heads, shared = out.shape[2] // HEAD, cache.keys.shape[0] // out.shape[0]
    row, head = jax.lax.axis_index("row"), jax.lax.axis_index("head")
    key_head, cached, count = jax.lax.div(head, heads // shared), lengths[row, 0], lengths[row, 1]
    first, groups = _place(count, heads)
    # Each source's last block may be short. Those two come first, so that the other turns need no mask.
    whole_cached, whole_own = (jax.lax.div(length - 1, BLOCK) for length in (cached, count))
    turns = jnp.where(groups > 0, 2 + whole_own + whole_cached, 0)

    def copy(turn: jax.Array) -> None:
        is_cached = (turn == 0) | (turn >= 2 + whole_own)
        index = jnp.where(turn < 2, jnp.where(is_cached, whole_cached, whole_own), turn - 2)
        span = pl.ds((index - jnp.where(turn >= 2 + whole_own, whole_own, 0)) * BLOCK, BLOCK)
        halves = zip((key_ring, value_ring), (key_slots, value_slots), cache, (heads, heads + shared), strict=True)
        for ring, slots, old, before in halves:
            slot, barrier = ring.to_fill(turn)
            sources = (
                old.at[row * shared + key_head, span],
                packed.at[row, span, pl.ds((before + key_head) * HEAD, HEAD)],
            )
            for source, is_read in zip(sources, (is_cached, ~is_cached), strict=True):
                pl.when(is_read)(partial(plgpu.copy_gmem_to_smem, source, slots.at[slot], barrier))

    def attend(group: jax.Array) -> None:
        queries, place = own.at[group], (row, pl.ds(first + group * HEIGHT, HEIGHT), pl.ds(head * HEAD, HEAD))
        pass_turn = partial(plgpu.barrier_arrive, has_turn.at[jax.lax.rem(group + 1, groups)])

        def absorb(is_short: bool, turn: Any, softmax: Softmax) -> Softmax:
            scores = scores_of(queries, key_slots.at[key_ring.to_read(turn)])
            key_ring.release(turn)
            plgpu.barrier_wait(has_turn.at[group])
            if is_short:
                real = jnp.where(turn == 0, cached - whole_cached * BLOCK, count - whole_own * BLOCK)
                scores = hidden_from(real, scores)
            softmax, shares = jax.lax.optimization_barrier(softmax.with_scores(scores, out.dtype))
            pass_turn()
            softmax = softmax.with_values(shares, value_slots.at[value_ring.to_read(turn)])
            value_ring.release(turn)
            return softmax

        plgpu.copy_gmem_to_smem(packed.at[place], queries, has_queries.at[group])
        pl.when(group == groups - 1)(pass_turn)
        plgpu.barrier_wait(has_queries.at[group])
        softmax = jax.lax.fori_loop(0, 2, partial(absorb, True), Softmax.empty())
        queries[...] = jax.lax.fori_loop(2, turns, partial(absorb, False), softmax).result().astype(out.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(queries, out.at[place])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def work(group: jax.Array) -> None:
        pl.when(group < groups)(partial(attend, group))

        @pl.loop(0, jnp.where(group < groups, 0, turns))
        def _let_pass(turn: jax.Array) -> None:
            for ring in (key_ring, value_ring):
                ring.to_read(turn)
                ring.release(turn)

    divide_work(_GROUPS, lambda: pl.loop(0, turns)(copy), work)


@jax.jit
def attend_beside(packed: jax.Array, cache: KeyValues, lengths: jax.Array) -> jax.Array:
    """`packed` [batch, time, channels] has the queries, keys and values side by side.

    Every query sees `lengths` [batch, 2] positions, at least one each, of the `cache` and of its own row. Both must be
    finite up to a whole `BLOCK`, and the result is written as far as that.
    """
    (batch, time, width), dtype = packed.shape, packed.dtype
    heads = width // HEAD - 2 * len(cache.keys) // batch
    wave, slots = pl.cdiv(_WAVE, heads), tiles((_STAGES, BLOCK, HEAD), dtype)
    ring, each = Ring.of(_STAGES, 1, _GROUPS), plgpu.Barrier(num_barriers=_GROUPS)
    return plgpu.kernel(
        _attend_beside,
        out_type=jax.ShapeDtypeStruct((batch, time, heads * HEAD), dtype),
        scratch_types=[tiles((_GROUPS, HEIGHT, HEAD), dtype), slots, slots, ring, ring, each, each],
        grid=(batch, pl.cdiv(time, _GROUPS * HEIGHT * wave) * wave, heads),
        grid_names=("row", "tile", "head"),
        num_threads=_GROUPS + 1,
        thread_name="group",
        compiler_params=SETTINGS,
    )(packed, cache, lengths)
