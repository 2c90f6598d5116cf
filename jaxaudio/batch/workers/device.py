"""One model on one device: threads prepare rows, one drives the engine, and others judge and write what it makes."""

import gc
import itertools
import logging
import threading
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from jaxaudio.asr import Transcriber
from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.listener import Heard, Listener
from jaxaudio.batch.output.encode import Outcome, stage
from jaxaudio.batch.quality import Passages, song_flags, speech_flags
from jaxaudio.batch.store import CannotWrite
from jaxaudio.batch.workers.dispatch import Report, describe
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.models.script import Script
from jaxaudio.models.speech_job import SpeechJob
from jaxaudio.runtime.job import Job, Usage

log = logging.getLogger(__name__)
_PREPARERS = 4
_WRITERS = 16  # more than the disk needs, since each waits for the interpreter after every system call
_BATCHES_IN_ENGINE = 3  # one decoding, one waiting for its slots, and one in the later stages
_UNHEARD = 64  # takes that may wait for the listener before the engine runs short of rows
_FAULTS_IN_A_ROW = 8  # when so many rows fail alone, the device is at fault and not the rows


class _Take(NamedTuple):
    row: Row
    result: Any
    script: Script | None  # of speech


def _is_out_of_memory(error: BaseException) -> bool:
    message = str(error).lower()
    return isinstance(error, MemoryError) or "resource_exhausted" in message or "out of memory" in message


def load_for_job(model: Model, rows: int) -> Model:
    """A job that fills the batch will pass through most rungs, and they compile faster side by side."""
    try:
        model.load()
        if model.backend.is_accelerator and rows >= model.batch_size:
            model.warm_up()
    except Exception as error:
        if _is_out_of_memory(error):
            raise JaxAudioError(
                f"{model.name} does not fit on {model.device}. Free it, or use narrower weights."
            ) from error
        raise
    return model


