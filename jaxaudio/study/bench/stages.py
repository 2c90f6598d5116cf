"""Where the time goes: every compiled call is timed alone, and set against its cost."""

import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxaudio.runtime.program import CompileTask, Program, Variant
from jaxaudio.study.bench.cost import Cost, call_memory, jaxpr_cost
from jaxaudio.study.bench.limits import Limits


def spread(values: list[float]) -> float:
    """The range, as a share of the median."""
    return (max(values) - min(values)) / statistics.median(values)


@dataclass
class _Calls:
    program: Program
    variant: Variant
    seconds: list[float] = field(default_factory=list)


class Stopwatch:
    """An observer for one run. Calls take turns and are waited for, so none is charged for another's work."""

    def __init__(self, device: jax.Device) -> None:
        self.calls: dict[int, _Calls] = {}  # by the variant's identity
        self.peak_bytes = 0
        self._device = device
        self._turn = threading.Lock()

    def __call__(self, program: Program, variant: Variant, call: Callable[[], Any]) -> Any:
        with self._turn:
            started = time.perf_counter()
            results = jax.block_until_ready(call())
            seconds = time.perf_counter() - started
            self.calls.setdefault(id(variant), _Calls(program, variant)).seconds.append(seconds)
            if stats := self._device.memory_stats():
                self.peak_bytes = max(self.peak_bytes, stats["bytes_in_use"] + call_memory(variant)[1])
        return results

    def stage_seconds(self, stage: str) -> float:
        return sum(sum(calls.seconds) for calls in self.calls.values() if calls.program.name == stage)


def shape_label(variant: Variant | CompileTask) -> str:
    """The largest array of each argument, and the static settings: enough to tell a program's rungs apart."""
    trees = filter(None, map(jax.tree.leaves, variant.arguments))
    shapes = [str(list(max(leaves, key=lambda leaf: leaf.size).shape)).replace(" ", "") for leaves in trees]
    return " ".join(shapes + [f"{name}={value}" for name, value in variant.static.items()])


class StageTable:
    """Turns stopwatches into figures. It serves one model, whose costs it counts once."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._costs: dict[int, Cost] = {}

    def _program(self, key: int, watches: list[Stopwatch]) -> dict[str, Any]:
        seen = [watch.calls[key] for watch in watches if key in watch.calls]
        program, variant = seen[0].program, seen[0].variant
        if key not in self._costs:
            self._costs[key] = jaxpr_cost(program.jaxpr(variant))
        cost, seconds = self._costs[key], [each for calls in seen for each in calls.seconds]
        bandwidth, arithmetic = self._limits.least_seconds(cost)
        return {
            "stage": program.name,
            "shapes": shape_label(variant),
            "calls": len(seconds) / len(watches),
            "compile_s": variant.compile_seconds,
            "call_ms": 1000 * statistics.median(seconds),
            "memory_bytes": call_memory(variant)[0],
            "bytes": cost.bytes,
            "operations": sum(cost.operations.values()),
            "bandwidth_limit_ms": 1000 * bandwidth,
            "arithmetic_limit_ms": 1000 * arithmetic,
        }

    def stages(self, watches: list[Stopwatch]) -> list[dict[str, Any]]:
        """A stage's figures are for one run of the whole batch; those of its `programs` are for one call."""
        by_stage: dict[str, list[dict[str, Any]]] = {}
        for key in {key: None for watch in watches for key in watch.calls}:
            program = self._program(key, watches)
            by_stage.setdefault(program.pop("stage"), []).append(program)
        return [_stage(name, programs, watches) for name, programs in by_stage.items()]


def _stage(name: str, programs: list[dict[str, Any]], watches: list[Stopwatch]) -> dict[str, Any]:
    def total(key: str) -> float:
        return sum(program[key] * program["calls"] for program in programs)

    times = [1000 * seconds for watch in watches if (seconds := watch.stage_seconds(name))]
    median = statistics.median(times)
    return {
        "stage": name,
        "calls": sum(program["calls"] for program in programs),
        "compile_s": sum(program["compile_s"] for program in programs),
        "median_ms": median,
        "spread": spread(times),
        "memory_bytes": max(program["memory_bytes"] for program in programs),
        "bytes": round(total("bytes")),
        "operations": round(total("operations")),
        "bandwidth_share": total("bandwidth_limit_ms") / median,
        "arithmetic_share": total("arithmetic_limit_ms") / median,
        "programs": programs,
    }
