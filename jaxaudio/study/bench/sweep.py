"""A benchmark over batch sizes, lengths, storage types and ladders."""

import gc
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.models.base import Model
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.devices import device_name
from jaxaudio.runtime.memory import peak_memory
from jaxaudio.study.bench.limits import Limits
from jaxaudio.study.bench.point import Point
from jaxaudio.study.bench.results import VERSION
from jaxaudio.study.bench.stages import StageTable
from jaxaudio.study.bench.trace import traced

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


def _reason(error: Exception) -> str:
    return (str(error) if isinstance(error, JaxAudioError) else f"{type(error).__name__}: {error}")[:2000]


class Benchmark:
    """Constructing one checks the whole sweep. Iterating measures it, and fills `document` point by point."""

    def __init__(self, sweep: Sweep) -> None:
        check_number("runs", sweep.runs, 1, 1000, whole=True)
        for batch in sweep.batches:
            check_number("A batch", batch, 1, MAX_BATCH, whole=True)
        self._sweep = sweep
        choices = itertools.product(*sweep.options.values())
        self._settings = [dict(zip(sweep.options, values, strict=True)) for values in choices]
        for settings in self._settings:
            model = open_model(sweep.model, **settings)
        for seconds in sweep.seconds:
            model.check(model.workload(0, seconds))
        self._limits = Limits(model.device)
        self.document: dict[str, Any] = {
            "version": VERSION,
            "model": model.name,
            "synthetic": model.is_noise,
            "platform": model.device.platform,
            "device": device_name(model.device),
            "jax": version("jax"),
            "runs": sweep.runs,
            "limits": {},
            "results": [],
        }

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for settings in self._settings:
            for result in self._results(open_model(self._sweep.model, **settings)):
                self.document["results"].append(result)
                self.document["limits"] = self._limits.measured()
                yield result
            gc.collect()  # a model refers to itself, and the next one needs its memory

    def _results(self, model: Model) -> Iterator[dict[str, Any]]:
        shared: dict[str, Any] = {
            "weights": model.weights,
            "codec_weights": model.codec_weights,
            "rungs": model.options.rungs,
            "ladders": {name: list(ladder) for name, ladder in model.ladders.items()},
        }
        try:
            started = time.perf_counter()
            model.load()
            shared["load_s"] = time.perf_counter() - started
        except Exception as error:
            shared["error"] = _reason(error)
        table = StageTable(self._limits)
        for seconds, batch in itertools.product(self._sweep.seconds, self._sweep.batches):
            result = {"batch": batch, "seconds": seconds, "audio_s_per_s": None, "first_audio_ms": None, **shared}
            try:
                if "error" not in result:
                    self._measure(Point(model, batch, seconds), table, result)
            except Exception as error:  # running out of memory at one point must not lose the others
                result["error"] = _reason(error)
            gc.collect()
            yield result

    def _measure(self, point: Point, table: StageTable, result: dict[str, Any]) -> None:
        sweep = self._sweep
        result["rows"] = point.rows
        result["warm_up_s"] = point.run()[0]  # programs compile on first use, so only those that are needed do
        figures, result["padding"] = point.padding(lambda: point.throughput(sweep.runs))
        result |= figures
        if sweep.stages:
            watches = point.watched(1 if result["median_ms"] > _LONG_RUN_MS else sweep.runs)
            result["peak_bytes"] = max(watch.peak_bytes for watch in watches) or peak_memory(point.model.device)
            result["stages"] = table.stages(watches)
        if sweep.first_audio:
            result |= point.first_audio(sweep.runs)
        if sweep.trace:
            name = f"{len(self.document['results'])}-{result['weights']}-batch{result['batch']}"
            result["trace"] = traced(point.run, sweep.trace / name)
