"""The stage that gathers items from many requests into calls of one program, by rung."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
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
    most_rows = 1  # of one item. With more, its rows all have its slot, and `unpack` is given them all.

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

    def rows_of(self, item: Item) -> int:
        return 1

    def rung(self, key: Any) -> int:
        return key

    def static(self, key: Any) -> dict[str, Any]:
        return {}


@dataclass(eq=False, slots=True)
class Lane:
    """One stream's slot in a stage's states. Its items keep their order, and never share a call.

    Items that are still queued when its block ends are run, unless it ends with an exception.
    """

    stage: "BatchStage"
    slot: int | None = None
    queued: int = 0
    is_closed: bool = False

    def __enter__(self) -> "Lane":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.stage.close(self, drops_items=failure is not None)


class BatchStage(CallStage[Item, Out], Generic[Item, Out]):
    def __init__(
        self,
        op: Op[Item, Out],
        batch_size: int,
        usage: Usage,
        min_fill: float = 0.0,
        patience: int = 0,
        threaded: bool = False,
    ) -> None:
        """A call is padded to more rows only if `min_fill` of them are real. The rest are as in `CallStage`."""
        super().__init__(op.name, op.program.part, batch_size, usage, patience, None, threaded)
        self.op, self._min_fill = op, min_fill
        self._rows = Ladder(op.rows.up_to_fit(max(batch_size, op.most_rows)))
        self.most_rows = self._rows.top
        self._free_slots = list(range(batch_size))
        self._states: Any = None  # touched only by the thread that makes the calls

    def submit(self, item: Item, lane: Lane | None = None, urgency: Urgency = Urgency.NONE) -> Pending[Out]:
        self._queue.append(Entry(item, self.op.key(item), lane, urgency, pending := Pending[Out]()))
        if lane:
            lane.queued += 1
        return pending

    def lane(self) -> Lane:
        return Lane(self)

    def close(self, lane: Lane, drops_items: bool) -> None:
        if drops_items:
            self._queue, lane.queued = [entry for entry in self._queue if entry.lane is not lane], 0
        lane.is_closed = True
        self._free_if_done(lane)

    def _free_if_done(self, lane: Lane) -> None:
        if lane.is_closed and not lane.queued and lane.slot is not None:
            self._free_slots.append(lane.slot)  # calls run in order, so the next owner cannot overtake
            lane.slot = None

    def _ready(self) -> dict[Any, list[Entry]]:
        """By key: the first item of each lane that has a slot, and those without a lane."""
        self._queue = [entry for entry in self._queue if entry.lane or not entry.pending.is_dropped]
        lanes, ready = set(), defaultdict(list)
        for entry in self._queue:
            entry.waited += 1
            if lane := entry.lane:
                if lane.slot is None and self._free_slots:
                    lane.slot = self._free_slots.pop()
                if lane.slot is None or lane in lanes:
                    continue
                lanes.add(lane)
            ready[entry.key].append(entry)
        return ready

    def _groups(self, alike: list[Entry], more_coming: bool) -> Iterator[tuple[list[Entry], int]]:
        """The entries of each call, and its rung of rows. Those that would leave the last partly empty may wait."""
        ends = list(itertools.accumulate((self.op.rows_of(entry.item) for entry in alike), initial=0))
        first = 0
        while left := ends[-1] - ends[first]:
            if left < self.most_rows and all(self._can_wait(entry, more_coming) for entry in alike[first:]):
                return
            rows = max(self._rung_for(left), self._rows.fit(ends[first + 1] - ends[first]))
            last = bisect.bisect_right(ends, ends[first] + rows) - 1
            yield alike[first:last], rows
            first = last

    def _next_calls(self, more_coming: bool) -> list[Call]:
        calls, op = [], self.op
        for key, alike in self._ready().items():
            for group, rows in self._groups(alike, more_coming):
                slots = [self._use_slot(entry.lane) for entry in group if entry.lane]
                calls.append(Call(group, partial(self._call, group, rows, slots), partial(self._unpacked, group)))
                self._usage.count(op.name, sum(op.length(entry.item) for entry in group), rows * op.rung(key))
        chosen = {entry for call in calls for entry in call.group}
        self._queue = [entry for entry in self._queue if entry not in chosen]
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
            slots = [slot for slot, entry in zip(slots, group, strict=True) for _ in range(op.rows_of(entry.item))]
            places = np.array(slots + [self._batch_size] * (rows - len(slots)), np.int32)  # past the end is dropped
            states, self._states = self._states or op.blank_states(size=self._batch_size), None
            self._states, outputs = op.program(states, places, *arguments, **op.static(key))
        return outputs

    def _unpacked(self, group: list[Entry], outputs: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(outputs)
        results: list[Any] = []
        end = 0
        for entry in group:
            start, end = end, end + self.op.rows_of(entry.item)
            own = slice(start, end) if self.op.most_rows > 1 else start
            try:
                results.append(
                    self.op.unpack(entry.item, jax.tree.unflatten(structure, [leaf[own] for leaf in leaves]))
                )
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
        """For `count` rows with each of these keys."""
        return self._tasks([self._rung_for(count)], keys)

    def tasks_within(self, rows: int, longest: int) -> Iterator[CompileTask]:
        return self._tasks(self._rows.up_to_fit(rows * self.op.most_rows), self.op.keys)

    def compile_tasks(self) -> Iterator[CompileTask]:
        return self._tasks(self._rows, self.op.keys)
