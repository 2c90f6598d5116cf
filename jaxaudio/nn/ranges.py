"""Attention in which each query sees one range of the keys. That serves lengths, chunks, windows and cached keys.

Rows lie end to end: queries are [queries, heads, width], keys and values [keys, heads, width], and results
[queries, heads * width]. Keys outside a range are left out, and not merely given a low score, so neither the size of
the logits nor another row's NaN can change a result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxaudio.nn.storage import HIDDEN, einsum
from jaxaudio.nn.target import target

_TILE = 128  # queries that go through the keys together
KEY_BLOCK = 128
_SPLASH_BLOCK = 256
_MOST_QUERIES = 800  # of an even row, whose scores the CPU holds at a time
# Rows that are all the same size, which cuDNN needs. In "whole" rows, every query sees its row's first keys alike.
Even = Literal["whole", "masked"] | None


class KeyRanges(NamedTuple):
    """Query i sees the keys from `starts[i]` up to `ends[i]`. The queries of each row are cut into tiles."""

    starts: jax.Array
    ends: jax.Array
    rows: int
    even: Even
    places: jax.Array  # [queries]: where each lies among the tiles
    # [tiles, 5]: its first query and their count; then the first key that any sees, the end of those from there on
    # that all see, and the end of those that any sees.
    tiles: jax.Array
    bounds: jax.Array  # [tiles, 2, size]: its queries' starts and ends

    @classmethod
    def of(cls, starts: jax.Array, ends: jax.Array, rows: int, even: Even = None) -> "KeyRanges":
        """A row begins where a range begins past the one before it. There are `rows`, or if not `even`, at most that.

        Padding may be one more row, of empty ranges that begin past the last real key. Its results are zeros.
        """
        total, size = len(starts), _TILE
        query, count = jnp.arange(total), min(total, (total - rows) // size + rows)
        begins_row = (starts >= jnp.roll(ends, 1)) & (starts != jnp.roll(starts, 1))
        within_tile = (query - jax.lax.cummax(jnp.where(begins_row, query, 0))) % size
        tile = jnp.cumsum(within_tile == 0) - 1
        firsts = jnp.full(count, total).at[jnp.where(within_tile == 0, tile, count)].set(query, mode="drop")
        counts = jnp.diff(firsts, append=total)
        members = firsts[:, None] + jnp.minimum(jnp.arange(size), counts[:, None] - 1)
        own_starts, own_ends = starts[members], ends[members]
        lows = own_starts.min(1)
        highs = jnp.where(counts > 0, own_ends.max(1), lows)
        shared = jnp.where(own_starts.max(1) == lows, jnp.minimum(own_ends.min(1), highs), lows)
        tiles, bounds = jnp.stack([firsts, counts, lows, shared, highs], 1), jnp.stack([own_starts, own_ends], 1)
        return cls(starts, ends, rows, even, tile * size + within_tile, tiles, bounds)

    def without_padding(self) -> "KeyRanges":
        """The tiles that see no key are left out, so their results may be anything."""
        _, counts, lows, _, highs = self.tiles.T
        return self._replace(tiles=self.tiles.at[:, 1].set(jnp.where(highs > lows, counts, 0)))


def fits_flash(dtype: Any, width: int) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16) and width % 8 == 0 and width <= 128


def has_flash(dtype: Any, width: int) -> bool:
    """Whether cuDNN's fused attention, which never holds the scores, can serve the program being traced."""
    program = target()
    fits = program.flash_attention and fits_flash(dtype, width)
    program.has_flash_attention |= fits
    program.has_large_products |= fits
    return fits


def has_kernel(dtype: Any, width: int) -> bool:
    """Whether our own can."""
    return target().matrix_kernels and fits_flash(dtype, width) and width in (64, 128)


def from_pages(pool: jax.Array, pages: jax.Array) -> jax.Array:
    """Those `pages` of `pool` [pages, frames, ...], end to end. One past its end gives zeros."""
    return pool.at[pages].get(mode="fill", fill_value=0).reshape(-1, *pool.shape[2:])


