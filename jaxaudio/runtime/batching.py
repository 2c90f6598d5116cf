"""The stage that gathers items from many requests into calls of one program, by rung."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

import jax
import numpy as np

from jaxaudio.runtime.calls import Call, CallStage, Entry, Item, Urgency
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.program import CompileTask, Program
from jaxaudio.runtime.stages import Out, Pending


class Op(ABC, Generic[Item, Out]):
    """All that a family writes for a `BatchStage`. Each of the program's outputs has the rows as its first axis."""

    name: str  # in the padding figures
    program: Program
    rows: Ladder
    keys: Iterable[Any]  # those that warming up compiles
    # For a streaming network: makes the states of `size` rows. `program` then takes those and each row's slot first,
    # and returns the new states before its outputs.
    blank_states: Program | None = None

    @abstractmethod
    def key(self, item: Item) -> Any:
        """Items with equal keys can share a call. It is the item's rung, unless `rung` says otherwise."""

    @abstractmethod
    def length(self, item: Item) -> int:
        """How much of its rung is real work."""

    @abstractmethod
    def pack(self, items: list[Item], rows: int, key: Any) -> tuple[Any, ...]:
        """The program's arguments. With no items, they give the shapes to warm up."""

    @abstractmethod
    def unpack(self, item: Item, row: Any) -> Out:
        """The item's result, from its row of the outputs. If it raises, only the item's request fails."""

    def rung(self, key: Any) -> int:
        return key

    def static(self, key: Any) -> dict[str, Any]:
        return {}


@dataclass(eq=False)
class Lane:
    """One stream's slot in a stage's states. Its items keep their order, and never share a call."""

    slot: int | None = None
    queued: int = 0
    is_closed: bool = False


