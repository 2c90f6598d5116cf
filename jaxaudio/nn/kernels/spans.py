"""A decode step's attention over long caches on Hopper, for Qwen3's heads of 128.

Each row's positions are cut into spans of one length, which are dealt out to the blocks in turn. So rows of any lengths
load the card evenly, and no row's result depends on the others'. Only a tile's first few rows hold queries.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaudio.nn.attention import SHORT_CACHE, KeyValues
from jaxaudio.nn.hopper.matrix import COLUMNS, MATRIX, ROWS, SETTINGS, WIDTH, read, spread, write_first_rows
from jaxaudio.nn.hopper.pipeline import HEAD, HEIGHT, tiles
from jaxaudio.nn.hopper.softmax import Softmax, hidden_from, scores_of
from jaxaudio.nn.sizes import Heads
from jaxaudio.nn.target import target

SPAN, _TURN = 256, 64  # positions in a span, and in a turn
_STAGES, _BLOCKS_EACH = 2, 3  # turns in flight, and the blocks that fit a multiprocessor
JOINED = 16  # spans that `Attend` reads at once


class Spans(NamedTuple):
    places: jax.Array  # [room, 3]: each one's row, its number in the row, and its positions. The last has none.
    used: jax.Array  # [1]: how many there are

    @classmethod
    def of(cls, lengths: jax.Array, capacity: int) -> "Spans":
        lengths = jnp.clip(lengths, 0, capacity)
        counts, index = -(-lengths // SPAN), jnp.arange(len(lengths) * pl.cdiv(capacity, SPAN) + 1)
        ends = (counts * jnp.tri(len(lengths), dtype=jnp.int32)).sum(1)
        is_past = index[:, None] >= ends
        row, number = is_past.sum(1), index - (is_past * counts).sum(1)
        positions = lengths.at[row].get(mode="fill", fill_value=0) - number * SPAN
        return cls(jnp.stack([row, number, jnp.clip(positions, 0, SPAN)], 1), ends[-1:])


def can_attend(heads: Heads, blocks: Sequence[Any], cache: KeyValues) -> bool:
    is_qwen3 = heads.width == HEAD and not heads.rope_adjacent and all(block.query_norm for block in blocks)
    capacity = cache.keys.shape[1]
    return target().matrix_kernels and is_qwen3 and capacity > SHORT_CACHE and capacity % _TURN == 0


def _queries(inputs: Any, eps: float, row: Any, first: Any, count: int) -> jax.Array:
    """A tile that begins with `count` heads of `packed` from `first`, normed and turned."""

    def halves(ref: Any, start: Any = 0) -> list[jax.Array]:
        return [read(ref.at[pl.ds(start + at, WIDTH)], COLUMNS).astype(jnp.float32) for at in (0, WIDTH)]

    gain, cos, sin = halves(inputs["query_gain"]), halves(inputs["cos"].at[row])[0], halves(inputs["sin"].at[row])[1]
    rows = plgpu.broadcasted_iota(jnp.int32, (HEIGHT, WIDTH), 0, layout=MATRIX)
    tile = [plgpu.layout_cast(jnp.zeros(rows.shape, jnp.float32), MATRIX)] * 2
    for index in range(count):
        a, b = halves(inputs["packed"], (first + index) * HEAD)
        inverse = jax.lax.rsqrt((a * a + b * b).sum() * (1 / HEAD) + eps)
        a, b = a * inverse * gain[0], b * inverse * gain[1]
        turned = a * cos - b * sin, b * cos + a * sin
        tile = [jnp.where(rows == index, spread(new, 1, rows), old) for new, old in zip(turned, tile, strict=True)]
    return jnp.concatenate(tile, 1)


def _attend_spans(
    eps: float, blocks: int, inputs: Any, cache: Any, spans: Any, mixed: Any, scores: Any, *scratch: Any
) -> None:
    slots, has_arrived = scratch[:2], scratch[2]
    groups, block, turns = cache.keys.shape[0] // inputs["cos"].shape[0], jax.lax.axis_index("block"), SPAN // _TURN
    heads, dtype = mixed.shape[0] // inputs["cos"].shape[0], cache.keys.dtype

    def place_of(index: Any) -> tuple[Any, ...]:
        """Of this block's span `index`: the key head, and then as in `Spans.places`."""
        work = block + index * blocks
        span = jnp.minimum(jax.lax.div(work, groups), spans.places.shape[0] - 1)
        return jax.lax.rem(work, groups), *(spans.places[span, column] for column in range(3))

    def fetch(turn: jax.Array) -> None:
        (group, row, number, positions), start = place_of(jax.lax.div(turn, turns)), jax.lax.rem(turn, turns) * _TURN

        @pl.when(start < positions)
        def _copy() -> None:
            slot, place = jax.lax.rem(turn, _STAGES), (row * groups + group, pl.ds(number * SPAN + start, _TURN))
            for source, own in zip(cache, slots, strict=True):
                plgpu.copy_gmem_to_smem(source.at[place], own.at[slot], has_arrived.at[slot])

    def attend(index: jax.Array) -> None:
        (group, row, number, positions), shared = place_of(index), heads // groups
        queries = _queries(inputs, eps, row, row * (heads + 2 * groups) + group * shared, shared).astype(dtype)

        def absorb(step: jax.Array, softmax: Softmax) -> Softmax:
            plgpu.barrier_wait(has_arrived.at[slot := jax.lax.rem(index * turns + step, _STAGES)])
            visible = hidden_from(positions - step * _TURN, scores_of(queries, slots[0].at[slot]))
            softmax, shares = softmax.with_scores(visible, dtype)
            softmax = softmax.with_values(shares, slots[1].at[slot])
            fetch(index * turns + step + _STAGES)
            return softmax

        used = jax.lax.div(positions + (_TURN - 1), _TURN)
        softmax = jax.lax.fori_loop(0, used, absorb, Softmax.empty())
        pl.loop(used, turns)(lambda step: fetch(index * turns + step + _STAGES))
        own = pl.ds(row * heads + group * shared, shared), number
        write_first_rows(mixed.at[own], softmax.result())
        write_first_rows(scores.at[own], softmax.peak * math.log(2) + jnp.log(softmax.total), ROWS)

    pl.loop(0, _STAGES)(fetch)
    pl.loop(0, jax.lax.div(spans.used[0] * groups - block + (blocks - 1), blocks))(attend)


def attend_spans(inputs: dict[str, jax.Array], cache: KeyValues, spans: Spans, heads: int, eps: float) -> Any:
    """From `Attend`'s inputs: each span's result [rows * heads, room, 128], and the log of its softmax's sum.

    Those past a row's last span are not written. The cache must be finite up to the end of a row's last turn.
    """
    shape = len(inputs["cos"]) * heads, pl.cdiv(cache.keys.shape[1], SPAN * JOINED) * JOINED
    slots, blocks = (_STAGES, _TURN, HEAD), _BLOCKS_EACH * target().likely_multiprocessors

    def attention_spans(*refs: Any) -> None:
        _attend_spans(eps, blocks, *refs)

    mixed, scores = plgpu.kernel(
        attention_spans,
        out_type=[jax.ShapeDtypeStruct((*shape, HEAD), jnp.float32), jax.ShapeDtypeStruct(shape, jnp.float32)],
        scratch_types=[*[tiles(slots, cache.keys.dtype)] * 2, plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES)],
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=SETTINGS,
    )({name: inputs[name] for name in ("packed", "cos", "sin", "query_gain")}, cache, spans)
    return {"span_mixed": mixed, "span_scores": scores}
