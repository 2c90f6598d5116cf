"""CosyVoice3's way through the engine: speech tokens, then the flow's mel, then the vocoder's samples."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.cosyvoice3.codec import LOOKAHEAD_FRAMES, HiFT, SourceNoise, history_frames
from jaxaudio.models.cosyvoice3.config import (
    FRAME_SAMPLES,
    LOOKAHEAD_TOKENS,
    MEL_BINS,
    SAMPLE_RATE,
    TOKEN_FRAMES,
    Config,
)
from jaxaudio.models.cosyvoice3.decoding import TokenDecoder, TokenSequence
from jaxaudio.models.cosyvoice3.flow_stage import FlowStage
from jaxaudio.models.cosyvoice3.networks import (
    EULER_STEPS,
    ModulationsAt,
)
from jaxaudio.models.cosyvoice3.solver import FlowItem, Solver, Stream
from jaxaudio.models.cosyvoice3.text import TextSegment
from jaxaudio.models.cosyvoice3.voices import CosyVoice
from jaxaudio.models.speech_job import Segment, Segments, SpeechJob
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.runtime.batching import BatchStage, Op
from jaxaudio.runtime.calls import Urgency
from jaxaudio.runtime.decoding import DecodeStage
from jaxaudio.runtime.engine import Recipe
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import Ladder, column, packed
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.runtime.stages import Pending, SerialStage, Steps, result

log = logging.getLogger(__name__)
_HOP_CHUNKS = (1, 2, 4)  # a stream's pieces grow through these sizes and stay at the last
_WORTH_PADDING = {"gpu": 0.75, "hopper": 0.35}  # a call this full is faster than its rows one by one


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
    """Each of its segments is a `TextSegment`, or the speech tokens or the mel that the user gave."""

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

    def flow_item(self, tokens: Sequence[int], chunked: bool, stream: Stream | None = None, heard: int = 0) -> FlowItem:
        steps, guidance = int(self.request.steps or EULER_STEPS), self.request.guidance
        return FlowItem(self.voice, tokens, chunked, steps=steps, guidance=guidance, stream=stream, heard=heard)

    def ask_for(self, outputs: Collection[str]) -> None:
        if "logprobs" in outputs and self.request.source is not None:
            raise JaxAudioError("A source recording gives the tokens, so they have no logprobs. Leave that output out.")
        super().ask_for(outputs)

    def finish(self) -> Audio:
        if self.segments.count and not self.output_tokens:
            raise JaxAudioError("The model ended before it had said anything. Try another seed.")
        return super().finish()


class Stages(NamedTuple):
    lm: DecodeStage[TokenSequence]
    npu: SerialStage
    flow: FlowStage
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
        kept_frames: int,
    ) -> None:
        """`npu` is None, or an `Estimator` with `max_frames`, which takes every item that it can."""
        self.decoder = TokenDecoder(programs, ladders)
        self.solver, self.vocoder = Solver(programs, ladders, modulations_at), Vocoder(programs, config, ladders)
        self._chunk_tokens = config.flow.chunk_frames // TOKEN_FRAMES
        self._kept_frames, self._worth_padding = kept_frames, programs.backend.choose(_WORTH_PADDING)
        self._overlaps = programs.backend.is_accelerator  # the host packs and unpacks calls while others run
        self._backends_used, self._npu = backends_used, npu

    def stages(self, batches: Ladder, usage: Usage) -> Stages:
        return Stages(
            DecodeStage(self.decoder, batches, usage),
            SerialStage(usage),
            FlowStage(self.solver, batches.top, usage, self._kept_frames),
            BatchStage(self.vocoder, batches.top, usage, self._worth_padding, threaded=self._overlaps),
        )

    def run(self, stages: Stages, job: CosyJob, segment: Segment) -> Steps[None]:
        content, logprobs = segment.content, None
        if isinstance(content, TextSegment):
            with stages.lm.open(job.new_sequence(segment.index, content)) as row:
                mel = yield from self._speak(stages, job, segment, tokens := row.tokens, lambda: row.ended)
            job.truncated |= row.truncated
            logprobs = row.token_logprobs() if job.outputs else None
        elif content.ndim == 1:
            mel = yield from self._speak(stages, job, segment, tokens := content.tolist(), lambda: True)
        else:
            job.output_tokens += -(-len(content) // TOKEN_FRAMES)
            mel = content if job.request.speed == 1 else at_speed(content, job.request.speed)
            return segment.write((yield from self.vocoder.new_samples(stages.vocoder, MelBuffer(mel, True))))
        if job.outputs:
            job.keep(segment, tokens=np.array(tokens, np.int32), logprobs=logprobs, mel=mel)

    def _speak(
        self, stages: Stages, job: CosyJob, segment: Segment, tokens: list[int], has_all: Callable[[], bool]
    ) -> Steps[np.ndarray]:
        """Returns the mel. `tokens` grows meanwhile."""
        buffer, stream, flowed, hops = MelBuffer(), Stream(job.voice), 0, 0
        if job.record is not None:
            job.record.append((tokens, buffer))
        while not buffer.is_complete:
            end = self.piece_end(job.voice, flowed, hops) if job.stream else sys.maxsize
            yield lambda end=end: (has_all() or len(tokens) >= end) and not job.is_behind  # type: ignore[misc]
            if not tokens:
                break
            item = job.flow_item(tokens[:end], len(tokens) >= end, stream, TOKEN_FRAMES * flowed)
            urgency = (Urgency.SOON if hops else Urgency.FIRST) if job.stream else Urgency.NONE
            mel = yield from result(self.submit(stages, item, urgency))
            mel = mel if job.stream or job.request.speed == 1 else at_speed(mel, job.request.speed)
            buffer.mel, buffer.is_complete = np.concatenate([buffer.mel, mel]), not item.chunked
            flowed, hops = end - LOOKAHEAD_TOKENS, hops + 1
            segment.write((yield from self.vocoder.new_samples(stages.vocoder, buffer, urgency)))
        job.output_tokens += len(tokens)
        return buffer.mel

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
            else stages.flow.submit(self.solver.with_modulations(item), urgency)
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
            job.flow_item(
                range(self.piece_end(job.voice, 0, 0) if job.stream else count), job.stream, Stream(job.voice)
            )
            for job in jobs
            for count in job.likely_tokens[: 1 if job.stream else None]
        ]
        yield from stages.flow.tasks_for(items if self._npu is None else [])
        yield from stages.vocoder.tasks_for(len(items) or 1, self.vocoder.keys)
        yield from stages.lm.tasks_for(len(items) or 1, [1])

    def drop_caches(self) -> None:
        vars(self.vocoder).pop("noise", None)
        self.solver.generation += 1
