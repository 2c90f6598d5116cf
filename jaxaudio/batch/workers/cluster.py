"""Workers on a Ray cluster: one actor for each accelerator, replaced when it dies."""

import itertools
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from jaxaudio.asr import Transcriber
from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.input.model import model_fingerprint
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.workers.device import DeviceWorker, load_for_job
from jaxaudio.batch.workers.dispatch import MAX_LOSSES, Report, describe, gather
from jaxaudio.errors import JaxAudioError, check_choice
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.job import Usage

log = logging.getLogger(__name__)
MAX_WORKERS = 4096
_PROCESS_BYTES = 1 << 30  # Python, JAX and the compiler, besides the model
_SURVEY_SECONDS = 10.0  # between looks for machines that have joined


class Weights(NamedTuple):
    fingerprint: str
    files: list[str]  # as `chosen_files` gives them


def chosen_files(model: Model) -> list[str]:
    """Pocket TTS takes its gated weights or its open ones, by what this machine may download. Others have no choice."""
    with suppress(JaxAudioError):  # the machine that runs the command need not reach the hub
        if model.family == "pocket_tts":
            return model.loader.contents()[1]
    return []


def _check_weights(model: Model, wanted: Weights) -> None:
    host = socket.gethostname()
    if model_fingerprint(model) != wanted.fingerprint:
        raise JaxAudioError(f"The files of {model.name} on {host} are not the job's. Give every machine the same ones.")
    if wanted.files and (files := chosen_files(model)) and files != wanted.files:
        raise JaxAudioError(
            f"{host} would use {', '.join(files)}, but the job uses {', '.join(wanted.files)}. "
            "Give every machine the same hub login and cached weights, or one shared cache (HF_HUB_CACHE)."
        )


@dataclass(frozen=True)
class Assignment:
    """What every actor is told."""

    model: PathLike
    options: dict[str, Any]
    weights: Weights
    rows: int
    staging: Path | None
    shaping: Shaping
    working_folder: str
    listen: Transcriber | str | None = None


class _News(NamedTuple):
    outcomes: list[Outcome]
    depth: int
    usages: list[Usage]
    failure: JaxAudioError | None


class BatchActor:
    """Runs on the cluster."""

    def __init__(self, name: str, assignment: Assignment) -> None:
        self._assignment = assignment
        self._reports: SimpleQueue[Report] = SimpleQueue()
        with suppress(OSError):  # only relative paths to a model need it
            os.chdir(assignment.working_folder)
        self._worker = DeviceWorker(
            name, self._load, assignment.staging, assignment.shaping, self._reports, assignment.listen
        )

    def _load(self) -> Model:
        job = self._assignment
        if job.staging and not job.staging.is_dir():
            raise JaxAudioError(
                f"{socket.gethostname()} cannot see {job.staging.parent}. "
                "Put the output folder on storage that every machine mounts at the same path."
            )
        model = open_model(job.model, **job.options)
        _check_weights(model, job.weights)
        return load_for_job(model, job.rows)

    def exchange(self, rows: list[Row]) -> _News:
        self._worker.submit(rows)
        reports = gather(self._reports, 0.1)
        outcomes = [outcome for report in reports for outcome in report.outcomes]
        error = next((report.failure for report in reports if report.failure), None)
        failure = error if isinstance(error, JaxAudioError | None) else JaxAudioError(describe(error))
        return _News(outcomes, self._worker.depth, self._worker.usages, failure)


class _RemoteWorker:
    """Stands for one actor, and trades rows for news with it on a thread of its own."""

    def __init__(self, cluster: "Cluster", name: str, deaths: int) -> None:
        self.name, self.depth, self.is_local = name, 0, False
        self.usages: list[Usage] = []
        self._cluster = cluster
        self._deaths = deaths  # of those it replaces, since one last made a row
        self._rows: SimpleQueue[Row] = SimpleQueue()
        self._stopping = False
        self._actor = cluster.actor_type.remote(name, cluster.assignment)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        cluster.reports.put(Report(self))
        self._thread.start()

    def submit(self, rows: list[Row]) -> None:
        for row in rows:
            self._rows.put(row)

    def stop(self) -> None:
        self._stopping = True

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        ray = self._cluster.ray
        try:
            while not self._stopping:
                call = self._actor.exchange.remote([self._rows.get() for _ in range(self._rows.qsize())])
                while not ray.wait([call], timeout=0.5)[0]:
                    if self._stopping:
                        return
                outcomes, self.depth, self.usages, failure = ray.get(call)
                self._deaths = 0 if outcomes else self._deaths
                self._cluster.reports.put(Report(self, outcomes, failure))
        except Exception as error:
            if isinstance(error, ray.exceptions.RayError) and self._deaths < MAX_LOSSES:
                with suppress(Exception):  # the loss must be reported even if the cluster is gone
                    self._cluster.hire(self._deaths + 1)
            reason = str(error).strip().splitlines()[-1:]
            self._cluster.reports.put(Report(self, failure=JaxAudioError(f"Ray reports: {''.join(reason):.500}")))
        finally:
            with suppress(Exception):  # the cluster itself may be gone
                ray.kill(self._actor)


class Cluster:
    def __init__(
        self, ray: Any, assignment: Assignment, model_bytes: int, workers: int | None, reports: "SimpleQueue[Report]"
    ) -> None:
        self._workers = workers
        self.ray, self.assignment, self.reports = ray, assignment, reports
        present = ray.cluster_resources()
        kind = assignment.options.get("device") or next((k for k in ("gpu", "tpu") if present.get(k.upper())), "cpu")
        check_choice("On Ray, the device", kind, ("cpu", "gpu", "tpu"))
        if kind == "cpu" and not assignment.options.get("device"):
            log.warning("The cluster has no accelerator now, so CPUs work. To wait for GPUs: --device gpu --workers N.")
        assignment.options["device"] = kind  # an actor whose JAX lacks the accelerator must say so, not use the CPU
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
                _RemoteWorker(self, f"ray:{next(self._numbers)}", deaths)

    def _places(self) -> int:
        machines = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        return sum(int(min(has.get(name, 0) // need for name, need in self._needs.items())) for has in machines)

    def fill_places(self) -> None:
        """Ray's autoscaler adds machines for actors that wait, and not for those that are busy."""
        places = self._workers or self._places()
        while self._places_filled < min(places, self.assignment.rows):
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
    try:
        import ray
    except ImportError as error:
        raise JaxAudioError("Running on a cluster needs Ray: install jaxaudio with its `ray` extra.") from error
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
    ray: Any, assignment: Assignment, model_bytes: int, workers: int | None, reports: "SimpleQueue[Report]"
) -> Iterator[None]:
    """While this lasts, there are so many `workers`, or else one for every place on the cluster."""
    cluster = Cluster(ray, assignment, model_bytes, workers, reports)
    threading.Thread(target=cluster.watch, daemon=True).start()
    try:
        yield
    finally:
        cluster.close()
