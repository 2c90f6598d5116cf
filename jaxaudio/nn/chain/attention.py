"""Phases for head norms, RoPE, the cache write and attention at one new position, for a few rows.

A head's positions are split between blocks, and stream through the ring as weights do. Each lane has eight channels of
a position. Lanes keep softmaxes of their own, in powers of two. Those are joined in the block, and then by `Join`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add, mul
from typing import Any

import numpy as np

from jaxaudio.nn.chain.grid import LOADERS, PIECE_BYTES, WARPS, WORKERS, Block, Phase, Place, Pointer, narrowed, widened
from jaxaudio.nn.chain.ptx import WARP, Address, Value, summed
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
class Plan:
    rows: int
    heads: Heads
    capacity: int
    together: int  # query heads in a block, which share its keys
    splits: int

    @property
    def slots(self) -> int:
        """In one turn of the loop over positions."""
        return 2 if self.splits == 1 and self.together == 1 else 1


@dataclass(frozen=True)
class Positions(Phase):
    """What every layer needs of them. The loaders wait here until all blocks are past the last step's `Publish`."""

    plan: Plan
    lengths: Place
    frequencies: Place  # RoPE's, for each channel; negative for the first of a pair
    published: Place | None

    def shared_bytes(self, blocks: int) -> dict[str, int]:
        return {"rotation": 8 * self.plan.heads.width}

    def load(self, block: Block, at: Any) -> None:
        block.kept = _Share(self.plan, block, at.lengths)
        if self.published:
            with block.code.waiting() as again:
                again.set(block.code.load("acquire.gpu.global", at.published.address, kind="s32")[0] < block.count - 1)
            block.code.emit("fence.proxy.async.global")

    def run(self, block: Block, at: Any) -> None:
        code, is_real = block.code, block.thread < self.plan.heads.width
        (frequency,) = code.load("global", at.frequencies.at(0, block.thread), guard=is_real)
        block.kept = _Share(self.plan, block, at.lengths)
        angle = _within_a_turn(code.new("f32", "cvt.rn.f32.s32", block.kept.length) * frequency)
        turn = [angle.approximate("cos"), angle.approximate("sin")]
        code.store("shared", block.shared["rotation"] + block.thread * 8, turn, is_real)


@dataclass(frozen=True)
class Publish(Phase):
    """Each block adds to a `count`, from −1, once its writes to the caches can be seen."""

    count: Place

    def run(self, block: Block, at: Any) -> None:
        block.code.emit(
            "red.release.gpu.global.add.s32", Address(at.count.address), 1, guard=block.thread >= WORKERS - 1
        )


