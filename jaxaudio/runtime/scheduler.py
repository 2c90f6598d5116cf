"""The slot scheduler: continuous batching for every family, and for one request, a batch and the server alike."""

from collections import deque
from typing import Any, Generic

import jax
import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.runtime.decoder import Decoder, Seq, State
from jaxaudio.runtime.engine import Usage
from jaxaudio.runtime.ladder import Ladder


class Scheduler(Generic[Seq]):
    """Keeps one state on the device, at the smallest rungs of rows and capacity that hold the seated sequences."""

    def __init__(self, decoder: Decoder[Seq], batches: Ladder, usage: Usage) -> None:
        self._decoder = decoder
        self._batches = batches
        self._usage = usage
        # An accelerator gets its next call before the host reads the last one, so it never waits for the host.
        self._run_ahead = 0 if decoder.programs.device.platform == "cpu" else 1
        self._waiting: deque[Seq] = deque()
        self._seated: dict[Seq, None] = {}
        self._calls: deque[tuple[Any, dict[Seq, tuple[int, bool]]]] = deque()  # outputs, {sequence: (slot, is last)}
        self._failed: list[Seq] = []
        self._state: State = None
        self.rows = self.capacity = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._seated)

    def submit(self, sequence: Seq) -> None:
        if sequence.width > self._batches.top:
            raise JaxAudioError(f"This request needs {sequence.width} rows. Raise the batch size.")
        self._waiting.append(sequence)

    def cancel(self, sequence: Seq) -> None:
        if sequence in self._seated:
            self._unseat(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def step(self) -> list[tuple[Seq, bool]]:
        """Admit, decode and deliver. Returns each sequence that received outputs, and whether it has ended."""
        while len(self._calls) <= self._run_ahead and not self._awaits_urgent() and self._start_call():
            pass
        failed, self._failed = [(sequence, True) for sequence in self._failed], []
        return failed + (self._deliver() if self._calls else [])

    def _awaits_urgent(self) -> bool:
        return any(sequence.is_urgent for _, owners in self._calls for sequence in owners)

    def _start_call(self) -> bool:
        newcomers = self._choose_newcomers()
        running = [sequence for sequence in (*self._seated, *newcomers) if sequence.steps_left > 0]
        if not running:
            return False
        steps = self._decoder.steps_per_call
        everyone = [*self._seated, *newcomers]
        rows = self._batches.fit(sum(sequence.width for sequence in everyone))
        longest = max(sequence.length + min(steps, sequence.steps_left) for sequence in everyone)
        self._move_to(rows, self._decoder.capacities.fit(longest))
        self._seat(newcomers)
        for sequence in newcomers:
            try:
                sequence.begin()
            except Exception as error:
                sequence.error = error
                self._unseat(sequence)
                self._failed.append(sequence)
                running.remove(sequence)
        if not running:
            return False
        self._state, outputs = self._decoder.decode(self._state, running, self.rows)
        for leaf in jax.tree.leaves(outputs) if self._run_ahead else ():
            leaf.copy_to_host_async()
        useful = 0
        for sequence in running:
            taken = min(steps, sequence.steps_left)
            sequence.length += taken
            sequence.steps_left -= taken
            useful += taken * sequence.width
        self._usage.count("decode", useful, self.rows * steps)
        self._calls.append((outputs, {sequence: (sequence.slots[0], not sequence.steps_left) for sequence in running}))
        return True

    def _choose_newcomers(self) -> list[Seq]:
        free = self._batches.top - sum(sequence.width for sequence in self._seated)
        newcomers = []
        while self._waiting and self._waiting[0].width <= free:
            newcomers.append(self._waiting.popleft())
            free -= newcomers[-1].width
        return newcomers

    def _move_to(self, rows: int, capacity: int) -> None:
        """One rung at a time, so that the number of programs grows with the rungs and not with their pairs."""
        if self._state is None:
            self.rows, self.capacity = rows, capacity
        while (self.rows, self.capacity) != (rows, capacity):
            new_rows, new_capacity = self.rows, self.capacity
            if rows < self.rows or capacity == self.capacity:
                new_rows = self._batches.toward(self.rows, rows)
            else:
                new_capacity = self._decoder.capacities.toward(self.capacity, capacity)
            chosen: list[int] = []
            for sequence in self._seated:
                chosen += sequence.slots
                sequence.slots = list(range(len(chosen) - sequence.width, len(chosen)))
            self._state = self._take(chosen + [0] * (new_rows - len(chosen)), new_capacity)
            self.rows, self.capacity = new_rows, new_capacity

    def _take(self, slots: list[int], capacity: int) -> State:
        return self._decoder.regroup(self._state, np.array(slots, np.int32), rows=self.rows, capacity=capacity)

    def _seat(self, newcomers: list[Seq]) -> None:
        if not newcomers:
            return
        decoder = self._decoder
        taken = {slot for sequence in self._seated for slot in sequence.slots}
        free = (slot for slot in range(self.rows) if slot not in taken)
        groups: list[list[Seq]] = []
        room = 0
        for sequence in newcomers:
            sequence.slots = [next(free) for _ in range(sequence.width)]
            self._seated[sequence] = None
            if sequence.width > room:
                groups.append([])
                room = decoder.prefill_rows.top
            groups[-1].append(sequence)
            room -= sequence.width
        for group in groups:
            slots = [slot for sequence in group for slot in sequence.slots]
            rows = decoder.prefill_rows.fit(len(slots))
            new = decoder.prefill(group, rows, self.capacity)
            if self._state is None and rows == self.rows:
                self._state = new
                continue
            if self._state is None:
                self._state = decoder.make_blank(rows=self.rows, capacity=self.capacity)
            places = np.array(slots + [self.rows] * (rows - len(slots)), np.int32)
            self._state = decoder.place(self._state, new, places, rows=self.rows)

    def _deliver(self) -> list[tuple[Seq, bool]]:
        outputs, owners = self._calls.popleft()
        leaves, structure = jax.tree.flatten(outputs)
        leaves = [np.asarray(leaf) for leaf in leaves]
        delivered = []
        for sequence, (slot, is_last) in owners.items():
            try:
                ended = sequence.receive(jax.tree.unflatten(structure, [leaf[slot] for leaf in leaves])) or is_last
            except Exception as error:
                sequence.error, ended = error, True
            if ended:
                if sequence.keeps_state:
                    sequence.state = self._take(sequence.slots, self.capacity)
                self._unseat(sequence)
            delivered.append((sequence, ended))
        return delivered

    def _unseat(self, sequence: Seq) -> None:
        del self._seated[sequence]
        sequence.slots = []
        for _, owners in self._calls:
            owners.pop(sequence, None)
        if not self._seated:
            self._state = None
            self._calls.clear()
