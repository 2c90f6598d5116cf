"""The decode stage: continuous batching for every family, and for one request, a batch and the server alike."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, cast

import jax
import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.runtime.decoder import Decoder, Seq
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.program import CompileTask
from jaxaudio.runtime.rows import State
from jaxaudio.runtime.stages import Stage


class DecodeStage(Stage, Generic[Seq]):
    """Keeps one state on the device, at the smallest rungs of rows and capacity that hold the running sequences."""

    def __init__(self, decoder: Decoder[Seq], batches: Ladder, usage: Usage) -> None:
        self.decoder, self.part = decoder, decoder.part
        self._mover, self._batches, self._usage = decoder.mover, batches, usage
        self._run_ahead = decoder.mover.programs.backend.run_ahead
        self._paused: dict[Seq, None] = {}
        self._waiting: dict[Seq, int] = {}  # with the number of calls made before each came
        self._calls_made = 0
        self._running: dict[Seq, None] = {}
        self._calls: deque[tuple[Any, dict[Seq, tuple[int, bool]]]] = deque()  # outputs, {sequence: (slot, is last)}
        self._state: State = None
        self.rows = self.capacity = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @contextmanager
    def open(self, sequence: Seq) -> Iterator[Seq]:
        """Decode `sequence` until it has `ended`. Leaving the block frees its rows."""
        if len(sequence.prompts) > self._batches.top:
            raise JaxAudioError(f"This request needs {len(sequence.prompts)} rows. Raise the batch size.")
        self._paused[sequence] = None
        self._resume(sequence)
        try:
            yield sequence
        finally:
            self._remove(sequence)

    def _remove(self, sequence: Seq) -> None:
        self._paused.pop(sequence, None)
        self._waiting.pop(sequence, None)
        if sequence in self._running:
            self._free_rows(sequence)

    def _own_work(self, sequence: Seq, work: Callable[..., Any], *arguments: Any) -> Any:
        """If a sequence's work on the host raises, that ends the sequence and no other."""
        try:
            return work(*arguments)
        except Exception as error:
            self._remove(sequence)
            sequence.end(error)
            return None

    def _resume(self, sequence: Seq) -> None:
        if self._own_work(sequence, sequence.resume):
            del self._paused[sequence]
            self._waiting[sequence] = self._calls_made

    def step(self, more_coming: bool = False) -> bool:
        for sequence in list(self._paused):
            self._resume(sequence)
        if not self.busy:
            return False
        while len(self._calls) <= self._run_ahead and not self._awaits_urgent() and self._start_call():
            pass
        if self._calls:
            self._deliver()
        return True

    def _awaits_urgent(self) -> bool:
        return any(sequence.is_urgent for _, owners in self._calls for sequence in owners)

    def _start_call(self) -> bool:
        newcomers, rows = self._choose_newcomers()
        everyone, steps = [*self._running, *newcomers], self.decoder.steps_per_call
        if not any(sequence.steps_left > 0 for sequence in everyone):
            return False
        longest = max(sequence.length + min(steps, sequence.steps_left) for sequence in everyone)
        self._move_to(self._batches.fit(rows), self.decoder.capacities.fit(longest))
        self._assign_slots(newcomers)
        stepping = [sequence for sequence in self._running if sequence.steps_left > 0]
        if not stepping:
            return False
        self._state, outputs = self.decoder.decode(self._state, stepping, self.rows)
        for leaf in jax.tree.leaves(outputs) if self._run_ahead else ():
            leaf.copy_to_host_async()
        useful, filled, self._calls_made = 0, 0, self._calls_made + 1
        for sequence in stepping:
            taken = min(steps, sequence.steps_left)
            sequence.length += taken
            sequence.steps_left -= taken
            useful += taken * len(sequence.slots)
            filled += sequence.length
        self._usage.count("decode", useful, self.rows * steps)
        self._usage.count("capacity", filled // len(stepping), self.capacity)  # in the mean row
        self._calls.append((outputs, {sequence: (sequence.slots[0], not sequence.steps_left) for sequence in stepping}))
        return True

    def _choose_newcomers(self) -> tuple[list[Seq], int]:
        """Those that fit, and the rows that are in use with them."""
        rows, newcomers = sum(len(sequence.slots) for sequence in self._running), []
        for sequence in sorted(self._waiting, key=self._turn) if rows < self._batches.top else ():
            if rows + len(sequence.prompts) > self._batches.top:
                break
            del self._waiting[sequence]
            newcomers.append(sequence)
            rows += len(sequence.prompts)
        return newcomers, rows

    def _turn(self, sequence: Seq) -> tuple[int, bool, int]:
        """Of those that came together, the longest start first, so that the batch does not end on a few of them."""
        return self._waiting[sequence], not sequence.is_urgent, -sequence.steps_left

    def _move_to(self, rows: int, capacity: int) -> None:
        if self._state is None:
            self.rows, self.capacity = rows, capacity
        while (self.rows, self.capacity) != (rows, capacity):
            slots = self._close_up_slots()
            if self._mover.by_row:
                self._move_by_row(slots, rows, capacity)
            elif rows < self.rows or capacity == self.capacity:
                self._regroup(slots, self._batches.toward(self.rows, rows), self.capacity)
            else:
                self._regroup(slots, self.rows, self.decoder.capacities.toward(self.capacity, capacity))

    def _close_up_slots(self) -> list[int]:
        """Number the rows from zero, and return where they were."""
        earlier: list[int] = []
        for sequence in self._running:
            earlier += sequence.slots
            sequence.slots = list(range(len(earlier) - len(sequence.slots), len(earlier)))
        return earlier

    def _regroup(self, slots: list[int], rows: int, capacity: int) -> None:
        """To a neighbouring rung, so that the number of programs grows with the rungs and not with their pairs."""
        chosen = np.array(slots + [0] * (rows - len(slots)), np.int32)
        self._state = self._mover.regroup(self._state, chosen, rows=self.rows, capacity=capacity)
        self.rows, self.capacity = rows, capacity

    def _move_by_row(self, slots: list[int], rows: int, capacity: int) -> None:
        mover = self._mover
        taken, self._state = deque(self._row(slot) for slot in slots), None
        for slot in range(len(slots)):
            row = mover.resized(taken.popleft(), self.capacity, capacity)
            if rows > 1:
                state = self._state or mover.blank(rows=rows, capacity=capacity)
                row = mover.place(state, row, np.array([slot], np.int32), rows=rows)
            self._state = row
        self.rows, self.capacity = rows, capacity

    def _row(self, slot: int) -> State:
        if self.rows == 1:
            return self._state
        return self._mover.regroup(self._state, np.array([slot], np.int32), rows=self.rows, capacity=self.capacity)

    def _assign_slots(self, newcomers: list[Seq]) -> None:
        if not newcomers:
            return
        taken = {slot for sequence in self._running for slot in sequence.slots}
        free = (slot for slot in range(self.rows) if slot not in taken)
        for sequence in newcomers:
            sequence.slots = [next(free) for _ in sequence.prompts]
            self._running[sequence] = None
        prompts = [prompt for sequence in newcomers for prompt in sequence.prompts]
        slots = [slot for sequence in newcomers for slot in sequence.slots]
        self._state = self.decoder.with_prompts(self._state, prompts, slots, self.rows, self.capacity)
        for lengths, rows, rung in self.decoder.prefill_calls(prompts):
            self._usage.count("prefill", sum(lengths), rows * rung)
        for sequence in newcomers:
            self._own_work(sequence, sequence.begin)

    def _deliver(self) -> None:
        outputs, owners = self._calls.popleft()
        leaves, structure = jax.tree.flatten(outputs)
        unflatten = cast(Any, structure).unflatten  # `jax.tree`'s is two more calls for every row
        rows = list(zip(*map(np.asarray, leaves), strict=True))
        for sequence, (slot, is_last) in owners.items():
            stopped = self._own_work(sequence, sequence.receive, unflatten(rows[slot]))
            if (stopped or is_last) and sequence in self._running:
                if sequence.keeps_state:
                    sequence.state, sequence.capacity = self._row(sequence.slots[0]), self.capacity
                self._free_rows(sequence)
                self._paused[sequence] = None
                if self._own_work(sequence, sequence.is_finished):
                    del self._paused[sequence]
                    sequence.end()

    def _free_rows(self, sequence: Seq) -> None:
        del self._running[sequence]
        sequence.slots = []
        for _, owners in self._calls:
            owners.pop(sequence, None)
        if not self._running:
            self._state = None
            self._calls.clear()

    def tasks_for(self, count: int, lengths: Iterable[int]) -> Iterator[CompileTask]:
        """Of prefill and decoding, for `count` rows that pass through caches of these `lengths`, shortest first."""
        decoder, rows = self.decoder, self._batches.fit(min(count, self._batches.top))
        capacities = [decoder.capacities.fit(length) for length in lengths]
        for _, _, group in decoder.prefill_rows.pieces(min(count, rows)):
            yield from decoder.prefill_tasks(group, capacities[0])
        yield from (task for capacity in capacities for task in decoder.tasks(rows, capacity))

    def tasks_within(self, rows: int, longest: int) -> Iterator[CompileTask]:
        batches, capacities = self._batches.up_to_fit(rows), self.decoder.capacities.up_to_fit(longest)
        yield from self.decoder.compile_tasks(Ladder(batches), Ladder(capacities))
        yield from self._mover.compile_tasks(Ladder(batches), Ladder(capacities), self.decoder.prefill_rows)

    def compile_tasks(self) -> Iterator[CompileTask]:
        yield from self.tasks_within(self._batches.top, self.decoder.capacities.top)
        if self.decoder.pauses:
            places = self.decoder.prefill_rows.up_to_fit(self._batches.top)
            yield from self._mover.single_row_tasks(self._batches, self.decoder.capacities, places)