class BatchStage(CallStage[Item, Out], Generic[Item, Out]):
    def __init__(
        self,
        op: Op[Item, Out],
        batch_size: int,
        usage: Usage,
        min_fill: float = 0.0,
        patience: int = 0,
        calls_per_step: int | None = None,
        threaded: bool = False,
    ) -> None:
        """A call is padded to more rows only if `min_fill` of them are real. The rest are as in `CallStage`."""
        super().__init__(op.name, op.program.part, batch_size, usage, patience, calls_per_step, threaded)
        self.op, self._min_fill = op, min_fill
        self._rows = Ladder(op.rows.up_to_fit(batch_size))
        self._most_items = calls_per_step and min(batch_size, calls_per_step * self._rows.top)
        self._free_slots = list(range(batch_size))
        self._states: Any = None  # touched only by the thread that makes the calls

    def submit(self, item: Item, lane: Lane | None = None, urgency: Urgency = Urgency.NONE) -> Pending[Out]:
        self._queue.append(Entry(item, self.op.key(item), lane, urgency, pending := Pending[Out]()))
        if lane:
            lane.queued += 1
        return pending

    @contextmanager
    def lane(self) -> Iterator[Lane]:
        """Items that are still queued when the block ends are run, unless it ends with an exception."""
        lane = Lane()
        try:
            yield lane
        except BaseException:
            self._queue, lane.queued = [entry for entry in self._queue if entry.lane is not lane], 0
            raise
        finally:
            lane.is_closed = True
            self._free_if_done(lane)

    def _free_if_done(self, lane: Lane) -> None:
        if lane.is_closed and not lane.queued and lane.slot is not None:
            self._free_slots.append(lane.slot)  # calls run in order, so the next owner cannot overtake
            lane.slot = None

    def _ready(self, more_coming: bool) -> list[Entry]:
        """The first item of each lane that has a slot, and those without a lane that have waited enough."""
        self._queue = [entry for entry in self._queue if entry.lane or not entry.pending.is_dropped]
        alike, lanes, ready = Counter(entry.key for entry in self._queue), set(), []
        for entry in self._queue:
            entry.waited += 1
            if lane := entry.lane:
                if lane.slot is None and self._free_slots:
                    lane.slot = self._free_slots.pop()
                if lane.slot is not None and lane not in lanes:
                    ready.append(entry)
                lanes.add(lane)
            elif not self._can_wait(entry, more_coming) or alike[entry.key] >= self._rows.top:
                ready.append(entry)
        if self._most_items:
            ready.sort(key=lambda entry: (entry.urgency < Urgency.FIRST, -entry.waited, entry.key))
        return ready[: self._most_items]

    def _next_calls(self, more_coming: bool) -> list[Call]:
        by_key: dict[Any, list[Entry]] = {}
        for entry in self._ready(more_coming):
            by_key.setdefault(entry.key, []).append(entry)
        for alike in by_key.values():
            rest = alike[len(alike) - len(alike) % self._rows.top :]  # which would leave a call partly empty
            if all(entry.lane and self._can_wait(entry, more_coming) for entry in rest):
                del alike[len(alike) - len(rest) :]
        chosen = {entry for alike in by_key.values() for entry in alike}
        self._queue = [entry for entry in self._queue if entry not in chosen]
        calls = []
        for key, alike in by_key.items():
            while alike:
                rows = self._rung_for(len(alike))
                group, alike = alike[:rows], alike[rows:]
                slots = [self._use_slot(entry.lane) for entry in group if entry.lane]
                calls.append(Call(group, partial(self._call, group, rows, slots), partial(self._unpacked, group)))
                useful = sum(self.op.length(entry.item) for entry in group)
                self._usage.count(self.op.name, useful, rows * self.op.rung(key))
        return calls

    def _rung_for(self, count: int) -> int:
        rung = self._rows.fit(min(count, self._rows.top))
        is_too_empty = count < self._min_fill * rung and rung > self._rows.rungs[0]
        return self._rows.toward(rung, 0) if is_too_empty else rung

    def _use_slot(self, lane: Lane) -> int:
        slot, lane.queued = lane.slot, lane.queued - 1
        self._free_if_done(lane)
        assert slot is not None
        return slot

    def _call(self, group: list[Entry], rows: int, slots: list[int]) -> Any:
        op, key = self.op, group[0].key
        arguments = op.pack([entry.item for entry in group], rows, key)
        if op.blank_states is None:
            outputs = op.program(*arguments, **op.static(key))
        else:
            places = np.array(slots + [self._batch_size] * (rows - len(slots)), np.int32)  # past the end is dropped
            states, self._states = self._states or op.blank_states(size=self._batch_size), None
            self._states, outputs = op.program(states, places, *arguments, **op.static(key))
        return outputs

    def _unpacked(self, group: list[Entry], outputs: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(outputs)
        results: list[Any] = []
        for entry, *row in zip(group, *leaves, strict=False):
            try:
                results.append(self.op.unpack(entry.item, jax.tree.unflatten(structure, row)))
            except Exception as error:
                results.append(error)
        return results

    def _tasks(self, rungs: Iterable[int], keys: Iterable[Any]) -> Iterator[CompileTask]:
        op, states = self.op, None
        if op.blank_states is not None:
            yield (blank := op.blank_states.task(size=self._batch_size))
            states = blank.result_shapes()
        for rows, key in itertools.product(rungs, keys):
            leading = () if states is None else (states, np.zeros(rows, np.int32))
            yield op.program.task(*leading, *op.pack([], rows, key), **op.static(key))

    def tasks_for(self, count: int, keys: Iterable[Any]) -> Iterator[CompileTask]:
        """For `count` items with each of these keys."""
        return self._tasks([self._rung_for(count)], keys)

    def tasks_within(self, rows: int, longest: int) -> Iterator[CompileTask]:
        return self._tasks(self._rows.up_to_fit(rows), self.op.keys)

    def compile_tasks(self) -> Iterator[CompileTask]:
        return self._tasks(self._rows, self.op.keys)
