"""Pocket TTS's engine: the scheduler makes latents on the caller's thread while the codec runs on another."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxaudio.audio.sound import not_finite
from jaxaudio.audio.tempo import Tempo
from jaxaudio.models.pocket_tts.decoder import Utterance
from jaxaudio.models.pocket_tts.mimi import MimiState
from jaxaudio.models.speech import SpeechJob
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.runtime.engine import Engine
from jaxaudio.runtime.ladder import Ladder, stacked
from jaxaudio.runtime.scheduler import Scheduler

if TYPE_CHECKING:
    from jaxaudio.models.pocket_tts.model import PocketTTS


class PocketJob(SpeechJob):
    def __init__(self, request: SpeechRequest, stream: bool, utterances: Iterator[Utterance], count: int) -> None:
        super().__init__(request, stream)
        self.utterances = utterances  # made as they start, so a long text holds only its tokens
        self.unstarted = count
        self.progress = (0, count)
        self.speaking: dict[Utterance, None] = {}


@dataclass(eq=False)
class _Take:
    """An utterance's way through the codec."""

    job: PocketJob
    utterance: Utterance
    index: int
    samples: np.ndarray  # room for its longest; pages that are never written cost nothing
    slot: int = -1  # in the codec's pool, from its first call on
    frames_sent: int = 0


class _Span(NamedTuple):
    take: _Take
    start: int  # frames
    end: int
    is_last: bool


