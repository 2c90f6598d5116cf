"""The engine runs a family's recipe for many requests at once. `generate`, batch jobs and the server all drive one."""

import itertools
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jaxaudio.errors import BatchError, JaxAudioError
from jaxaudio.runtime.guest import own_settings, refuse_fork
from jaxaudio.runtime.job import Job, Usage
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.program import CompileTask, compile_ahead, slowest_first
from jaxaudio.runtime.stages import Stage, Steps, is_own_fault

_INPUT_POLL_SECONDS = 0.002


class Recipe(ABC):
    """A family's way through the stages. It belongs to the model, and holds no request's state."""

    # Step every stage, or only those that use the same weights as the last, or the first, that is busy.
    order: Literal["all", "last", "first"] = "all"
    beside: Collection[str] = ()  # weights whose stages are stepped in any case, and hold up no other

    @abstractmethod
    def stages(self, batches: Ladder, usage: Usage) -> Sequence[Stage]:
        """A new set for one engine: a named tuple, in the order that work passes through."""

    @abstractmethod
    def run(self, stages: Any, job: Any, segment: Any) -> Steps[None]:
        """Take one segment through. It yields a condition, and goes on once that is true."""

    def admits(self, job: Any, running: Collection[Any], batch_size: int) -> bool:
        return True

    def likely_tasks(self, stages: Any, jobs: Sequence[Any]) -> Iterable[CompileTask]:
        """What `jobs` will probably run, or with none, what any one request would. A wrong guess costs only time."""
        return ()

    def reachable_tasks(self, stages: Any, jobs: Sequence[Any]) -> Iterable[CompileTask]:
        """All that `jobs`, and more of their like, can come to run."""
        rows, longest = sum(job.rows for job in jobs), max(job.longest for job in jobs)
        return (task for stage in reversed(stages) for task in stage.tasks_within(rows, longest))

    def drop_caches(self) -> None:  # noqa: B027
        """Forget whatever was derived from the weights."""


@dataclass(eq=False, slots=True)
class _Run:
    segment: Any
    steps: Steps[None]
    is_ready: Callable[[], object] = lambda: True


