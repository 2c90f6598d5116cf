"""The stage that gathers items from many requests into calls of one program, by rung."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.program import CompileTask, Program
from jaxaudio.runtime.stages import Out, Pending, Stage

Item = TypeVar("Item")
_COPY_THREADS = 4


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


class Urgency(IntEnum):
    NONE = 0
    SOON = 1  # it does not wait for others to fill its call
    FIRST = 2  # it also goes ahead of the rest, and a threaded stage is waited for


@dataclass(eq=False)
class Lane:
    """One stream's slot in a stage's states. Its items keep their order, and never share a call."""

    slot: int | None = None
    queued: int = 0
    is_closed: bool = False


@dataclass(eq=False)
class _Entry:
    item: Any
    key: Any
    lane: Lane | None
    urgency: Urgency
    pending: Pending
    waited: int = 0  # steps


class BatchStage(Stage, Generic[Item, Out]):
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
        """A call is padded to more rows only if `min_fill` of them are real.

        An item waits up to `patience` steps for a full call. Without `calls_per_step`, a step takes every item.
        A `threaded` stage calls on its own thread, and so overlaps the earlier stages.
        """
        self.op, self.part, self.drains = op, op.program.part, calls_per_step is None and not threaded
        self._batch_size, self._usage, self._min_fill, self._patience = batch_size, usage, min_fill, patience
        self._rows = Ladder(op.rows.up_to_fit(batch_size))
        self._most_items = calls_per_step and min(batch_size, calls_per_step * self._rows.top)
        self._threads = self._new_threads() if threaded else None
        self._calls_per_step = calls_per_step
        self._queue: list[_Entry] = []
        self._calls: deque[tuple[list[_Entry], Future[list[Any]]]] = deque()  # those on the stage's thread
        self._free_slots = list(range(batch_size))
        self._states: Any = None  # touched only by the thread that makes the calls

    def _new_threads(self) -> tuple[ThreadPoolExecutor, ThreadPoolExecutor]:
        return ThreadPoolExecutor(1, self.op.name), ThreadPoolExecutor(_COPY_THREADS, "copy")

    def end_threads(self) -> None:
        for pool in self._threads or ():
            pool.shutdown()
        self._threads = self._threads and self._new_threads()

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._calls)

    def submit(self, item: Item, lane: Lane | None = None, urgency: Urgency = Urgency.NONE) -> Pending[Out]:
        self._queue.append(_Entry(item, self.op.key(item), lane, urgency, pending := Pending[Out]()))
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

    def step(self, more_coming: bool = False) -> bool:
        if self._threads:
            return self._step_threaded(*self._threads, more_coming)
        # All calls start before any is read.
        calls = [(group, self._call(group, rows, slots)) for group, rows, slots in self._next_calls(more_coming)]
        for group, outputs in calls:
            _settle(group, self._unpacked(group, outputs))
        return bool(calls)

    def _step_threaded(self, caller: ThreadPoolExecutor, copiers: ThreadPoolExecutor, more_coming: bool) -> bool:
        started, is_awaited = 0, False
        while (self._most_items is None or not started) and (calls := self._next_calls(more_coming)):
            for group, rows, slots in calls:
                outputs = caller.submit(self._call, group, rows, slots)
                unpacked = copiers.submit(
                    lambda group, outputs: self._unpacked(group, outputs.result()), group, outputs
                )
                self._calls.append((group, unpacked))
                started, is_awaited = started + 1, is_awaited or any(entry.urgency == Urgency.FIRST for entry in group)
        # Calls in flight are bounded. One that is awaited, and the last of all, have nothing to overlap with.
        before = len(self._calls)
        most = max(3, started, self._batch_size // 2) if self._calls_per_step is None else self._calls_per_step
        allowed = 0 if is_awaited else min(most, before if more_coming else before - 1)
        while self._calls and (len(self._calls) > allowed or self._calls[0][1].done()):
            group, unpacked = self._calls.popleft()
            _settle(group, unpacked.result())
        return bool(started) or len(self._calls) < before

    def _ready(self, more_coming: bool) -> list[_Entry]:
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

    def _can_wait(self, entry: _Entry, more_coming: bool) -> bool:
        return more_coming and not entry.urgency and entry.waited <= self._patience

    def _next_calls(self, more_coming: bool) -> list[tuple[list[_Entry], int, list[int]]]:
        """Each call's items, its rung of rows, and the slots of its lanes."""
        by_key: dict[Any, list[_Entry]] = {}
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
                calls.append((group, rows, [self._use_slot(entry.lane) for entry in group if entry.lane]))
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

    def _call(self, group: list[_Entry], rows: int, slots: list[int]) -> Any:
        op, key = self.op, group[0].key
        arguments = op.pack([entry.item for entry in group], rows, key)
        if op.blank_states is None:
            outputs = op.program(*arguments, **op.static(key))
        else:
            places = np.array(slots + [self._batch_size] * (rows - len(slots)), np.int32)  # past the end is dropped
            states, self._states = self._states or op.blank_states(size=self._batch_size), None
            self._states, outputs = op.program(states, places, *arguments, **op.static(key))
        for leaf in () if self._threads else jax.tree.leaves(outputs):
            leaf.copy_to_host_async()
        return outputs

    def _unpacked(self, group: list[_Entry], outputs: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(jax.device_get(outputs))
        results: list[Any] = []
        for index, entry in enumerate(group):
            try:
                results.append(
                    self.op.unpack(entry.item, jax.tree.unflatten(structure, [leaf[index] for leaf in leaves]))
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
        """For `count` items with each of these keys."""
        return self._tasks([self._rung_for(count)], keys)

    def compile_tasks(self) -> Iterator[CompileTask]:
        return self._tasks(self._rows, self.op.keys)


def _settle(group: list[_Entry], results: list[Any]) -> None:
    for entry, value in zip(group, results, strict=True):
        entry.pending.settle(value)
