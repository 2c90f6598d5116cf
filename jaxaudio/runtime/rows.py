"""Moving rows between state pytrees. A leaf's first axis is its rows, or a multiple: each row's heads in turn."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.program import CompileTask, Programs

State = Any


def _entries(leaf: jax.Array, rows: int, chosen: jax.Array) -> jax.Array:
    per_row = len(leaf) // rows
    return (chosen[:, None] * per_row + jnp.arange(per_row)).reshape(-1)


# A state has dozens of leaves of one shape. Under `jax.jit`, they share one trace.
@functools.partial(jax.jit, static_argnums=0)
def _take(rows: int, chosen: jax.Array, leaf: jax.Array) -> jax.Array:
    return jnp.take(leaf, _entries(leaf, rows, chosen), axis=0, mode="clip")


@functools.partial(jax.jit, static_argnums=0)
def _put(rows: int, chosen: jax.Array, old: jax.Array, part: jax.Array) -> jax.Array:
    return old.at[_entries(old, rows, chosen)].set(part, mode="drop", unique_indices=True)


def take_rows(state: Any, rows: int, chosen: jax.Array) -> Any:
    """The `chosen` of the `rows` in `state`. An index past the end repeats the last entry."""
    return jax.tree.map(functools.partial(_take, rows, chosen), state)


def put_rows(state: Any, rows: int, chosen: jax.Array, new: Any) -> Any:
    """`state` with the rows of `new` at `chosen`. A row whose index is past the end is dropped."""
    # A GPU writes 16-bit values one at a time, atomically, unless it knows that no two indices are equal.
    distinct = jnp.where(chosen < rows, chosen, rows + jnp.arange(len(chosen)))
    return jax.tree.map(functools.partial(_put, rows, distinct), state, new)


def _resized(state: Any, like: Any) -> Any:
    """Each leaf cropped, or padded with zeros, to the shape it has in `like`."""

    def resize(leaf: jax.Array, model: Any) -> jax.Array:
        edges = [(0, wanted - size, 0) for size, wanted in zip(leaf.shape, model.shape, strict=True)]
        return jax.lax.pad(leaf, jnp.zeros((), leaf.dtype), edges)

    return jax.tree.map(resize, state, like)


class RowMover:
    """The programs that make blank states of one kind, and move rows between their rungs."""

    def __init__(
        self, programs: Programs, blank: Callable[[int, int], State], capacities: Ladder, by_row: bool = False
    ) -> None:
        """`blank(rows, capacity)` is traced, and its rows must be harmless to step.

        With `by_row`, a move takes each row out and places it again. That takes more calls and far fewer programs.
        """
        self.programs, self.capacities, self.by_row = programs, capacities, by_row

        def regroup(state: State, chosen: jax.Array, rows: int, capacity: int) -> State:
            return _resized(take_rows(state, rows, chosen), jax.eval_shape(lambda: blank(len(chosen), capacity)))

        self.blank = programs.add("slots", blank)
        self.regroup = programs.add("slots", regroup)
        self.place = programs.add(
            "slots", lambda state, new, slots, rows: put_rows(state, rows, slots, new), donate=[0]
        )
        self.shapes = functools.cache(lambda rows, capacity: programs.shapes_of(lambda: blank(rows, capacity)))

    def resized(self, row: State, capacity: int, wanted: int) -> State:
        """A state of one row, at another capacity."""
        while capacity != wanted:
            capacity = self.capacities.toward(capacity, wanted)
            row = self.regroup(row, np.zeros(1, np.int32), rows=1, capacity=capacity)
        return row

    def _regroup_task(self, rows: int, capacity: int, new_rows: int, new_capacity: int) -> CompileTask:
        chosen = np.zeros(new_rows, np.int32)
        task = self.regroup.task(self.shapes(rows, capacity), chosen, rows=rows, capacity=new_capacity)
        return task.in_group(self.regroup, rows, new_rows)

    def _place_task(self, rows: int, capacity: int, count: int) -> CompileTask:
        states = self.shapes(rows, capacity), self.shapes(count, capacity)
        return self.place.task(*states, np.zeros(count, np.int32), rows=rows).in_group(self.place, rows, count)

    def single_row_tasks(self, sources: Ladder, capacities: Ladder, places: Iterable[int]) -> Iterator[CompileTask]:
        """Taking one row out of states of `sources` rows, resizing it, and putting it in those of `places` rows."""
        for capacity in capacities:
            yield from (self._regroup_task(rows, capacity, 1, capacity) for rows in sources if rows > 1)
            yield from (self._regroup_task(1, capacity, 1, other) for other in _neighbours(capacities, capacity))
            for rows in places:
                yield self.blank.task(rows=rows, capacity=capacity).in_group(self.blank, rows)
                if rows > 1:
                    yield self._place_task(rows, capacity, 1)

    def compile_tasks(self, batches: Ladder, capacities: Ladder, prefill_rows: Ladder) -> Iterator[CompileTask]:
        """Every move that a decode stage makes on these ladders, short of keeping a sequence's state."""
        if self.by_row:
            yield from self.single_row_tasks(batches, capacities, batches)
        for capacity, rows in itertools.product(capacities, batches):
            yield self.blank.task(rows=rows, capacity=capacity).in_group(self.blank, rows)
            if rows > 1 or prefill_rows.rungs[0] > 1:
                yield from (self._place_task(rows, capacity, count) for count in prefill_rows.up_to_fit(rows))
            if not self.by_row:
                moves = [(other, capacity) for other in _neighbours(batches, rows)]
                moves += [(rows, other) for other in _neighbours(capacities, capacity)]
                yield from (self._regroup_task(rows, capacity, *move) for move in moves)


def _neighbours(ladder: Ladder, rung: int) -> list[int]:
    return [ladder.toward(rung, end) for end in (ladder.rungs[0], ladder.top) if end != rung]
