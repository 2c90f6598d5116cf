"""Pocket TTS's way through the engine: the language model makes latents while the codec runs on its own thread."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.audio.sound import not_finite
from jaxaudio.models.pocket_tts.codec import MimiDecoder, MimiState
from jaxaudio.models.pocket_tts.config import MimiConfig
from jaxaudio.models.pocket_tts.decoding import PocketDecoder, Utterance
from jaxaudio.models.speech_job import Segment, SpeechJob
from jaxaudio.runtime.batching import BatchStage, Op, Urgency
from jaxaudio.runtime.decoding import DecodeStage
from jaxaudio.runtime.engine import Recipe
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import Ladder, column, copy_into
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.runtime.rows import put_rows, take_rows
from jaxaudio.runtime.stages import Steps

_USUAL_ROWS = 6  # of the codec, that a sentence takes
_FEW_ROWS = 32  # so few decoding rows would seldom fill a call of the codec, so their pieces do not wait
_ACCELERATOR_PATIENCE = 4  # steps that a piece of a large batch waits for others to fill its call


class Piece(NamedTuple):
    """Some frames of an utterance. Padding spoils the codec's state, so only the last may fall short of a rung."""

    latents: np.ndarray  # [frames, latent], normalised
    start: int  # frames before it
    samples: np.ndarray | None  # room for the whole utterance's, which is filled in off the engine's thread
    given: slice  # the frames that are its result; with no room, that is a view of the call's output


def _blank_states(mimi: MimiDecoder, size: int) -> MimiState:
    latents = jnp.zeros((size, 1, mimi.latent_width))
    shapes = jax.eval_shape(lambda: mimi.continued(latents, None, jnp.zeros(size, jnp.int32))[1])
    return jax.tree.map(jnp.zeros_like, shapes)


def _decode(
    mimi: MimiDecoder, states: MimiState, slots: jax.Array, latents: jax.Array, frames_done: jax.Array, fade: jax.Array
) -> tuple[MimiState, tuple[jax.Array, jax.Array]]:
    """Rows with the same slot continue each other."""
    size, follows, kept = len(states.tails[0]), None, slots
    if len(latents) > 1 and latents.shape[1] >= mimi.frames_to_follow:
        follows = jnp.diff(slots, prepend=-1) == 0
        kept = jnp.where(jnp.roll(follows, -1), size, slots)
    samples, state = mimi.continued(latents, take_rows(states, size, slots), frames_done, follows)
    ramp = jnp.pad(fade, (0, samples.shape[1] - len(fade)), constant_values=1)
    samples *= jnp.where(frames_done[:, None] == 0, ramp, 1)
    return put_rows(states, size, kept, state), (samples, jnp.isfinite(samples).all(axis=1))