def attend_ranges(
    queries: jax.Array, keys: jax.Array, values: jax.Array, ranges: KeyRanges, pages: jax.Array | None = None
) -> jax.Array:
    """The result has the type of the values. Softmax is float32.

    With `pages`, the keys and values are pools for `from_pages`, and every range starts and ends with a page.
    """
    if pages is not None and not (has_kernel(values.dtype, queries.shape[2]) and keys.shape[1] <= 64):
        keys, values, pages = from_pages(keys, pages), from_pages(values, pages), None
    form: Callable[..., jax.Array] = _in_splash if target().platform == "tpu" else _in_plain_xla
    if has_kernel(values.dtype, queries.shape[2]):
        form = partial(_in_kernel, pages)
    elif ranges.even and has_flash(values.dtype, queries.shape[2]):
        form = _in_cudnn
    elif ranges.even and target().platform == "cpu":
        form = _row_by_row
    return form(queries.astype(values.dtype), keys.astype(values.dtype), values, ranges).reshape(len(queries), -1)


def _in_kernel(pages: Any, queries: jax.Array, keys: jax.Array, values: jax.Array, ranges: KeyRanges) -> jax.Array:
    from jaxaudio.nn.hopper.ranges import attend_tiles

    target().has_large_products = True
    flat = (x.reshape(*x.shape[:-2], -1) for x in (queries, keys, values))
    return attend_tiles(*flat, ranges.tiles, ranges.bounds, pages, queries.shape[2])


def _by_row(x: jax.Array, rows: int) -> jax.Array:
    return x.reshape(rows, -1, *x.shape[1:])


def _within_rows(ranges: KeyRanges, keys: int) -> list[jax.Array]:
    """Of even rows: the starts and the ends [rows, queries], counted from each row's first key."""
    origins = keys // ranges.rows * jnp.arange(ranges.rows)[:, None]
    return [_by_row(bound, ranges.rows) - origins for bound in (ranges.starts, ranges.ends)]


def _in_cudnn(queries: jax.Array, keys: jax.Array, values: jax.Array, ranges: KeyRanges) -> jax.Array:
    """JAX would turn a mask into a finite constant, which large logits pass. So it is given lengths, or infinity."""
    starts, ends = _within_rows(ranges, len(keys))
    queries, keys, values = (_by_row(x, ranges.rows) for x in (queries, keys, values))
    if ranges.even == "whole":
        return jax.nn.dot_product_attention(
            queries, keys, values, key_value_seq_lengths=ends[:, 0], implementation="cudnn"
        )
    keys, values = (jnp.pad(x, ((0, 0), (0, -x.shape[1] % 8), (0, 0), (0, 0))) for x in (keys, values))
    place = jnp.arange(keys.shape[1])
    bias = jnp.where((place >= starts[..., None]) & (place < ends[..., None]), 0, -jnp.inf).astype(values.dtype)
    return jax.nn.dot_product_attention(queries, keys, values, bias[:, None], implementation="cudnn")


def _row_by_row(queries: jax.Array, keys: jax.Array, values: jax.Array, ranges: KeyRanges) -> jax.Array:
    """One softmax over a whole row of one head, which on the CPU is a third faster than a running one."""
    rows, (_, heads, width) = ranges.rows, queries.shape

    def one_head(head: tuple[jax.Array, ...]) -> jax.Array:
        queries, keys, values, *bounds = head
        place = jnp.arange(len(keys))

        def one_query(query: tuple[jax.Array, ...]) -> jax.Array:
            scores = jnp.where((place >= query[1]) & (place < query[2]), einsum("d,kd->k", query[0], keys), -jnp.inf)
            shares = jnp.exp(scores - scores.max())
            return einsum("k,kd->d", shares, values) / shares.sum()

        return jax.lax.map(one_query, (queries, *bounds), batch_size=min(len(queries), _MOST_QUERIES))

    split = (
        _by_row(x, rows).swapaxes(1, 2).reshape(rows * heads, -1, width) for x in (queries * width**-0.5, keys, values)
    )
    bounds = (jnp.repeat(bound, heads, axis=0) for bound in _within_rows(ranges, len(keys)))
    return jax.lax.map(one_head, (*split, *bounds)).reshape(rows, heads, -1, width).swapaxes(1, 2)


def _heads_first(x: jax.Array, more: int) -> jax.Array:
    return jnp.pad(x, ((0, more), (0, 0), (0, 0))).swapaxes(0, 1)


