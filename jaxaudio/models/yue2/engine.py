"""Runs many songs through the four stages."""

import time
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxaudio.audio.sound import Audio, not_finite
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.yue2.acoustic import Work
from jaxaudio.models.yue2.decoder import Tokens
from jaxaudio.models.yue2.memory import Size
from jaxaudio.models.yue2.request import SongRequest
from jaxaudio.models.yue2.song import SongResult
from jaxaudio.models.yue2.tokenizer import PLAN, SEMANTIC
from jaxaudio.nn.transformer import Cache
from jaxaudio.runtime.engine import Engine, Job
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.scheduler import Scheduler
from jaxaudio.runtime.torch_noise import TorchNoise

if TYPE_CHECKING:
    from jaxaudio.models.yue2.assembly import Assembly


class SongJob(Job):
    """`song` gains each stage as it finishes, and is the result in the end. `stage` is the one that is running."""

    request: SongRequest

    def __init__(self, song: SongResult, size: Size, input_tokens: int) -> None:
        super().__init__(song.request)
        self.song, self.size, self.input_tokens = song, size, input_tokens
        self.stage_started = 0.0


def with_guidance_rows(batches: Ladder) -> Ladder:
    """One guided song takes two rows, even at a batch size of 1."""
    return batches if batches.top > 1 else Ladder([1, 2])


class SongEngine(Engine[SongJob]):
    def __init__(self, model: "Assembly", batches: Ladder) -> None:
        super().__init__()
        self._model, self._batches = model, batches
        self._reset()

    def _reset(self) -> None:
        rows = with_guidance_rows(self._batches)
        self._schedulers = {
            name: Scheduler(decoder, rows, self.usage) for name, decoder in self._model.stages.decoders.items()
        }
        self._waiting: deque[SongJob] = deque()
        self._sampling: dict[Tokens, SongJob] = {}
        self._rendering: dict[SongJob, Work] = {}

    def _start(self, job: SongJob) -> None:
        self._waiting.append(job)

    def _drop(self, job: SongJob) -> None:
        if job in self._waiting:
            self._waiting.remove(job)
        for sequence in [sequence for sequence, owner in self._sampling.items() if owner is job]:
            self._schedulers[sequence.phase.name].cancel(sequence)
            del self._sampling[sequence]
        self._rendering.pop(job, None)

    def _advance(self) -> None:
        """Later stages go first: that frees caches, and lets the next decode batch fill up before it starts.

        With the memory saver, earlier stages go first, so that each set of weights is fetched once for a batch.
        """
        self._admit()
        saver = self._model.memory_saver
        if self._sampling and (saver or not self._rendering):
            for scheduler in self._schedulers.values():
                for sequence, ended in scheduler.step():
                    self._receive(sequence, ended)
        elif self._rendering:
            preferred = "latents" if saver else "audio"
            self._render(min(self._rendering, key=lambda job: job.stage != preferred))

    def _admit(self) -> None:
        while self._waiting and self._has_room(self._waiting[0]):
            self._begin_stage(self._waiting.popleft())

    def _has_room(self, job: SongJob) -> bool:
        running = [*self._sampling.values(), *self._rendering]
        if not running:
            return True
        if self._model.memory_saver and self._rendering:
            return False
        size = Size.together(other.size for other in (*running, job))
        return size.rows <= self._batches.top and self._model.plan_for_size(size).peak <= self._model.budget

    def _begin_stage(self, job: SongJob, cache: Cache | None = None) -> None:
        model, song, request = self._model, job.song, job.request
        if not song.stages_left:
            self._finish(job, song)
            return
        job.stage, job.progress, job.stage_started = song.stages_left[0], (0, 0), time.perf_counter()
        self._notify(job)
        if job.stage in self._schedulers:
            try:
                self._sample(job, model.requests.sequence(song))
            except JaxAudioError as error:  # a planned score can leave too little room for the music
                self._fail(job, error)
        elif job.stage == "latents":
            assert song.prefix is not None and song.codes is not None and request.steps
            frames = len(song.codes)
            noise = TorchNoise(request.seed).normal(frames, model.lm_config.latent_dim)
            self._rendering[job] = model.stages.acoustic.solve(song.prefix, song.codes, noise, request.steps, cache)
            self.usage.count("latents", frames, model.stages.acoustic.rung(frames))
        else:
            assert song.latents is not None
            self._rendering[job] = model.stages.codec.decode(song.latents)

    def _sample(self, job: SongJob, sequence: Tokens) -> None:
        sequence.keeps_state = sequence.phase is SEMANTIC and "latents" in job.song.stages_left
        job.progress = 0, sequence.sampling.max_tokens
        self._sampling[sequence] = job
        self._schedulers[job.stage].submit(sequence)

    def _end_stage(self, job: SongJob, cache: Cache | None = None, **made: Any) -> None:
        timing = {**job.song.timing, job.stage: time.perf_counter() - job.stage_started}
        job.song = replace(job.song, **made, timing=timing)
        self._begin_stage(job, cache)

    def _receive(self, sequence: Tokens, ended: bool) -> None:
        job = self._sampling[sequence]
        count, most = len(sequence.choices), sequence.sampling.max_tokens
        job.output_tokens += count - job.progress[0]
        job.progress = count, most
        self._notify(job)
        if not ended:
            return
        del self._sampling[sequence]
        state, sequence.state = sequence.state, None
        choices = np.array(sequence.choices, np.int32)
        if sequence.error or not sequence.is_finite:
            self._fail(job, sequence.error or not_finite())
        elif sequence.phase is PLAN:
            tokenizer = self._model.tokenizer
            score = {"abc": tokenizer.decode(choices), "prefix": tokenizer.prefix(job.request, choices)}
            self._end_stage(job, None, **score, abc_ids=choices, abc_truncated=count == most)
        else:
            truncated = count == most and job.request.force_seconds is None
            self._end_stage(job, state and state.cache, codes=choices, semantic_truncated=truncated)

    def _render(self, job: SongJob) -> None:
        try:
            job.progress = next(self._rendering[job])
            self._notify(job)
            return
        except JaxAudioError as error:
            self._fail(job, error)
            return
        except StopIteration as stop:
            made = stop.value
        del self._rendering[job]
        if job.stage == "latents":
            self._end_stage(job, latents=made)
        else:
            song, samples = job.song, np.clip(made, -1, 1, out=made)
            audio = Audio(samples, self._model.sample_rate, song.truncated, job.request.seed, song.is_noise)
            self._end_stage(job, audio=audio)
