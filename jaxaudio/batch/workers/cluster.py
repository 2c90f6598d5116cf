"""Workers on a Ray cluster: one actor for each accelerator, replaced when it dies."""

import itertools
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlsplit

from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.workers.dispatch import MAX_LOSSES, Report
from jaxaudio.batch.workers.remote import Assignment, BatchActor, News, RemoteWorker
from jaxaudio.errors import JaxAudioError, check_choice, import_extra

log = logging.getLogger(__name__)
MAX_WORKERS = 4096
_PROCESS_BYTES = 1 << 30  # Python, JAX and the compiler, besides the model
_HELPERS = 4  # processes for each accelerator
_SURVEY_SECONDS = 10.0  # between looks for machines that have joined


class _ActorLink:
    def __init__(self, cluster: "Cluster", name: str, deaths: int) -> None:
        self._cluster = cluster
        self._deaths = deaths  # of those it replaces, since one last made a row
        self._is_interrupted = False
        self._actor = cluster.actor_type.remote(name, cluster.assignment)

    def exchange(self, rows: list[Row]) -> News:
        ray = self._cluster.ray
        try:
            call = self._actor.exchange.remote(rows)
            while not ray.wait([call], timeout=0.5)[0]:
                if self._is_interrupted:
                    raise InterruptedError
            news = ray.get(call)
        except Exception as error:
            if isinstance(error, ray.exceptions.RayError) and self._deaths < MAX_LOSSES:
                with suppress(Exception):  # the loss must be reported even if the cluster is gone
                    self._cluster.hire(self._deaths + 1)
            reason = str(error).strip().splitlines()[-1:]
            raise JaxAudioError(f"Ray reports: {''.join(reason):.500}") from error
        self._deaths = 0 if news.outcomes else self._deaths
        return news

    def interrupt(self) -> None:
        self._is_interrupted = True

    def close(self) -> None:
        with suppress(Exception):  # the cluster itself may be gone
            self._cluster.ray.kill(self._actor)


class Cluster:
    def __init__(
        self,
        ray: Any,
        assignment: Assignment,
        model_bytes: int,
        workers: int | None,
        rows: int,
        reports: "SimpleQueue[Report]",
    ) -> None:
        self._workers, self._rows = workers, rows
        self.ray, self.reports = ray, reports
        present = ray.cluster_resources()
        kind = assignment.options.get("device") or next((k for k in ("gpu", "tpu") if present.get(k.upper())), "cpu")
        check_choice("On Ray, the device", kind, ("cpu", "gpu", "tpu"))
        if kind == "cpu" and not assignment.options.get("device"):
            log.warning("The cluster has no accelerator now, so CPUs work. To wait for GPUs: --device gpu --workers N.")
        # An actor whose JAX lacks the accelerator must say so, not use the CPU. One on a CPU has no core to spare.
        setup = replace(assignment.setup, helpers=0 if kind == "cpu" else _HELPERS)
        self.assignment = replace(assignment, options=assignment.options | {"device": kind}, setup=setup)
        self._needs = {"CPU": 1, "memory": model_bytes + _PROCESS_BYTES} if kind == "cpu" else {kind.upper(): 1}
        asked: dict[str, dict[str, Any]] = {
            "cpu": {"num_cpus": 1, "memory": self._needs.get("memory")},
            "gpu": {"num_cpus": 0, "num_gpus": 1},
            "tpu": {"num_cpus": 0, "resources": {"TPU": 1}},
        }
        self.actor_type = ray.remote(**asked[kind])(BatchActor)
        self._numbers = itertools.count()
        self._places_filled = 0
        self._hiring = threading.Lock()
        self.closed = threading.Event()
        self.fill_places()
        if not self._places_filled:
            raise JaxAudioError(
                f"No machine of the Ray cluster has what one worker needs: {self._needs}. "
                "If the cluster adds machines on demand, ask for some with --workers."
            )
        if waiting := max(0, self._places_filled - self._places()):
            log.warning("%d of %d %s workers wait for machines to join.", waiting, self._places_filled, kind.upper())

    def hire(self, deaths: int = 0) -> None:
        """A new actor waits for its resources, so one that replaces a lost machine starts when another joins."""
        with self._hiring:
            if not self.closed.is_set():
                name = f"ray:{next(self._numbers)}"
                RemoteWorker(name, _ActorLink(self, name, deaths), False, self.reports)

    def _places(self) -> int:
        machines = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        return sum(int(min(has.get(name, 0) // need for name, need in self._needs.items())) for has in machines)

    def fill_places(self) -> None:
        """Ray's autoscaler adds machines for actors that wait, and not for those that are busy."""
        places = self._workers or self._places()
        while self._places_filled < min(places, self._rows):
            self._places_filled += 1
            self.hire()

    def watch(self) -> None:
        while not self.closed.wait(_SURVEY_SECONDS):
            with suppress(Exception):  # if the cluster is gone, the workers report it
                self.fill_places()

    def close(self) -> None:
        with self._hiring:
            self.closed.set()


def _check_reachable(address: str) -> None:
    """Ray itself goes on trying for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.port:
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Ray, joined to the cluster at `address`. A connection that the caller has made already is used and left open."""
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        yield ray
        return
    try:
        _check_reachable(address)
    except (OSError, ValueError) as error:
        raise JaxAudioError(
            f"Cannot join a Ray cluster at {address}: {error}. Start one with `ray start --head`."
        ) from error
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:  # its message has the remedy
        raise JaxAudioError(f"Cannot join a Ray cluster at {address}: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def staffed(
    ray: Any, assignment: Assignment, model_bytes: int, workers: int | None, rows: int, reports: "SimpleQueue[Report]"
) -> Iterator[None]:
    """While this lasts, there are so many `workers`, or else one for every place on the cluster."""
    cluster = Cluster(ray, assignment, model_bytes, workers, rows, reports)
    threading.Thread(target=cluster.watch, daemon=True).start()
    try:
        yield
    finally:
        cluster.close()
