"""The flow's programs, and what one request asks of them."""

import hashlib
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import numpy as np
from cachetools import LRUCache, cached

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.cosyvoice3.codec import flow_noise
from jaxaudio.models.cosyvoice3.config import LOOKAHEAD_TOKENS, TOKEN_FRAMES
from jaxaudio.models.cosyvoice3.fused_blocks import Vectors, can_fuse, vectors_of
from jaxaudio.models.cosyvoice3.networks import (
    EULER_STEPS,
    ModulationsAt,
    TimeModulations,
    TokenEncoder,
    timesteps,
    token_room,
)
from jaxaudio.models.cosyvoice3.npu import Estimator
from jaxaudio.models.cosyvoice3.packing import Part, Schedule, blank_cache, solve
from jaxaudio.models.cosyvoice3.voices import CosyVoice
from jaxaudio.nn.freeze import Storage
from jaxaudio.runtime.ladder import Ladder, packed, padded
from jaxaudio.runtime.program import Programs
from jaxaudio.runtime.shared_lock import device_lock
from jaxaudio.runtime.snr import snr_db
from jaxaudio.runtime.stages import Work
from jaxaudio.weights.loading import Read
from jaxaudio.weights.weight_file import Edits, with_edits

_STEP_RUNGS = Ladder([16])  # padded steps are not run
_TABLES_KEPT = 16  # one for each count of steps that the server takes
_VECTORS_KEPT = 2
_SAME_DB = 80.0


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


@dataclass(eq=False)
class Stream:
    """What the pieces of one segment share. It names their pages in the KV cache."""

    voice: CosyVoice
    has_begun: bool = False

    @cached_property
    def voice_digest(self) -> bytes:
        arrays = self.voice.tokens, self.voice.mel, self.voice.embedding
        return b"".join(hashlib.sha256(array.tobytes()).digest() for array in arrays)


@dataclass(frozen=True, eq=False)
class FlowItem:
    voice: CosyVoice
    tokens: Sequence[int] | np.ndarray  # after the voice's own
    chunked: bool = False  # a stream goes on: frames see no later chunk, and the last tokens are only looked ahead to
    noise: np.ndarray | None = None  # [frames, mel], in place of the fixed noise
    steps: int = EULER_STEPS
    guidance: float | None = None  # by default the config's
    modulations: np.ndarray | None = None  # for other steps than the default; see `Solver.with_modulations`
    stream: Stream | None = None
    heard: int = 0  # frames after the voice's that earlier pieces gave

    @property
    def frames(self) -> int:
        """With the voice's."""
        return TOKEN_FRAMES * (len(self.voice.tokens) + len(self.tokens) - LOOKAHEAD_TOKENS * self.chunked)

    @property
    def first_wanted(self) -> int:
        """Its result is the mel [frames, mel] from this frame on."""
        return len(self.voice.mel) + self.heard