class DeviceWorker:
    """Starts at once, calling `load` on its own thread. It posts to `reports` when it is ready, and for every row."""

    def __init__(
        self,
        name: str,
        load: Callable[[], Model],
        staging: Path | None,
        shaping: Shaping,
        reports: "SimpleQueue[Report]",
        listen: Transcriber | str | None = None,
    ) -> None:
        self.name, self.depth, self.is_local = name, 0, True
        self.usages: list[Usage] = []
        self._staging, self._shaping, self._reports = staging, shaping, reports
        self._token = uuid.uuid4().hex[:12]  # a worker that is given up for dead may still be writing
        self._numbers = itertools.count()  # of takes; a row may have several
        self._listen = listen
        self._lanes: list[SimpleQueue[Row | None]] = [SimpleQueue() for _ in range(_PREPARERS)]
        self._prepared: SimpleQueue[tuple[Row, Job | str] | None] = SimpleQueue()
        self._submitted = self._taken = 0
        self._running: dict[Job, Row] = {}
        self._retries: deque[Row] = deque()
        self._one_at_a_time = False
        self._faults = 0
        self._stopping = False
        self._writers = ThreadPoolExecutor(_WRITERS, "write")
        self._listening = ThreadPoolExecutor(1, "listen")
        self._threads = [threading.Thread(target=self._prepare_lane, args=[lane], daemon=True) for lane in self._lanes]
        self._threads.append(threading.Thread(target=self._run, args=[load], name=name, daemon=True))
        reports.put(Report(self))
        for thread in self._threads:
            thread.start()

    def submit(self, rows: list[Row]) -> None:
        self._submitted += len(rows)
        for row in rows:
            self._lanes[hash(row.voice) % _PREPARERS].put(row)  # so no two threads encode the same voice

    def stop(self) -> None:
        self._stopping = True
        self._prepared.put(None)
        for lane in self._lanes:
            lane.put(None)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()
        self._listening.shutdown(cancel_futures=True)
        self._writers.shutdown(cancel_futures=True)

    def _run(self, load: Callable[[], Model]) -> None:
        try:
            self._listener = None if self._listen is None else Listener(self._listen)
            self._model = load()
            if self._listener:
                self._listener.expect(self._model.only_language)
            self._start_engine(self._model.batch_size)
            self._reports.put(Report(self))
            while not self._stopping:
                self._admit()
                if self._running:
                    self._step()
        except BaseException as error:
            self._reports.put(Report(self, failure=error))
        finally:
            self.__dict__.pop("_engine", None)  # its slots and threads go with it

    def _start_engine(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._engine = self._model.new_engine(batch_size)
        self.usages.append(self._engine.usage)
        self.depth = (_BATCHES_IN_ENGINE + 1) * batch_size + _WRITERS + (_UNHEARD if self._listener else 0)

    def _prepare(self, row: Row) -> Job | str:
        try:
            return self._model.prepare(row.local_request())
        except Exception as error:
            return describe(error)

    def _prepare_lane(self, lane: "SimpleQueue[Row | None]") -> None:
        while (row := lane.get()) and not self._stopping:
            self._prepared.put((row, self._prepare(row)))

    def _admit(self) -> None:
        if not self._running and not self._retries:
            self._one_at_a_time = False
        most = 1 if self._one_at_a_time else _BATCHES_IN_ENGINE * self._batch_size
        while self._retries and len(self._running) < most:
            row = self._retries.popleft()
            self._add(row, self._prepare(row))
        was_idle = not self._running
        while not self._one_at_a_time and len(self._running) < most:
            # An idle engine waits for a full batch, or it would compile every rung on the way up.
            fills = was_idle and len(self._running) < self._batch_size and self._taken < self._submitted
            if (self._running and not fills and self._prepared.empty()) or not (prepared := self._prepared.get()):
                return
            self._taken += 1
            self._add(*prepared)

    def _add(self, row: Row, job: Job | str) -> None:
        if isinstance(job, str):
            self._fail(row, job)
        else:
            self._running[self._engine.add(job)] = row

    def _fail(self, row: Row, error: str) -> None:
        self._reports.put(Report(self, [Outcome(row.line, error)]))

    def _step(self) -> None:
        batch_size = self._batch_size
        try:
            news = self._engine.step()
        except Exception as error:
            self._recover(error)
        else:
            for job in news:
                if job.done:
                    self._collect(job)
        if self._batch_size < batch_size:
            gc.collect()  # the error's frames held device buffers, in a cycle with the jobs that it failed

    def _collect(self, job: Job) -> None:
        row = self._running.pop(job)
        if job.error:
            self._fail(row, describe(job.error))
        else:
            self._faults = 0
            take = _Take(row, job.result, job.segments.script if isinstance(job, SpeechJob) else None)
            if self._listener:
                self._listening.submit(self._hear, take, self._listener)
            else:
                self._writers.submit(self._write, take, Heard())

    def _recover(self, error: Exception) -> None:
        """Every unfinished job has failed. Try them again on a lower rung, or else one by one to find the cause."""
        for job in [job for job in self._running if job.error is not error]:
            self._collect(job)
        rows, self._running = list(self._running.values()), {}
        lower = [rung for rung in self._model.ladders["batch"] if rung < self._batch_size]
        if _is_out_of_memory(error) and lower:
            log.warning("%s ran out of memory at batch %d, and goes on at %d.", self.name, self._batch_size, lower[-1])
            self._start_engine(lower[-1])
            self._retries.extend(rows)
        elif len(rows) > 1:
            self._one_at_a_time = True
            self._retries.extend(rows)
        elif self._faults >= _FAULTS_IN_A_ROW:
            raise JaxAudioError(f"{self.name} fails on one row after another. {describe(error)}") from error
        elif rows:
            self._faults += not isinstance(error, JaxAudioError)
            self._fail(rows[0], describe(error))

    def _hear(self, take: _Take, listener: Listener) -> None:
        try:
            passages = Passages.of(take.script or Script(), self._model)
            self._writers.submit(self._write, take, listener.hear(take.result, passages, take.row.request.lexicon))
        except Exception as error:
            self._fail(take.row, f"Cannot listen to it. {describe(error)}")

    def _flags(self, take: _Take) -> tuple[str, ...]:
        if take.script is None:
            return song_flags(take.result.audio, take.result.truncated)
        request = take.row.request
        passages = Passages.of(take.script, self._model)
        return speech_flags(take.result, passages, request.speed, is_forced=request.force_seconds is not None)

    def _write(self, take: _Take, heard: Heard) -> None:
        row, name = take.row, f"{self._token}-{next(self._numbers)}"
        try:
            facts = {"seed": row.request.seed, "flags": self._flags(take), **heard._asdict()}
            outcome = stage(row.line, take.result, self._staging, name, self._shaping)
            self._reports.put(Report(self, [outcome._replace(**facts)]))
        except CannotWrite as error:
            self._reports.put(Report(self, failure=error))
        except Exception as error:
            self._fail(row, describe(error))
