"""Running the flow: in batches by rung under XLA, or step by step on another backend."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from jaxaudio.models.cosyvoice3.config import LOOKAHEAD_TOKENS, MEL_BINS, SPEAKER_WIDTH, TOKEN_FRAMES
from jaxaudio.models.cosyvoice3.dit import DiT
from jaxaudio.models.cosyvoice3.flow import STRIDES, TIMES, Flow, TokenEncoder, guided_step, with_blank_branch
from jaxaudio.models.cosyvoice3.noise import flow_noise
from jaxaudio.models.cosyvoice3.voices import CosyVoice
from jaxaudio.runtime.engine import Usage
from jaxaudio.runtime.ladder import Ladder, padded, stacked
from jaxaudio.runtime.program import CompileTask, Programs

log = logging.getLogger(__name__)
_WORTH_PADDING = 0.75  # a batch this full is faster than its rows one by one


class Estimator(Protocol):
    def step(
        self, x: np.ndarray, mu: np.ndarray, cond: np.ndarray, spks: np.ndarray, t: float, mask: np.ndarray
    ) -> np.ndarray:
        """The velocity of both guidance branches, the conditioned one first, at the raw timestep `t`.

        `x`, `mu`, `cond` and the result are [2, mel, frames], `spks` is [2, mel], and `mask` [2, frames] is 1 at the
        real frames, which come first.
        """


@dataclass(frozen=True, eq=False)
class FlowTask:
    voice: CosyVoice
    tokens: Sequence[int] | np.ndarray  # after the voice's own
    chunked: bool = False  # a stream goes on: frames see no later chunk, and the last tokens are only looked ahead to
    noise: np.ndarray | None = None  # [frames, mel], in place of the fixed noise

    @property
    def frames(self) -> int:
        """With the voice's."""
        return TOKEN_FRAMES * (len(self.voice.tokens) + len(self.tokens) - LOOKAHEAD_TOKENS * self.chunked)

    def start(self, frames: int) -> np.ndarray:
        return padded((flow_noise() if self.noise is None else self.noise)[:frames], frames)


def in_batches(items: list[Any], rows: Ladder) -> Iterator[tuple[list[Any], int]]:
    """Groups of `items` and the rung of each, the largest that they fill well enough."""
    while items:
        rung = max((rung for rung in rows if len(items) >= _WORTH_PADDING * rung), default=rows.rungs[0])
        yield items[:rung], rung
        items = items[rung:]


class XlaEstimator:
    """The estimator one step at a time, to compare other backends with."""

    def __init__(
        self, programs: Programs, flow: Flow, frames: Ladder, modulations_at: Callable[[float], np.ndarray]
    ) -> None:
        """`modulations_at` serves a timestep that is not on the schedule."""
        self._program = programs.add("estimator", DiT.__call__, flow.estimator)
        self._scheduled, self._modulations_at = np.asarray(flow.modulations), modulations_at
        self._frames = frames

    def step(
        self,
        x: np.ndarray,
        mu: np.ndarray,
        cond: np.ndarray,
        spks: np.ndarray,
        t: float,
        mask: np.ndarray,
        chunked: bool = False,
    ) -> np.ndarray:
        frames, (matches,) = x.shape[2], np.nonzero(np.abs(TIMES - t) < 1e-7)
        modulations = self._scheduled[matches[0]] if len(matches) else self._modulations_at(float(t))
        inputs = [
            padded(np.asarray(mel, np.float32).swapaxes(1, 2), self._frames.fit(frames), 1) for mel in (x, mu, cond)
        ]
        counts = np.count_nonzero(mask, axis=1).astype(np.int32)
        velocity = self._program(*inputs, np.asarray(spks, np.float32), modulations, counts, chunked=chunked)
        return np.asarray(velocity)[:, :frames].swapaxes(1, 2)


