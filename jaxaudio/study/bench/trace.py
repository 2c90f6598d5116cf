"""The device's own timeline of one run: how long it was busy, and the kernels that took the most time."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

KERNELS_KEPT = 60
_TRANSFERS = ("MemcpyH2D", "MemcpyD2H")  # they run beside the kernels
_CONTAINERS = ("while", "conditional", "call")  # on the CPU these span the operations inside them


def _kernel_events(profile: Any) -> Iterator[Any]:
    """An accelerator has a plane of its own. The CPU's kernels are the host events that name an XLA operation."""
    devices = [plane for plane in profile.planes if plane.name.startswith("/device:") and list(plane.lines)]
    for plane in devices or profile.planes:
        lines = list(plane.lines)
        # The other lines of a device's plane summarise these.
        streams = [line for line in lines if line.name.startswith("Stream")]
        for line in streams or [line for line in lines if line.name == "XLA Ops"] or lines:
            for event in line.events:
                if devices or ("hlo_op" in dict(event.stats) and not event.name.startswith((*_CONTAINERS, "end: "))):
                    yield event


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """How long at least one of these (start, end) was under way."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def _kernels(profile: Any) -> dict[str, Any]:
    counts: Counter[tuple[str, str]] = Counter()
    nanoseconds: Counter[tuple[str, str]] = Counter()
    scopes: dict[tuple[str, str], str] = {}
    for event in _kernel_events(profile):
        stats = dict(event.stats)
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


def traced(run: Callable[[], object], folder: Path | None) -> dict[str, Any]:
    """The milliseconds in which a kernel ran. With a `folder` to keep the trace in, also the top kernels."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would slow the host's share of the run several times over
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(folder or scratch, profiler_options=options):
            run()
        file = max(Path(folder or scratch).rglob("*.xplane.pb"), key=lambda file: file.stat().st_mtime_ns)
        profile = jax.profiler.ProfileData.from_file(str(file))
    kernels = (event for event in _kernel_events(profile) if event.name not in _TRANSFERS)
    busy = covered((event.start_ns, event.start_ns + event.duration_ns) for event in kernels)
    return {"busy_ms": busy / 1e6} | ({"trace": _kernels(profile)} if folder else {})
