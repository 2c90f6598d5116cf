"""An engine runs a family's stages for many requests at once. `generate`, batch jobs and the server all drive one."""

import threading
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from jaxaudio.errors import BatchError


class Usage:
    """For each stage, how much of the work done was real and how much was padding."""

    def __init__(self) -> None:
        self.useful: Counter[str] = Counter()
        self.total: Counter[str] = Counter()

    def count(self, stage: str, useful: int, total: int) -> None:
        self.useful[stage] += useful
        self.total[stage] += total

    def padding_shares(self) -> dict[str, float]:
        return {stage: 1 - self.useful[stage] / total for stage, total in self.total.items() if total}


class Job:
    """One request on its way through an engine. `Model.prepare` makes it, having done the host's share of the work."""

    def __init__(self, request: Any, stream: bool = False) -> None:
        self.request = request
        self.stream = stream
        self.pieces: deque[np.ndarray] = deque()  # samples made and not yet taken; a stream's reader pops them
        self.input_tokens = self.output_tokens = 0
        self.stage = "waiting"
        self.progress = (0, 0)  # within the stage: units done, and the most there can be
        self.done = False
        self.is_abandoned = False  # nobody will read it, so the next step drops it
        self.result: Any = None
        self.error: BaseException | None = None


AnyJob = TypeVar("AnyJob", bound=Job)


class Engine(ABC, Generic[AnyJob]):
    """Any thread may drive it: each `step` advances every job, whoever added it."""

    def __init__(self) -> None:
        self.jobs: dict[AnyJob, None] = {}  # those not yet done, oldest first
        self.usage = Usage()
        self._news: dict[AnyJob, None] = {}
        self._abandoned: deque[AnyJob] = deque()
        self._lock = threading.RLock()

    @abstractmethod
    def _start(self, job: AnyJob) -> None: ...

    @abstractmethod
    def _advance(self) -> None:
        """Do a bounded amount of work. Report it with `_notify`, and end jobs with `_finish` or `_fail`."""

    @abstractmethod
    def _drop(self, job: AnyJob) -> None:
        """Free whatever an unfinished job holds."""

    @abstractmethod
    def _reset(self) -> None:
        """Forget all device state: a call that fails may have consumed the buffers it was given."""

    @property
    def busy(self) -> bool:
        """Whether `step` has work to do. A stream whose reader has fallen behind does not count."""
        return bool(self.jobs)

    def add(self, job: AnyJob) -> AnyJob:
        with self._lock:
            self._start(job)
            self.jobs[job] = None
        return job

    def cancel(self, job: AnyJob) -> None:
        with self._lock:
            if job in self.jobs:
                self._drop(job)
                del self.jobs[job]
                self._news.pop(job, None)
                job.done = True

    def abandon(self, job: AnyJob) -> None:
        """Have the next step cancel `job`. It takes no lock and changes no stage, so a finaliser may call it."""
        if not job.done:
            job.is_abandoned = True
            self._abandoned.append(job)

    def step(self) -> list[AnyJob]:
        """Returns the jobs that have new samples, have progressed or are done. If it raises, all jobs have failed."""
        with self._lock:
            try:
                while self._abandoned:
                    self.cancel(self._abandoned.popleft())
                self._advance()
            except BaseException as error:
                for job in self.jobs:
                    job.error, job.done = error, True
                self.jobs.clear()
                self._news.clear()
                self._reset()
                raise
            news, self._news = list(self._news), {}
            return news

    def _notify(self, job: AnyJob) -> None:
        self._news[job] = None

    def _finish(self, job: AnyJob, result: Any) -> None:
        job.result, job.done = result, True
        del self.jobs[job]
        self._notify(job)

    def _fail(self, job: AnyJob, error: Exception) -> None:
        """End one job and leave the others running."""
        self._drop(job)
        job.error = error
        self._finish(job, None)

    def run(self, jobs: list[AnyJob]) -> list[Any]:
        """Run `jobs` together and return their results, or raise the first one's error."""
        self._complete(jobs)
        for job in jobs:
            if job.error:
                raise job.error
        return [job.result for job in jobs]

    def run_each(self, requests: Iterable[Any], prepare: Callable[[Any], AnyJob]) -> list[Any]:
        """The result of each request. If some fail, the rest finish, and a `BatchError` carries both."""
        outcomes: list[Job] = []
        jobs: list[AnyJob] = []
        for request in requests:
            try:
                jobs.append(prepare(request))
                outcomes.append(jobs[-1])
            except Exception as error:
                outcomes.append(Job(request))
                outcomes[-1].error = error
        self._complete(jobs)
        results = [job.result for job in outcomes]
        if errors := {index: job.error for index, job in enumerate(outcomes) if job.error}:
            raise BatchError(results, errors) from next(iter(errors.values()))
        return results

    def _complete(self, jobs: list[AnyJob]) -> None:
        try:
            for job in jobs:
                self.add(job)
            for job in jobs:
                while not job.done:
                    self.step()
        finally:
            for job in jobs:
                self.cancel(job)

    def stream(self, job: AnyJob) -> Iterator[np.ndarray]:
        """Yield the job's samples as they are made. Closing the iterator abandons it."""
        self.add(job)
        try:
            while not job.done or job.pieces:
                if job.pieces:
                    yield job.pieces.popleft()
                else:
                    self.step()
            if job.error:
                raise job.error
        finally:
            self.abandon(job)  # the collector can get here on any thread, even in the middle of a step
