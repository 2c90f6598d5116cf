"""Phases for head norms, RoPE, the cache write and attention at one new position, for a few rows.

A head's positions are split between blocks, and stream through the ring as weights do. Each lane has eight channels of
a position. Each warp keeps a softmax of its own, in powers of two. Those are joined in the block, and then by `Join`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add, mul
from typing import Any

import numpy as np

from jaxaudio.nn.chain.grid import LOADERS, PIECE_BYTES, WARPS, WORKERS, Block, Phase, Place, narrowed, widened
from jaxaudio.nn.chain.ptx import WARP, Value, summed
from jaxaudio.nn.sizes import Heads

_LOWEST = -1e30
_VALUES_AT = LOADERS * PIECE_BYTES // 2  # in a slot, after the keys
_PASSES = _VALUES_AT // (16 * WORKERS)


def _dot(a: Sequence[Value], b: Sequence[Value]) -> Value:
    products = list(map(mul, a, b))
    return sum(products[1:4], products[0]) + sum(products[5:], products[4])


def _joined(peaks: Sequence[Value], totals: Sequence[Any], mixed: Sequence[list[Value]]) -> tuple[list[Value], Value]:
    """Each channel's weighted mean, and the logarithm of their weight."""
    peak = summed(peaks, Value.max)
    shares = [(each - peak).approximate("ex2") for each in peaks]
    total = summed(list(map(mul, shares, totals))).max(1e-30)
    inverse, logarithm = total.approximate("rcp"), peak + total.approximate("lg2")
    return [summed(list(map(mul, shares, channel))) * inverse for channel in zip(*mixed, strict=True)], logarithm