class Solver:
    def __init__(self, programs: Programs, ladders: dict[str, Ladder], modulations_at: ModulationsAt) -> None:
        self.ladders, self.backend = ladders, programs.backend
        self.program = programs.add("flow", solve, "flow", donate=[0])
        self.blank_cache = programs.add("flow_cache", blank_cache, "flow")
        self._encode = programs.add("flow_encoder", TokenEncoder.__call__, "flow", lambda flow: flow.encoder)
        self._flow, self._modulations_at = programs.weights.shapes["flow"], modulations_at
        self.chunk = self._flow.config.chunk_frames
        width, storages = self._flow.config.head_width, {block.value.storage for block in self._flow.estimator.blocks}
        has_kernel = self.backend.matrix_kernels and width == 64
        self.needs_even_rows = not has_kernel and any(self.backend.has_flash(storage, width) for storage in storages)
        self.is_fused = has_kernel and can_fuse(self._flow.estimator)
        self.fold = programs.add("flow_vectors", vectors_of, "flow")
        self.generation = 0  # of the weights
        self._vectors: LRUCache[tuple[int, int], Vectors] = LRUCache(_VECTORS_KEPT)
        self._vector_shapes = cache(self._traced_vectors)
        self._vectors_lock = threading.Lock()

    def vectors(self, schedule: Schedule | None) -> Vectors | None:
        """What the fused blocks need for these steps. It stays on the device."""
        if not self.is_fused:
            return None
        key = self.generation, EULER_STEPS if schedule is None else int(schedule.steps)
        with self._vectors_lock:
            if key not in self._vectors:
                self._vectors[key] = self.fold(schedule and schedule.modulations)
            return self._vectors[key]

    def vector_shapes(self, schedule: Schedule | None) -> Vectors | None:
        steps = len(schedule.strides) if schedule else EULER_STEPS
        return self._vector_shapes(steps) if self.is_fused else None

    def _traced_vectors(self, steps: int) -> Vectors:
        table = jax.ShapeDtypeStruct((steps, *self._flow.modulations.shape[1:]), np.float32)
        return self.program.owner.shapes_of(vectors_of, self._flow, table)

    def cache_shapes(self, pages: int) -> Any:
        return self.program.owner.shapes_of(partial(blank_cache, self._flow, pages))

    def with_modulations(self, item: FlowItem) -> FlowItem:
        """They may have to be read from the checkpoint. Done before the call, a failure reaches one request alone."""
        if item.steps == EULER_STEPS:
            return item
        return replace(item, modulations=self._modulations_at(timesteps(item.steps)[0]))

    def schedule(self, steps: int, modulations: np.ndarray | None) -> Schedule | None:
        if steps == EULER_STEPS:
            return None
        table = np.zeros((rung := _STEP_RUNGS.fit(steps), *self._flow.modulations.shape[1:]), np.float32)
        table[:steps] = 0 if modulations is None else modulations
        return Schedule(table, padded(timesteps(steps)[1], rung), np.int32(steps))

    def guidance(self, item: FlowItem) -> float:
        return self._flow.config.guidance if item.guidance is None else float(item.guidance)

    def branches(self, item: FlowItem) -> int:
        return 2 if self.guidance(item) else 1

    def part(self, item: FlowItem, first: int, pages: Sequence[Sequence[int]]) -> Part:
        tokens, noise = np.r_[item.voice.tokens, item.tokens], flow_noise() if item.noise is None else item.noise
        return Part(item.voice, tokens, noise, self.guidance(item), item.chunked, first, item.frames, pages)

    def shared_chunks(self, voice: CosyVoice) -> int:
        """The chunks that are the same in every stream: the voice's, unless they look ahead into the speech."""
        return max(0, min(len(voice.mel), TOKEN_FRAMES * (len(voice.tokens) - LOOKAHEAD_TOKENS))) // self.chunk

    def voice_alone(self, item: FlowItem) -> FlowItem:
        """What solves those chunks."""
        voice, frames = item.voice, self.shared_chunks(item.voice) * self.chunk
        tokens = np.resize(voice.tokens, frames // TOKEN_FRAMES + LOOKAHEAD_TOKENS)
        return replace(item, voice=replace(voice, tokens=tokens, mel=voice.mel[:frames]), tokens=[], heard=0)

    def voice_pages(self, item: FlowItem) -> list[list[Hashable]]:
        """The names of those chunks in the KV cache, for each branch."""
        assert item.stream is not None
        voice = self.generation, item.stream.voice_digest, item.steps, self.guidance(item)
        chunks = range(self.shared_chunks(item.voice))
        return [[(voice, branch, chunk) for chunk in chunks] for branch in range(self.branches(item))]

    def conditions(self, item: FlowItem) -> tuple[np.ndarray, ...]:
        """The noise, mu and cond, each [frames, mel], and spks [mel]."""
        part, rung = self.part(item, 0, []), self.ladders["frames"].fit(item.frames)
        tokens = packed([part.tokens], (1, token_room(rung)), np.int32, fill=-1)
        mu, spks = jax.device_get(self._encode(tokens, item.voice.embedding[None].astype(np.float32), frames=rung))
        return part.noise[: item.frames], mu[0, : item.frames], padded(item.voice.mel, item.frames), spks[0]

    def solve_with(self, estimator: Estimator, item: FlowItem) -> Work:
        """With each step's velocity from `estimator`, whose shapes hold both branches whatever the guidance."""
        x, *conditions = self.conditions(item)
        mu, cond, spks = map(with_blank_branch, conditions)
        guidance, (times, strides) = self.guidance(item), timesteps(item.steps)
        for done, (time, stride) in enumerate(zip(times.tolist(), strides, strict=True), 1):
            given, blank = estimator.step(np.stack([x.T, x.T]), mu, cond, spks, time, np.ones((2, len(x)), np.float32))
            x = x + stride * ((1 + guidance) * given - guidance * blank).T
            yield done, item.steps
        return x[item.first_wanted :]


def with_blank_branch(condition: Any) -> np.ndarray:
    """As an `Estimator` takes it: transposed, for the conditioned branch and then the unconditioned."""
    return np.stack([condition.T, np.zeros_like(condition.T)])