class Codec(Op[Piece, np.ndarray]):
    name, most_rows = "codec", 16

    def __init__(self, programs: Programs, config: MimiConfig, ladders: dict[str, Ladder]) -> None:
        self.rows, self.frames = ladders["codec_rows"], ladders["codec_frames"]
        self.keys = self.frames
        self.blank_states = programs.add("slots", _blank_states, "codec")
        self.program = programs.add("codec", _decode, "codec", donate=[0])
        self._programs, self._config = programs, config
        self._frame = config.frame_samples
        self._chains = self.frames.top >= programs.weights.shapes["codec"].frames_to_follow
        self.fade = np.linspace(0, 1, config.sample_rate // 200, dtype=np.float32)  # at an utterance's start

    @cached_property
    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation that the language model's latents are normalised by."""
        language = self._programs.weights.get("lm")
        return np.asarray(language.latent_mean), np.asarray(language.latent_std)

    def room_for(self, frames: int) -> np.ndarray:
        return np.empty(frames * self._frame, np.float32)  # pages that are never written cost nothing

    def longest_piece(self, stage: BatchStage[Piece, np.ndarray]) -> int:
        chains = self._chains and not self._programs.probe_sink  # a capture reads one row for each piece
        return self.frames.top * (min(stage.most_rows, self.most_rows) if chains else 1)

    def key(self, item: Piece) -> int:
        return self.frames.fit(min(len(item.latents), self.frames.top))

    def rows_of(self, item: Piece) -> int:
        return -(-len(item.latents) // self.frames.top) or 1

    def length(self, item: Piece) -> int:
        return len(item.latents)

    def pack(self, items: list[Piece], rows: int, key: int) -> tuple[np.ndarray, ...]:
        latents, starts = np.zeros((rows * key, self._config.quantizer.dimension), np.float32), list[int]()
        for item in items:
            copy_into(latents[len(starts) * key :][: len(item.latents)], item.latents)
            starts += range(item.start, item.start + self.rows_of(item) * key, key)
        if items:
            mean, deviation = self.statistics
            latents = latents * deviation + mean
        return latents.reshape(rows, key, -1), column(starts, rows), self.fade

    def unpack(self, item: Piece, row: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        if not all(row[1].tolist()):
            raise not_finite()
        frame = self._frame
        samples = row[0].reshape(-1)[: len(item.latents) * frame]
        if item.samples is None:
            return samples
        item.samples[item.start * frame :][: len(samples)] = samples
        return item.samples[item.given.start * frame : item.given.stop * frame]


class Stages(NamedTuple):
    lm: DecodeStage[Utterance]
    codec: BatchStage[Piece, np.ndarray]


class PocketRecipe(Recipe):
    def __init__(self, programs: Programs, config: MimiConfig, ladders: dict[str, Ladder]) -> None:
        self.decoder, self.codec = PocketDecoder(programs, ladders), Codec(programs, config, ladders)
        self._is_accelerator = programs.backend.is_accelerator

    def stages(self, batches: Ladder, usage: Usage) -> Stages:
        patience = _ACCELERATOR_PATIENCE * self._is_accelerator
        codec = BatchStage(self.codec, batches.top, usage, patience=patience, threaded=True)
        return Stages(DecodeStage(self.decoder, batches, usage), codec)

    def run(self, stages: Stages, job: SpeechJob, segment: Segment) -> Steps[None]:
        if isinstance(segment.content, np.ndarray):
            return (yield from self._decode_only(stages, segment))
        row: Utterance = segment.content
        row.is_urgent = opens_stream = job.stream and segment.index == 0
        samples, sent, is_last = self.codec.room_for(row.rules.max_frames) if job.joins_parts else None, 0, False
        with stages.lm.open(row), stages.codec.lane() as lane:
            while not is_last:
                is_small = opens_stream or (job.stream and self._is_accelerator)
                end = sent + (self.codec.frames.rungs[0] if is_small else self.codec.longest_piece(stages.codec))
                yield lambda end=end: row.ended or row.frames >= end  # type: ignore[misc]
                end, is_last = min(end, row.frames), row.ended and row.frames <= end
                # A whole text's samples are given once, so that they need no joining.
                given = slice(sent, end) if job.stream else slice(0, end * is_last)
                # On the CPU, waiting for the codec would hold up the other rows.
                is_awaited = opens_stream and (self._is_accelerator or stages.lm.rows == 1)
                piece = Piece(row.latents_from(sent, end), sent, samples, given)
                can_wait = not job.stream and stages.lm.rows > _FEW_ROWS
                urgency = Urgency.FIRST if is_awaited else Urgency.NONE if can_wait else Urgency.SOON
                segment.write(stages.codec.submit(piece, lane, urgency))
                sent, opens_stream = end, False
        job.output_tokens += row.frames
        job.truncated |= row.eos_frame < 0 and job.request.force_seconds is None
        if job.outputs:
            job.keep(segment, latents=row.latents)

    def _decode_only(self, stages: Stages, segment: Segment) -> Steps[None]:
        latents = segment.content
        samples = self.codec.room_for(len(latents))
        with stages.codec.lane() as lane:
            for start, count, _ in Ladder([self.codec.longest_piece(stages.codec)]).pieces(len(latents)):
                given = slice(0, len(latents) * (start + count == len(latents)))
                segment.write(stages.codec.submit(Piece(latents[start : start + count], start, samples, given), lane))
                yield lambda: not lane.queued

    def likely_tasks(self, stages: Stages, jobs: Sequence[SpeechJob]) -> Iterator[CompileTask]:
        count = sum(1 if job.stream else job.segments.count for job in jobs) or 1
        yield from stages.lm.tasks_for(count, [1])
        is_stream = any(job.stream for job in jobs)
        yield from stages.codec.tasks_for(count if is_stream else _USUAL_ROWS * count, self.codec.frames)

    def drop_caches(self) -> None:
        self.decoder.placed_voice.cache_clear()
        vars(self.codec).pop("statistics", None)
