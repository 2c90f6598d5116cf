"""What the stages that gather many requests into one call share: a queue, and the calls in flight."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from jaxaudio.runtime.guest import own_settings
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.shared_lock import device_put
from jaxaudio.runtime.stages import Out, Pending, Stage

Item = TypeVar("Item")
_COPY_THREADS = 4


class Urgency(IntEnum):
    NONE = 0
    SOON = 1  # it does not wait for others to fill its call
    FIRST = 2  # it also goes ahead of the rest, and a threaded stage is waited for


@dataclass(eq=False)
class Entry:
    item: Any
    key: Any  # entries with equal keys can share a call
    lane: Any
    urgency: Urgency
    pending: Pending
    waited: int = 0  # steps


class Call(NamedTuple):
    group: list[Entry]
    start: Callable[[], Any]  # returns the outputs, which the device may still be working on
    unpack: Callable[[Any], list[Any]]  # from those on the host, a result or an error for each entry


class CallStage(Stage, Generic[Item, Out]):
    def __init__(
        self,
        name: str,
        part: str | None,
        batch_size: int,
        usage: Usage,
        patience: int,
        calls_per_step: int | None,
        threaded: bool,
    ) -> None:
        """An item waits up to `patience` steps for a full call. Without `calls_per_step`, a step takes every item.

        A `threaded` stage calls on its own thread, and so overlaps the earlier stages.
        """
        self._name, self.part, self.drains = name, part, calls_per_step is None and not threaded
        self._batch_size, self._usage = batch_size, usage
        self._patience, self._calls_per_step = patience, calls_per_step
        self._threads = self._new_threads() if threaded else None
        self._queue: list[Entry] = []
        self._calls: deque[tuple[list[Entry], Future[list[Any]]]] = deque()  # those on the stage's thread

    @abstractmethod
    def _next_calls(self, more_coming: bool) -> list[Call]:
        """Takes their entries off the queue. The calls start in this order."""

    def _new_threads(self) -> tuple[ThreadPoolExecutor, ThreadPoolExecutor]:
        return ThreadPoolExecutor(1, self._name), ThreadPoolExecutor(_COPY_THREADS, "copy")

    def end_threads(self) -> None:
        for pool in self._threads or ():
            pool.shutdown()
        self._threads = self._threads and self._new_threads()

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._calls)

    def _can_wait(self, entry: Entry, more_coming: bool) -> bool:
        return more_coming and not entry.urgency and entry.waited <= self._patience

    def step(self, more_coming: bool = False) -> bool:
        if self._threads:
            return self._step_threaded(*self._threads, more_coming)
        calls = [(call, call.start()) for call in self._next_calls(more_coming)]  # all start before any is read
        for leaf in jax.tree.leaves([outputs for _, outputs in calls]):
            leaf.copy_to_host_async()
        for (group, _, unpack), outputs in calls:
            _settle(group, unpack(jax.device_get(outputs)))
        return bool(calls)

    def _step_threaded(self, caller: ThreadPoolExecutor, copiers: ThreadPoolExecutor, more_coming: bool) -> bool:
        started, is_awaited = 0, False
        while (self._calls_per_step is None or not started) and (calls := self._next_calls(more_coming)):
            for group, start, unpack in calls:
                self._calls.append((group, copiers.submit(_unpacked, unpack, caller.submit(_toward_host, start))))
                started, is_awaited = started + 1, is_awaited or any(entry.urgency == Urgency.FIRST for entry in group)
        # Calls in flight are bounded. One that is awaited, and the last of all, have nothing to overlap with.
        before = len(self._calls)
        most = max(3, started, self._batch_size // 2) if self._calls_per_step is None else self._calls_per_step
        allowed = 0 if is_awaited else min(most, before if more_coming else before - 1)
        while self._calls and (len(self._calls) > allowed or self._calls[0][1].done()):
            group, unpacked = self._calls.popleft()
            _settle(group, unpacked.result())
        return bool(started) or len(self._calls) < before


@own_settings()
def _toward_host(start: Callable[[], Any]) -> Any:
    """A GPU copies to pinned memory several times as fast, and with no thread waiting for it."""
    outputs = start()
    first = jax.tree.leaves(outputs)[0]
    if first.device.platform != "gpu":
        return outputs
    return device_put(outputs, first.sharding.with_memory_kind("pinned_host"))


@own_settings()
def _unpacked(unpack: Callable[[Any], list[Any]], outputs: Future[Any]) -> list[Any]:
    return unpack(jax.device_get(outputs.result()))


def _settle(group: list[Entry], results: list[Any]) -> None:
    for entry, value in zip(group, results, strict=True):
        entry.pending.settle(value)
