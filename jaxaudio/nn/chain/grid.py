"""A kernel that stays on the card for a whole list of phases, with one block on each multiprocessor.

Weights depend on no phase. So in each block, loader warps stream its share of them through a ring in shared memory,
across phases and layers, while the worker warps multiply. Blocks never meet at a barrier. Every vector that one phase
hands to the next has its own place in an exchange buffer, which starts with all bits set. No arithmetic gives that
NaN, so a thread simply reads its inputs until they are something else.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from operator import or_
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from jaxaudio.nn.chain.ptx import WARP, Address, Code, Value, summed

WARPS, LOADERS = 8, 8  # that work; threads that copy, two in each of four more warps
WORKERS, THREADS = WARPS * WARP, (WARPS + 4) * WARP
PIECE_BYTES = 2048  # the most that one loader copies into a slot of the ring
SLOT_BYTES = LOADERS * (PIECE_BYTES + 64)
SHARED_BYTES = 226 << 10
EXCHANGE = 0  # the operand
# Slots being filled. With more, the workers' own reads queue behind them. That pays only where the ring runs empty.
_IN_FLIGHT, _IN_FLIGHT_IF_LONG = 2, 3
_WORKERS_BARRIER = 8  # Mosaic uses the first few


@dataclass(frozen=True)
class Place:
    """Rows of values in one of the kernel's operands. Layers that differ only in where those lie share their code."""

    width: int
    dtype: np.dtype
    stride: int  # bytes from one row to the next
    size: int  # in bytes, for one step
    operand: int = field(compare=False)
    offset: int = field(compare=False, default=0)
    step: int = field(compare=False, default=0)  # bytes from one step's to the next's

    def part(self, start: int, width: int) -> "Place":
        skipped = start * self.dtype.itemsize
        return replace(self, width=width, size=self.size - skipped, offset=self.offset + skipped)


class Pointer(NamedTuple):
    place: Place
    address: Value
    is_awaited: Value | bool  # another block writes it

    def read(self, row: Any, column: Any, words: int, guard: Value) -> "Read":
        return Read(self, self.at(row, column), words, guard)

    def at(self, row: Any, column: Any) -> Value:
        return self.address + column * self.place.dtype.itemsize + row * self.place.stride


class Read(NamedTuple):
    pointer: Pointer
    address: Value
    words: int
    guard: Value


class Phase(ABC):
    """A frozen dataclass. `at` has a `Pointer` for each of its fields that is a `Place`."""

    def shared_bytes(self, blocks: int) -> dict[str, int]:
        return {}

    def load(self, block: "Block", at: Any) -> None:  # noqa: B027
        """The loaders' part. They fill as many slots as `run` takes."""

    @abstractmethod
    def run(self, block: "Block", at: Any) -> None: ...


class Ring:
    """Slots of shared memory, each with one barrier that says it is full and one that says it is free again."""

    def __init__(self, code: Code, start: Value, slots: int) -> None:
        self._code, self._full, self._free, self._memory, self.slots = code, start, start + 128, start + 256, slots
        self._count = code.variable("s32", 2 * slots)  # from here, looking back finds phases that count as complete

    def prepare(self, thread: Value) -> None:
        for barriers, arrivals in ((self._full, LOADERS), (self._free, WARPS)):
            self._code.emit("mbarrier.init.shared.b64", Address(barriers + thread * 8), arrivals, guard=thread < 16)
        self._code.emit("fence.mbarrier_init.release.cluster")

    def _barrier(self, barriers: Value, ahead: Any) -> Address:
        return Address(barriers + (self._count + ahead) % self.slots * 8)

    def _wait(self, barriers: Value, ahead: Any) -> None:
        barrier, parity = self._barrier(barriers, ahead), (self._count + ahead) // self.slots & 1
        with self._code.waiting() as again:
            again.set(~self._code.new("pred", "mbarrier.try_wait.parity.shared.b64", barrier, parity))

    def slot(self, ahead: int = 0) -> Value:
        return self._memory + (self._count + ahead) % self.slots * SLOT_BYTES

    def fill(self, copies: Sequence[tuple[Value, Value, Value]], is_long: bool = False) -> None:
        """Each loader's copies into the next slot: where in it, from where, and how many bytes, which may be none."""
        code, full = self._code, self._barrier(self._full, 0)
        policy = code.new("s64", "createpolicy.fractional.L2::evict_first.b64")
        self._wait(self._free, -self.slots)
        self._wait(self._full, -(_IN_FLIGHT_IF_LONG if is_long else _IN_FLIGHT))
        code.emit("mbarrier.arrive.expect_tx.shared.b64", "_", full, sum(size for _, _, size in copies))
        for offset, source, size in copies:
            name = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
            code.emit(name, Address(self.slot() + offset), Address(source), size, full, policy, guard=size >= 1)
        self._count.set(self._count + 1)

    def take(self, lane: Value, count: int) -> None:
        """Wait for the next `count` slots."""
        self._wait(self._full, lane.min(count - 1))
        self._code.emit("bar.warp.sync", -1)

    def release(self, lane: Value, count: int) -> None:
        self._code.emit("bar.warp.sync", -1)
        self._code.emit("mbarrier.arrive.shared.b64", "_", self._barrier(self._free, lane), guard=lane < count)
        self._count.set(self._count + count)


