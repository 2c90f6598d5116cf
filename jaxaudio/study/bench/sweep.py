"""A benchmark over batch sizes, lengths, storage types and ladders."""

import gc
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.models.base import Model
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.devices import device_name, host_cpu
from jaxaudio.study.bench.limits import Limits
from jaxaudio.study.bench.lock import holding
from jaxaudio.study.bench.point import Point
from jaxaudio.study.bench.results import VERSION, Result
from jaxaudio.study.bench.stages import StageTable
from jaxaudio.study.bench.start import cache_settings, starts
from jaxaudio.study.bench.trace import traced
from jaxaudio.study.bench.workload import Workload, requests_of

MAX_BATCH = 4096
_LONG_RUN_MS = 2000  # one such run has enough calls to time its stages by


@dataclass(frozen=True, kw_only=True)
class Sweep:
    model: str
    batches: Sequence[int] = (1,)
    seconds: Sequence[float | None] = (None,)  # None is the workload's own length
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # of `load`, each with the values to try
    runs: int = 3
    stages: bool = True
    first_audio: bool = True
    trace: Path | None = None
    workloads: Sequence[Workload] = ("even",)
    start: bool = False
    cache: Path | None = None  # of compiled programs
    lock: Path | None = None

    def settings(self) -> list[dict[str, Any]]:
        """The options of each model that is loaded."""
        return [dict(zip(self.options, values, strict=True)) for values in itertools.product(*self.options.values())]

    def lengths(self) -> list[tuple[Workload, float | None]]:
        """The ragged workload has its own."""
        return [(name, seconds) for name in self.workloads for seconds in (self.seconds if name == "even" else [None])]

    def check(self) -> None:
        """It touches no device, which the processes that time the start must have to themselves."""
        check_number("runs", self.runs, 1, 1000, whole=True)
        for batch in self.batches:
            check_number("A batch", batch, 1, MAX_BATCH, whole=True)
        if not (self.start or (self.batches and self.workloads)):
            raise JaxAudioError("There is nothing to measure. Give a batch and a workload, or --start.")
        if self.start and len(self.settings()) > 1:
            raise JaxAudioError("--start times one model. Give one value each to --weights, --codec-weights, --rungs.")
        if self.start and self.cache and any(self.cache.glob("*")):
            raise JaxAudioError(f"A cold start needs an empty cache, and {self.cache} is not. Name a new folder.")
        for settings in self.settings():
            model = open_model(self.model, **settings | {"device": Backend(None, "cpu")})
        for workload, seconds in self.lengths():
            model.check(*requests_of(model, workload, 1, seconds))


@contextmanager
def _recording_failure(result: Result) -> Iterator[None]:
    """Running out of memory at one point must not lose the others."""
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, JaxAudioError) else f"{type(error).__name__}: {error}"
        result["error"] = reason[:2000]


class Benchmark:
    """Constructing one checks the sweep and times the start. Iterating fills `document` point by point."""

    def __init__(self, sweep: Sweep) -> None:
        sweep.check()
        self._sweep, settings, start = sweep, sweep.settings()[0], {}
        if sweep.start:
            with holding(sweep.lock, alone=True):
                start = {"start": starts(sweep.model, settings, sweep.seconds[0], sweep.cache)}
        for name, value in cache_settings(sweep.cache).items() if sweep.cache else ():
            jax.config.update(name, value)
        with holding(sweep.lock, alone=False):
            model = open_model(sweep.model, **settings)
        if start:
            start["start"] |= {"seconds": sweep.seconds[0], **_storage(model)}
        self._limits = Limits(model.device)
        self.document: dict[str, Any] = {
            "version": VERSION,
            "model": model.name,
            "synthetic": model.is_noise,
            "platform": model.device.platform,
            "device": device_name(model.device),
            "host": dict(zip(("cpu", "cores"), host_cpu(), strict=True)),
            "gpu_kernels": bool(model.backend.kernels),
            "jax": version("jax"),
            "runs": sweep.runs,
            **start,
            "limits": {},
            "results": [],
        }

    def __iter__(self) -> Iterator[Result]:
        for settings in self._sweep.settings() if self._sweep.batches and self._sweep.workloads else ():
            for result in self._results(open_model(self._sweep.model, **settings)):
                self.document["results"].append(result)
                self.document["limits"] = self._limits.measured()
                yield result
            gc.collect()  # a model refers to itself, and the next one needs its memory

    def _results(self, model: Model) -> Iterator[Result]:
        lock, table, points = self._sweep.lock, StageTable(self._limits), self._warmed(model)
        if lock:
            with holding(lock, alone=False):
                points = iter(list(points))
        with holding(lock, alone=True):
            for point, result in points:
                if point and "error" not in result:
                    with _recording_failure(result):
                        self._measure(point, table, result)
                del point  # with its engine's caches, which the next may need the room of
                yield result

    def _warmed(self, model: Model) -> Iterator[tuple[Point | None, Result]]:
        """Load the model, and run each point for the first time, so that only the programs that it needs compile."""
        sweep = self._sweep
        shared = _storage(model) | {"ladders": {name: list(ladder) for name, ladder in model.ladders.items()}}
        with _recording_failure(shared):
            started = time.perf_counter()
            model.load()
            shared["load_s"] = time.perf_counter() - started
        for (workload, seconds), batch in itertools.product(sweep.lengths(), sweep.batches):
            result: Result = {"batch": batch, "workload": workload, "seconds": seconds}
            result |= {"audio_s_per_s": None, "first_audio_ms": None, **shared}
            point = None
            gc.collect()
            if "error" not in result:
                with _recording_failure(result):
                    point = Point(model, requests_of(model, workload, batch, seconds))
                    result |= {"rows": point.rows, **point.warm_up()}
                    if sweep.first_audio and point.can_stream():
                        point.waits()
            yield point, result

    def _measure(self, point: Point, table: StageTable, result: Result) -> None:
        sweep = self._sweep
        gc.collect()
        figures, result["padding"] = point.padding(lambda: point.throughput(sweep.runs))
        result |= figures
        if sweep.stages:
            watches = point.watched(1 if result["median_ms"] > _LONG_RUN_MS else sweep.runs)
            result["peak_bytes"] = max(watch.peak_bytes for watch in watches) or result["peak_bytes"]
            result["stages"] = table.stages(watches)
        if sweep.first_audio and point.can_stream():
            result |= point.first_audio(sweep.runs)
        if sweep.trace:
            name = f"{len(self.document['results'])}-{result['weights']}-batch{result['batch']}"
            result["trace"] = traced(point.run, sweep.trace / name)


def _storage(model: Model) -> dict[str, Any]:
    return {"weights": model.weights, "codec_weights": model.codec_weights, "rungs": model.options.rungs}
