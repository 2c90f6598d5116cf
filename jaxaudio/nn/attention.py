"""Attention with grouped key/value heads: over a growing cache, a sliding window, or a whole padded sequence.

Queries are [batch, time, heads, width], new keys and values [batch, time, kv_heads, width], and results
[batch, time, heads * width]. Softmax is float32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaudio.nn.conv import carried, joined_in_time
from jaxaudio.nn.ranges import KeyRanges, attend_ranges, has_flash, has_kernel
from jaxaudio.nn.storage import HIDDEN, einsum

# Up to here, the decode kernels do not split a head's positions between blocks. Joining costs more than it saves for
# rows of up to 512, and few rows of Pocket TTS, whose one capacity on Hopper this is, grow longer.
SHORT_CACHE = 704
_DROPPING: Any = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}


class KeyValues(NamedTuple):
    """One layer's keys and values, each [batch * kv_heads, positions, width].

    Three axes, because XLA's CPU backend copies a four-axis cache on every step at batch 1. A flat cache is
    [batch, positions, kv_heads * width]: a TPU's tiles are 128 wide, and a head may be 64.
    """

    keys: jax.Array
    values: jax.Array

    @classmethod
    def zeros(cls, batch: int, kv_heads: int, positions: int, width: int, dtype: Any) -> "KeyValues":
        shape = (batch * kv_heads, positions, width)
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


def heads_first(x: jax.Array) -> jax.Array:
    """[batch, time, heads, width] to [batch * heads, time, width]."""
    batch, time, heads, width = x.shape
    return x.swapaxes(1, 2).reshape(batch * heads, time, width)


def attend(queries: jax.Array, memory: KeyValues, visible: jax.Array) -> jax.Array:
    """Plain attention. `visible` is boolean [batch, time or 1, positions]."""
    batch, time, heads, width = queries.shape
    groups, positions, _ = memory.keys.shape
    dtype = memory.keys.dtype
    grouped = heads_first(queries * width**-0.5).reshape(groups, -1, width).astype(dtype)
    scores = einsum("gqd,gkd->gqk", grouped, memory.keys).reshape(batch, heads, time, positions)
    shares = jax.nn.softmax(jnp.where(visible[:, None], scores, HIDDEN), axis=-1)
    mixed = einsum("gqk,gkd->gqd", shares.reshape(groups, -1, positions).astype(dtype), memory.values, dtype)
    return mixed.reshape(batch, heads, time, width).swapaxes(1, 2).reshape(batch, time, heads * width)


def attend_cached(
    queries: jax.Array, keys: jax.Array, values: jax.Array, cache: KeyValues, positions: jax.Array
) -> tuple[jax.Array, KeyValues]:
    """Write at consecutive `positions` [batch, time] and attend causally. Writes outside the cache are dropped."""
    groups, capacity, width = cache.keys.shape
    if width != keys.shape[3]:
        return _attend_flat(queries, keys, values, cache, positions)
    place = jnp.arange(groups)[:, None], jnp.repeat(positions, keys.shape[2], axis=0)

    def written(old: jax.Array, new: jax.Array) -> jax.Array:
        return old.at[place].set(heads_first(new).astype(old.dtype), **_DROPPING)

    cache = KeyValues(written(cache.keys, keys), written(cache.values, values))
    if has_kernel(cache.keys.dtype, width):
        return _attend_up_to(queries, cache, positions), cache
    return attend(queries, cache, jnp.arange(capacity) <= positions[..., None]), cache


def _attend_up_to(queries: jax.Array, cache: KeyValues, positions: jax.Array) -> jax.Array:
    """Each key head of the cache counts as a row with one head. So it is read in place, and only where it is filled."""
    (batch, time, heads, width), (groups, capacity, _) = queries.shape, cache.keys.shape
    starts = jnp.repeat(capacity * jnp.arange(groups), batch * heads // groups * time)
    seen = jnp.repeat(jnp.minimum(positions + 1, capacity), heads, axis=0).ravel()
    queries, keys, values = (x.reshape(-1, 1, width) for x in (heads_first(queries), *cache))
    mixed = attend_ranges(queries, keys, values, KeyRanges.of(starts, starts + seen, groups))
    return mixed.reshape(batch, heads, time, width).swapaxes(1, 2).reshape(batch, time, -1)


def _attend_flat(
    queries: jax.Array, keys: jax.Array, values: jax.Array, cache: KeyValues, positions: jax.Array
) -> tuple[jax.Array, KeyValues]:
    """Splitting the cache into heads would copy it. So each query spans all heads, with zeros outside its own."""
    (batch, time, heads, width), kv_heads, dtype = queries.shape, keys.shape[2], cache.keys.dtype
    place = jnp.arange(batch)[:, None], positions

    def written(old: jax.Array, new: jax.Array) -> jax.Array:
        return old.at[place].set(new.reshape(batch, time, -1).astype(dtype), **_DROPPING)

    cache = KeyValues(written(cache.keys, keys), written(cache.values, values))
    is_own = jnp.arange(heads)[:, None] // (heads // kv_heads) == jnp.arange(kv_heads * width) // width
    spanning = jnp.where(is_own, jnp.tile(queries * width**-0.5, kv_heads), 0).astype(dtype)
    scores = einsum("bthc,bkc->bthk", spanning, cache.keys)
    visible = jnp.arange(cache.keys.shape[1]) <= positions[..., None, None]
    shares = jax.nn.softmax(jnp.where(visible, scores, HIDDEN), axis=-1)
    mixed = jnp.where(is_own, einsum("bthk,bkc->bthc", shares.astype(dtype), cache.values, dtype), 0)
    return mixed.reshape(batch, time, heads, kv_heads, width).sum(axis=3).reshape(batch, time, -1), cache


def _attend_behind(queries: jax.Array, memory: Sequence[jax.Array], behind: jax.Array) -> jax.Array:
    """The queries are the last of `memory`'s positions. Each sees itself and `behind` [batch, time] before it."""
    (batch, time, heads, width), size = queries.shape, memory[0].shape[1]
    ends = size * jnp.arange(1, batch + 1)[:, None] + jnp.arange(1 - time, 1)
    ranges = KeyRanges.of((ends - 1 - behind).ravel(), ends.ravel(), batch, "masked")
    keys, values = (half.reshape(-1, heads, width) for half in memory)
    return attend_ranges(queries.reshape(-1, heads, width), keys, values, ranges).reshape(batch, time, -1)


