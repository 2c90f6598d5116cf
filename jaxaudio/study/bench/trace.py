"""A profiler trace of one run, and the kernels that took the most time in it."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

KERNELS_KEPT = 60
_CONTAINERS = ("while", "conditional", "call")  # on the CPU these span the operations inside them


def _kernel_events(profile: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """An accelerator has a plane of its own. The CPU's kernels are the host events that name an XLA operation."""
    devices = [plane for plane in profile.planes if plane.name.startswith("/device:") and list(plane.lines)]
    for plane in devices or profile.planes:
        lines = list(plane.lines)
        # The other lines of a device's plane summarise these.
        streams = [line for line in lines if line.name.startswith("Stream")]
        for line in streams or [line for line in lines if line.name == "XLA Ops"] or lines:
            for event in line.events:
                stats = dict(event.stats)
                if devices or ("hlo_op" in stats and not event.name.startswith((*_CONTAINERS, "end: "))):
                    yield event, stats


def read_kernels(file: Path) -> dict[str, Any]:
    counts: Counter[tuple[str, str]] = Counter()
    nanoseconds: Counter[tuple[str, str]] = Counter()
    scopes: dict[tuple[str, str], str] = {}
    for event, stats in _kernel_events(jax.profiler.ProfileData.from_file(str(file))):
        key = (str(stats.get("hlo_module", "")).removeprefix("jit_"), event.name)
        counts[key] += 1
        nanoseconds[key] += event.duration_ns
        scopes.setdefault(key, str(stats.get("name") or stats.get("tf_op") or ""))
    stages: dict[str, dict[str, float]] = {}
    for key, count in counts.items():
        stage = stages.setdefault(key[0], {"count": 0, "total_ms": 0})
        stage["count"] += count
        stage["total_ms"] += nanoseconds[key] / 1e6
    kernels = [
        {"stage": key[0], "name": key[1], "scope": scopes[key], "count": counts[key], "total_ms": total / 1e6}
        for key, total in nanoseconds.most_common(KERNELS_KEPT)
    ]
    return {"stages": stages, "kernels": kernels}


def traced(run: Callable[[], object], folder: Path) -> dict[str, Any]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would slow the host's share of the run several times over
    with jax.profiler.trace(folder, profiler_options=options):
        run()
    return read_kernels(max(folder.rglob("*.xplane.pb"), key=lambda file: file.stat().st_mtime_ns))
