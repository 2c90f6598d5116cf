"""What a model family gives the scheduler: sequences, and the programs that advance them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.runtime.rows import put_rows, resized, take_rows

State = Any  # a pytree laid out as `jaxaudio.runtime.rows` describes


class Sequence(ABC):
    """One stretch of autoregressive decoding, as the host sees it.

    To pause, a sequence sets `keeps_state` and ends. It is submitted again with more input, and the decoder's `prefill`
    carries on from `state`. Its rows may be stepped once more after it ends, so they must stand still on the device.
    """

    width = 1  # rows that it owns; two under guidance
    keeps_state = False
    is_urgent = False  # someone waits for its next outputs, so no later call may be queued ahead of their use

    def __init__(self, length: int, steps_left: int) -> None:
        self.length = length  # at least the cache positions filled after prefill; the scheduler adds its steps
        self.steps_left = steps_left  # the scheduler counts this down, and ends the sequence at zero
        self.slots: list[int] = []  # where its rows are now; they move between calls
        self.state: State = None  # its own rows once it has ended, if `keeps_state`
        self.error: Exception | None = None  # raised by its own work on the host, which has ended it

    def begin(self) -> None:  # noqa: B027
        """The host's work before its first step, done while an accelerator is busy with the prefill."""

    @abstractmethod
    def receive(self, outputs: Any) -> bool:
        """Take its first row of one decode call's outputs, as NumPy arrays. True if it has ended."""


Seq = TypeVar("Seq", bound=Sequence)


class Decoder(ABC, Generic[Seq]):
    """A family's prefill and decode step. It holds no request's state, so several schedulers can share one."""

    def __init__(self, programs: Programs, capacities: Ladder, prefill_rows: Ladder, steps_per_call: int) -> None:
        self.programs = programs
        self.capacities = capacities
        self.prefill_rows = prefill_rows  # how many rows one prefill takes
        self.steps_per_call = steps_per_call
        self.make_blank = programs.add("slots", self.blank)
        self.regroup = programs.add("slots", self._regroup)
        self.place = programs.add("slots", self._place, donate=[0])

    @abstractmethod
    def blank(self, rows: int, capacity: int) -> State:
        """A state of empty rows, which must be harmless to step. Traced."""

    @abstractmethod
    def prefill(self, sequences: list[Seq], rows: int, capacity: int) -> State:
        """A new state whose first rows are those of `sequences`, in order."""

    @abstractmethod
    def decode(self, state: State, sequences: list[Seq], rows: int) -> tuple[State, Any]:
        """Start `steps_per_call` steps, consuming `state`. Each output's first axis is the rows."""

    def state_shapes(self, rows: int, capacity: int) -> State:
        return self.programs.shapes_of(lambda: self.blank(rows, capacity))

    def _regroup(self, state: State, chosen: jax.Array, rows: int, capacity: int) -> State:
        return resized(take_rows(state, rows, chosen), jax.eval_shape(lambda: self.blank(len(chosen), capacity)))

    def _place(self, state: State, new: State, slots: jax.Array, rows: int) -> State:
        return put_rows(state, rows, slots, new)

    def slot_tasks(self, batches: Ladder) -> Iterator[CompileTask]:
        """Compile every move that a scheduler makes on these ladders, short of keeping a sequence's state."""
        for capacity in self.capacities:
            for rows in batches:
                state = self.state_shapes(rows, capacity)
                yield self.make_blank.task(rows=rows, capacity=capacity)
                moves = [(other, capacity) for other in _neighbours(batches, rows)]
                for new_rows, new_capacity in moves + [
                    (rows, other) for other in _neighbours(self.capacities, capacity)
                ]:
                    yield self.regroup.task(state, np.zeros(new_rows, np.int32), rows=rows, capacity=new_capacity)
                for group in self.prefill_rows.up_to_fit(rows):
                    new = self.state_shapes(group, capacity)
                    yield self.place.task(state, new, np.zeros(group, np.int32), rows=rows)


def _neighbours(ladder: Ladder, rung: int) -> list[int]:
    return [ladder.toward(rung, end) for end in (ladder.rungs[0], ladder.top) if end != rung]
