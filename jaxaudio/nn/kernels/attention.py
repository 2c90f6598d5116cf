"""Phases for head norms, RoPE, the cache write and attention at one new position, over each row's true length.

One query is too few for the matrix units, so the products are plain multiplications. A head is held as two halves,
which are RoPE's partners. Each row of a tile keeps a softmax of its own over the positions that pass through it. Those
are joined at the end, and so, in a second phase, are those of blocks that share a head.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxaudio.nn.kernels.launch import Block, Phase, Refs
from jaxaudio.nn.kernels.tiles import Registers, Tile
from jaxaudio.nn.storage import HIDDEN

Halves = list[jax.Array]


def tile_for(width: int) -> Tile:
    return Tile.across(width // 2, 4)  # Mosaic sums across warps four float32 values at a time at most


class _Softmax(NamedTuple):
    peak: Any
    total: Any
    mixed: Halves


def _dot(a: Halves, b: Halves) -> jax.Array:
    return (a[0] * b[0] + a[1] * b[1]).sum(axis=-1)


def _hidden_unless(is_seen: jax.Array, scores: jax.Array) -> jax.Array:
    """Far below the starting peak, so that a hidden position's share is zero even before a real one is met."""
    return jax.lax.select(is_seen, scores, jnp.full_like(scores, 2 * HIDDEN))


