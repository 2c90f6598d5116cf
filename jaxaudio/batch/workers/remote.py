"""A worker in another process, on this machine or on a cluster, and what stands for it in the job's process."""

import os
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

from jaxaudio.batch.input.model import model_fingerprint
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.workers.device import DeviceWorker, Setup, load_for_job
from jaxaudio.batch.workers.dispatch import Report, gather
from jaxaudio.errors import JaxAudioError, describe
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.job import Usage


class Weights(NamedTuple):
    """What tells whether another machine has the job's model."""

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
    """What a worker in another process is told."""

    model: PathLike
    options: dict[str, Any]
    setup: Setup
    working_folder: str
    weights: Weights | None = None  # to check, on another machine


class News(NamedTuple):
    outcomes: list[Outcome]
    depth: int
    usages: list[Usage]
    failure: JaxAudioError | None


class BatchActor:
    """Runs in the other process."""

    def __init__(self, name: str, assignment: Assignment) -> None:
        self._name, self._assignment = name, assignment
        self._reports: SimpleQueue[Report] = SimpleQueue()
        self._worker: DeviceWorker | None = None

    def _start(self) -> DeviceWorker:
        job, staging = self._assignment, self._assignment.setup.staging
        with suppress(OSError):  # only relative paths to a model need it
            os.chdir(job.working_folder)
        if staging and not staging.is_dir():
            raise JaxAudioError(
                f"{socket.gethostname()} cannot see {staging.parent}. "
                "Put the output folder on storage that every machine mounts at the same path."
            )
        model = open_model(job.model, **job.options)
        if job.weights:
            _check_weights(model, job.weights)
        return DeviceWorker(self._name, model, partial(load_for_job, model), job.setup, self._reports)

    def exchange(self, rows: list[Row]) -> News:
        try:
            self._worker = worker = self._worker or self._start()
        except Exception as error:
            return News([], 0, [], _as_own(error))
        worker.submit(rows)
        reports = gather(self._reports, 0.1)
        outcomes = [outcome for report in reports for outcome in report.outcomes]
        failure = next((_as_own(report.failure) for report in reports if report.failure), None)
        return News(outcomes, worker.depth, worker.usages, failure)


def _as_own(error: BaseException) -> JaxAudioError:
    return error if isinstance(error, JaxAudioError) else JaxAudioError(describe(error))


class Link(Protocol):
    """The way to one `BatchActor`."""

    def exchange(self, rows: list[Row]) -> News: ...

    def interrupt(self) -> None:
        """From any thread: make `exchange` raise soon."""

    def close(self) -> None: ...


class RemoteWorker:
    """Trades rows for news with one actor, on a thread of its own."""

    def __init__(self, name: str, link: Link, is_local: bool, reports: "SimpleQueue[Report]") -> None:
        self.name, self.depth, self.is_local = name, 0, is_local
        self.usages: list[Usage] = []
        self._link, self._reports = link, reports
        self._rows: SimpleQueue[Row] = SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        reports.put(Report(self))
        self._thread.start()

    def submit(self, rows: list[Row]) -> None:
        for row in rows:
            self._rows.put(row)

    def stop(self) -> None:
        self._stopping = True
        self._link.interrupt()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        failure = None
        try:
            while not (self._stopping or failure):
                rows = [self._rows.get() for _ in range(self._rows.qsize())]
                outcomes, self.depth, self.usages, failure = self._link.exchange(rows)
                self._reports.put(Report(self, outcomes, failure))
        except Exception as error:
            self._reports.put(Report(self, failure=error))
        finally:
            self._link.close()
