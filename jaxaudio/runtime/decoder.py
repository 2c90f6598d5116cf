"""What a model family gives the decode stage: sequences, and the programs that advance them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.program import CompileTask
from jaxaudio.runtime.rows import RowMover, State


class Sequence(ABC):
    """One stretch of autoregressive decoding, as the host sees it.

    To pause, a sequence sets `keeps_state`, stops, and denies `is_finished`. Once `resume` is true, the decoder's
    `prefill` carries on from `state`. Its rows may be stepped once more after it stops, so they must stand still.
    """

    keeps_state = False
    is_urgent = False  # someone waits for its next outputs, so no later call may be queued ahead of their use

    def __init__(self, length: int, steps_left: int) -> None:
        self.length = length  # at least the cache positions filled after prefill; the stage adds its steps
        self.steps_left = steps_left  # the stage counts this down, and stops the sequence at zero
        self.slots: list[int] = []  # where its rows are now; they move between calls
        self.state: State = None  # its first row once it has stopped, if `keeps_state`
        self.capacity = 0  # of `state`
        self._ended = False
        self._error: Exception | None = None

    @property
    def prompts(self) -> list[Any]:
        """What `Decoder.prefill` is given for each row that it owns. Guidance takes two."""
        return [self]

    @property
    def ended(self) -> bool:
        """A fault in its own work on the host is raised here, where only its recipe meets it."""
        if self._error:
            raise self._error
        return self._ended

    def end(self, error: Exception | None = None) -> None:
        self._ended, self._error = True, error

    def resume(self) -> bool:
        """Make ready for prefill. False if more input has to come first."""
        return True

    def begin(self) -> None:  # noqa: B027
        """The host's work before its first step, done while an accelerator is busy with the prefill."""

    @abstractmethod
    def receive(self, outputs: Any) -> bool:
        """Take its first row of one decode call's outputs, as NumPy arrays. True if it has stopped."""

    def is_finished(self) -> bool:
        """Asked once each time that it stops."""
        return True


Seq = TypeVar("Seq", bound=Sequence)


class Decoder(ABC, Generic[Seq]):
    """A family's prefill and decode step. It holds no request's state, so several engines can share one."""

    pauses = False  # whether a sequence may leave with its state, and come back
    prefill_lengths: Ladder | None = None  # if `prefill` reads its prompts in pieces, on these rungs

    def __init__(self, mover: RowMover, prefill_rows: Ladder, steps_per_call: int, part: str = "lm") -> None:
        self.mover, self.capacities, self.part = mover, mover.capacities, part
        self.prefill_rows = prefill_rows  # how many rows one prefill takes
        self.steps_per_call = steps_per_call

    @abstractmethod
    def prefill(self, prompts: list[Any], rows: int, capacity: int) -> State:
        """A new state whose first rows have read `prompts`, in order."""

    @abstractmethod
    def decode(self, state: State, sequences: list[Seq], rows: int) -> tuple[State, Any]:
        """Start `steps_per_call` steps, consuming `state`. Each output's first axis is the rows."""

    @abstractmethod
    def tasks(self, rows: int, capacity: int) -> Iterator[CompileTask]:
        """Of `decode`, at one pair of rungs."""

    def prefill_tasks(self, rows: int, capacity: int) -> Iterator[CompileTask]:
        yield from ()

    def compile_tasks(self, batches: Ladder, capacities: Ladder) -> Iterator[CompileTask]:
        """At every rung. The stage adds the moves between them."""
        for capacity in capacities:
            for rows in reversed(batches.rungs):
                tasks = enumerate(self.tasks(rows, capacity))
                yield from (task.in_group(self.part, rows, index) for index, task in tasks)
            for rows in self.prefill_rows.up_to_fit(batches.top):
                yield from self.prefill_tasks(rows, capacity)

    def prompt_length(self, prompt: Any) -> int:
        """How much `prefill` reads for it. A decoder with `prefill_lengths` defines this."""
        raise NotImplementedError

    def prefill_calls(self, prompts: list[Any]) -> Iterator[tuple[list[int], int, int]]:
        """For each call that reads `prompts`: the real length in each of its rows, and its rungs of rows and length."""
        if self.prefill_lengths is None:
            return
        for start, count, rows in self.prefill_rows.pieces(len(prompts)):
            lengths = list(map(self.prompt_length, prompts[start : start + count]))
            for first, size, rung in self.prefill_lengths.pieces(max(lengths)):
                yield [min(max(length - first, 0), size) for length in lengths], rows, rung

    def with_prompts(self, state: State, prompts: list[Any], slots: list[int], rows: int, capacity: int) -> State:
        """`state`, or a blank one for None, with each prompt read into its slot."""
        for start, count, rung in self.prefill_rows.pieces(len(prompts)):
            new = self.prefill(prompts[start : start + count], rung, capacity)
            if state is None and rung == rows:
                state = new
                continue
            places = np.array(slots[start : start + count] + [rows] * (rung - count), np.int32)
            state = self.mover.place(state or self.mover.blank(rows=rows, capacity=capacity), new, places, rows=rows)
        return state
