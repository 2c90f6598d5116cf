"""A batch's decode step, with attention on the kernels. The products are XLA's, unless Hopper's thin ones serve."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxaudio.nn.attention import SHORT_CACHE, KeyValues
from jaxaudio.nn.block import Heads
from jaxaudio.nn.kernels import spans, thin
from jaxaudio.nn.kernels.attention import Attend, Join, tile_for
from jaxaudio.nn.kernels.launch import launch
from jaxaudio.nn.ranges import has_kernel
from jaxaudio.nn.rope import Rotation
from jaxaudio.nn.target import target

_MOST_SPLITS = 32
_MANY_BLOCKS = 256  # two on each multiprocessor


def _plan(heads: Heads, block: Any, rows: int, capacity: int, has_shared: bool) -> Attend:
    """With few rows the positions are split, to keep every multiprocessor reading."""
    count, shared, entries = tile_for(heads.width).rows, heads.queries // heads.key_values, rows * heads.key_values
    together = shared if shared <= 2 or entries >= _MANY_BLOCKS else 1
    blocks = rows * heads.queries // together
    room = 0 if capacity <= SHORT_CACHE else 4 * _MANY_BLOCKS
    splits = max(1, min(_MOST_SPLITS, room // blocks) // count * count)
    # More tiles at once hide more of the memory's delay, and leave registers for fewer blocks. Measured on an H200.
    most_tiles = 4 if blocks * splits > _MANY_BLOCKS or together > 2 else 8
    most_tiles = 2 if has_shared and blocks >= 8 * _MANY_BLOCKS else most_tiles  # the card's caches answer sooner
    tiles = min(most_tiles, -(-capacity // (splits * count)))
    eps = None if block.query_norm is None else block.query_norm.eps
    return Attend(heads.queries, eps, heads.rope_adjacent, together, splits, tiles)


def can_step(heads: Heads, cache: KeyValues) -> bool:
    """Where many queries share each of many key heads, the matrix units of flash attention are faster."""
    (entries, capacity, _), dtype = cache.keys.shape, cache.keys.dtype
    if heads.queries > 2 * heads.key_values and entries >= _MANY_BLOCKS and has_kernel(dtype, heads.width):
        return False
    is_narrow = dtype in (jnp.bfloat16, jnp.float16)
    return is_narrow and heads.width in (16, 32, 64, 128) and capacity >= tile_for(heads.width).rows


def _for_both(first: jax.Array, second: jax.Array, adjacent: bool) -> jax.Array:
    """[rows, width], from the values for the first and the second channel of each pair."""
    return jnp.stack([first, second], axis=-1 if adjacent else -2).reshape(len(first), -1)


def layer_steps(
    blocks: Sequence[Any],
    x: jax.Array,
    heads: Heads,
    rotation: Rotation,
    caches: Sequence[KeyValues],
    lengths: jax.Array,
    shared: jax.Array | None = None,
) -> Iterator[tuple[jax.Array, KeyValues]]:
    """The result and the cache of each frozen `Block` in turn, from `x` [rows, 1, width]."""
    cos = _for_both(rotation.cos, rotation.cos, heads.rope_adjacent)
    sin = _for_both(-rotation.sin, rotation.sin, heads.rope_adjacent)
    positions: dict[str, Any] = {"lengths": lengths, "cos": cos, "sin": sin}
    positions |= {} if shared is None else {"shared": shared}
    if shared is None and spans.can_attend(heads, blocks, caches[0]):
        positions["spans"] = spans.Spans.of(lengths, caches[0].keys.shape[1])
    layers = thin.layers if thin.can_run(len(x), blocks, caches[0].keys.dtype) else _layers
    return layers(partial(_attend, heads), blocks, x, positions, caches)


def _layers(
    attend: Any, blocks: Sequence[Any], x: jax.Array, positions: Any, caches: Sequence[KeyValues]
) -> Iterator[tuple[jax.Array, KeyValues]]:
    @partial(jax.jit, inline=True)  # layers of one storage type share one trace
    def layer(block: Any, x: jax.Array, positions: Any, cache: KeyValues) -> tuple[jax.Array, KeyValues]:
        mixed, cache = attend(block, block.packed_heads(x), positions, cache)
        x = x + block.out(mixed[:, None])
        return x + block.feed_forward(x), cache

    for block, cache in zip(blocks, caches, strict=True):
        x, cache = layer(block, x, positions, cache)
        yield x, cache


def _attend(
    heads: Heads, block: Any, packed: jax.Array, positions: dict[str, Any], cache: KeyValues
) -> tuple[jax.Array, KeyValues]:
    rows, interpret = len(packed), target().kernels == "interpreted"
    plan = _plan(heads, block, rows, cache.keys.shape[1], "shared" in positions)
    inputs = {"packed": packed.reshape(-1), **positions}
    listed = inputs.pop("spans", None)
    if plan.eps is not None:
        inputs |= {"query_gain": block.query_norm.weight, "key_gain": block.key_norm.weight}
    if listed:
        inputs |= spans.attend_spans(inputs, cache, listed, heads.queries, block.query_norm.eps)
        plan = replace(plan, splits=1, tiles=-(-spans.JOINED // tile_for(heads.width).rows), span=spans.SPAN)
    mixed = (("mixed", jax.ShapeDtypeStruct((rows * heads.queries * heads.width,), cache.keys.dtype)),)
    split = rows * heads.queries, plan.splits
    shapes = {"parts": (*split, heads.width), "peaks": split, "totals": split}
    parts = tuple((name, jax.ShapeDtypeStruct(shape, jnp.float32)) for name, shape in shapes.items())
    made = launch("attention", plan, inputs, cache._asdict(), mixed if plan.splits == 1 else parts, interpret)
    if plan.splits > 1:
        made |= launch("join_splits", Join(), {name: made[name] for name in shapes}, {}, mixed, interpret)
    return made["mixed"].reshape(rows, -1), KeyValues(made["keys"], made["values"])
