"""What Prometheus reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax.monitoring
from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client import generate_latest as render
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxaudio.runtime.job import Job
from jaxaudio.server.model_pool import ModelPool, Served

_compilations = Counter("jaxaudio_compilations", "Programs compiled or read from the cache.", registry=None)


def _count_compilation(event: str, duration_secs: float, **_: Any) -> None:
    if event == "/jax/core/compile/backend_compile_duration":
        _compilations.inc()


# JAX's own count, which includes any stray operation outside a model's programs.
jax.monitoring.register_event_duration_secs_listener(_count_compilation)


class _PoolState(Collector):
    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("jaxaudio_memory_budget_bytes", "What all models may hold.", self._pool.budget)
        loaded = GaugeMetricFamily("jaxaudio_model_loaded", "1 while in memory.", labels=["model"])
        planned = GaugeMetricFamily("jaxaudio_model_planned_bytes", "What it may hold.", labels=["model"])
        active = GaugeMetricFamily("jaxaudio_active_requests", "Running or waiting.", labels=["model"])
        work = CounterMetricFamily("jaxaudio_work", "Rows times steps computed.", labels=["model", "stage", "kind"])
        for served in self._pool.models.values():
            name = served.name
            loaded.add_metric([name], bool(served.worker))
            planned.add_metric([name], served.needs)
            active.add_metric([name], served.requests)
            if worker := served.worker:
                for stage, total in list(worker.engine.usage.total.items()):
                    work.add_metric([name, stage, "total"], total)
                    work.add_metric([name, stage, "useful"], worker.engine.usage.useful[stage])
        yield from (loaded, planned, active, work)


class Metrics:
    def __init__(self, pool: ModelPool) -> None:
        self._registry = registry = CollectorRegistry()
        self.responses = Counter("jaxaudio_responses", "HTTP responses.", ["route", "status"], registry=registry)
        self.first_audio = Histogram(
            "jaxaudio_first_audio_seconds", "From a request to its first audio.", ["model"], registry=registry
        )
        self._audio = Counter("jaxaudio_audio_seconds", "Audio made.", ["model"], registry=registry)
        self._jobs = Counter("jaxaudio_jobs", "Utterances and songs.", ["model", "outcome"], registry=registry)
        registry.register(_PoolState(pool))
        registry.register(_compilations)
        ProcessCollector(registry=registry)

    def count_audio(self, served: Served, samples: int) -> None:
        self._audio.labels(served.name).inc(samples / served.model.sample_rate)

    @contextmanager
    def counting_outcome(self, served: Served, job: Job) -> Iterator[None]:
        try:
            yield
        finally:
            ended = "cancelled" if job.result is None else "truncated" if job.result.truncated else "completed"
            self._jobs.labels(served.name, "failed" if job.error else ended).inc()

    async def report(self) -> Response:
        return Response(render(self._registry), media_type=CONTENT_TYPE_LATEST)