class Block:
    """What a phase writes its code with."""

    def __init__(self, count: int, areas: dict[str, int]) -> None:
        self.code = code = Code()
        self.count, self.number, self.thread = count, code.variable("s32", "%ctaid.x"), code.variable("s32", "%tid.x")
        self.warp, self.lane = self.thread // WARP, self.thread % WARP
        self.loader = (self.warp - WARPS) * 2 + self.lane
        start, used, self.shared = code.variable("s32", "$0"), 0, {}
        for name, size in areas.items():
            self.shared[name], used = start + used, used - size // -128 * 128
        self.ring = Ring(code, start + used, ring_slots(areas))
        self.kept: Any = None  # what a phase has worked out for later ones

    def meet(self) -> None:
        self.code.emit("bar.sync", _WORKERS_BARRIER, WORKERS)

    def receive(self, reads: Sequence[Read]) -> list[list[Value]]:
        """The words of each read, once they have been written."""
        code, results, awaited = self.code, [], dict[Pointer, list[Value]]()
        for read in reads:
            if read.pointer.is_awaited is False:
                results.append(code.load("global", read.address, read.words, guard=read.guard))
            else:
                results.append([code.variable("f32", 0) for _ in range(read.words)])
                awaited.setdefault(read.pointer, []).extend(results[-1])
        if awaited:
            with code.waiting() as again:
                for read, words in zip(reads, results, strict=True):
                    if read.pointer in awaited:
                        code.reload("relaxed.gpu.global", read.address, words, read.guard)
                again.set(summed([_is_unwritten(*item) for item in awaited.items()], or_))
            code.emit("bar.warp.sync", -1)
        return results

    def send(self, pointer: Pointer, row: Any, column: Any, values: list[Value], guard: Value) -> None:
        """One value, or two of 16 bits."""
        dtype = pointer.place.dtype
        word = values[0] if dtype == np.float32 else narrowed(dtype, values[0], values[-1])
        self.code.store("relaxed.gpu.global", pointer.at(row, column), [word], guard, 8 * dtype.itemsize * len(values))


def _is_unwritten(pointer: Pointer, words: list[Value]) -> Value:
    code, is_wide = words[0].code, pointer.place.dtype == np.float32
    most = summed(words, partial(code.new, "s32", "max.u32" if is_wide else "max.u16x2")).viewed("s32")
    found = most.equals(-1) if is_wide else (most >> 16).equals(0xFFFF) | (most & 0xFFFF).equals(0xFFFF)
    return found if pointer.is_awaited is True else found & pointer.is_awaited


def short_name(dtype: np.dtype) -> str:
    return "f16" if dtype == np.float16 else "bf16"


def narrowed(dtype: np.dtype, first: Value, second: Value) -> Value:
    return first.code.new("s32", f"cvt.rn.{short_name(dtype)}x2.f32", second, first)


def widened(dtype: np.dtype, words: list[Value]) -> list[Value]:
    words = [word.viewed("s32") for word in words]
    if dtype == np.int8:  # an integer in the low bits of a float adds itself to that, sooner than it is converted
        places = ((word ^ -0x7F7F7F80, 0x4B000000, 0x7440 + byte) for word in words for byte in range(4))
        return [words[0].code.new("f32", "prmt.b32", *operands) - (2**23 + 128) for operands in places]
    if dtype == np.float16:
        return [word.code.new("f32", "cvt.f32.f16", half) for word in words for half in (word, word >> 16)]
    return [half.viewed("f32") for word in words for half in (word << 16, word & -0x10000)]


def ring_slots(areas: dict[str, int]) -> int:
    return (SHARED_BYTES - 256 - sum(size + 128 for size in areas.values())) // SLOT_BYTES


Unit = tuple[Phase, ...]  # such as a layer. Equal units in a row become a loop.


def _places(unit: Unit) -> list[tuple[int, str, Place]]:
    fields = ((index, *item) for index, phase in enumerate(unit) for item in vars(phase).items())
    return [entry for entry in fields if isinstance(entry[2], Place)]


def _loop(block: Block, units: list[Unit], table: Value, step: Value, part: str) -> None:
    """Each phase's `part`, for equal `units`. The `table` has the addresses of their places."""
    code, places = block.code, [_places(unit) for unit in units]
    with code.repeat(len(units)) as turn:
        entries = table + turn * (8 * len(places[0]))
        for number, phase in enumerate(units[0]):
            pointers = {}
            for column, (index, name, place) in enumerate(places[0]):
                if index == number:
                    first, *rest = (each[column][2].operand == EXCHANGE for each in places)
                    (address,) = code.load("shared", entries + 8 * column, kind="s64")
                    address = address + step * place.step if place.step else address
                    pointers[name] = Pointer(place, address, first or (any(rest) and turn >= 1))
            getattr(phase, part)(block, SimpleNamespace(**pointers))


def program(units: Sequence[Unit], blocks: int, steps: int = 1) -> Code:
    """Its operands are the address of shared memory, and then those of the arrays."""
    places = [place for unit in units for _, _, place in _places(unit)]
    areas = {"table": 8 * len(places)}
    for phase in {phase: None for unit in units for phase in unit}:
        areas |= {name: max(size, areas.get(name, 0)) for name, size in phase.shared_bytes(blocks).items()}
    block = Block(blocks, areas)
    code, table, share = block.code, block.shared["table"], -(-len(places) * WARP // THREADS)
    block.ring.prepare(block.thread)
    for warp, start in enumerate(range(0, len(places), share)):
        with code.when(block.thread.equals(warp * WARP)):
            for index, place in enumerate(places[start : start + share], start):
                address = code.variable("s64", f"${place.operand + 1}") + place.offset
                code.store("shared", table + 8 * index, [address], bits=64)
    code.emit("bar.sync", 0, THREADS)
    for part, takes_part in (("run", block.warp < WARPS), ("load", (block.warp >= WARPS) & (block.lane < 2))):
        with code.when(takes_part), code.repeat(steps) as step:
            entries = table
            for _, group in groupby(units):
                _loop(block, alike := list(group), entries, step, part)
                entries += 8 * len(alike) * len(_places(alike[0]))
    return code
