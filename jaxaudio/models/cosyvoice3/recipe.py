"""CosyVoice3's way through the engine: speech tokens, then the flow's mel, then the vocoder's samples."""

import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from cachetools import LRUCache, cached

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.cosyvoice3.codec import LOOKAHEAD_FRAMES, HiFT, SourceNoise, flow_noise, history_frames
from jaxaudio.models.cosyvoice3.config import (
    FRAME_SAMPLES,
    LOOKAHEAD_TOKENS,
    MEL_BINS,
    SAMPLE_RATE,
    SPEAKER_WIDTH,
    TOKEN_FRAMES,
    Config,
)
from jaxaudio.models.cosyvoice3.decoding import TokenDecoder, TokenSequence
from jaxaudio.models.cosyvoice3.networks import (
    EULER_STEPS,
    Flow,
    ModulationsAt,
    Schedule,
    TimeModulations,
    TokenEncoder,
    guided_step,
    timesteps,
    token_room,
    with_blank_branch,
)
from jaxaudio.models.cosyvoice3.npu import Estimator
from jaxaudio.models.cosyvoice3.text import TextSegment
from jaxaudio.models.cosyvoice3.voices import CosyVoice
from jaxaudio.models.speech_job import Segment, Segments, SpeechJob
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.nn.freeze import Storage
from jaxaudio.runtime.batching import BatchStage, Op, Urgency
from jaxaudio.runtime.decoding import DecodeStage
from jaxaudio.runtime.engine import Recipe
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import Ladder, column, packed, padded
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.runtime.shared_lock import device_lock
from jaxaudio.runtime.snr import snr_db
from jaxaudio.runtime.stages import Pending, SerialStage, Steps, Work, result
from jaxaudio.weights.loading import Read
from jaxaudio.weights.weight_file import Edits, with_edits

log = logging.getLogger(__name__)
_HOP_CHUNKS = (1, 2, 4)  # a stream's pieces grow through these sizes and stay at the last
_WORTH_PADDING = 0.75  # a call this full is faster than its rows one by one
_PATIENCE = 6  # steps that a finished segment waits for others to share its call of the flow
_FLOW_CALLS = {"cpu": 1, "gpu": 16}  # in one step
_STEP_RUNGS = Ladder([16])  # padded steps are not run
_TABLES_KEPT = 16  # one for each count of steps that the server takes
_SAME_DB = 80.0
FlowKey = tuple[int, bool, int]  # frames, whether it is chunked, and steps


class ModulationTables:
    """For timesteps that the frozen flow lacks. Each is worked out from the checkpoint, and kept on the host."""

    def __init__(
        self,
        layers: TimeModulations,
        open_file: Callable[[], Read],
        device: jax.Device | None,
        edits: Edits | None = None,
        at_start: np.ndarray | None = None,
    ) -> None:
        """`at_start` is the loaded flow's entry for time 0, which tells whether the file is still the same."""
        self._layers, self._open_file, self._device = layers, open_file, device
        self._edits, self._at_start = edits or {}, at_start
        self.at = cached(LRUCache(_TABLES_KEPT), np.ndarray.tobytes, threading.Lock())(self._computed)

    def _computed(self, times: np.ndarray) -> np.ndarray:
        storage = Storage("f32", with_edits(self._open_file(), self._edits))
        with jax.default_device(self._device), device_lock.shared():  # synthetic weights are drawn there
            table = np.asarray(self._layers(np.pad(times, (1, 0)), storage))
        if self._at_start is not None and snr_db(self._at_start, table[0]) < _SAME_DB:
            raise JaxAudioError("The flow's file has changed since it was loaded. Load the model again to set steps.")
        return table[1:]


@dataclass(frozen=True, eq=False)
class FlowItem:
    voice: CosyVoice
    tokens: Sequence[int] | np.ndarray  # after the voice's own
    chunked: bool = False  # a stream goes on: frames see no later chunk, and the last tokens are only looked ahead to
    noise: np.ndarray | None = None  # [frames, mel], in place of the fixed noise
    steps: int = EULER_STEPS
    guidance: float | None = None  # by default the config's
    modulations: np.ndarray | None = None  # for other steps than the default; see `Solver.with_modulations`

    @property
    def frames(self) -> int:
        """With the voice's."""
        return TOKEN_FRAMES * (len(self.voice.tokens) + len(self.tokens) - LOOKAHEAD_TOKENS * self.chunked)


