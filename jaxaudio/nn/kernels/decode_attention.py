"""Head norms, RoPE, the cache write and attention for one new position, reading only each row's true length."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxaudio.nn.attention import HIDDEN, KeyValues
from jaxaudio.nn.kernels.launch import launch

QUERY_ROWS = 16  # the fewest that the matrix units take; a key/value head's queries are padded to this
_WARPS, _STAGES = 4, 3
_ENOUGH_PROGRAMS = 128  # about one for each multiprocessor
_SHORT_CACHE = 512  # up to here, joining splits takes longer than they save


def _rotated(
    refs: dict[str, Any], first: Any, count: int, rows: int, norm: str, eps: float | None, adjacent: bool
) -> Any:
    """`count` heads from `first` on, normed and turned, as float32 [rows, width]."""
    row, width = pl.program_id(1), refs["packed"].shape[2]
    heads = first + jnp.minimum(jnp.arange(rows), count - 1)[:, None]
    channel = jnp.arange(width)[None]
    partner = channel ^ (1 if adjacent else width // 2)
    pair = channel >> 1 if adjacent else channel & (width // 2 - 1)
    x, other = (refs["packed"][row, heads, index].astype(jnp.float32) for index in (channel, partner))
    if eps is not None:
        inverse = jax.lax.rsqrt((x * x).sum(axis=1)[:, None] / width + eps)
        x, other = x * inverse * refs[norm][channel], other * inverse * refs[norm][partner]
    sin = refs["sin"][row, pair]
    return x * refs["cos"][row, pair] + other * jnp.where(channel < partner, -sin, sin)


def _kernel(
    keys: Any, values: Any, refs: dict[str, Any], new_keys: Any, new_values: Any, out: Any, totals: Any, *,
    heads: int, eps: float | None, adjacent: bool, block: int,
) -> None:  # fmt: skip
    """One key/value head of one row, over one split of its positions. The first split also takes the new position."""
    group, row, split = pl.program_id(0), pl.program_id(1), pl.program_id(2)
    _, capacity, width = keys.shape
    groups, splits = (refs["packed"].shape[1] - heads) // 2, out.shape[0]
    shared, entry = heads // groups, row * groups + group
    length = jnp.minimum(refs["lengths"][row], capacity)
    queries = _rotated(refs, group * shared, shared, QUERY_ROWS, "query_gain", eps, adjacent) * width**-0.5
    key = _rotated(refs, heads + group, 1, 1, "key_gain", eps, adjacent).astype(keys.dtype)
    value = refs["packed"][row, pl.ds(heads + groups + group, 1), :].astype(values.dtype)
    queries = queries.astype(keys.dtype)

    span = jax.lax.div(length + splits * block - 1, splits * block) * block
    start = split * span
    end = jnp.minimum(start + span, length)

    def gather(index: Any, running: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        peak, total, mixed = running
        place = pl.ds(start + index * block, block)
        real = start + index * block + jnp.arange(block) < end
        own_keys = triton.load(keys.at[entry, place, :], mask=real[:, None], other=0)
        own_values = triton.load(values.at[entry, place, :], mask=real[:, None], other=0)
        scores = jax.lax.dot_general(queries, own_keys, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
        scores = jnp.where(real[None], scores, HIDDEN)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        shares, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        gathered = jnp.dot(shares.astype(values.dtype), own_values, preferred_element_type=jnp.float32)
        return new_peak, total * decay + shares.sum(axis=1), mixed * decay[:, None] + gathered

    own_score = (queries.astype(jnp.float32) * key.astype(jnp.float32)).sum(axis=1)
    own_share = jnp.full(QUERY_ROWS, (split == 0).astype(jnp.float32))
    running = own_score, own_share, own_share[:, None] * value.astype(jnp.float32)
    peak, total, mixed = jax.lax.fori_loop(0, jax.lax.div(end - start + block - 1, block), gather, running)

    @pl.when((split == 0) & (length < capacity))
    def _write() -> None:
        new_keys[entry, pl.ds(length, 1), :] = key
        new_values[entry, pl.ds(length, 1), :] = value

    total = jnp.maximum(total, 1e-30)
    own, real = pl.ds(group * shared, QUERY_ROWS), jnp.arange(QUERY_ROWS) < shared
    triton.store(out.at[split, row, own, :], (mixed / total[:, None]).astype(out.dtype), mask=real[:, None])
    triton.store(totals.at[split, row, own], peak + jnp.log(total), mask=real)


def _join(parts: Any, totals: Any, out: Any) -> None:
    head, row = pl.program_id(0), pl.program_id(1)
    own = totals[:, row, head]
    shares = jnp.exp(own - own.max())
    out[row, head, :] = ((parts[:, row, head, :] * shares[:, None]).sum(axis=0) / shares.sum()).astype(out.dtype)


@partial(jax.jit, static_argnames=("heads", "eps", "adjacent", "interpret"))
def decode_attention(
    cache: KeyValues, arrays: dict[str, jax.Array], heads: int, eps: float | None, adjacent: bool, interpret: bool
) -> tuple[jax.Array, KeyValues]:
    """Returns [rows, heads, width] and the cache with the new position written in place.

    Arrays: `packed` [rows, heads + 2 * kv_heads, width], `lengths` [rows], `cos` and `sin` [rows, width / 2], and with
    an `eps`, `query_gain` and `key_gain` [width].
    """
    entries, capacity, width = cache.keys.shape
    rows, dtype = len(arrays["lengths"]), cache.keys.dtype
    # A long cache with few rows is split, to keep every multiprocessor reading.
    splits = (
        1 if capacity <= _SHORT_CACHE else pl.next_power_of_2(max(1, min(_ENOUGH_PROGRAMS // entries, capacity // 128)))
    )
    block = 128 if splits == 1 and entries <= _ENOUGH_PROGRAMS and width <= 64 else 64
    outputs = [
        *(jax.ShapeDtypeStruct(half.shape, dtype) for half in cache),
        jax.ShapeDtypeStruct((splits, rows, heads, width), dtype if splits == 1 else jnp.float32),
        jax.ShapeDtypeStruct((splits, rows, heads), jnp.float32),
    ]
    kernel = partial(_kernel, heads=heads, eps=eps, adjacent=adjacent, block=block)
    grid = (entries // rows, rows, splits)
    run = launch(
        kernel,
        "decode_attention",
        grid,
        outputs,
        _WARPS,
        _STAGES,
        interpret=interpret,
        input_output_aliases={0: 0, 1: 1},
    )
    keys, values, parts, totals = run(*cache, arrays)
    if splits == 1:
        return parts[0], KeyValues(keys, values)
    joined = jax.ShapeDtypeStruct((rows, heads, width), dtype)
    join = launch(_join, "join_splits", (heads, rows), joined, 1, interpret=interpret)
    return join(parts, totals), KeyValues(keys, values)
