"""One point of a sweep: a batch of the model's workload, from requests to samples on the host."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.runtime.engine import Engine
from jaxaudio.runtime.job import Job
from jaxaudio.runtime.memory import peak_memory
from jaxaudio.study.bench.stages import Stopwatch, spread
from jaxaudio.study.bench.workload import public_call
from jaxaudio.study.common import audio_of, observed

T = TypeVar("T")


@contextmanager
def _replaced(owner: object, method: str, function: Callable[..., Any]) -> Iterator[None]:
    vars(owner)[method] = function
    try:
        yield
    finally:
        del vars(owner)[method]


class Point:
    def __init__(self, model: Model, requests: list[Any], batch: int | None = None) -> None:
        """The requests go to the public call `batch` at a time; by default, all at once."""
        self.model, self.requests, self.batch = model, requests, batch or len(requests)
        self.rows = model.options.batch_size or max(model.batch_size, self.batch)
        self._tokens = 0

    @cached_property
    def engine(self) -> Engine:
        return self.model.engine if self.rows == self.model.batch_size else self.model.new_engine(self.rows)

    def drop_engine(self) -> None:
        """With its caches, which the next point may need the room of."""
        vars(self).pop("engine", None)

    def run(self, audios: list[Audio] | None = None) -> tuple[float, float]:
        """Seconds of wall time, and seconds of audio. The audio itself replaces what `audios` holds."""
        batches = [self.requests[start : start + self.batch] for start in range(0, len(self.requests), self.batch)]
        own, self.model.engine = self.model.engine, self.engine
        try:
            started = time.perf_counter()
            results = [result for batch in batches for result in public_call(self.model, batch)]
            elapsed = time.perf_counter() - started
        finally:
            self.model.engine = own
        if audios is not None:
            audios[:] = map(audio_of, results)
        return elapsed, sum(audio_of(result).seconds for result in results)

    def warm_up(self) -> dict[str, Any]:
        """The first run compiles. It also counts the memory and the tokens, so that no timed run has to."""
        stopwatch, jobs, add = Stopwatch(self.model.device), list[Job](), self.engine.add

        def keep(job: Job) -> Job:
            jobs.append(job)
            return add(job)

        with observed(self.model, stopwatch), _replaced(self.engine, "add", keep):
            seconds, _ = self.run()
        self._tokens = sum(job.output_tokens for job in jobs)
        return {"warm_up_s": seconds, "peak_bytes": stopwatch.peak_bytes or peak_memory(self.model.device)}

    def can_stream(self) -> bool:
        try:
            self.model.prepare(self.requests[0], stream=True)
        except JaxAudioError:
            return False
        return True

    def waits(self) -> list[float]:
        """Start a batch as streams, and stop when each has given samples. The seconds that each waited."""
        started, waits = time.perf_counter(), dict[Job, float]()
        jobs = [self.model.prepare(request, stream=True) for request in self.requests[: self.batch]]
        try:
            for job in jobs:
                self.engine.add(job)
            while len(waits) < len(jobs):
                for job in self.engine.step():
                    if job.error:
                        raise job.error
                    if job.pieces or job.done:
                        waits.setdefault(job, time.perf_counter() - started)
                        job.pieces.clear()
        finally:
            for job in jobs:
                self.engine.cancel(job)
        while self.engine.busy:
            self.engine.step()
        return list(waits.values())

    def _warm(self, measure: Callable[[], T], runs: int) -> list[T]:
        """A run during which something compiled is discarded. There are only so many rungs, so this ends."""
        kept: list[T] = []
        while len(kept) < runs:
            compiled = self.model.programs.compiled_count
            result = measure()
            if self.model.programs.compiled_count == compiled:
                kept.append(result)
        return kept

    def throughput(self, runs: int, audios: list[Audio] | None = None) -> dict[str, Any]:
        """`audios` receives those of the last run."""
        times, audio = zip(*self._warm(self.run if audios is None else lambda: self.run(audios), runs), strict=True)
        median = statistics.median(times)
        return {
            "audio_s": audio[0],
            "audio_s_per_s": audio[0] / median,
            "median_ms": 1000 * median,
            "spread": spread(list(times)),
            "runs_ms": [1000 * seconds for seconds in times],
        }

    def measure(self, runs: int, audios: list[Audio] | None = None) -> dict[str, Any]:
        figures, padding = self.padding(lambda: self.throughput(runs, audios))
        return figures | {"tokens_per_s": 1000 * self._tokens / figures["median_ms"], "padding": padding}

    def first_audio(self, runs: int) -> dict[str, Any]:
        waits = self._warm(self.waits, runs)
        return {
            "first_audio_ms": 1000 * statistics.median(map(statistics.median, waits)),
            "first_audio_spread": spread(list(map(statistics.median, waits))),
            "slowest_first_audio_ms": 1000 * statistics.median(map(max, waits)),
        }

    def watched(self, runs: int) -> list[Stopwatch]:
        def watch() -> Stopwatch:
            with observed(self.model, stopwatch := Stopwatch(self.model.device)):
                self.run()
            return stopwatch

        return self._warm(watch, runs)

    def padding(self, during: Callable[[], T]) -> tuple[T, list[dict[str, Any]]]:
        """What `during` returns, and the share of padding at each rung: the units of work in one call of a stage."""
        usage, real, calls = self.engine.usage, Counter[tuple[str, int]](), Counter[tuple[str, int]]()

        def count(stage: str, useful: int, total: int) -> None:
            real[stage, total] += useful
            calls[stage, total] += 1

        with _replaced(usage, "count", count):
            result = during()
        return result, [
            {"stage": stage, "rung": rung, "padding": 1 - real[stage, rung] / (rung * number)}
            for (stage, rung), number in sorted(calls.items())
            if rung
        ]