class Solver:
    def __init__(
        self, programs: Programs, flow: Flow, ladders: dict[str, Ladder], backends_used: Counter[str], npu: Any
    ) -> None:
        """`npu` is an `Estimator` with `max_frames`, which takes every task that it can."""
        self.rows = ladders["flow_batch"]
        self._backends_used = backends_used
        self._frames = {False: ladders["frames"], True: ladders["stream_frames"]}
        self._guidance, self._npu = flow.config.guidance, npu
        self._encode = programs.add("flow_encoder", TokenEncoder.__call__, flow.encoder)
        self._solve = programs.add("flow", Flow.solve, flow)

    def shape_of(self, task: FlowTask) -> tuple[int, bool]:
        """Tasks of one shape can share a batch."""
        return self._frames[task.chunked].fit(task.frames), task.chunked

    def encode(self, tasks: list[FlowTask], rows: int, frames: int) -> tuple[jax.Array, jax.Array]:
        tokens = np.full((rows, _token_room(frames)), -1, np.int32)
        for row, task in zip(tokens, tasks, strict=False):
            joined = np.concatenate([task.voice.tokens, task.tokens])
            row[: len(joined)] = joined
        speakers = padded(np.stack([task.voice.embedding for task in tasks]), rows)
        return self._encode(tokens, speakers, frames=frames)

    def _start(self, tasks: list[FlowTask], rows: int, frames: int) -> jax.Array:
        mu, spks = self.encode(tasks, rows, frames)
        cond = stacked((task.voice.mel for task in tasks), rows, frames)
        counts = padded(np.array([task.frames for task in tasks], np.int32), rows)
        mels = self._solve(tasks[0].start(frames), mu, cond, spks, counts, chunked=tasks[0].chunked)
        mels.copy_to_host_async()
        return mels

    def solve_with(self, backend: Estimator, task: FlowTask) -> np.ndarray:
        """The mel [frames, mel] that follows the voice's, with each step's velocity from `backend`."""
        frames = task.frames
        mu, spks = jax.device_get(self.encode([task], 1, self.shape_of(task)[0]))
        mu, cond = (with_blank_branch(mel.T[None]) for mel in (mu[0, :frames], padded(task.voice.mel, frames)))
        spks, mask = with_blank_branch(spks), np.ones((2, frames), np.float32)
        x = task.start(frames).T[None]
        for time, stride in zip(TIMES.tolist(), STRIDES, strict=True):
            x = guided_step(lambda x, t: backend.step(x, mu, cond, spks, t, mask), self._guidance, x, time, stride)
        return x[0].T[len(task.voice.mel) :]

    def _suits_npu(self, task: FlowTask) -> bool:
        if self._npu is None:
            return False
        if task.chunked:
            log.info("The NPU has no chunk mask, so this piece of the stream runs under XLA.")
        elif task.frames > self._npu.max_frames:
            log.warning("%d frames exceed the NPU's top rung of %d: using XLA.", task.frames, self._npu.max_frames)
        return not task.chunked and task.frames <= self._npu.max_frames

    def solve(self, tasks: list[FlowTask], usage: Usage | None = None) -> list[np.ndarray]:
        """For each task, the mel [frames, mel] that follows its voice's. All calls start before any is read."""
        mels: dict[FlowTask, np.ndarray] = {}
        by_shape: dict[tuple[int, bool], list[FlowTask]] = {}
        for task in tasks:
            on_npu = self._suits_npu(task)
            if on_npu:
                mels[task] = self.solve_with(self._npu, task)
            else:
                by_shape.setdefault(self.shape_of(task), []).append(task)
            self._backends_used["rknn" if on_npu else "xla"] += 1
        calls = [
            (group, self._start(group, rows, frames))
            for (frames, _), alike in by_shape.items()
            for group, rows in in_batches(alike, self.rows)
        ]
        for group, result in calls:
            for task, mel in zip(group, np.asarray(result), strict=False):
                mels[task] = mel[len(task.voice.mel) : task.frames]
            if usage:
                usage.count("flow", sum(task.frames for task in group), result.shape[0] * result.shape[1])
        return [mels[task] for task in tasks]

    def compile_tasks(self, batch_size: int) -> Iterator[CompileTask]:
        for rows in self.rows.up_to_fit(batch_size):
            speakers, spks = np.zeros((rows, SPEAKER_WIDTH), np.float32), np.zeros((rows, MEL_BINS), np.float32)
            for chunked, ladder in self._frames.items():
                for frames in ladder:
                    mel, counts = np.zeros((rows, frames, MEL_BINS), np.float32), np.zeros(rows, np.int32)
                    yield self._solve.task(mel[0], mel, mel, spks, counts, chunked=chunked)
                    yield self._encode.task(np.zeros((rows, _token_room(frames)), np.int32), speakers, frames=frames)


def _token_room(frames: int) -> int:
    return -(-frames // TOKEN_FRAMES) + LOOKAHEAD_TOKENS