@dataclass(frozen=True)
class Attend(Phase):
    """`out` has the mixed values of each split of each row, and `logarithms` has their weights."""

    rows: int
    heads: Heads
    capacity: int
    together: int  # query heads in a block, which share its keys
    splits: int
    packed: Place
    lengths: Place
    frequencies: Place  # RoPE's, for each channel; negative for the first of a pair
    keys: Place
    values: Place
    out: Place
    logarithms: Place
    eps: float | None = None
    query_gain: Place | None = None
    key_gain: Place | None = None

    def shared_bytes(self, blocks: int) -> dict[str, int]:
        return {"softmax": 4 * self.together * WARPS * (self.heads.width + 4)}

    def load(self, block: Block, at: Any) -> None:
        share, size = _Share(self, block, at), 2 * self.heads.width
        half, each = LOADERS // 2, PIECE_BYTES // size
        cache = (block.loader < half).where(at.keys.address, at.values.address)
        cache = cache + share.entry * self.keys.stride
        with block.code.repeat(share.turns) as turn:
            first = share.start + (turn * half + block.loader % half) * each
            count = (share.stop - first).max(0).min(each)
            block.ring.fill([(block.loader * PIECE_BYTES, cache + first * size, count * size)])

    def run(self, block: Block, at: Any) -> None:
        code, heads, share, dtype = block.code, self.heads, _Share(self, block, at), self.keys.dtype
        lanes = heads.width // 8
        channel, position = block.thread % lanes * 8, block.thread // lanes
        queries, key, value = self._projections(block, at, share, channel)
        has_new = share.split.equals(0) & (position < 1)
        softmaxes = [
            _Softmax(lanes, has_new.where(_dot(q, key).across(add, lanes), 2 * _LOWEST), value) for q in queries
        ]
        with code.repeat(share.turns) as turn:
            block.ring.take(block.lane, 1)
            start, first = block.ring.slot() + block.thread * 16, share.start + turn * share.tile + position
            seen = [first + index * (WORKERS // lanes) < share.stop for index in range(_PASSES)]
            keys, values = (
                [
                    widened(dtype, code.load("shared", start + at + n * 16 * WORKERS, 4, guard=g))
                    for n, g in enumerate(seen)
                ]
                for at in (0, _VALUES_AT)
            )
            block.ring.release(block.lane, 1)
            for query, softmax in zip(queries, softmaxes, strict=True):
                scores = [_dot(query, each).across(add, lanes) for each in keys]
                softmax.absorb([g.where(score, 2 * _LOWEST) for g, score in zip(seen, scores, strict=True)], values)
        self._send(block, at, share, softmaxes, channel)
        is_first = (share.head % (heads.queries // heads.key_values)).equals(0)
        writes = share.is_real & has_new & is_first & (share.length >= 0) & (share.length < self.capacity)
        for cache, new in ((at.keys, key), (at.values, value)):
            words = [narrowed(dtype, *new[index : index + 2]) for index in range(0, 8, 2)]
            code.store("global", cache.at(share.entry, share.length * heads.width + channel), words, writes)

    def _projections(self, block: Block, at: Any, share: "_Share", channel: Value) -> tuple[Any, ...]:
        """A lane's channels of the rotated and scaled queries, the rotated key, and the value."""
        code, heads, lanes = block.code, self.heads, self.heads.width // 8

        def eight(sources: list[tuple[Any, Any]]) -> list[list[Value]]:
            reads = [p.read(share.row, channel + start + n, 4, share.is_real) for p, start in sources for n in (0, 4)]
            words = block.receive(reads)
            return list(map(add, words[::2], words[1::2]))

        names = ["frequencies"] + ["query_gain", "key_gain"] * (self.eps is not None)
        frequencies, *gains = eight([(getattr(at, name), 0) for name in names])
        position = code.new("f32", "cvt.rn.f32.s32", share.length)
        angles = [_within_a_turn(position * frequency) for frequency in frequencies]
        cos, sin = ([angle.approximate(name) for angle in angles] for name in ("cos", "sin"))

        def rotated(x: list[Value], gain: int) -> list[Value]:
            if gains:
                inverse = (_dot(x, x).across(add, lanes) * (1 / heads.width) + self.eps).approximate("rsqrt")
                x = [each * inverse * factor for each, factor in zip(x, gains[gain], strict=True)]
            partners = [x[index ^ 1] if heads.rope_adjacent else x[index].of_lane(lanes // 2) for index in range(8)]
            return list(map(add, map(mul, x, cos), map(mul, partners, sin)))

        numbers = [share.head + index for index in range(self.together)]
        numbers += [share.group + heads.queries, share.group + heads.queries + heads.key_values]
        *queries, key, value = eight([(at.packed, number * heads.width) for number in numbers])
        scale = math.log2(math.e) / math.sqrt(heads.width)
        return [[each * scale for each in rotated(query, 0)] for query in queries], rotated(key, 1), value

    def _send(self, block: Block, at: Any, share: "_Share", softmaxes: list["_Softmax"], channel: Value) -> None:
        code, width = block.code, self.heads.width
        pitch, lanes = 4 * (width + 4), width // 8
        for index, softmax in enumerate(softmaxes):
            total, *mixed = (each.across(add, apart=lanes) for each in (softmax.total, *softmax.mixed))
            start = block.shared["softmax"] + (block.warp + index * WARPS) * pitch
            for half in (0, 4):
                code.store("shared", start + (channel + half) * 4, mixed[half : half + 4], block.lane < lanes)
            code.store("shared", start + 4 * width, [softmax.peak, total], block.lane < 1)
        block.meet()
        with code.when(block.thread < self.together * width):
            start = block.shared["softmax"] + block.thread // width * (WARPS * pitch)
            own = start + block.thread % width * 4
            peaks, totals = zip(
                *(code.load("shared", start + n * pitch + 4 * width, 2) for n in range(WARPS)), strict=True
            )
            mean, logarithm = _joined(peaks, totals, [code.load("shared", own + n * pitch) for n in range(WARPS)])
            row, column = share.row * self.splits + share.split, share.head * width + block.thread
            block.send(at.out, row, column, mean, share.is_real)
            block.send(at.logarithms, row, column // width, [logarithm], share.is_real & (column % width).equals(0))


def _within_a_turn(angle: Value) -> Value:
    """The card's sine is accurate only there. 2π is taken in two parts, since angles reach tens of thousands."""
    code, high = angle.code, float(np.float32(math.tau))
    turns = code.new("f32", "cvt.rni.f32.f32", angle * (1 / math.tau))
    return code.new("f32", "fma.rn.f32", turns, high - math.tau, code.new("f32", "fma.rn.f32", turns, -high, angle))


class _Share:
    """A block's heads and positions. Every block takes as many turns as the longest row needs."""

    def __init__(self, plan: Attend, block: Block, at: Any) -> None:
        heads, code = plan.heads, block.code
        self.split, first = block.number % plan.splits, block.number // plan.splits * plan.together
        self.is_real = first < plan.rows * heads.queries
        self.row, self.head = (first // heads.queries).min(plan.rows - 1), first % heads.queries
        self.group = self.head // (heads.queries // heads.key_values)
        self.entry, self.tile = self.row * heads.key_values + self.group, _VALUES_AT // (2 * heads.width)
        self.length, *lengths = (
            code.load("global", at.lengths.at(0, row), kind="s32")[0].min(plan.capacity)
            for row in (self.row, *range(plan.rows))
        )
        each = (summed(lengths, Value.max).max(0) + (plan.splits - 1)) // plan.splits
        self.start, self.turns = self.split * each, (each + (self.tile - 1)) // self.tile
        self.stop = self.is_real.where((self.start + each).min(self.length), 0)


class _Softmax:
    """The peak is the whole warp's. The sums are over the positions that this lane has seen."""

    def __init__(self, lanes: int, score: Value, value: list[Value]) -> None:
        self._lanes = lanes
        self.peak = score.across(Value.max, apart=lanes).max(_LOWEST)
        self.total = (score - self.peak).approximate("ex2")
        self.mixed = [each * self.total for each in value]

    def absorb(self, scores: list[Value], values: list[list[Value]]) -> None:
        peak = summed(scores, Value.max).across(Value.max, apart=self._lanes).max(self.peak)
        decay, *shares = ((each - peak).approximate("ex2") for each in (self.peak, *scores))
        self.peak.set(peak)
        self.total.set(sum(shares, self.total * decay))
        for mixed, *channel in zip(self.mixed, *values, strict=True):
            mixed.set(sum(map(mul, shares, channel), mixed * decay))


@dataclass(frozen=True)
class Join(Phase):
    """It takes what `Attend` gives, to each row's mixed values."""

    rows: int
    splits: int
    parts: Place
    logarithms: Place
    out: Place

    def run(self, block: Block, at: Any) -> None:
        pairs, width = self.out.width // 2, self.out.width // self.logarithms.width
        share = -(-self.rows * pairs // (block.count * WARP)) * WARP
        for start in range(0, share, WORKERS):
            index = block.number * share + block.thread + start
            with block.code.when(is_real := (block.thread < share - start) & (index < self.rows * pairs)):
                row, column = index // pairs, index % pairs * 2
                sources = (at.logarithms, column // width), (at.parts, column)
                rows = [row * self.splits + split for split in range(self.splits)]
                words = block.receive([source.read(each, own, 1, is_real) for each in rows for source, own in sources])
                parts = [widened(self.parts.dtype, each) for each in words[1::2]]
                mixed, _ = _joined([word for (word,) in words[::2]], [1] * self.splits, parts)
                block.send(at.out, row, column, mixed, is_real)