class Solver(Op[FlowItem, np.ndarray]):
    """Gives the mel [frames, mel] that follows the voice's."""

    name = "flow"

    def __init__(self, programs: Programs, ladders: dict[str, Ladder], modulations_at: ModulationsAt) -> None:
        self.rows, self._frames = ladders["flow_rows"], {False: ladders["frames"], True: ladders["stream_frames"]}
        self.keys = [(frames, chunked, EULER_STEPS) for chunked, ladder in self._frames.items() for frames in ladder]
        self.program = programs.add("flow", Flow.solve, "flow", is_tuned=True)
        self._encode = programs.add("flow_encoder", TokenEncoder.__call__, "flow", lambda flow: flow.encoder)
        self._flow, self._modulations_at = programs.weights.shapes["flow"], modulations_at

    def with_modulations(self, item: FlowItem) -> FlowItem:
        """They may have to be read from the checkpoint. Done apart from `pack`, a failure reaches one request alone."""
        if item.steps == EULER_STEPS:
            return item
        return replace(item, modulations=self._modulations_at(timesteps(item.steps)[0]))

    def _guidance(self, item: FlowItem) -> float:
        return self._flow.config.guidance if item.guidance is None else float(item.guidance)

    def _schedule(self, items: list[FlowItem], steps: int) -> Schedule | None:
        if steps == EULER_STEPS:
            return None
        table = np.zeros((rung := _STEP_RUNGS.fit(steps), *self._flow.modulations.shape[1:]), np.float32)
        if items:
            assert items[0].modulations is not None
            table[:steps] = items[0].modulations
        return Schedule(table, padded(timesteps(steps)[1], rung), np.int32(steps))

    def key(self, item: FlowItem) -> FlowKey:
        return self._frames[item.chunked].fit(item.frames), item.chunked, item.steps

    def length(self, item: FlowItem) -> int:
        return item.frames

    def rung(self, key: FlowKey) -> int:
        return key[0]

    def static(self, key: FlowKey) -> dict[str, bool]:
        return {"chunked": key[1]}

    def pack(self, items: list[FlowItem], rows: int, key: FlowKey) -> tuple[Any, ...]:
        frames, tokens = key[0], (np.concatenate([item.voice.tokens, item.tokens]) for item in items)
        noise = items[0].noise if items and items[0].noise is not None else flow_noise()
        return (
            padded(noise[:frames], frames),
            packed(tokens, (rows, token_room(frames)), np.int32, fill=-1),
            packed((item.voice.embedding for item in items), (rows, SPEAKER_WIDTH)),
            packed((item.voice.mel for item in items), (rows, frames, MEL_BINS)),
            column((item.frames for item in items), rows),
            padded(np.array([self._guidance(item) for item in items], np.float32), rows),
            self._schedule(items, key[2]),
        )

    def unpack(self, item: FlowItem, row: np.ndarray) -> np.ndarray:
        return row[len(item.voice.mel) : item.frames]

    def conditions(self, item: FlowItem) -> tuple[np.ndarray, ...]:
        """The noise, mu and cond, each [frames, mel], and spks [mel]."""
        noise, tokens, speakers, cond, *_ = self.pack([item], 1, (*self.key(item)[:2], EULER_STEPS))
        mu, spks = jax.device_get(self._encode(tokens, speakers, frames=len(noise)))
        return noise[: item.frames], mu[0, : item.frames], cond[0, : item.frames], spks[0]

    def solve_with(self, estimator: Estimator, item: FlowItem) -> Work:
        """The same mel, with each step's velocity from `estimator`."""
        noise, *conditions = self.conditions(item)
        mu, cond, spks = (with_blank_branch(condition.T[None]) for condition in conditions)
        x, mask = noise.T[None], np.ones((2, item.frames), np.float32)
        guidance, (times, strides) = self._guidance(item), timesteps(item.steps)
        for done, (time, stride) in enumerate(zip(times.tolist(), strides, strict=True), 1):
            x = guided_step(lambda x, t: estimator.step(x, mu, cond, spks, t, mask), guidance, x, time, stride)
            yield done, item.steps
        return self.unpack(item, x[0].T)


@dataclass(eq=False)
class MelBuffer:
    """A mel [frames, mel], which may go on growing, and how far it has been turned into audio."""

    mel: np.ndarray = field(default_factory=lambda: np.zeros((0, MEL_BINS), np.float32))
    is_complete: bool = False
    frames_done: int = 0
    phase: int = 0  # of the source, after those
    noise: Callable[[int, int], np.ndarray] | None = None  # in place of `SourceNoise`

    def audible(self, end: int) -> int:
        """How many frames have their audio once the first `end` are read."""
        return end if self.is_complete and end == len(self.mel) else end - LOOKAHEAD_FRAMES


class Window(NamedTuple):
    buffer: MelBuffer
    start: int
    end: int


