"""CosyVoice3's engine: each step decodes a little, then takes what is ready through the flow and the vocoder."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from jaxaudio.audio.sound import not_finite
from jaxaudio.audio.tempo import Tempo
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.cosyvoice3.config import LOOKAHEAD_TOKENS, SAMPLE_RATE, TOKEN_FRAMES
from jaxaudio.models.cosyvoice3.script import Script
from jaxaudio.models.cosyvoice3.sequence import Line, TokenSequence
from jaxaudio.models.cosyvoice3.solver import FlowTask
from jaxaudio.models.cosyvoice3.vocoder import Track, at_speed
from jaxaudio.models.cosyvoice3.voices import CosyVoice
from jaxaudio.models.speech import SpeechJob
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.runtime.engine import Engine
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.scheduler import Scheduler

if TYPE_CHECKING:
    from jaxaudio.models.cosyvoice3.model import CosyVoice3

_HOP_CHUNKS = (1, 2, 4)  # a stream's pieces grow through these sizes and stay at the last
_PATIENCE = 6  # steps that a finished segment waits for others to share its flow batch
_ACCELERATOR_BATCHES = 16  # of the flow, in one step
_TEXT_POLL_SECONDS = 0.002


@dataclass(eq=False)
class Take:
    """One segment's way through the three stages."""

    job: "CosyJob"
    index: int
    sequence: TokenSequence | None  # voice conversion has none
    tokens: list[int]
    track: Track = field(default_factory=Track)
    flowed: int = 0  # tokens whose mel is on the track
    hops: int = 0
    waited: int = 0

    @property
    def has_all_tokens(self) -> bool:
        return self.sequence is None or self.sequence.finished


class CosyJob(SpeechJob):
    def __init__(
        self,
        request: SpeechRequest,
        stream: bool,
        voice: CosyVoice,
        script: Script,
        new_sequence: Callable[[int, Line], TokenSequence],
    ) -> None:
        super().__init__(request, stream)
        self.voice, self.script, self.new_sequence = voice, script, new_sequence
        self.input_tokens, self.progress = script.text_tokens, (0, script.count)
        self.takes: dict[Take, None] = {}  # begun and not ended
        self.record: list[Take] | None = None  # set to a list to keep every segment's tokens and mel


