"""A benchmark over batch sizes, lengths, storage types, ladders and steps."""

import gc
import itertools
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from jaxaudio.audio.sound import Audio
from jaxaudio.batch.output.records import LAYOUTS
from jaxaudio.errors import JaxAudioError, check_choice, check_number, describe
from jaxaudio.models.base import Model
from jaxaudio.models.registry import open_model
from jaxaudio.models.speech import SpeechModel
from jaxaudio.nn.override import rules_of
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.compilation_cache import FOLDER_VARIABLE
from jaxaudio.runtime.devices import device_name, host_cpu
from jaxaudio.study.bench.hlo import write_compiled
from jaxaudio.study.bench.job import JobPoint
from jaxaudio.study.bench.limits import Limits
from jaxaudio.study.bench.lock import holding
from jaxaudio.study.bench.point import Point
from jaxaudio.study.bench.provenance import provenance
from jaxaudio.study.bench.results import VERSION, Result
from jaxaudio.study.bench.snr import References
from jaxaudio.study.bench.stages import StageTable
from jaxaudio.study.bench.start import starts
from jaxaudio.study.bench.texts import Texts
from jaxaudio.study.bench.trace import traced
from jaxaudio.study.bench.word_error import WordErrorMeter
from jaxaudio.study.bench.workload import Workload, check_steps, requests_of, with_steps
from jaxaudio.study.listening import check_audible

MAX_BATCH = 4096
MAX_SEEDS = 100
MAX_JOB_ROWS = 1_000_000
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
    busy: bool = True
    trace: Path | None = None
    hlo: Path | None = None  # a folder for the programs' text
    workloads: Sequence[Workload] = ("even",)
    start: bool = False
    warm_up: bool = False  # as a part of each start
    cache: Path | None = None  # of compiled programs
    lock: Path | None = None
    steps: Sequence[int | None] = (None,)  # None is the model's default
    texts: Texts | None = None  # for the workload of that name
    seeds: int = 3  # of each sentence, and of the SNR
    listen: str | None = None  # a Whisper model
    language: str | None = None
    job_rows: int | None = None
    layouts: Sequence[str] = ("files",)  # of the job

    @property
    def has_points(self) -> bool:
        return bool(self.job_rows or (self.batches and self.workloads))

    def settings(self) -> list[dict[str, Any]]:
        """The options of each model that is loaded."""
        return [dict(zip(self.options, values, strict=True)) for values in itertools.product(*self.options.values())]

    def hlo_folder(self, index: int) -> Path:
        """Of the model with the settings at `index`. Where there are several, each has its own."""
        assert self.hlo
        return self.hlo / str(index + 1) if len(self.settings()) > 1 else self.hlo

    def lengths(self) -> list[tuple[Workload, float | None]]:
        """Only the even workload is given one."""
        return [(name, seconds) for name in self.workloads for seconds in (self.seconds if name == "even" else [None])]

    def requests(self, model: Model, workload: Workload, batch: int, seconds: float | None) -> list[Any]:
        if self.texts and workload == "texts":
            return self.texts.requests(model, batch, self.seeds)
        return requests_of(model, workload, batch, seconds)

    def check(self) -> Model:
        """Returns the model, unloaded and on no device: the processes that time the start must have that alone."""
        check_number("runs", self.runs, 1, 1000, whole=True)
        check_number("seeds", self.seeds, 1, MAX_SEEDS, whole=True)
        for batch in self.batches:
            check_number("A batch", batch, 1, MAX_BATCH, whole=True)
        check_number("--job", self.job_rows, 1, MAX_JOB_ROWS, whole=True)
        for layout in self.layouts:
            check_choice("--layout", layout, LAYOUTS)
        if not (self.start or self.has_points):
            raise JaxAudioError("There is nothing to measure. Give a batch and a workload, --job or --start.")
        if self.start and len(self.settings()) > 1:
            raise JaxAudioError("--start times one model. Give one value each to --weights, --codec-weights, --rungs.")
        if self.start and self.cache and any(self.cache.glob("*")):
            raise JaxAudioError(f"A cold start needs an empty cache, and {self.cache} is not. Name a new folder.")
        for settings in self.settings():
            model = open_model(self.model, **settings | {"device": Backend(None, "cpu")})
        model.overridden  # noqa: B018  (it refuses a pattern that names no layer)
        if self.listen is not None:
            check_audible(model, self.texts and self.texts.voice)
            if not (self.texts and self.batches):
                raise JaxAudioError("--listen needs sentences to hear. Give a file of them as --texts, and a batch.")
        if self.texts:
            self.texts.check(model, self.seeds)
        for workload, seconds in self.lengths():
            model.check(self.requests(model, workload, 1, seconds)[0])
        for steps in filter(None, self.steps):
            check_steps(model, steps)
        return model