def _load(registers: Registers, ref: Any, index: tuple[Any, ...], width: int, axis: int | None = 1) -> Halves:
    return [registers.load(ref.at[(*index, pl.ds(start, width // 2))], axis) for start in (0, width // 2)]


def _store(registers: Registers, ref: Any, index: tuple[Any, ...], start: Any, halves: Halves) -> None:
    for number, half in enumerate(halves):
        registers.store(ref.at[(*index, pl.ds(start + number * len(half), len(half)))], half, 1)


def _joined(registers: Registers, rows: _Softmax) -> _Softmax:
    shares = jnp.exp(rows.peak - (peak := rows.peak.max()))
    mixed = [(half * registers.spread(shares, 0, half.shape)).sum(axis=0) for half in rows.mixed]
    return _Softmax(peak, (rows.total * shares).sum(), mixed)


@dataclass(frozen=True)
class Attend(Phase):
    """It reads `packed` [rows * (heads + 2 * kv_heads) * width], `lengths` [rows], `cos` and signed `sin`
    [rows, width], and with an `eps`, `query_gain` and `key_gain` [width]. It updates `keys` and `values`.

    With `shared` [rows, 2], a row reads its first positions from another row, so that the card's caches serve them.
    A row whose length is negative reads and writes nothing.

    It writes `mixed` [rows * heads * width], or with `splits`, `parts` [rows * heads, splits, width] and their `peaks`
    and `totals` for `Join`.
    """

    heads: int
    eps: float | None
    adjacent: bool  # RoPE's pairs are neighbours
    together: int  # query heads in a block, which share its loads
    splits: int  # blocks that share a head's positions: 1, or a multiple of the tile's rows
    tiles: int  # loaded at once
    span: int = 0  # if the cache has been read in spans of this length, which gave `span_mixed` and `span_scores`

    def blocks_wanted(self, refs: Refs) -> int:
        return refs["lengths"].shape[0] * self.heads // self.together * self.splits

    def run(self, block: Block, refs: Refs) -> None:
        _Head(self, block, refs).attend()


class _Head:
    """One block's share of `Attend`."""

    def __init__(self, plan: Attend, block: Block, refs: Refs) -> None:
        entries, self.capacity, self.width = refs["keys"].shape
        self.plan, self.refs, self.registers = plan, refs, block.registers(tile_for(self.width))
        self.groups = entries // refs["lengths"].shape[0]
        number = block.number
        if "shared" in refs:  # blocks that run together take the same head of different rows
            rows, wanted = refs["lengths"].shape[0], plan.blocks_wanted(refs)
            number = jax.lax.rem(number, rows) * (wanted // rows) + jax.lax.div(number, rows)
        self.split = jax.lax.rem(number, plan.splits)
        self.first = jax.lax.div(number, plan.splits) * plan.together  # among all rows' heads
        self.row, self.entry = jax.lax.div(self.first, plan.heads), jax.lax.div(self.first, plan.heads // self.groups)
        self.length = jnp.minimum(refs["lengths"][self.row], self.capacity)
        self.shared = [refs["shared"][self.row, index] for index in range(2)] if "shared" in refs else None
        self.cos, self.sin = (_load(self.registers, refs[name], (self.row,), self.width) for name in ("cos", "sin"))
        names = () if plan.eps is None else ("query_gain", "key_gain")
        self.gains = {name: _load(self.registers, refs[name], (), self.width) for name in names}

    def _packed(self, head: Any) -> Halves:
        start, half = (self.row * (self.plan.heads + 2 * self.groups) + head) * self.width, self.width // 2
        ref = self.refs["packed"]
        return [self.registers.load(ref.at[pl.ds(start + at, half)], 1).astype(jnp.float32) for at in (0, half)]

    def _rotated(self, head: Any, gain: str) -> Halves:
        x = self._packed(head)
        if self.plan.eps is not None:
            inverse = jax.lax.rsqrt(_dot(x, x) * (1 / self.width) + self.plan.eps)
            x = [half * inverse * factor for half, factor in zip(x, self.gains[gain], strict=True)]
        partners = list(map(self.registers.swap_neighbours, x)) if self.plan.adjacent else x[::-1]
        return [x[half] * self.cos[half] + partners[half] * self.sin[half] for half in range(2)]

    def _entry_of(self, end: Any) -> Any:
        """Where to read positions that lie before `end`."""
        if self.shared is None:
            return self.entry
        row, length = self.shared
        return self.entry + jnp.where(end <= length, (row - self.row) * self.groups, 0)

    def _cached(self, turn: Any) -> list[tuple[Any, ...]]:
        """For each tile of a turn: where it should start, where it does, and its keys and values."""
        count, plan, tiles = self.registers.tile.rows, self.plan, []
        last = jnp.maximum(self.length, count) - count
        for tile in range(plan.tiles):
            start = ((turn * plan.tiles + tile) * plan.splits + self.split) * count
            first = jnp.minimum(start, last)  # one that would pass the end is moved back, and what it repeats is hidden
            index = self._entry_of(first + count), pl.ds(first, count)
            halves = (_load(self.registers, self.refs[name], index, self.width, None) for name in ("keys", "values"))
            tiles.append((start, first, *halves))
        return tiles

    def _absorbed(self, running: _Softmax, scores: Sequence[jax.Array], values: Sequence[Halves]) -> _Softmax:
        spread = partial(self.registers.spread, axis=0, shape=running.mixed[0].shape)
        peak = reduce(jnp.maximum, scores, running.peak)
        decay, shares = jnp.exp(running.peak - peak), [jnp.exp(score - peak) for score in scores]
        wide = spread(decay)
        mixed = [half * wide for half in running.mixed]
        for share, value in zip(shares, values, strict=True):
            wide = spread(share)
            mixed = [half + wide * part for half, part in zip(mixed, value, strict=True)]
        return _Softmax(peak, reduce(add, shares, running.total * decay), mixed)

    def _with_positions(self, queries: list[Halves], turn: Any, running: list[_Softmax]) -> list[_Softmax]:
        starts, firsts, *cached = zip(*self._cached(turn), strict=True)
        keys, values = jax.tree.map(lambda half: half.astype(jnp.float32), cached)
        numbers = self.registers.row_numbers()
        real = [
            (numbers >= start - first) & (numbers < self.length - first)
            for start, first in zip(starts, firsts, strict=True)
        ]
        updated = []
        for query, so_far in zip(queries, running, strict=True):
            query = [self.registers.spread(half, 1, keys[0][0].shape) for half in query]
            scores = [_hidden_unless(seen, _dot(query, key)) for key, seen in zip(keys, real, strict=True)]
            updated.append(self._absorbed(so_far, scores, values))
        return updated

    def _spans(self, head: Any, first: Any) -> tuple[jax.Array, Halves]:
        """A span counts as one position, whose score is the log of its softmax's sum and whose value is its result."""
        registers = self.registers
        place, starts = (head, pl.ds(first, registers.tile.rows)), (first + registers.row_numbers()) * self.plan.span
        scores = _hidden_unless(starts < self.length, registers.load(self.refs["span_scores"].at[place], 0))
        halves = _load(registers, self.refs["span_mixed"], place, self.width, None)
        is_written = registers.spread(starts, 0, halves[0].shape) < self.length
        return scores, [jax.lax.select(is_written, half, jnp.zeros_like(half)) for half in halves]

    def _with_spans(self, turn: Any, running: list[_Softmax]) -> list[_Softmax]:
        firsts = [(turn * self.plan.tiles + tile) * self.registers.tile.rows for tile in range(self.plan.tiles)]
        return [
            self._absorbed(so_far, *zip(*(self._spans(self.first + index, first) for first in firsts), strict=True))
            for index, so_far in enumerate(running)
        ]

    def _over_cache(self, queries: list[Halves]) -> list[_Softmax]:
        plan, registers, count = self.plan, self.registers, self.registers.tile.rows
        peak, total = (registers.cast(jnp.full(count, value, jnp.float32), 0) for value in (HIDDEN, 0))
        zeros = registers.cast(jnp.zeros((count, self.width // 2), jnp.float32))
        stride = plan.tiles * (plan.span or plan.splits) * count
        turns = jax.lax.div(self.length - self.split * count + stride - 1, stride)
        absorb = self._with_spans if plan.span else partial(self._with_positions, queries)
        running = jax.lax.fori_loop(0, turns, absorb, [_Softmax(peak, total, [zeros, zeros])] * len(queries))
        return [_joined(registers, rows) for rows in running]

    def attend(self) -> None:
        plan, refs, group = self.plan, self.refs, self.entry - self.row * self.groups
        heads = [self.first - self.row * plan.heads + index for index in range(plan.together)]
        queries = [[half * self.width**-0.5 for half in self._rotated(head, "query_gain")] for head in heads]
        key, value = self._rotated(plan.heads + group, "key_gain"), self._packed(plan.heads + self.groups + group)
        for index, (query, cached) in enumerate(zip(queries, self._over_cache(queries), strict=True)):
            own = jnp.where(self.split == 0, _dot(query, key), 2 * HIDDEN)  # the first split takes the new position
            peak, head = jnp.maximum(cached.peak, own), self.first + index
            old, new = jnp.exp(cached.peak - peak), jnp.exp(own - peak)
            total, mixed = cached.total * old + new, [cached.mixed[half] * old + value[half] * new for half in range(2)]
            if plan.splits == 1:
                _store(self.registers, refs["mixed"], (), head * self.width, [half * (1 / total) for half in mixed])
            else:
                refs["peaks"][head, self.split], refs["totals"][head, self.split] = peak, total
                _store(self.registers, refs["parts"], (head, self.split), 0, mixed)

        is_first = (self.split == 0) & (self.first == self.entry * (plan.heads // self.groups))

        @pl.when(is_first & (self.length >= 0) & (self.length < self.capacity))
        def _write() -> None:
            _store(self.registers, refs["keys"], (self.entry, self.length), 0, key)
            _store(self.registers, refs["values"], (self.entry, self.length), 0, value)


@dataclass(frozen=True)
class Join(Phase):
    def blocks_wanted(self, refs: Refs) -> int:
        return refs["parts"].shape[0]

    def run(self, block: Block, refs: Refs) -> None:
        width = refs["parts"].shape[2]
        registers, head = block.registers(tile_for(width)), block.number
        peaks, totals = (registers.load(refs[name].at[head], 0) for name in ("peaks", "totals"))
        parts = _load(registers, refs["parts"], (head, slice(None)), width, None)
        _, total, mixed = _joined(registers, _Softmax(peaks, totals, parts))
        _store(registers, refs["mixed"], (), head * width, [half * (1 / total) for half in mixed])