class CosyEngine(Engine[CosyJob]):
    def __init__(self, model: "CosyVoice3", batches: Ladder) -> None:
        super().__init__()
        self._model, self._batches = model, batches
        self._chunk_tokens = model.config.flow.chunk_frames // TOKEN_FRAMES
        self._flow_rows = model.solver.rows.up_to_fit(batches.top)[-1]
        self._flow_budget = min(batches.top, self._flow_rows * (1 if model.on_cpu else _ACCELERATOR_BATCHES))
        self._unfinished_scripts: dict[CosyJob, None] = {}
        self._reset()

    def _reset(self) -> None:
        for job in self._unfinished_scripts:
            job.script.stop()
        self._unfinished_scripts.clear()
        self._scheduler = Scheduler(self._model.decoder, self._batches, self.usage)
        self._takes: dict[Take, None] = {}
        self._decoding: dict[TokenSequence, Take] = {}

    @property
    def busy(self) -> bool:
        return not all(job.is_behind(SAMPLE_RATE) for job in list(self.jobs))

    def _start(self, job: CosyJob) -> None:
        if job.stream and job.request.speed != 1:
            job.tempo = Tempo(job.request.speed, SAMPLE_RATE)
        self._unfinished_scripts[job] = None
        job.script.start()

    def _drop(self, job: CosyJob) -> None:
        job.script.stop()
        self._unfinished_scripts.pop(job, None)
        for take in list(job.takes):
            self._retire(take)

    def _retire(self, take: Take) -> None:
        del self._takes[take], take.job.takes[take]
        if take.sequence and self._decoding.pop(take.sequence, None):
            self._scheduler.cancel(take.sequence)

    def _advance(self) -> None:
        self._begin_segments()
        decoded = self._decode()
        if ready := self._choose_flow_tasks():
            self._render(ready)
        elif not decoded and self.busy:
            time.sleep(_TEXT_POLL_SECONDS)

    def _begin_segments(self) -> None:
        """A whole text's segments go together. A stream's go one by one, so that the one being heard comes first."""
        resting = sum(not take.has_all_tokens or take.job.is_behind(SAMPLE_RATE) for take in self._takes) - len(
            self._decoding
        )
        room = 2 * self._batches.top - len(self._takes) + resting
        exhausted = []
        for job in self._unfinished_scripts:
            script, most = job.script, 1 if job.stream else self._batches.top
            if room <= 0:
                break
            is_whole = script.is_whole  # read first: the text's thread adds segments until it sets this
            while script.segments and len(job.takes) < most and not job.is_behind(SAMPLE_RATE):
                self._begin(job, script.segments.popleft())
                room -= 1
            if script.error or (is_whole and not script.segments):
                exhausted.append(job)
        for job in exhausted:
            del self._unfinished_scripts[job]
            if job.script.error:
                self._fail(job, job.script.error)
            else:
                self._complete_if_spoken(job)

    def _begin(self, job: CosyJob, segment: Line | np.ndarray) -> None:
        index = job.segments_begun
        if isinstance(segment, Line):
            sequence = job.new_sequence(index, segment)
            take = Take(job, index, sequence, sequence.tokens)
        else:
            take = Take(job, index, None, segment.tolist())
        self._takes[take] = job.takes[take] = None
        job.segments_begun += 1
        job.stage = "speaking"
        if job.record is not None:
            job.record.append(take)

    def _decode(self) -> bool:
        for take in self._takes:
            sequence = take.sequence
            if sequence and not sequence.finished and sequence not in self._decoding and sequence.resume():
                self._decoding[sequence] = take
                self._scheduler.submit(sequence)
        delivered = self._scheduler.step()
        for sequence, ended in delivered:
            if sequence not in self._decoding:  # another of its job's segments has just failed
                continue
            if sequence.error or not math.isfinite(sequence.logp[-1]):
                self._fail(self._decoding[sequence].job, sequence.error or not_finite())
            elif ended:
                del self._decoding[sequence]
                sequence.left_scheduler()
        return bool(delivered)

    def _flow_task(self, take: Take) -> FlowTask | None:
        """Pieces of a stream end where the attention's chunks do, which are counted from the start of the voice."""
        job = take.job
        if job.stream:
            end = take.flowed + self._chunk_tokens * _HOP_CHUNKS[min(take.hops, len(_HOP_CHUNKS) - 1)]
            end += -(len(job.voice.tokens) + end) % self._chunk_tokens + LOOKAHEAD_TOKENS
            if len(take.tokens) >= end:
                return FlowTask(job.voice, take.tokens[:end], chunked=True)
        return FlowTask(job.voice, take.tokens) if take.has_all_tokens else None

    def _choose_flow_tasks(self) -> dict[Take, FlowTask]:
        ready = {}
        for take in list(self._takes):
            if take.has_all_tokens and not take.tokens:
                take.job.emit_segment(take.index, np.zeros(0, np.float32))
                self._end(take)
            elif not take.job.is_behind(SAMPLE_RATE) and (task := self._flow_task(take)):
                ready[take] = task
        shapes = {take: self._model.solver.shape_of(task) for take, task in ready.items()}
        alike = Counter(shapes.values())
        chosen = []
        for take in ready:
            take.waited += 1
            is_full = alike[shapes[take]] >= self._flow_rows
            if take.job.stream or is_full or take.waited > _PATIENCE or not self._decoding:
                chosen.append(take)
        # A listener who has heard nothing yet comes first, and then whoever has waited longest.
        chosen.sort(key=lambda take: (not take.job.stream or take.hops > 0, -take.waited, shapes[take]))
        return {take: ready[take] for take in chosen[: self._flow_budget]}

    def _render(self, ready: dict[Take, FlowTask]) -> None:
        mels = self._model.solver.solve(list(ready.values()), self.usage)
        for (take, task), mel in zip(ready.items(), mels, strict=True):
            if not take.job.stream and take.job.request.speed != 1:
                mel = at_speed(mel, take.job.request.speed)
            take.track.mel = np.concatenate([take.track.mel, mel[TOKEN_FRAMES * take.flowed :]])
            take.track.is_complete = not task.chunked
            take.flowed, take.hops, take.waited = len(task.tokens) - LOOKAHEAD_TOKENS, take.hops + 1, 0
        waveforms = self._model.vocoder.catch_up([take.track for take in ready], self.usage)
        for take, samples in zip(ready, waveforms, strict=True):
            job = take.job
            if job.done:
                continue
            if not np.isfinite(samples).all():
                self._fail(job, not_finite())
                continue
            if job.stream:
                job.emit(samples)
                self._notify(job)
            else:
                job.emit_segment(take.index, samples)
            if take.track.is_complete:
                self._end(take)

    def _end(self, take: Take) -> None:
        job = take.job
        self._retire(take)
        job.truncated |= take.sequence is not None and take.sequence.truncated
        job.input_tokens, job.output_tokens = job.script.text_tokens, job.output_tokens + len(take.tokens)
        job.progress = (job.progress[0] + 1, job.script.count)
        self._notify(job)
        self._complete_if_spoken(job)

    def _complete_if_spoken(self, job: CosyJob) -> None:
        if job.takes or job in self._unfinished_scripts:
            return
        if not job.output_tokens:
            return self._fail(job, JaxAudioError("The model ended before it had said anything. Try another seed."))
        self._finish(job, self._model.result_of(job, job.close()))