@contextmanager
def _recording_failure(result: Result, key: str = "error") -> Iterator[None]:
    """Running out of memory at one point must not lose the others."""
    try:
        yield
    except Exception as error:
        result[key] = describe(error)


class Benchmark:
    """Constructing one checks the sweep and times the start. Iterating fills `document` point by point."""

    def __init__(self, sweep: Sweep) -> None:
        model = sweep.check()
        self._sweep, settings, start = sweep, sweep.settings()[0], {}
        self.makes_words = isinstance(model, SpeechModel) and not model.is_noise
        self._by_model: list[tuple[dict[str, Any], list[Result]]] = []  # its settings, and its results
        self._listener, self._timed_count = None, 0
        self._untraced: deque[tuple[Point, Result, str]] = deque()  # with the name of its trace's folder
        if sweep.texts and sweep.listen is not None:
            with holding(sweep.lock, alone=False):
                self._listener = WordErrorMeter(model, sweep.listen, sweep.texts, sweep.seeds, sweep.language)
        if sweep.start:
            with holding(sweep.lock, alone=True):
                start = {"start": starts(sweep.model, settings, sweep.seconds[0], sweep.cache, sweep.warm_up)}
        if sweep.cache:
            os.environ[FOLDER_VARIABLE] = str(sweep.cache.absolute())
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
            **provenance(),
            "runs": sweep.runs,
            "seeds": sweep.seeds,
            **({"voice": Path(sweep.texts.voice).name} if sweep.texts and sweep.texts.voice else {}),
            **({"recogniser": sweep.listen} if self._listener else {}),
            **start,
            "limits": {},
            "results": [],
        }

    def __iter__(self) -> Iterator[tuple[Result, Literal["timed", "traced"]]]:
        """A model's points are all timed before any is traced, since stopping CUDA's profiler can break the device."""
        for index, settings in enumerate(self._sweep.settings() if self._sweep.has_points else ()):
            self._by_model.append((settings, own := []))
            for result in self._results(model := open_model(self._sweep.model, **settings)):
                own.append(result)
                self.document["results"].append(result)
                self.document["limits"] = self._limits.measured()
                yield result, "timed"
            yield from ((result, "traced") for result in self._traced())
            if self._sweep.hlo:
                write_compiled(model, self._sweep.hlo_folder(index))
            del model
            gc.collect()  # a model refers to itself, and the next one needs its memory

    def add_snr(self) -> Iterator[Result]:
        """Give every measured point its SNR, and yield one for each model and count of steps.

        It follows the sweep, so that the float32 model is in no point's time or peak memory.
        """
        sweep, references, failure = self._sweep, None, Result()
        for settings, results in self._by_model:
            model = None
            for steps in dict.fromkeys(sweep.steps):
                if alike := [result for result in results if result["steps"] == steps and result["audio_s_per_s"]]:
                    figures = dict(failure)
                    if not failure:
                        with holding(sweep.lock, alone=False), _recording_failure(figures, "snr_error"):
                            references = references or References(sweep.model, settings, sweep.steps, sweep.seeds)
                            model = model or references.subject.load(**settings)
                            figures |= references.figures(model, steps)
                    if not references:  # it would fail again, and as slowly
                        failure = figures
                    for result in alike:
                        result |= figures
                    yield alike[0]

    def _results(self, model: Model) -> Iterator[Result]:
        lock, timed = self._sweep.lock, self._timed(model)
        if self._listener:  # listening is the host's work, like compiling, and needs no device to itself
            timed = iter(list(timed))
        for result, audios in timed:
            if self._listener and audios:
                with holding(lock, alone=False), _recording_failure(result):
                    result |= self._listener.figures(audios)
            yield result

    def _timed(self, model: Model) -> Iterator[tuple[Result, list[Audio] | None]]:
        """With each result, the audio of its last timed run, if that is to be heard."""
        with holding(self._sweep.lock, alone=False):
            points, table = deque(self._warmed(model)), StageTable(self._limits)
        with holding(self._sweep.lock, alone=True):
            while points:
                point, result = points.popleft()
                audios = list[Audio]() if self._listener and result["workload"] == "texts" else None
                if point and "error" not in result:
                    with _recording_failure(result):
                        self._measure(point, table, result, audios)
                if point:
                    point.drop_engine()
                self._timed_count += 1
                yield result, audios

    def _warmed(self, model: Model) -> Iterator[tuple[Point | None, Result]]:
        """Load the model, and run each point for the first time, so that only the programs that it needs compile."""
        sweep = self._sweep
        shared = _storage(model) | {"ladders": {name: list(ladder) for name, ladder in model.ladders.items()}}
        with _recording_failure(shared):
            started = time.perf_counter()
            model.load()
            shared["load_s"] = time.perf_counter() - started
        for (workload, seconds), steps, batch in itertools.product(sweep.lengths(), sweep.steps, sweep.batches):
            result: Result = {"batch": batch, "workload": workload, "seconds": seconds, "steps": steps}
            if sweep.texts and workload == "texts":
                result |= {"texts": sweep.texts.digest, "sentences": len(sweep.texts.lines)}
            yield self._first_run(model, result | shared)
        for layout in sweep.layouts if sweep.job_rows else ():
            result = {"batch": model.batch_size, "workload": "job", "seconds": None, "steps": None}
            yield self._first_run(model, result | {"job_rows": sweep.job_rows, "layout": layout} | shared)

    def _first_run(self, model: Any, result: Result) -> tuple[Point | None, Result]:
        point: Point | None = None
        batch = result["batch"]
        result |= {"audio_s_per_s": None, "first_audio_ms": None}
        gc.collect()
        if "error" not in result:
            with _recording_failure(result):
                if result["workload"] == "job":
                    point = JobPoint(model, result["job_rows"], result["layout"])
                else:
                    requests = self._sweep.requests(model, result["workload"], batch, result["seconds"])
                    point = Point(model, with_steps(requests, result["steps"]), batch)
                result |= {"rows": point.rows, **point.warm_up()}
                if self._sweep.first_audio and point.can_stream():
                    point.waits()
        return point, result

    def _measure(self, point: Point, table: StageTable, result: Result, audios: list[Audio] | None) -> None:
        sweep = self._sweep
        gc.collect()
        result |= point.measure(sweep.runs, audios)
        if sweep.stages and not isinstance(point, JobPoint):
            watches = point.watched(1 if result["median_ms"] > _LONG_RUN_MS else sweep.runs)
            result["peak_bytes"] = max(watch.peak_bytes for watch in watches) or result["peak_bytes"]
            result["stages"] = table.stages(watches)
        if sweep.first_audio and point.can_stream():
            result |= point.first_audio(sweep.runs)
        if sweep.trace or (sweep.busy and point.model.device.platform != "cpu"):
            name = f"{self._timed_count}-{result['weights']}-batch{result['batch']}"
            self._untraced.append((point, result, name))

    def _traced(self) -> Iterator[Result]:
        while self._untraced:
            point, result, name = self._untraced.popleft()
            with holding(self._sweep.lock, alone=True), _recording_failure(result, "trace_error"):
                result |= traced(point.run, self._sweep.trace and self._sweep.trace / name)
                result["busy_share"] = result["busy_ms"] / result["median_ms"]  # tracing slows only the host
            yield result


def _storage(model: Model) -> dict[str, Any]:
    override = ",".join(map("=".join, rules_of(model.options.override)))
    storage = {"weights": model.weights, "codec_weights": model.codec_weights, "rungs": model.options.rungs}
    return storage | ({"override": override} if override else {})