def attend_window(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    past: KeyValues,
    positions: jax.Array,
    follows: jax.Array | None = None,
) -> tuple[jax.Array, KeyValues]:
    """Each position sees itself and as many before it as `past` holds. Returns the `past` of the next call.

    Flash attention needs a flat `past`. `follows` is as in `Stream`.
    """
    (batch, time, _, width), reach, dtype = queries.shape, past.keys.shape[1], past.keys.dtype
    is_flat = past.keys.shape[0] == batch
    new = ((x.reshape(batch, time, -1) if is_flat else heads_first(x)).astype(dtype) for x in (keys, values))
    memory = KeyValues(*(joined_in_time(carried(old, x, follows), x) for old, x in zip(past, new, strict=True)))
    behind = jnp.broadcast_to(jnp.minimum(positions, reach), (batch, time))
    if is_flat and (has_kernel(dtype, width) or (time % 8 == 0 and has_flash(dtype, width))):
        mixed = _attend_behind(queries, memory, behind)
    else:
        age = jnp.arange(time)[:, None] + reach - jnp.arange(reach + time)
        by_head = (heads_first(half.reshape(batch, reach + time, -1, width)) if is_flat else half for half in memory)
        mixed = attend(queries, KeyValues(*by_head), (age >= 0) & (age <= behind[..., None]))
    return mixed, KeyValues(memory.keys[:, time:], memory.values[:, time:])


def attend_after(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    before: KeyValues | None,
    positions: jax.Array,
    *,
    visible: jax.Array,
) -> tuple[jax.Array, KeyValues]:
    """Attend to `before` and then the new keys, which it returns."""
    new = KeyValues(heads_first(keys), heads_first(values))
    memory = new if before is None else KeyValues(*(jnp.concatenate(pair, 1) for pair in zip(before, new, strict=True)))
    return attend(queries, memory, visible), new


def causal(real: jax.Array) -> jax.Array:
    """Which keys each position sees, [batch, time, time], given which positions are `real` [batch, time]."""
    return jnp.tri(real.shape[1], dtype=bool) & real[:, None]


def within(lengths: jax.Array, size: int) -> jax.Array:
    """Which of `size` positions are real, [batch, size], given `lengths` [batch]."""
    return jnp.arange(size) < lengths[:, None]


def attend_whole(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    key_counts: jax.Array,
    flash: bool = True,
    tile_rows: int | None = None,
) -> jax.Array:
    """Every query sees the first `key_counts` [batch] keys.

    Without flash attention, queries go `tile_rows` at a time, so that only that many rows of scores are held.
    """
    batch, time, heads, width = queries.shape
    dtype = values.dtype
    if flash and has_flash(dtype, width):
        mixed = jax.nn.dot_product_attention(
            queries.astype(dtype),
            keys.astype(dtype),
            values,
            query_seq_lengths=jnp.full(batch, time, jnp.int32),
            key_value_seq_lengths=jnp.maximum(key_counts, 1).astype(jnp.int32),
            implementation="cudnn",
        )
        return mixed.reshape(batch, time, heads * width)
    memory = KeyValues(heads_first(keys.astype(dtype)), heads_first(values))
    visible = jnp.arange(keys.shape[1]) < key_counts[:, None, None]
    if tile_rows is None or tile_rows >= time:
        return attend(queries, memory, visible)
    padded = jnp.pad(queries, ((0, 0), (0, -time % tile_rows), (0, 0), (0, 0)))
    tiles = padded.reshape(batch, -1, tile_rows, heads, width).swapaxes(0, 1)
    mixed = jax.lax.map(lambda tile: attend(tile, memory, visible), tiles)
    return mixed.swapaxes(0, 1).reshape(batch, -1, heads * width)[:, :time]
