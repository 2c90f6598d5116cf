"""A song's way through the engine: the plan, the semantic codes, the latents and the audio."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.models.yue2.decoding import Prefiller, TokenDecoder, Tokens
from jaxaudio.models.yue2.recipe.acoustic import Acoustic, AcousticStage, chunks_of, song_counts
from jaxaudio.models.yue2.recipe.memory import SongSize, decodes_audio_beside
from jaxaudio.models.yue2.recipe.prompts import Prompts
from jaxaudio.models.yue2.recipe.tiles import Codec
from jaxaudio.models.yue2.request import SongRequest
from jaxaudio.models.yue2.solver import Attention
from jaxaudio.models.yue2.song import SongResult
from jaxaudio.models.yue2.text import PLAN, SEMANTIC
from jaxaudio.nn.transformer import Cache
from jaxaudio.runtime.decoding import DecodeStage
from jaxaudio.runtime.engine import Recipe
from jaxaudio.runtime.job import Job, Usage
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.runtime.stages import SerialStage, Steps, result
from jaxaudio.runtime.torch_noise import TorchNoise


class SongJob(Job):
    """`song` gains each stage as it finishes, and is the result in the end. `stage` is the one that is running."""

    request: SongRequest

    def __init__(self, song: SongResult, size: SongSize, input_tokens: int, prompts: Prompts) -> None:
        super().__init__(song.request)
        self.song, self.size, self.input_tokens, self.prompts = song, size, input_tokens, prompts
        self._stage_started = 0.0

    def begins(self, stage: str) -> bool:
        """Whether `stage` is still to be made. If so, it is running from now."""
        if stage not in self.song.stages_left:
            return False
        self.stage, self._stage_started = stage, time.perf_counter()
        self.report(0, 0)
        return True

    def gains(self, **made: Any) -> None:
        timing = {**self.song.timing, self.stage: time.perf_counter() - self._stage_started}
        self.song = replace(self.song, **made, timing=timing)

    def finish(self) -> SongResult:
        return self.song


class Stages(NamedTuple):
    plan: DecodeStage[Tokens]
    semantic: DecodeStage[Tokens]
    latents: AcousticStage
    audio: SerialStage


class SongRecipe(Recipe):
    def __init__(
        self,
        programs: Programs,
        ladders: Mapping[str, Ladder],
        attention: Attention,
        codec: Codec,
        fits: Callable[[SongSize], bool],
        memory_saver: bool,
    ) -> None:
        """`fits` says whether songs of that size are within the memory budget."""
        # Later stages go first: that frees caches, and lets the next decode batch fill up before it starts. With the
        # memory saver, earlier stages go first, so that each part of the weights is fetched once for a batch.
        self.order = "first" if memory_saver else "last"
        self.beside = ["codec"] if decodes_audio_beside(programs.backend, memory_saver) else []
        self.prefiller = prefiller = Prefiller(programs, ladders)
        self.decoders = {
            phase.name: TokenDecoder(phase, programs, prefiller, ladders["top_k"]) for phase in (PLAN, SEMANTIC)
        }
        self.acoustic, self.codec, self._fits = Acoustic(programs, prefiller, ladders, attention), codec, fits

    def stages(self, batches: Ladder, usage: Usage) -> Stages:
        rows = batches if batches.top > 1 else Ladder([1, 2])  # one guided song takes two, even at a batch size of 1
        return Stages(
            DecodeStage(self.decoders[PLAN.name], rows, usage),
            DecodeStage(self.decoders[SEMANTIC.name], rows, usage),
            AcousticStage(self.acoustic, batches.top, usage),
            SerialStage(usage, "codec", self.codec.compile_tasks),
        )

    def admits(self, job: SongJob, running: Collection[SongJob], batch_size: int) -> bool:
        if not running:
            return True
        if self.order == "first" and any(other.stage not in self.decoders for other in running):
            return False
        size = SongSize.together(other.size for other in (*running, job))
        return size.rows <= batch_size and self._fits(size)

    def run(self, stages: Stages, job: SongJob, request: SongRequest) -> Steps[None]:
        row = None
        if job.begins("plan"):
            ids, is_full = yield from self._sampled(stages.plan, job, job.prompts.sequence(job.song))
            tokenizer = job.prompts.tokenizer
            job.gains(
                abc=tokenizer.decode(ids), abc_ids=ids, prefix=tokenizer.prefix(request, ids), abc_truncated=is_full
            )
        if job.begins("semantic"):
            row = job.prompts.sequence(job.song)
            row.keeps_state = "latents" in job.song.stages_left
            codes, is_full = yield from self._sampled(stages.semantic, job, row)
            job.gains(codes=codes, semantic_truncated=is_full and request.force_seconds is None)
        if job.begins("latents"):
            job.gains(latents=(yield from self._solved(stages.latents, job, row)))
        if job.begins("audio"):
            assert job.song.latents is not None
            samples = yield from result(stages.audio.submit(self.codec.decode(job.song.latents, peak=1), job.report))
            job.gains(audio=Audio(samples, self.codec.sample_rate, job.song.truncated, request.seed, job.song.is_noise))

    def _sampled(self, stage: DecodeStage[Tokens], job: SongJob, row: Tokens) -> Steps[tuple[np.ndarray, bool]]:
        """The choices, and whether `max_tokens` ended them."""
        most = row.sampling.max_tokens
        job.report(len(row.choices), most)
        with stage.open(row):
            while not row.ended:
                yield lambda: row.ended or len(row.choices) > job.progress[0]
                job.output_tokens += len(row.choices) - job.progress[0]
                job.report(len(row.choices), most)
        return np.array(row.choices, np.int32), len(row.choices) == most

    def _solved(self, stage: AcousticStage, job: SongJob, row: Tokens | None) -> Steps[np.ndarray]:
        """The semantic stage's `row` has the cache, which serves as the conditioning if the song is one chunk."""
        prefix, codes, steps = job.song.prefix, job.song.codes, job.request.steps
        assert prefix is not None and codes is not None and steps
        noise = TorchNoise(job.request.seed).normal(len(codes), self.acoustic.latent_dim)
        chunks, solved = chunks_of(prefix, codes, noise, steps), list[np.ndarray]()
        chunks[0].cache = self._kept_cache(row) if row else None
        for chunk in chunks:
            stage.usage.count("latents", len(chunk.codes), self.acoustic.rung(len(chunk.codes)))
            chunk.cache = chunk.cache if len(chunks) == 1 else None
            chunk.report = lambda done: job.report(len(solved) * steps + done, len(chunks) * steps)
            solved.append((yield from result(stage.submit(chunk))))
        return np.concatenate(solved)

    def _kept_cache(self, row: Tokens) -> Cache | None:
        """At the smallest capacity that holds it, whatever the other songs of its batch needed."""
        state, row.state, mover = row.state, None, self.prefiller.mover
        wanted = mover.capacities.fit(row.prompt_length + len(row.choices) + 1)
        return state and mover.resized(state, row.capacity, wanted).cache

    def likely_tasks(self, stages: Stages, jobs: Sequence[SongJob]) -> Iterator[CompileTask]:
        yield from self.codec.compile_tasks()
        yield from self.prefiller.tasks(self.prefiller.mover.capacities.rungs[0])
        if not jobs:
            yield from (task for stage in (stages.plan, stages.semantic) for task in stage.tasks_for(1, [1]))
            return
        job, size = jobs[0], SongSize.together(job.size for job in jobs)
        if "plan" in job.song.stages_left:
            yield from stages.plan.tasks_for(len(jobs), [job.input_tokens])
        if "semantic" in job.song.stages_left:
            yield from stages.semantic.tasks_for(size.rows, [job.input_tokens, size.prefix + size.frames])
        if "latents" in job.song.stages_left and (job.request.force_seconds or job.song.codes is not None):
            capacity = self.prefiller.mover.capacities.fit(job.size.prefix + job.size.frames + 1)
            rung = self.acoustic.rung(job.size.frames)
            songs = song_counts(self.acoustic.ladders, rung, len(jobs))[-1]
            yield from self.acoustic.tasks(rung, capacity, job.size.prefix, songs)

    def reachable_tasks(self, stages: Stages, jobs: Sequence[SongJob]) -> Iterator[CompileTask]:
        size, left = (
            SongSize.together(job.size for job in jobs),
            {name for job in jobs for name in job.song.stages_left},
        )
        if "plan" in left:
            yield from stages.plan.tasks_within(len(jobs), size.prefix)
        if "semantic" in left:
            yield from stages.semantic.tasks_within(size.rows, size.prefix + size.frames + 1)
        if "latents" in left:
            yield from self.acoustic.compile_tasks(len(jobs), size.prefix, size.frames)
