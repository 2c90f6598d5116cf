"""The two stages, and the way that a segment of text takes through them."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.models.speech_job import Segment, SpeechJob
from jaxaudio.runtime.batching import BatchStage, Op
from jaxaudio.runtime.decoder import Decoder, Sequence
from jaxaudio.runtime.decoding import DecodeStage
from jaxaudio.runtime.engine import Recipe
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import Ladder, packed
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.runtime.rows import RowMover
from jaxaudio.runtime.stages import Steps, result

from .networks import FRAME_SAMPLES, WIDTH, Codec, LanguageModel


class Tune(Sequence):
    def __init__(self, text: np.ndarray) -> None:
        super().__init__(length=0, steps_left=len(text))
        self.text, self.frames = text, []

    def receive(self, frame: np.ndarray) -> bool:
        self.frames.append(frame)
        return len(self.frames) == len(self.text)


def _step(lm: LanguageModel, state: tuple[jax.Array], byte: jax.Array) -> tuple[tuple[jax.Array], jax.Array]:
    frame = lm(*state, byte)
    return (frame,), frame


class ToyDecoder(Decoder[Tune]):
    """A row's state is its last frame. It has no cache that grows, so the capacity is not used."""

    def __init__(self, programs: Programs, ladders: dict[str, Ladder]) -> None:
        mover = RowMover(programs, lambda rows, capacity: (jnp.zeros((rows, WIDTH)),), ladders["capacity"])
        super().__init__(mover, prefill_rows=Ladder([1]), steps_per_call=1)
        self.step = programs.add("decode", _step, "lm")

    def prefill(self, prompts: list[Tune], rows: int, capacity: int) -> tuple[jax.Array]:
        return self.mover.blank(rows=rows, capacity=capacity)

    def decode(self, state: tuple[jax.Array], sequences: list[Tune], rows: int) -> tuple[tuple[jax.Array], jax.Array]:
        fed = np.zeros(rows, np.int32)
        for tune in sequences:
            fed[tune.slots[0]] = tune.text[-tune.steps_left]
        return self.step(state, fed)

    def tasks(self, rows: int, capacity: int) -> Iterator[CompileTask]:
        yield self.step.task(self.mover.shapes(rows, capacity), np.zeros(rows, np.int32))


class Notes(Op[list[np.ndarray], np.ndarray]):
    name = "codec"

    def __init__(self, programs: Programs, ladders: dict[str, Ladder]) -> None:
        self.program = programs.add("codec", Codec.__call__, "codec")
        self.rows, self.keys = ladders["codec_rows"], ladders["codec_frames"]

    def key(self, item: list[np.ndarray]) -> int:
        return self.keys.fit(len(item))

    def length(self, item: list[np.ndarray]) -> int:
        return len(item)

    def pack(self, items: list[list[np.ndarray]], rows: int, key: int) -> tuple[np.ndarray]:
        return (packed(items, (rows, key, WIDTH)),)

    def unpack(self, item: list[np.ndarray], row: np.ndarray) -> np.ndarray:
        return row[: len(item) * FRAME_SAMPLES]


class Stages(NamedTuple):
    lm: DecodeStage
    codec: BatchStage


class ToyRecipe(Recipe):
    def __init__(self, programs: Programs, ladders: dict[str, Ladder]) -> None:
        self.decoder, self.notes = ToyDecoder(programs, ladders), Notes(programs, ladders)

    def stages(self, batches: Ladder, usage: Usage) -> Stages:
        return Stages(DecodeStage(self.decoder, batches, usage), BatchStage(self.notes, batches.top, usage))

    def run(self, stages: Stages, job: SpeechJob, segment: Segment) -> Steps[None]:
        with stages.lm.open(Tune(segment.content)) as tune:
            for start, count, _ in self.notes.keys.pieces(len(tune.text)):
                yield lambda end=start + count: tune.ended or len(tune.frames) >= end
                segment.write((yield from result(stages.codec.submit(tune.frames[start : start + count]))))
        job.output_tokens += len(tune.frames)
