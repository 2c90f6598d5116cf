"""What every stage offers the engine and the recipes, and the stage that works on one request at a time."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from jaxaudio.runtime.guest import own_settings
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.program import CompileTask

Out = TypeVar("Out")
Steps = Generator[Callable[[], object], None, Out]  # yields conditions to wait for
Work = Generator[tuple[int, int], None, np.ndarray]  # long work in short slices: yields (units done, units in all)


def is_own_fault(error: Exception) -> bool:
    """Whether it concerns only the request that met it. The device's own faults, such as no memory, concern all."""
    return not isinstance(error, jax.errors.JaxRuntimeError)


class Stage(ABC):
    """It holds one engine's state. The programs and the weights are the model's."""

    part: str | None = None  # of the weights, which matters where one part at a time is on the device
    drains = False  # the engine steps it again, until it has nothing left to do

    @property
    @abstractmethod
    def busy(self) -> bool: ...

    @abstractmethod
    def step(self, more_coming: bool = False) -> bool:
        """Do a bounded amount of work, and say whether there was any. `more_coming`: earlier stages are not idle."""

    @abstractmethod
    def compile_tasks(self) -> Iterable[CompileTask]: ...

    def tasks_within(self, rows: int, longest: int) -> Iterable[CompileTask]:
        """Those of `compile_tasks` that so many `rows` can reach, with up to `longest` positions in their caches."""
        return self.compile_tasks()

    def end_threads(self) -> None:  # noqa: B027
        """Wait for the work that is on the stage's own threads, and end them. More work starts new ones."""


class Pending(Generic[Out]):
    """A stage's result to come. Only the thread that steps the engine touches it, so it needs no lock."""

    done = False
    is_dropped = False  # nobody waits for it any more, so its work is skipped
    _value: Any = None

    def settle(self, value: Out | Exception) -> None:
        self._value, self.done = value, True

    def result(self) -> Out:
        if isinstance(self._value, Exception):
            raise self._value
        return self._value


def result(pending: Pending[Out]) -> Steps[Out]:
    """In a recipe: `value = yield from result(stage.submit(...))`."""
    try:
        yield lambda: pending.done
    finally:
        pending.is_dropped = True
    return pending.result()


@own_settings()
def completed(work: Work) -> np.ndarray:
    try:
        while True:
            next(work)
    except StopIteration as stop:
        return stop.value


class SerialStage(Stage):
    """Runs one slice of the oldest work in each step: for work that fills the device by itself."""

    def __init__(
        self, usage: Usage, part: str | None = None, tasks: Callable[[], Iterable[CompileTask]] = tuple
    ) -> None:
        self.usage, self.part, self._tasks = usage, part, tasks
        self._queue: deque[tuple[Work, Callable[[int, int], None] | None, Pending[np.ndarray]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def submit(self, work: Work, report: Callable[[int, int], None] | None = None) -> Pending[np.ndarray]:
        self._queue.append((work, report, pending := Pending[np.ndarray]()))
        return pending

    def step(self, more_coming: bool = False) -> bool:
        self._queue = deque(entry for entry in self._queue if not entry[2].is_dropped)
        if not self._queue:
            return False
        work, report, pending = self._queue[0]
        try:
            progress = next(work)
        except Exception as error:
            if not is_own_fault(error):
                raise
            pending.settle(error.value if isinstance(error, StopIteration) else error)
            self._queue.popleft()
        else:
            if report:
                report(*progress)
        return True

    def compile_tasks(self) -> Iterable[CompileTask]:
        return self._tasks()
