"""A phase that takes up to four rows through a norm, a matrix, an activation and a residual sum.

Each block has a run of the outputs. A slot of the ring holds a piece of eight rows of the weight, and the warps take
turns at its tiles of 32 columns. In a tile, lane 4g + t has eight neighbours from row g.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.nn import int4
from jaxaudio.nn.block import Activation
from jaxaudio.nn.chain.grid import (
    LOADERS,
    PIECE_BYTES,
    WARPS,
    WORKERS,
    Block,
    Phase,
    Place,
    narrowed,
    short_name,
    widened,
)
from jaxaudio.nn.chain.ptx import Address, Value, summed

MOST_ROWS, TILE = 4, 32
_TILE_BYTES = {"bf16": 64, "f16": 64, "int8": 32, "int4": 16}  # of one row
_MULTIPLIERS_AT = PIECE_BYTES // 2  # in a row of a slot of int4
_PRELOADED = 5, 3  # slots that wait in registers for the input, with one row and with more


class _Tile(NamedTuple):
    group: int
    number: int  # of the first warp's
    words: list[Value]


def _times_sigmoid(x: Value, of: Value) -> Value:
    return x * ((of * -math.log2(math.e)).approximate("ex2") + 1).approximate("rcp")


ACTIVATIONS: dict[Any, Callable[[Value], Value]] = {
    jax.nn.silu: lambda x: _times_sigmoid(x, x),
    jax.nn.gelu: lambda x: _times_sigmoid(x, x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)),
}


def input_type(storage: str) -> np.dtype:
    return np.dtype(jnp.float16 if storage == "f16" else jnp.bfloat16)


@dataclass(frozen=True)
class Product(Phase):
    """The weight is [out, in], or [2 * out, in] with a gated activation."""

    rows: int
    storage: str
    x: Place
    weight: Place
    out: Place
    scale: Place | None = None  # of integer rows
    bias: Place | None = None
    eps: float | None = None
    gain: Place | None = None  # of the norm
    gain_base: int = 0  # added to it
    offset: Place | None = None  # of a layer norm; without one it is an RMS norm
    activation: Activation | None = None
    gate: Place | None = None
    residual: Place | None = None

    @property
    def _halves(self) -> int:
        return 2 if self.activation and self.activation.gated else 1

    @property
    def _written(self) -> int:
        """Readers wait for eight values at a time."""
        return -(-self.out.width // 8) * 8

    def _share(self, blocks: int) -> int:
        return -(-self._written // blocks)

    def _groups(self, blocks: int) -> int:
        return -(-self._halves * self._share(blocks) // LOADERS)

    @property
    def _pieces(self) -> list[range]:
        """The tiles in each slot that a group of rows fills."""
        tiles, most = self.x.width // TILE, PIECE_BYTES // max(32, _TILE_BYTES[self.storage])
        return [range(start, min(tiles, start + most)) for start in range(0, tiles, most)]

    @property
    def _pitch(self) -> int:
        """Of a slot's rows, which puts the rows of a tile in different banks."""
        return PIECE_BYTES + _TILE_BYTES[self.storage]

    @property
    def _input_pitch(self) -> int:
        return 2 * self.x.width + 64

    def shared_bytes(self, blocks: int) -> dict[str, int]:
        sums = 4 * WARPS * self._groups(blocks) * LOADERS * self.rows
        return {"moments": 8 * WARPS * self.rows, "input": self.rows * self._input_pitch, "sums": sums}

    def load(self, block: Block, at: Any) -> None:
        share, size = self._share(block.count), _TILE_BYTES[self.storage]
        with block.code.repeat(self._groups(block.count)) as group:
            index = group * LOADERS + block.loader
            output, start = block.number * share + index % share, block.loader * self._pitch
            is_real = (index < self._halves * share) & (output < self.out.width)
            row = at.weight.at(index // share * self.out.width + output, 0)
            for tiles in self._pieces:
                copies = [(start, row + tiles.start * size, is_real.where(len(tiles) * size, 0))]
                if self.storage == "int4":
                    first = int4.padded_width(self.weight.stride) // 2 + tiles.start * TILE // int4.GROUP
                    count = -(-len(tiles) * TILE // int4.GROUP // 16) * 16
                    copies.append((start + _MULTIPLIERS_AT, row + first, is_real.where(count, 0)))
                block.ring.fill(copies, is_long=self._groups(block.count) * len(self._pieces) >= block.ring.slots)

    def run(self, block: Block, at: Any) -> None:
        share, groups = self._share(block.count), self._groups(block.count)
        slots = [(group, tiles) for group in range(groups) for tiles in self._pieces]
        first, most = min(_PRELOADED[self.rows > 1], block.ring.slots // 2), block.ring.slots // 2
        batches = [slots[:first]] + [slots[start : start + most] for start in range(first, len(slots), most)]
        outputs = [_Output(self, block, at, block.thread + start) for start in range(0, share * self.rows, WORKERS)]
        preloaded = self._taken(block, batches[0])
        self._share_input(block, at, outputs)
        self._multiply(block, itertools.chain([preloaded], (self._taken(block, batch) for batch in batches[1:])))
        for output in outputs:
            output.finish()

    def _guard(self, block: Block, tile: int) -> Value | None:
        """Whether this warp has one of the tiles that start with this one."""
        count = self.x.width // TILE
        return block.warp < count - tile if tile + WARPS > count else None

    def _taken(self, block: Block, slots: list[tuple[int, range]]) -> list[_Tile]:
        """A lane's share of the next slots, in registers."""
        code, size, part, taken = block.code, _TILE_BYTES[self.storage], block.lane % 4, []
        row = block.lane // 4 * self._pitch
        weights_at = row + block.warp * size + part * (size // 4)
        multiplier_at = row + _MULTIPLIERS_AT + block.warp * 2 + part // 2
        block.ring.take(block.lane, len(slots))
        for ahead, (group, tiles) in enumerate(slots):
            slot = block.ring.slot(ahead)
            for tile in tiles[::WARPS]:
                guard, skipped = self._guard(block, tile), tile - tiles.start
                words = code.load("shared", slot + weights_at + skipped * size, size // 16, "s32", guard)
                if self.storage == "int4":
                    words = [*words, code.variable("s32", 0)]
                    address = Address(slot + multiplier_at + skipped * 2)
                    code.emit("ld.shared.u8", words[1:], address, results=1, guard=guard)
                taken.append(_Tile(group, tile, words))
        block.ring.release(block.lane, len(slots))
        return taken

    def _share_input(self, block: Block, at: Any, outputs: list["_Output"]) -> None:
        """Into shared memory, in 16 bits, with the second and third of every four words swapped."""
        code, count = block.code, 16 // self.x.dtype.itemsize
        columns = [block.thread * count + start for start in range(0, self.x.width, WORKERS * count)]
        spots = [(row, column, column < self.x.width) for row in range(self.rows) for column in columns]
        pointers = [getattr(at, name) for name in ("x", "gain", "offset") if hasattr(at, name)]
        reads = [pointer.read(row, column, 4, is_real) for pointer in pointers for row, column, is_real in spots]
        words = iter(block.receive(reads + [read for output in outputs for read in output.reads.values()]))
        x, *norm = ([next(words) for _ in spots] for _ in pointers)
        for output in outputs:
            output.terms = {key: next(words)[0] for key in output.reads}
        for (row, column, is_real), values in zip(spots, self._normalised(block, x, *norm) if norm else x, strict=True):
            start = block.shared["input"] + row * self._input_pitch + column // 8 * 16
            if count == 8:
                code.store("shared", start, [values[index] for index in (0, 2, 1, 3)], is_real)
            for pair in range(2 * (count == 4)):
                word = narrowed(input_type(self.storage), *values[2 * pair : 2 * pair + 2])
                code.store("shared", start + column % 8 + 8 * pair, [word], is_real)
        block.meet()

    def _normalised(self, block: Block, x: list[list[Value]], gains: Any, offsets: Any = None) -> list[list[Value]]:
        code, each, powers = block.code, len(x) // self.rows, (2, 1) if offsets else (2,)
        areas = [[block.shared["moments"] + 4 * WARPS * (2 * row + n) for n in range(2)] for row in range(self.rows)]
        for row in range(self.rows):
            own = [value for values in x[row * each : (row + 1) * each] for value in values]
            for power, area in zip(powers, areas[row], strict=False):
                total = summed([value * value if power == 2 else value for value in own]).across(add)
                code.store("shared", area + block.warp * 4, [total], block.lane < 1)
        block.meet()
        results = []
        for row in range(self.rows):
            square, *mean = (
                summed(code.load("shared", area, 4) + code.load("shared", area + 16, 4)) * (1 / self.x.width)
                for area in areas[row][: len(powers)]
            )
            inverse = (((square - mean[0] * mean[0]).max(0) if mean else square) + self.eps).approximate("rsqrt")
            for spot in range(row * each, (row + 1) * each):
                factors = [gain + self.gain_base for gain in gains[spot]] if self.gain_base else gains[spot]
                values = [(v - mean[0] if mean else v) * inverse * g for v, g in zip(x[spot], factors, strict=True)]
                results.append(list(map(add, values, offsets[spot])) if offsets else values)
        return results

    def _multiply(self, block: Block, batches: Iterable[list[_Tile]]) -> None:
        """The matrix units take 16 x 16 by 16 x 8 values. A lane's words 0 and 2 count as row g, and 1 and 3 as row
        g + 8. Columns 2r and 2r + 1 have the matching words of input row r, so lane 4g + r gets both halves of a sum.
        """
        code, row, part, kind = block.code, block.lane // 4, block.lane % 4, short_name(input_type(self.storage))
        start = block.shared["input"] + (row // 2).min(self.rows - 1) * self._input_pitch
        start += block.warp * 64 + part * 16 + row % 2 * 8
        tiles, groups = range(0, self.x.width // TILE, WARPS), self._groups(block.count)
        inputs = {tile: code.load("shared", start + tile * 64, 2, guard=self._guard(block, tile)) for tile in tiles}
        own_sum = block.shared["sums"] + ((block.warp * groups * LOADERS + row) * self.rows + part) * 4
        apart = min(len(tiles), 4 if groups == 1 else 2)  # sums, so that few products wait for each other
        for group, tile, words in itertools.chain.from_iterable(batches):
            if tile == 0:
                chains = [[code.variable("f32", 0) for _ in range(4)] for _ in range(apart)]
            name, sums = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32", chains[tile // WARPS % apart]
            code.emit(name, sums, self._weights(words), inputs[tile], sums, results=1)
            if tile == tiles[-1]:
                total = summed([sums[0] + sums[3] for sums in chains])
                code.store("shared", own_sum + group * LOADERS * self.rows * 4, [total], part < self.rows)
        block.meet()

    def _weights(self, words: list[Value]) -> list[Value]:
        """A lane's eight weights, in pairs. An int4 in the low bits of 128.0 adds itself to that, exactly."""
        code = words[0].code
        if self.storage == "int8":
            values = widened(self.weight.dtype, words)
            return [code.new("s32", "prmt.b32", *values[index : index + 2], 0x7632) for index in range(0, 8, 2)]
        if self.storage != "int4":
            return words

        def twice(value: float) -> int:
            return int(np.full(2, value, jnp.bfloat16).view(np.int32)[0])

        def fma(*operands: Any) -> Value:
            registers = (each if isinstance(each, Value) else code.variable("s32", twice(each)) for each in operands)
            return code.new("s32", "fma.rn.bf16x2", *registers)

        multiplier = fma(words[1] * 0x10001 + twice(128), 1, -128 - int4.MULTIPLIER_BIAS)
        offset = fma(multiplier, -128 - int4.LEVEL_BIAS, 0)
        return [fma(words[0] >> bits & 0x000F000F | twice(128), multiplier, offset) for bits in (0, 4, 8, 12)]


class _Output:
    """One thread's entry of the result."""

    def __init__(self, plan: Product, block: Block, at: Any, index: Value) -> None:
        self._plan, self._block, self._out, share = plan, block, at.out, plan._share(block.count)
        self._row, self._own = (index // share).min(plan.rows - 1), index % share
        self._column = block.number * share + self._own
        self._is_sent = (index < share * plan.rows) & (self._column < plan._written)
        is_real = self._is_sent & (self._column < plan.out.width)
        wanted = [(name, half) for name in ("scale", "bias") for half in range(plan._halves)]
        self.reads = {
            (name, half): getattr(at, name).read(self._row, self._column + half * plan.out.width, 1, is_real)
            for name, half in [*wanted, ("gate", 0), ("residual", 0)]
            if hasattr(at, name)
        }
        self.terms: dict[tuple[str, int], Value] = {}

    def _with(self, y: Value, factor: str, term: str, half: int = 0) -> Value:
        y = y * self.terms[factor, half] if (factor, half) in self.terms else y
        return y + self.terms[term, half] if (term, half) in self.terms else y

    def finish(self) -> None:
        plan, block, halves = self._plan, self._block, []
        apart = 4 * plan._groups(block.count) * LOADERS * plan.rows
        for half in range(plan._halves):
            start = block.shared["sums"] + ((self._own + half * plan._share(block.count)) * plan.rows + self._row) * 4
            total = summed([block.code.load("shared", start + warp * apart)[0] for warp in range(WARPS)])
            halves.append(self._with(total, "scale", "bias", half))
        y = ACTIVATIONS[plan.activation.function](halves[0]) if plan.activation else halves[0]
        y = self._with(y * halves[1] if len(halves) > 1 else y, "gate", "residual")
        block.send(self._out, self._row, self._column, [y], self._is_sent)
