"""One model on one device. A thread drives the engine, and helpers do the host's work on each row."""

import gc
import itertools
import logging
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from jaxaudio import asr
from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.workers.dispatch import Report
from jaxaudio.batch.workers.helpers import Helpers, HostWork, Take
from jaxaudio.batch.workers.listener import Heard, Listener, Speech, Stored
from jaxaudio.errors import JaxAudioError, describe
from jaxaudio.models.base import Model
from jaxaudio.models.speech import SpeechModel, only_language
from jaxaudio.models.speech_job import SpeechJob
from jaxaudio.runtime.engine import Engine
from jaxaudio.runtime.job import Job, Usage

T = TypeVar("T")
log = logging.getLogger(__name__)
_LANES = 4  # threads that encode voices
_READ_TOGETHER, _FINISHED_TOGETHER = 32, 16  # rows in one message to a helper
_BATCHES_IN_ENGINE = 3  # one decoding, one waiting for its slots, and one in the later stages
_MOST_UNJOINED = 4  # segments of a row whose samples go to a helper straight from the device's outputs
_UNFINISHED = 16  # takes that may wait for the helpers before the engine runs short of rows
_UNHEARD = 64  # and for the listener
_FAULTS_IN_A_ROW = 8  # when so many rows fail alone, the device is at fault and not the rows


@dataclass(frozen=True)
class Setup:
    """What every worker of a job is told."""

    staging: Path | None
    shaping: Shaping
    listen: asr.Transcriber | str | None = None
    helpers: int = 0  # processes for each worker


class _Made(NamedTuple):
    """A row that waits for the listener. One that an earlier run made has no take."""

    line: int
    speech: Speech
    take: Take | None = None