class PocketEngine(Engine[PocketJob]):
    def __init__(self, model: "PocketTTS", batches: Ladder) -> None:
        super().__init__()
        self._model, self._batches = model, batches
        self._frame = model.config.mimi.frame_samples
        self._fade = np.linspace(0, 1, model.sample_rate // 200, dtype=np.float32)
        self._codec_thread = ThreadPoolExecutor(1, "codec")
        self._copy_threads = ThreadPoolExecutor(4, "copy")
        self._pool: MimiState | None = None  # touched only on the codec's thread
        self._reset()

    def _reset(self) -> None:
        self._scheduler = Scheduler(self._model.decoder, self._batches, self.usage)
        self._takes: dict[Utterance, _Take] = {}
        self._unstarted: dict[PocketJob, None] = {}
        self._free_slots = list(range(self._batches.top))
        self._calls: deque[tuple[list[_Span], Future[np.ndarray]]] = deque()

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or bool(self._calls) or any(map(self._may_start, list(self._unstarted)))

    def _start(self, job: PocketJob) -> None:
        self._unstarted[job] = None
        if job.request.speed != 1:
            job.tempo = Tempo(job.request.speed, self._model.sample_rate)

    def _drop(self, job: PocketJob) -> None:
        self._unstarted.pop(job, None)
        for utterance in list(job.speaking):
            self._scheduler.cancel(utterance)
            self._retire(self._takes[utterance])

    def _retire(self, take: _Take) -> None:
        del self._takes[take.utterance], take.job.speaking[take.utterance]
        if take.slot >= 0:
            self._free_slots.append(take.slot)  # codec calls run in order, so the next owner cannot overtake

    def _may_start(self, job: PocketJob) -> bool:
        """A whole text's chunks decode together. A stream's go one by one, so that the one being heard comes first."""
        if not job.stream:
            return len(job.speaking) < self._batches.top
        return not job.speaking and not job.is_behind(self._model.sample_rate)

    def _start_utterances(self) -> None:
        started = []
        for job in self._unstarted:
            if len(self._takes) >= 2 * self._batches.top:
                break
            while job.unstarted and self._may_start(job):
                utterance = next(job.utterances)
                utterance.is_urgent = job.stream and not job.segments_begun
                room = np.empty(utterance.rules.max_frames * self._frame, np.float32)
                self._takes[utterance] = _Take(job, utterance, job.segments_begun, room)
                self._scheduler.submit(utterance)
                job.segments_begun += 1
                job.speaking[utterance] = None
                job.unstarted -= 1
                job.stage = "speaking"
            if not job.unstarted:
                started.append(job)
        for job in started:
            del self._unstarted[job]

    def _advance(self) -> None:
        self._start_utterances()
        earlier = len(self._calls)
        delivered = self._scheduler.step()
        for utterance, _ in delivered:
            if utterance.error and utterance in self._takes:
                self._fail(self._takes[utterance].job, utterance.error)
        opens_stream = self._send([entry for entry in delivered if entry[0] in self._takes])
        # Calls in flight are bounded. A stream's first piece, and the last of all, have nothing to overlap with.
        allowed = max(3, len(self._calls) - earlier, self._batches.top // 2)
        if opens_stream and (self._scheduler.rows == 1 or not self._model.on_cpu):
            allowed = 0
        elif not self._scheduler.busy and not any(map(self._may_start, self._unstarted)):
            allowed = len(self._calls) - 1
        while self._calls and (len(self._calls) > allowed or self._calls[0][1].done()):
            spans, copied = self._calls.popleft()
            for span, is_finite in zip(spans, copied.result(), strict=False):
                self._collect(span, is_finite)

    def _send(self, delivered: list[tuple[Utterance, bool]]) -> bool:
        """Give the codec every run of frames that fills a rung. True if one is the start of a stream."""
        codec = self._model.codec
        pending = [(self._takes[utterance], ended) for utterance, ended in delivered]
        opens_stream = False
        while pending:
            spans = [span for take, ended in pending if (span := self._next_span(take, ended))]
            by_rung: dict[int, list[_Span]] = {}
            for span in spans:
                by_rung.setdefault(codec.frames.fit(span.end - span.start), []).append(span)
                opens_stream |= span.take.job.stream and span.take.index == span.start == 0
            for frames, group in by_rung.items():
                for start, count, rows in codec.rows.pieces(len(group)):
                    self._call_codec(group[start : start + count], rows, frames)
            pending = [(take, ended) for take, ended in pending if take.utterance in self._takes and spans]
        return opens_stream

    def _next_span(self, take: _Take, ended: bool) -> _Span | None:
        ladder = self._model.codec.frames
        start, waiting = take.frames_sent, take.utterance.frames - take.frames_sent
        wanted = ladder.top
        if take.job.stream and (take.index == start == 0 or not self._model.on_cpu):
            wanted = ladder.rungs[0]
        if waiting < wanted and not ended:
            return None
        if take.slot < 0:
            take.slot = self._free_slots.pop()
        take.frames_sent += min(waiting, wanted)
        return _Span(take, start, take.frames_sent, ended and waiting <= wanted)

    def _call_codec(self, spans: list[_Span], rows: int, frames: int) -> None:
        slots = [span.take.slot for span in spans]
        decoded = self._codec_thread.submit(self._decode, spans, slots, frames)
        self._calls.append((spans, self._copy_threads.submit(self._copy, spans, decoded)))
        self.usage.count("codec", sum(span.end - span.start for span in spans), rows * frames)
        for span in spans:
            if span.is_last:
                self._retire(span.take)

    def _decode(self, spans: list[_Span], slots: list[int], frames: int) -> tuple[jax.Array, jax.Array]:
        model = self._model
        latents = stacked((take.utterance.latents[start:end] for take, start, end, _ in spans), len(spans), frames)
        latents = latents * model.latent_std + model.latent_mean
        pool, self._pool = self._pool or model.codec.blank_pool(self._batches.top), None
        self._pool, samples, finite = model.codec.decode(pool, slots, latents, [span.start for span in spans], frames)
        return samples, finite

    def _copy(self, spans: list[_Span], decoded: Future[tuple[jax.Array, jax.Array]]) -> np.ndarray:
        samples, finite = jax.device_get(decoded.result())
        for (take, start, end, _), row in zip(spans, samples, strict=False):
            take.samples[start * self._frame : end * self._frame] = row[: (end - start) * self._frame]
            if start == 0:
                take.samples[: len(self._fade)] *= self._fade
        return finite

    def _collect(self, span: _Span, is_finite: bool) -> None:
        take, job = span.take, span.take.job
        if job.done:
            return
        if not is_finite:
            return self._fail(job, not_finite())
        job.output_tokens += span.end - span.start
        if job.stream:
            job.emit(take.samples[span.start * self._frame : span.end * self._frame])
            self._notify(job)
        elif span.is_last:
            job.emit_segment(take.index, take.samples[: span.end * self._frame])
        if span.is_last:
            job.truncated |= take.utterance.eos_frame < 0 and job.request.force_seconds is None
            job.progress = (job.progress[0] + 1, job.progress[1])
            self._notify(job)
            if job.progress[0] == job.progress[1]:
                self._finish(job, self._model.result_of(job, job.close()))