class Vocoder(Op[Window, np.ndarray]):
    """HiFT, a window at a time, so that streams and long segments cost the same for every frame.

    It is causal and its reach is finite. All that passes from one window to the next is the source's phase and the last
    second or so of the mel, which is read again to fill the convolutions.
    """

    name = "vocoder"

    def __init__(self, programs: Programs, config: Config, ladders: dict[str, Ladder]) -> None:
        self.rows, self.frames = ladders["codec_rows"], ladders["codec_frames"]
        self._config, self._weights, self._history = config, programs.weights, history_frames(config.hift)
        self._widest = max(self.frames.top, self.frames.fit(self._history + 2 * LOOKAHEAD_FRAMES))
        self.keys = Ladder([*self.frames, self._widest])
        self.program = programs.add("hift", HiFT.window, "codec")

    @cached_property
    def noise(self) -> SourceNoise:
        return SourceNoise(self._config, np.asarray(self._weights.get("codec").source.weight)[0])

    def key(self, item: Window) -> int:
        return self.frames.fit(item.end - item.start)

    def length(self, item: Window) -> int:
        return item.buffer.audible(item.end) - item.buffer.frames_done

    def pack(self, items: list[Window], rows: int, key: int) -> tuple[np.ndarray, ...]:
        return (
            packed((buffer.mel[start:end] for buffer, start, end in items), (rows, key, MEL_BINS)),
            packed(((buffer.noise or self.noise)(*span) for buffer, *span in items), (rows, key, FRAME_SAMPLES)),
            column((item.buffer.phase for item in items), rows, np.uint32),
            column((buffer.frames_done - start for buffer, start, _ in items), rows),
            column((end - start for _, start, end in items), rows),
        )

    def unpack(self, item: Window, row: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        (buffer, start, end), (audio, phases) = item, row
        first, last = buffer.frames_done - start, buffer.audible(end) - start
        buffer.frames_done, buffer.phase = start + last, int(phases[last - 1])
        return audio[first * FRAME_SAMPLES : last * FRAME_SAMPLES]

    def new_samples(
        self, stage: BatchStage[Window, np.ndarray], buffer: MelBuffer, urgency: Urgency = Urgency.NONE
    ) -> Steps[np.ndarray]:
        """Those that `buffer` can give and has not given yet."""
        parts = [np.zeros(0, np.float32)]
        while True:
            start = max(0, buffer.frames_done - self._history)
            window = Window(buffer, start, min(len(buffer.mel), start + self._widest))
            if self.length(window) <= 0:
                return np.concatenate(parts)
            parts.append((yield from result(stage.submit(window, None, urgency))))


def at_speed(mel: np.ndarray, speed: float) -> np.ndarray:
    """Resize along time by linear interpolation, which leaves the pitch alone."""
    count = max(1, int(len(mel) / speed))
    places = np.clip((np.arange(count) + 0.5) * len(mel) / count - 0.5, 0, len(mel) - 1)
    before = places.astype(int)
    share = (places - before).astype(np.float32)[:, None]
    return mel[before] * (1 - share) + mel[np.minimum(before + 1, len(mel) - 1)] * share


class CosyJob(SpeechJob):
    """Each of its segments is a `TextSegment`, or the speech tokens of a recording."""

    def __init__(
        self,
        request: SpeechRequest,
        stream: bool,
        segments: Segments,
        is_noise: bool,
        voice: CosyVoice,
        new_sequence: Callable[[int, TextSegment], TokenSequence],
    ) -> None:
        super().__init__(request, stream, segments, SAMPLE_RATE, is_noise)
        self.voice, self.new_sequence = voice, new_sequence
        self.speed = request.speed if stream else 1  # a whole segment's mel is resized instead
        self.likely_tokens = [1]  # of each segment
        self.record: list[tuple[list[int], MelBuffer]] | None = None  # set to a list to keep each segment's

    def flow_item(self, tokens: Sequence[int], chunked: bool) -> FlowItem:
        steps, guidance = int(self.request.steps or EULER_STEPS), self.request.guidance
        return FlowItem(self.voice, tokens, chunked, steps=steps, guidance=guidance)

    def finish(self) -> Audio:
        if self.segments.count and not self.output_tokens:
            raise JaxAudioError("The model ended before it had said anything. Try another seed.")
        return super().finish()


class Stages(NamedTuple):
    lm: DecodeStage[TokenSequence]
    npu: SerialStage
    flow: BatchStage[FlowItem, np.ndarray]
    vocoder: BatchStage[Window, np.ndarray]


class CosyRecipe(Recipe):
    def __init__(
        self,
        programs: Programs,
        config: Config,
        ladders: dict[str, Ladder],
        backends_used: Counter[str],
        npu: Any,
        modulations_at: ModulationsAt,
    ) -> None:
        """`npu` is None, or an `Estimator` with `max_frames`, which takes every item that it can."""
        self.decoder = TokenDecoder(programs, ladders)
        self.solver, self.vocoder = Solver(programs, ladders, modulations_at), Vocoder(programs, config, ladders)
        self._chunk_tokens = config.flow.chunk_frames // TOKEN_FRAMES
        self._flow_calls = programs.backend.choose(_FLOW_CALLS)
        self._overlaps = programs.backend.is_accelerator  # the host packs and unpacks calls while others run
        self._backends_used, self._npu = backends_used, npu

    def stages(self, batches: Ladder, usage: Usage) -> Stages:
        return Stages(
            DecodeStage(self.decoder, batches, usage),
            SerialStage(usage),
            BatchStage(self.solver, batches.top, usage, _WORTH_PADDING, _PATIENCE, self._flow_calls, self._overlaps),
            BatchStage(self.vocoder, batches.top, usage, _WORTH_PADDING, threaded=self._overlaps),
        )

    def run(self, stages: Stages, job: CosyJob, segment: Segment) -> Steps[None]:
        if not isinstance(segment.content, TextSegment):
            return (yield from self._speak(stages, job, segment, segment.content.tolist(), lambda: True))
        with stages.lm.open(job.new_sequence(segment.index, segment.content)) as row:
            yield from self._speak(stages, job, segment, row.tokens, lambda: row.ended)
        job.truncated |= row.truncated

    def _speak(
        self, stages: Stages, job: CosyJob, segment: Segment, tokens: list[int], has_all: Callable[[], bool]
    ) -> Steps[None]:
        """`tokens` grows meanwhile."""
        buffer, flowed, hops = MelBuffer(), 0, 0
        if job.record is not None:
            job.record.append((tokens, buffer))
        while not buffer.is_complete:
            end = self.piece_end(job.voice, flowed, hops) if job.stream else sys.maxsize
            yield lambda end=end: (has_all() or len(tokens) >= end) and not job.is_behind  # type: ignore[misc]
            if not tokens:
                return
            item = job.flow_item(tokens[:end], chunked=len(tokens) >= end)
            urgency = (Urgency.SOON if hops else Urgency.FIRST) if job.stream else Urgency.NONE
            mel = yield from result(self.submit(stages, item, urgency))
            mel = mel if job.stream or job.request.speed == 1 else at_speed(mel, job.request.speed)
            buffer.mel, buffer.is_complete = (
                np.concatenate([buffer.mel, mel[TOKEN_FRAMES * flowed :]]),
                not item.chunked,
            )
            flowed, hops = end - LOOKAHEAD_TOKENS, hops + 1
            segment.write((yield from self.vocoder.new_samples(stages.vocoder, buffer, urgency)))
        job.output_tokens += len(tokens)

    def piece_end(self, voice: CosyVoice, flowed: int, hops: int) -> int:
        """Pieces of a stream end where the attention's chunks do, which are counted from the start of the voice."""
        end = flowed + self._chunk_tokens * _HOP_CHUNKS[min(hops, len(_HOP_CHUNKS) - 1)]
        return end + -(len(voice.tokens) + end) % self._chunk_tokens + LOOKAHEAD_TOKENS

    def submit(self, stages: Stages, item: FlowItem, urgency: Urgency = Urgency.NONE) -> Pending[np.ndarray]:
        on_npu = self._suits_npu(item)
        self._backends_used["rknn" if on_npu else "xla"] += 1
        return (
            stages.npu.submit(self.solver.solve_with(self._npu, item))
            if on_npu
            else stages.flow.submit(self.solver.with_modulations(item), None, urgency)
        )

    def _suits_npu(self, item: FlowItem) -> bool:
        if self._npu is None:
            return False
        if item.chunked:
            log.info("The NPU has no chunk mask, so this piece of the stream runs under XLA.")
        elif item.frames > self._npu.max_frames:
            log.warning("%d frames exceed the NPU's top rung of %d: using XLA.", item.frames, self._npu.max_frames)
        return not item.chunked and item.frames <= self._npu.max_frames

    def likely_tasks(self, stages: Stages, jobs: Sequence[CosyJob]) -> Iterator[CompileTask]:
        items = [
            job.flow_item(range(self.piece_end(job.voice, 0, 0) if job.stream else count), job.stream)
            for job in jobs
            for count in job.likely_tokens[: 1 if job.stream else None]
        ]
        for key, count in Counter(map(self.solver.key, items)).items() if self._npu is None else ():
            yield from stages.flow.tasks_for(count, [key])
        yield from stages.vocoder.tasks_for(len(items) or 1, self.vocoder.keys)
        yield from stages.lm.tasks_for(len(items) or 1, [1])

    def drop_caches(self) -> None:
        vars(self.vocoder).pop("noise", None)