def _groups(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _is_out_of_memory(error: BaseException) -> bool:
    message = str(error).lower()
    return isinstance(error, MemoryError) or "resource_exhausted" in message or "out of memory" in message


def load_for_job(model: Model) -> None:
    try:
        model.load()
    except Exception as error:
        if _is_out_of_memory(error):
            raise JaxAudioError(
                f"{model.name} does not fit on {model.device}. Free it, or use narrower weights."
            ) from error
        raise


class DeviceWorker:
    """Starts at once, calling `load` on its own thread. It posts to `reports` when it is ready, and as rows end."""

    _engine: Engine
    _compiles_ahead: bool

    def __init__(
        self,
        name: str,
        model: Model,
        load: Callable[[], object],
        setup: Setup,
        reports: "SimpleQueue[Report]",
        helpers: Helpers | None = None,
    ) -> None:
        """Without `helpers`, it starts those that `setup` asks for."""
        self.name, self.depth, self.is_local = name, 0, True
        self.usages: list[Usage] = []
        self._model, self._setup, self._reports = model, setup, reports
        self._speaker = model if isinstance(model, SpeechModel) else None
        self._token = uuid.uuid4().hex[:12]  # a worker that is given up for dead may still be writing
        self._numbers = itertools.count()  # of takes; a row may have several
        self._lanes: list[SimpleQueue[tuple[Sequence[Row], Future] | None]] = [SimpleQueue() for _ in range(_LANES)]
        self._prepared: SimpleQueue[tuple[Row, Job | str | None] | None] = SimpleQueue()
        self._unheard: SimpleQueue[_Made | None] = SimpleQueue()
        self._submitted = self._taken = 0
        self._running: dict[Job, Row] = {}
        self._retries: deque[Row] = deque()
        self._one_at_a_time = False
        self._faults = 0
        self._stopping = False
        self._thread = threading.Thread(target=self._guarded, args=[self._run, load, helpers], name=name, daemon=True)
        reports.put(Report(self))
        self._thread.start()

    def submit(self, rows: list[Row]) -> None:
        self._submitted += len(rows)
        by_lane: dict[int, list[Row]] = {}
        for row in rows:
            by_lane.setdefault(hash(row.voice) % _LANES, []).append(row)  # so no two threads encode the same voice
        turns = itertools.zip_longest(*(_groups(own, _READ_TOGETHER) for own in by_lane.values()))
        for group in filter(None, itertools.chain.from_iterable(turns)):
            texts = self._helpers.submit("read", [row.request for row in group])
            self._lanes[hash(group[0].voice) % _LANES].put((group, texts))

    def stop(self) -> None:
        self._stopping = True
        self._prepared.put(None)
        self._unheard.put(None)
        for lane in self._lanes:
            lane.put(None)

    def join(self) -> None:
        self._thread.join()

    def _guarded(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            work(*arguments)
        except BaseException as error:
            if not self._stopping:
                self._reports.put(Report(self, failure=error))

    def _run(self, load: Callable[[], object], helpers: Helpers | None) -> None:
        setup, speaker = self._setup, self._speaker
        with ExitStack() as stack:
            helpers = helpers or Helpers(HostWork.of(self._model, setup.shaping), setup.helpers)
            self._helpers = stack.enter_context(closing(helpers))
            loops = [partial(self._prepare_lane, lane) for lane in self._lanes]
            if speaker and setup.listen is not None:
                listener = stack.enter_context(
                    closing(Listener(setup.listen, only_language(speaker), speaker.unspoken))
                )
                loops.append(partial(self._listen, listener))
            for loop in loops:
                (thread := threading.Thread(target=self._guarded, args=[loop], daemon=True)).start()
                stack.callback(thread.join)
            stack.callback(self._end_engine)
            stack.callback(self.stop)
            self._guarded(self._drive, load)

    def _drive(self, load: Callable[[], object]) -> None:
        load()
        self._start_engine(self._model.batch_size)
        self._reports.put(Report(self))
        while not self._stopping:
            self._admit()
            if self._compiles_ahead and len(self._running) > 1:  # these rows show which rungs the job will reach
                self._compiles_ahead = False
                self._engine.compile_for_jobs()
            if self._running:
                self._step()

    def _start_engine(self, batch_size: int) -> None:
        self._end_engine()
        self._batch_size, self._compiles_ahead = batch_size, self._model.compiles_ahead
        self._engine = self._model.new_engine(batch_size)
        self.usages.append(self._engine.usage)
        self.depth = (_BATCHES_IN_ENGINE + 1) * batch_size + _UNFINISHED + _UNHEARD * (self._setup.listen is not None)

    def _end_engine(self) -> None:
        if engine := vars(self).pop("_engine", None):
            engine.end_threads()

    def _prepare_lane(self, lane: "SimpleQueue[tuple[Sequence[Row], Future] | None]") -> None:
        while (group := lane.get()) and not self._stopping:
            voices: dict[Any, Any] = {}
            for row, (text, error) in zip(group[0], group[1].result(), strict=True):
                if not self._stopping:
                    self._prepared.put((row, error or self._prepare(row, text, voices)))

    def _prepare(self, row: Row, text: Any, voices: dict[Any, Any]) -> Job | str | None:
        """A job, an error, or None for a row that needs only the listener. `voices` saves a look at each one's file."""
        try:
            if not self._speaker:
                return self._model.prepare(row.local_request())
            if row.audio is not None:
                shaping, script = self._setup.shaping, self._speaker.script(row.request)
                stored = Stored(row.audio, shaping.format, shaping.rate_for(self._model.sample_rate))
                self._unheard.put(_Made(row.line, Speech(stored, script, row.request.lexicon)))
                return None
            request = row.local_request()
            if (key := (row.voice, request.voice_text)) not in voices:
                self._speaker.check_settings(request)
                voices[key] = self._speaker.voice(request.voice, request.voice_text)
            job = self._speaker.prepare(request.with_voice(voices[key]), **({} if text is None else {"read": text}))
            job.joins_parts = self._setup.listen is not None or job.segments.count > _MOST_UNJOINED
            return job
        except Exception as error:
            return describe(error)

    def _admit(self) -> None:
        if not self._running and not self._retries:
            self._one_at_a_time = False
        most = 1 if self._one_at_a_time else _BATCHES_IN_ENGINE * self._batch_size
        while self._retries and len(self._running) < most:
            row = self._retries.popleft()
            self._add(row, self._prepare(row, None, {}))
        was_idle = not self._running
        while not self._one_at_a_time and len(self._running) < most:
            # An idle engine waits for a full batch, or it would compile every rung on the way up.
            fills = was_idle and len(self._running) < self._batch_size and self._taken < self._submitted
            if (self._running and not fills and self._prepared.empty()) or not (prepared := self._prepared.get()):
                return
            self._taken += 1
            self._add(*prepared)

    def _add(self, row: Row, job: Job | str | None) -> None:
        if isinstance(job, str):
            self._fail(row.line, job)
        elif job:
            self._running[self._engine.add(job)] = row

    def _fail(self, line: int, error: str) -> None:
        self._reports.put(Report(self, [Outcome(line, error)]))

    def _step(self) -> None:
        batch_size = self._batch_size
        try:
            news = self._engine.step()
        except Exception as error:
            self._recover(error)
        else:
            self._collect([job for job in news if job.done])
        if self._batch_size < batch_size:
            gc.collect()  # the error's frames held device buffers, in a cycle with the jobs that it failed

    def _collect(self, jobs: list[Job]) -> None:
        takes = []
        for job in jobs:
            row = self._running.pop(job)
            if job.error:
                self._fail(row.line, describe(job.error))
                continue
            self._faults, request = 0, row.request
            take = Take(row.line, f"{self._token}-{next(self._numbers)}", job.result, request.seed)
            if isinstance(job, SpeechJob):
                script, is_forced = job.segments.script, request.force_seconds is not None
                take = take._replace(parts=job.parts, script=script, speed=request.speed, is_forced=is_forced)
                if self._setup.listen is not None:
                    self._unheard.put(_Made(row.line, Speech(job.result, script, request.lexicon), take))
                    continue
            takes.append(take)
        for group in _groups(takes, _FINISHED_TOGETHER if self._speaker else 1):
            self._finish(group)

    def _finish(self, takes: Sequence[Take], heard: Heard | None = None) -> None:
        def report(finished: Future[list[Outcome]]) -> None:
            facts = heard._asdict() if heard else {}
            outcomes = [each._replace(**facts) if facts and not each.error else each for each in finished.result()]
            self._reports.put(Report(self, outcomes))

        self._helpers.submit("finish", takes, self._setup.staging).add_done_callback(partial(self._guarded, report))

    def _listen(self, listener: Listener) -> None:
        while (first := self._unheard.get()) and not self._stopping:
            more = [self._unheard.get() for _ in range(min(self._unheard.qsize(), asr.BATCH - 1))]
            if None in more:
                return
            group = [first, *filter(None, more)]
            for made, heard in zip(group, listener.hear([made.speech for made in group]), strict=True):
                if made.take and not heard.error:
                    self._finish([made.take], heard)
                else:
                    self._reports.put(Report(self, [Outcome(made.line, **heard._asdict())]))

    def _recover(self, error: Exception) -> None:
        """Every unfinished job has failed. Try them again on a lower rung, or else one by one to find the cause."""
        self._collect([job for job in self._running if job.error is not error])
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
            self._fail(rows[0].line, describe(error))
