"""A kernel is a list of phases, with a barrier for all blocks between them.

Weights do not depend on any phase, so each block streams its share of them through a ring in shared memory, ahead of
the phases that multiply them. The same phases also run in plain JAX, one block after another, for tests on any device.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaudio.nn.kernels.barriers import GridBarrier, wait_for_threads
from jaxaudio.nn.kernels.tiles import Registers, Tile

MOST_BLOCKS = 256  # two on each multiprocessor, where they share its 227 KiB of shared memory
RING_BYTES = 96 << 10
# Asked for at a time, before they are needed. With more, the barriers' own reads and writes queue behind them.
_BYTES_AHEAD = 8 << 10
MOST_SHARED = 6144  # entries of a vector that a block shares
COUNT = "barrier count"
Refs = Mapping[str, Any]


def input_type(weights: Any) -> Any:
    return jnp.bfloat16 if weights == jnp.int8 else weights


class Slab(NamedTuple):
    """Rows of a weight that one block multiplies: `rows` of them, from `start + block * rows`."""

    name: str
    start: int
    rows: int
    width: int  # as stored
    inputs: int  # weights in a row
    blocks: int  # that have one


class Phase(ABC):
    """It refers to arrays by name, and is hashable, so that equal layers are traced and compiled once."""

    is_prepared_first = False  # its loads would otherwise queue behind the weights

    @abstractmethod
    def blocks_wanted(self, refs: Refs) -> int: ...

    def slabs(self, refs: Refs, blocks: int) -> list[list[Slab]]:
        """Of each turn."""
        return []

    def prepare(self, block: "Block", refs: Refs) -> Any:  # noqa: B027
        """Load what no phase writes. It runs while the block would otherwise wait."""

    @abstractmethod
    def run(self, block: "Block", refs: Refs, prepared: Any) -> None: ...


@dataclass(frozen=True)
class Block:
    number: Any
    count: int
    refs: Refs
    ring: "_Ring | None" = None  # None in plain JAX
    vector: Any = None  # shared memory for one

    def shared(self, registers: Registers, x: jax.Array) -> jax.Array:
        """A vector of which each thread has a share, with all of it in each warp.

        If each warp read it from memory, thousands of them would queue for the same few cache lines.
        """
        if self.ring is None:
            return x
        place = self.vector.at[pl.ds(0, len(x))]
        place[...] = x
        wait_for_threads()
        return registers.load(place, 1)

    def if_among(self, count: int, work: Callable[[], None]) -> None:
        """Do `work` in the first `count` blocks only."""
        pl.when(count == self.count or self.number < count)(work)

    def registers(self, tile: Tile) -> Registers:
        return Registers(tile, self.ring is not None)

    def source(self, slab: Slab) -> Any:
        return self.refs[slab.name].at[pl.ds(slab.start + self.number * slab.rows, slab.rows)]

    def fetched(self, slab: Slab) -> Any:
        return self.source(slab) if self.ring is None else self.ring.wait(slab)

    def release(self, slabs: list[Slab]) -> None:
        if self.ring is not None:
            self.ring.release(self, slabs)


def _ring_places(slabs: Sequence[Slab], size: int) -> dict[Slab, range]:
    places, end = {}, 0
    for slab in slabs:
        start = end if end + slab.rows * slab.width <= size else 0
        places[slab] = range(start, end := start + slab.rows * slab.width)
    return places


class _Ring:
    def __init__(self, places: dict[Slab, range], memory: Any, arrived: Any) -> None:
        self._places, self._memory, self._arrived = places, memory, arrived
        self._numbers = {slab: number for number, slab in enumerate(places)}
        self._coming, self._held = list(places), list[Slab]()

    def _view(self, slab: Slab) -> Any:
        place = self._places[slab]
        return self._memory.at[pl.ds(place.start, len(place))].reshape(slab.rows, slab.width)

    def _has_room(self) -> bool:
        if not self._coming:
            return False
        wanted = self._places[self._coming[0]]
        taken = (self._places[slab] for slab in self._held)
        return all(place.stop <= wanted.start or place.start >= wanted.stop for place in taken)

    def fill(self, block: Block, needed: Sequence[Slab] = (), ahead: int = _BYTES_AHEAD) -> None:
        """As far as there is room, start to copy the slabs that are `needed`, and at least `ahead` bytes."""
        while self._has_room() and (ahead > 0 or any(slab in self._coming for slab in needed)):
            self._held.append(slab := self._coming.pop(0))
            ahead -= slab.rows * slab.width * self._memory.dtype.itemsize
            block.if_among(slab.blocks, partial(self._copy, block.source(slab), slab))

    def _copy(self, source: Any, slab: Slab) -> None:
        arrived = self._arrived.at[self._numbers[slab]]
        plgpu.copy_gmem_to_smem(source, self._view(slab), arrived, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

    def wait(self, slab: Slab) -> Any:
        assert slab in self._held, "a turn's slabs must fit in the ring together"
        plgpu.barrier_wait(self._arrived.at[self._numbers[slab]])
        return self._view(slab)

    def release(self, block: Block, slabs: list[Slab]) -> None:
        self._held = [slab for slab in self._held if slab not in slabs]
        if self._has_room():
            wait_for_threads()
            self.fill(block, [slab for slab in self._coming if slab.name == slabs[0].name])


def _run_phases(block: Block, phases: Sequence[Phase], refs: Refs) -> None:
    assert block.ring is not None
    barrier = GridBarrier(refs[COUNT], block.count) if len(phases) > 1 else None
    first = [index for index, phase in enumerate(phases[:2]) if index == 0 or phase.is_prepared_first]
    slabs = [[slab for turn in phase.slabs(refs, block.count) for slab in turn] for phase in phases]
    block.ring.fill(block, slabs[0], ahead=0)
    prepared = {index: phases[index].prepare(block, refs) for index in first}
    for index, phase in enumerate(phases):
        if barrier and index:
            barrier.arrive()
            if index not in prepared:
                prepared[index] = phase.prepare(block, refs)
            block.ring.fill(block, slabs[index])
            barrier.wait()
            block.ring.fill(block)
        phase.run(block, refs, prepared.pop(index))


def _in_plain_jax(phases: Sequence[Phase], refs: Refs, blocks: int) -> None:
    def one_block(phase: Phase, number: jax.Array, _: None) -> None:
        block = Block(number, blocks, refs)
        phase.run(block, refs, phase.prepare(block, refs))

    for phase in phases:
        jax.lax.fori_loop(0, blocks, partial(one_block, phase), None)


@partial(jax.jit, static_argnames=("name", "phases", "outputs", "interpret"))
def launch(
    name: str,
    phases: tuple[Phase, ...],
    inputs: dict[str, jax.Array],
    updated: dict[str, jax.Array],
    outputs: tuple[tuple[str, jax.ShapeDtypeStruct], ...],
    interpret: bool,
) -> dict[str, jax.Array]:
    """Returns the `outputs`, and the arrays that are `updated` in place. With several phases, those include COUNT."""
    fresh = dict(outputs)
    shapes = {**inputs, **updated, **fresh}
    blocks = max(phase.blocks_wanted(shapes) for phase in phases)
    blocks = min(blocks, MOST_BLOCKS) if len(phases) > 1 else blocks
    if interpret:
        kept = {key: jax.new_ref(array) for key, array in updated.items()}
        kept |= {key: jax.new_ref(jnp.full(out.shape, jnp.nan, out.dtype)) for key, out in fresh.items()}
        _in_plain_jax(phases, {key: jax.new_ref(array) for key, array in inputs.items()} | kept, blocks)
        return {key: jax.freeze(ref) for key, ref in kept.items()}
    slabs = [slab for phase in phases for turn in phase.slabs(shapes, blocks) for slab in turn]
    places, scratch = {}, list[Any]()
    if slabs:
        dtype = inputs[slabs[0].name].dtype
        places = _ring_places(slabs, RING_BYTES // dtype.itemsize)
        scratch = [
            plgpu.SMEM((max(place.stop for place in places.values()),), dtype),
            plgpu.Barrier(num_barriers=len(slabs)),
            plgpu.SMEM((max(slab.inputs for slab in slabs),), input_type(dtype)),
        ]

    settings = plgpu.CompilerParams(
        approx_math=True, unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
    )
    grid: Any = {"grid": (blocks,), "grid_names": ("block",), "compiler_params": settings}

    def run(kept: dict[str, Any]) -> dict[str, jax.Array]:
        def kernel(*given: Any) -> None:
            refs = dict(zip(itertools.chain(inputs, fresh), given, strict=False))
            memory, arrived, vector = given[len(refs) :] or [None] * 3
            block = Block(jax.lax.axis_index("block"), blocks, refs | kept, _Ring(places, memory, arrived), vector)
            _run_phases(block, phases, block.refs)

        kernel.__name__ = name
        made = plgpu.kernel(kernel, out_type=list(fresh.values()), scratch_types=scratch, **grid)(*inputs.values())
        return dict(zip(fresh, made, strict=True))

    kept = {key: jax.new_ref(array) for key, array in updated.items()}
    return run(kept) | {key: jax.freeze(ref) for key, ref in kept.items()}


def check_support() -> None:
    """Raises if this JAX cannot trace a kernel that changes an array in place, which JAX 0.10 cannot."""

    def changed(x: jax.Array) -> jax.Array:
        ref: Any = jax.new_ref(x)
        plgpu.kernel(lambda source: ref.set(source[...]), out_type=())(x)
        return jax.freeze(ref)

    jax.eval_shape(changed, jax.ShapeDtypeStruct((128,), jnp.float32))