class Engine:
    """Any thread may drive it: each `step` advances every job, whoever added it."""

    def __init__(self, recipe: Recipe, batches: Ladder, compiles_ahead: bool = False) -> None:
        """With `compiles_ahead`, its first jobs' programs compile side by side, and not one after another."""
        self._compiles_ahead, self._compilers = compiles_ahead, list[Executor]()
        self.jobs: dict[Job, None] = {}  # those not yet done, oldest first
        self.usage = Usage()
        self._recipe, self._batches = recipe, batches
        self._abandoned: deque[Job] = deque()
        self._lock = threading.RLock()
        self._reset()

    def _reset(self) -> None:
        self.stages = self._recipe.stages(self._batches, self.usage)
        self._unbegun: dict[Job, None] = {}  # those with segments still to begin
        self._active: dict[Job, dict[_Run, None]] = {}

    @property
    def busy(self) -> bool:
        """Whether `step` has work to do. A stream whose reader has fallen behind does not count."""
        if self._abandoned or any(stage.busy for stage in self.stages):
            return True
        return not all(job.is_behind for job in list(self.jobs))

    def add(self, job: Job) -> Job:
        refuse_fork()
        with self._lock:
            job.start()
            self.jobs[job] = self._unbegun[job] = None
        return job

    def cancel(self, job: Job) -> None:
        with self._lock:
            if job in self.jobs:
                self._remove(job)

    def abandon(self, job: Job) -> None:
        """Have the next step cancel `job`. It takes no lock and changes no stage, so a finaliser may call it."""
        if not job.done:
            job.is_abandoned = True
            self._abandoned.append(job)

    @contextmanager
    def kept_idle(self, refusal: str) -> Iterator[None]:
        """No job can be added during the block. Raises `refusal` if one is running."""
        with self._lock:
            self._drop_abandoned()
            if self.jobs:
                raise JaxAudioError(f"{refusal} Let them finish, or close their streams.")
            yield

    def compile_for_jobs(self) -> None:
        """In place of warming up. Start to compile what its jobs need first, and then the rungs that they can reach."""
        with self._lock:
            if jobs := list(self.jobs):
                self._compile_ahead(self._recipe.reachable_tasks(self.stages, jobs))

    def _compile_ahead(self, afterwards: Iterable[CompileTask] = ()) -> None:
        self._compiles_ahead = False
        first = self._recipe.likely_tasks(self.stages, list(self.jobs)[: self._batches.top])
        self._compilers.append(compile_ahead([*first, *slowest_first(afterwards)]))

    def end_threads(self) -> None:
        """Compiling that has not begun is dropped."""
        with self._lock:
            while self._compilers:
                self._compilers.pop().shutdown(cancel_futures=True)
            for stage in self.stages:
                stage.end_threads()

    def _drop_abandoned(self) -> None:
        while self._abandoned:
            self.cancel(self._abandoned.popleft())

    def _remove(self, job: Job) -> None:
        for run in self._active.pop(job, ()):
            run.steps.close()  # which frees its rows and drops its items
        self._unbegun.pop(job, None)
        del self.jobs[job]
        job.done = True

    def step(self) -> list[Any]:
        """Returns the jobs that have new samples, have progressed or are done. If it raises, all jobs have failed."""
        with own_settings(), self._lock:
            try:
                self._drop_abandoned()
                if self._compiles_ahead and self.jobs:
                    self._compile_ahead()
                worked = self._begin_segments() | self._step_stages() or self._resume()
                news = self._collect()
            except BaseException as error:
                for job in self.jobs:
                    job.error, job.done = error, True
                self.jobs.clear()
                self._reset()  # a call that fails may have consumed the buffers that it was given
                raise
        if not (worked or news) and self.busy:
            time.sleep(_INPUT_POLL_SECONDS)
        return news

    def _admitted(self) -> Iterator[Job]:
        """The jobs that may begin segments, oldest first. Two batches of segments keep every stage fed."""
        if not self._unbegun:
            return
        taken = sum(len(runs) for job, runs in self._active.items() if not (job.is_behind or job.awaits_input))
        for job in self._unbegun:
            if taken >= 2 * self._batches.top:
                return
            if job not in self._active and not self._recipe.admits(job, self._active.keys(), self._batches.top):
                return
            before = job.segments_begun
            yield job
            taken += job.segments_begun - before

    def _can_begin(self, job: Job) -> bool:
        return not job.error and job.can_begin(len(self._active.get(job, ())), self._batches.top)

    def _begin_segments(self) -> bool:
        began, exhausted = False, []
        for job in self._admitted():
            runs = self._active.setdefault(job, {})
            while self._can_begin(job):
                began, segment = True, job.begin_segment()
                runs[run := _Run(segment, self._recipe.run(self.stages, job, segment))] = None
                self._advance(job, run)
            if not job.has_segments:
                exhausted.append(job)
        for job in exhausted:
            del self._unbegun[job]
        return began

    def _stages_to_step(self) -> Sequence[Stage]:
        if self._recipe.order == "all":
            return self.stages
        beside, direction = self._recipe.beside, 1 if self._recipe.order == "first" else -1
        parts = [stage.part for stage in self.stages[::direction] if stage.busy and stage.part not in beside]
        return [stage for stage in self.stages if stage.part in (*parts[:1], *beside)]

    def _step_stages(self) -> bool:
        worked, stages = False, self._stages_to_step()
        for index, stage in enumerate(stages):
            is_fed = any(earlier.busy for earlier in stages[:index])
            more_coming = is_fed or (stage.busy and index > 0 and any(map(self._can_begin, self._admitted())))
            while stage.step(more_coming):
                worked = True
                self._resume()
                if not stage.drains:
                    break
        return worked

    def _resume(self) -> bool:
        due = []
        for job, runs in self._active.items():
            for run in runs:
                try:
                    if not run.is_ready():
                        continue
                except Exception:  # `_advance` meets it again
                    pass
                due.append((job, run))
        return any([self._advance(job, run) for job, run in due])

    def _advance(self, job: Job, run: _Run) -> bool:
        advanced = False
        try:
            while not job.error and run.is_ready():
                advanced = True
                run.is_ready = next(run.steps)
        except StopIteration:
            del self._active[job][run]
            job.end_segment(run.segment)
        except Exception as error:
            if not is_own_fault(error):
                raise
            job.error = error
        return advanced

    def _collect(self) -> list[Job]:
        news = []
        for job, runs in list(self._active.items()):
            is_over = False
            try:
                if is_over := not job.error and job.collect() and not (runs or job.has_segments):
                    job.result = job.finish()
            except Exception as error:
                job.error = error
            if is_over or job.error:
                self._remove(job)
            if job.has_news or job.done:
                job.has_news = False
                news.append(job)
        return news

    def run(self, jobs: Sequence[Job]) -> list[Any]:
        """Run `jobs` together and return their results, or raise the first one's error."""
        self._complete(jobs)
        for job in jobs:
            if job.error:
                raise job.error
        return [job.result for job in jobs]

    def run_each(self, requests: Iterable[Any], prepare: Callable[[Any], Job]) -> list[Any]:
        """The result of each request. If some fail, the rest finish, and a `BatchError` carries both."""

        def prepared(request: Any) -> Job:
            try:
                return prepare(request)
            except Exception as error:
                failed = Job(request)
                failed.error, failed.done = error, True
                return failed

        jobs = self._complete(map(prepared, requests))
        results = [job.result for job in jobs]
        if errors := {index: job.error for index, job in enumerate(jobs) if job.error}:
            raise BatchError(results, errors) from next(iter(errors.values()))
        return results

    def _complete(self, coming: Iterable[Job]) -> list[Job]:
        """After the first batch, a few jobs are taken at each step, and so prepared while the device works."""
        coming, batch, jobs, running = iter(coming), self._batches.top, list[Job](), deque[Job]()
        try:
            while True:
                count = batch if not running else -(-batch // 4) * (len(self._unbegun) < batch)
                taken = list(itertools.islice(coming, count))
                jobs += taken
                running.extend(self.add(job) for job in taken if not job.done)
                if not (running or taken):
                    return jobs
                self.step()
                while running and running[0].done:
                    running.popleft()
        finally:
            for job in jobs:
                self.cancel(job)

    def stream(self, job: Job) -> Iterator[np.ndarray]:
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