@dataclass(frozen=True)
class Attend(Phase):
    """`out` has the mixed values of each split of each row, and with several splits, `logarithms` has their weights."""

    plan: Plan
    packed: Place
    keys: Place
    values: Place
    out: Place
    logarithms: Place | None
    eps: float | None = None
    query_gain: Place | None = None
    key_gain: Place | None = None

    def shared_bytes(self, blocks: int) -> dict[str, int]:
        return {"softmax": 4 * self.plan.together * WARPS * (self.plan.heads.width + 4)}

    def load(self, block: Block, at: Any) -> None:
        share, size = block.kept, 2 * self.plan.heads.width
        half, each = LOADERS // 2, PIECE_BYTES // size
        cache = (block.loader < half).where(at.keys.address, at.values.address) + share.entry * self.keys.stride
        with block.code.when(share.is_real), block.code.repeat(share.turns * self.plan.slots) as slot:
            first = share.start + (slot * half + block.loader % half) * each
            count = (share.stop - first).max(0).min(each)
            block.ring.fill([(block.loader * PIECE_BYTES, cache + first * size, count * size)])

    def run(self, block: Block, at: Any) -> None:
        code, heads, share, lanes = block.code, self.plan.heads, block.kept, self.plan.heads.width // 8
        channel, position = block.thread % lanes * 8, block.thread // lanes
        with code.when(share.is_real):
            queries, key, value = self._projections(block, at, channel)
            has_new = share.split.equals(0) & (position < 1)
            softmaxes = [_Softmax(has_new.where(_dot(q, key).across(add, lanes), 2 * _LOWEST), value) for q in queries]
            with code.repeat(share.turns) as turn:
                seen, keys, values = self._cached(block, share.start + turn * share.tile + position)
                for query, softmax in zip(queries, softmaxes, strict=True):
                    scores = [_dot(query, each).across(add, lanes) for each in keys]
                    softmax.absorb([g.where(score, 2 * _LOWEST) for g, score in zip(seen, scores, strict=True)], values)
            self._send(block, at, softmaxes, channel)
            is_first = (share.head % (heads.queries // heads.key_values)).equals(0)
            writes = has_new & is_first & (share.length >= 0) & (share.length < self.plan.capacity)
            for cache, new in ((at.keys, key), (at.values, value)):
                words = [narrowed(self.keys.dtype, *new[index : index + 2]) for index in range(0, 8, 2)]
                code.store("global", cache.at(share.entry, share.length * heads.width + channel), words, writes)

    def _cached(self, block: Block, first: Value) -> tuple[list[Any], ...]:
        """For a lane's positions in one turn: whether they are real, and its channels of their keys and values."""
        slots, apart = self.plan.slots, WORKERS * 8 // self.plan.heads.width
        block.ring.take(block.lane, slots)
        starts = [
            block.ring.slot(n // _PASSES) + (block.thread + n % _PASSES * WORKERS) * 16 for n in range(slots * _PASSES)
        ]
        seen = [first + n * apart < block.kept.stop for n in range(len(starts))]
        halves = [
            [
                block.code.load("shared", start + offset, 4, guard=guard)
                for start, guard in zip(starts, seen, strict=True)
            ]
            for offset in (0, _VALUES_AT)
        ]
        block.ring.release(block.lane, slots)
        return seen, *([widened(self.keys.dtype, words) for words in half] for half in halves)

    def _projections(self, block: Block, at: Any, channel: Value) -> tuple[Any, ...]:
        """A lane's channels of the rotated and scaled queries, the rotated key, and the value."""
        heads, share, lanes = self.plan.heads, block.kept, self.plan.heads.width // 8
        start = block.shared["rotation"] + channel * 8
        turns = [word for offset in range(0, 64, 16) for word in block.code.load("shared", start + offset, 4)]
        numbers = [share.head + index for index in range(self.plan.together)]
        numbers += [share.group + heads.queries, share.group + heads.queries + heads.key_values]
        sources = [(at.packed, number * heads.width) for number in numbers]
        sources += [(at.query_gain, 0), (at.key_gain, 0)] if self.query_gain else []
        words = block.receive(
            [p.read(share.row, channel + first + n, 4, share.is_real) for p, first in sources for n in (0, 4)]
        )
        vectors = list(map(add, words[::2], words[1::2]))
        (*queries, key, value), gains = vectors[: len(numbers)], vectors[len(numbers) :]

        def rotated(x: list[Value], gain: int) -> list[Value]:
            if gains:
                inverse = (_dot(x, x).across(add, lanes) * (1 / heads.width) + self.eps).approximate("rsqrt")
                x = [each * inverse * factor for each, factor in zip(x, gains[gain], strict=True)]
            partners = [x[index ^ 1] if heads.rope_adjacent else x[index].of_lane(lanes // 2) for index in range(8)]
            return list(map(add, map(mul, x, turns[::2]), map(mul, partners, turns[1::2])))

        scale = math.log2(math.e) / math.sqrt(heads.width)
        return [[each * scale for each in rotated(query, 0)] for query in queries], rotated(key, 1), value

    def _send(self, block: Block, at: Any, softmaxes: list["_Softmax"], channel: Value) -> None:
        code, share, width = block.code, block.kept, self.plan.heads.width
        pitch, lanes = 4 * (width + 4), width // 8
        for index, softmax in enumerate(softmaxes):
            peak, total, *mixed = softmax.of_warp(lanes)
            start = block.shared["softmax"] + (block.warp + index * WARPS) * pitch
            for half in (0, 4):
                code.store("shared", start + (channel + half) * 4, mixed[half : half + 4], block.lane < lanes)
            code.store("shared", start + 4 * width, [peak, total], block.lane < 1)
        block.meet()
        with code.when(block.thread < self.plan.together * width):
            starts = [block.shared["softmax"] + (block.thread // width * WARPS + n) * pitch for n in range(WARPS)]
            peaks, totals = zip(*(code.load("shared", start + 4 * width, 2) for start in starts), strict=True)
            parts = [code.load("shared", start + block.thread % width * 4) for start in starts]
            mean, logarithm = _joined(peaks, totals, parts)
            row, column = share.row * self.plan.splits + share.split, share.head * width + block.thread
            block.send(at.out, row, column, mean, share.is_real)
            if self.logarithms:
                block.send(at.logarithms, row, column // width, [logarithm], (column % width).equals(0))


def _within_a_turn(angle: Value) -> Value:
    """The card's sine is accurate only there. 2π is taken in two parts, since angles reach tens of thousands."""
    code, high = angle.code, float(np.float32(math.tau))
    turns = code.new("f32", "cvt.rni.f32.f32", angle * (1 / math.tau))
    return code.new("f32", "fma.rn.f32", turns, high - math.tau, code.new("f32", "fma.rn.f32", turns, -high, angle))


class _Share:
    """A block's heads and positions."""

    def __init__(self, plan: Plan, block: Block, lengths: Pointer) -> None:
        heads = plan.heads
        self.split, first = block.number % plan.splits, block.number // plan.splits * plan.together
        self.is_real = first < plan.rows * heads.queries
        self.row, self.head = (first // heads.queries).min(plan.rows - 1), first % heads.queries
        self.group = self.head // (heads.queries // heads.key_values)
        self.entry, self.tile = self.row * heads.key_values + self.group, plan.slots * _VALUES_AT // (2 * heads.width)
        self.length = block.code.load("global", lengths.at(0, self.row), kind="s32")[0].min(plan.capacity)
        each = (self.length.max(1) + (plan.splits - 1)) // plan.splits
        self.start, self.turns = self.split * each, (each + (self.tile - 1)) // self.tile
        self.stop = (self.start + each).min(self.length)


class _Softmax:
    """Over the positions that a lane has seen."""

    def __init__(self, score: Value, value: list[Value]) -> None:
        self.peak = score.max(_LOWEST)
        self.total = (score - self.peak).approximate("ex2")
        self.mixed = [each * self.total for each in value]

    def of_warp(self, lanes: int) -> list[Value]:
        """The peak, the total and the mixed values, where `lanes` hold one position."""
        peak = self.peak.across(Value.max, apart=lanes)
        share = (self.peak - peak).approximate("ex2")
        return [peak, *((each * share).across(add, apart=lanes) for each in (self.total, *self.mixed))]

    def absorb(self, scores: list[Value], values: list[list[Value]]) -> None:
        peak = summed([self.peak, *scores], Value.max)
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