def _tile_of_one_head(queries: jax.Array, keys: jax.Array, values: jax.Array, tile: tuple[jax.Array, ...]) -> jax.Array:
    """A running softmax over blocks of keys."""
    (first, _, low, _, high), (starts, ends) = tile[0], tile[1][..., None]
    own = jax.lax.dynamic_slice_in_dim(queries, first, len(starts))

    def absorb(turn: jax.Array, running: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (peak, total, mixed), start = running, low + turn * KEY_BLOCK
        key, value = (jax.lax.dynamic_slice_in_dim(x, start, KEY_BLOCK) for x in (keys, values))
        place = start + jnp.arange(KEY_BLOCK)
        scores = jnp.where((place >= starts) & (place < ends), einsum("qd,kd->qk", own, key), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        shares, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        added = einsum("qk,kd->qd", shares.astype(value.dtype), jnp.where(place[:, None] < high, value, 0))
        return new_peak, total * decay + shares.sum(-1, keepdims=True), mixed * decay + added

    zeros = jnp.zeros(starts.shape, jnp.float32)
    empty = zeros + HIDDEN, zeros, jnp.zeros(own.shape, jnp.float32)
    _, total, mixed = jax.lax.fori_loop(0, -((low - high) // KEY_BLOCK), absorb, empty)
    return (mixed / jnp.where(total == 0, 1, total)).astype(values.dtype)


def _in_plain_xla(queries: jax.Array, keys: jax.Array, values: jax.Array, ranges: KeyRanges) -> jax.Array:
    """The CPU takes one tile of one head at a time, whose scores stay in its cache. An accelerator takes them all."""
    size, width = ranges.bounds.shape[2], queries.shape[2]

    def mapped(function: Callable[[Any], jax.Array], arrays: tuple[jax.Array, ...]) -> jax.Array:
        return jax.lax.map(function, arrays) if target().platform == "cpu" else jax.vmap(function)(arrays)

    def one_head(head: tuple[jax.Array, ...]) -> jax.Array:
        one_tile = partial(_tile_of_one_head, head[0], head[1], head[2])
        return mapped(one_tile, (ranges.tiles, ranges.bounds)).reshape(-1, width)

    heads = _heads_first(queries * width**-0.5, size), _heads_first(keys, KEY_BLOCK), _heads_first(values, KEY_BLOCK)
    return mapped(one_head, heads).swapaxes(0, 1)[ranges.places]


def _in_splash(queries: jax.Array, keys: jax.Array, values: jax.Array, ranges: KeyRanges) -> jax.Array:
    """JAX's TPU kernel, which skips the blocks that a mask hides. Off a TPU it is interpreted."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    size, _, width = queries.shape
    # Its blocks span rows, and zero times NaN is NaN. So a bad value is moved to its key, which a mask can hide.
    is_sound = jnp.isfinite(values).all(-1, keepdims=True)
    given = queries * width**-0.5, jnp.where(is_sound, keys, jnp.nan), jnp.where(is_sound, values, 0)
    queries, keys, values = (_heads_first(x, -len(x) % _SPLASH_BLOCK) for x in given)
    starts, ends = (jnp.pad(bound, (0, -size % _SPLASH_BLOCK))[:, None] for bound in (ranges.starts, ranges.ends))
    place = jnp.arange(keys.shape[1])
    blocks = splash.BlockSizes(block_q=_SPLASH_BLOCK, block_kv=_SPLASH_BLOCK)

    def kernel(interpret: bool) -> Any:
        def run(mask: jax.Array, *arrays: jax.Array) -> jax.Array:
            attend = splash.make_splash_mha_single_device(mask, block_sizes=blocks, interpret=interpret)
            # JAX turns this flag into a tracer, and then branches on it.
            attend.fwd_mask_info = attend.fwd_mask_info._replace(is_dynamic_mask=True)
            with jax.default_matmul_precision("highest" if values.dtype == jnp.float32 else "default"):
                return attend(*arrays)

        return run

    mask = ((place >= starts) & (place < ends))[None]
    mixed = jax.lax.platform_dependent(mask, queries, keys, values, tpu=kernel(False), default=kernel(True))
    return jnp.where(ends > starts, mixed, 0).swapaxes(0, 1)[:size]
