"""The acoustic stage: flow matching from noise to latents, in chunks that fit the context."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxaudio.audio.sound import not_finite
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.yue2.decoding import LONGEST_USUAL_PREFIX, Prefiller
from jaxaudio.models.yue2.networks import BOUNDARY_ROWS
from jaxaudio.models.yue2.request import CONTEXT
from jaxaudio.models.yue2.solver import Attention, Counts, layer_memory, velocity
from jaxaudio.models.yue2.text import MUSIC_END, SEMANTIC, joined
from jaxaudio.nn.attention import KeyValues
from jaxaudio.nn.transformer import Cache
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.ode import midpoint_step
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.runtime.shared_lock import device_put
from jaxaudio.runtime.stages import Pending, Stage, Work, completed, is_own_fault


def chunk_frames(prefix_length: int, context: int = CONTEXT) -> int:
    """Each frame takes two positions, as a code and as a latent. The end token and the boundary rows take three."""
    return (context - prefix_length - 1 - BOUNDARY_ROWS) // 2


def song_counts(ladders: Mapping[str, Ladder], rung: int, most: int) -> list[int]:
    """How many of `most` songs on a `rung` can be solved together. They take no more rows than the longest song."""
    return [1, *(songs for songs in ladders["songs"] if 1 < songs <= min(most, ladders["frames"].top // rung))]


@dataclass(eq=False)
class Chunk:
    """A song, or as much of one as fits the context."""

    prefix: np.ndarray
    codes: np.ndarray
    noise: np.ndarray
    steps: int
    cache: Cache | None = None  # the semantic stage's. Solving takes it, and without one reads the ids again.
    report: Callable[[int], None] = lambda steps: None
    pending: Pending[np.ndarray] = field(default_factory=Pending)

    @property
    def cached(self) -> int:
        return len(self.prefix) + len(self.codes) + 1


def chunks_of(
    prefix: np.ndarray, codes: np.ndarray, noise: np.ndarray, steps: int, context: int = CONTEXT
) -> list[Chunk]:
    size = chunk_frames(len(prefix), context)
    if not len(codes):
        raise JaxAudioError("The model ended the song before its first code. Raise semantic_sampling.min_tokens.")
    if size < 1:
        raise JaxAudioError("The lyrics and score leave no room for music in the context. Shorten them.")
    spans = (slice(start, start + size) for start in range(0, len(codes), size))
    return [Chunk(prefix, codes[span], noise[span], steps) for span in spans]


class Acoustic:
    """The solver's programs. The chunks of one call have the same `kind`."""

    def __init__(
        self, programs: Programs, prefiller: Prefiller, ladders: Mapping[str, Ladder], attention: Attention
    ) -> None:
        self._prefiller, self._attention, self._device = prefiller, attention, programs.backend.device
        self.ladders, self._frames, self._capacities = ladders, ladders["frames"], ladders["capacity"]
        self.latent_dim = programs.weights.shapes["flow"][0].latent_dim
        self._program = programs.add("latents", self._traced_euler, "flow", donate=[0])
        self._layer_memory = programs.add("slots", layer_memory)

    def _traced_euler(
        self,
        networks: Any,
        memory: Cache,
        counts: Counts,
        x: jax.Array,
        time: jax.Array,
        step: jax.Array,
        at: jax.Array,
    ) -> tuple[jax.Array, Cache]:
        with jax.named_scope("latents"):
            slope, memory = velocity(networks, memory, counts, at, time, self._attention)
            return x + step * slope, memory

    def rung(self, frames: int) -> int:
        return self._frames.fit(frames + BOUNDARY_ROWS)

    def kind(self, chunk: Chunk) -> tuple[int, int, int, int]:
        """Its rung, its cache's capacity, its positions in the solver's memory, and its steps."""
        rung, capacity = self.rung(len(chunk.codes)), self._capacities.fit(chunk.cached)
        return rung, capacity, self._attention.positions(rung, len(chunk.prefix), capacity), chunk.steps

    def _taken_cache(self, chunk: Chunk) -> list[KeyValues]:
        cache, chunk.cache = chunk.cache, None
        ids = joined(chunk.prefix, chunk.codes + SEMANTIC.first, MUSIC_END)
        # Waiting lets the token stage's memory go before this stage's is taken.
        return list(jax.block_until_ready(cache or self._prefiller(ids, self._capacities.fit(len(ids))).cache))

    def _euler(self, chunks: Sequence[Chunk]) -> Callable[..., jax.Array]:
        """Each layer's cache is dropped as soon as its memory is made."""
        sizes = np.array([(chunk.cached, len(chunk.codes)) for chunk in chunks], np.int32)
        counts = device_put(Counts(*sizes.T), self._device)
        caches, positions = list(map(self._taken_cache, chunks)), self.kind(chunks[0])[2]
        layers = ([cache.pop(0) for cache in caches] for _ in range(len(caches[0])))
        memory = tuple(self._layer_memory(layer, counts.cached, positions=positions) for layer in layers)

        def euler(x: jax.Array, time: float, step: float, at: jax.Array) -> jax.Array:
            nonlocal memory
            x, memory = self._program(memory, counts, x, np.float32(time), np.float32(step), at)
            return x

        return euler

    def _on_rung(self, songs: Sequence[np.ndarray]) -> jax.Array:
        rows = [np.pad(latents, ((1, self.rung(len(latents)) - len(latents) - 1), (0, 0))) for latents in songs]
        return device_put(np.stack(rows).astype(np.float32), self._device)

    def velocity(self, prefix: np.ndarray, codes: np.ndarray, latents: np.ndarray, time: float) -> np.ndarray:
        euler = self._euler([Chunk(prefix, codes, latents, 1)])
        return np.asarray(euler(self._on_rung([0 * latents]), time, 1.0, self._on_rung([latents])))[0, 1:][: len(codes)]

    def solve(self, chunks: Sequence[Chunk]) -> Work:
        """To [chunks, rung - 1, latent], in which each chunk's latents are followed by padding."""
        euler, x, steps = self._euler(chunks), self._on_rung([chunk.noise for chunk in chunks]), chunks[0].steps
        for index in range(steps):
            earlier, x = x, midpoint_step(euler, x, 1 - index / steps, -1 / steps)
            earlier.block_until_ready()  # one step stays queued, so an accelerator never waits for the host
            yield index + 1, steps
        return np.asarray(x)[:, 1:]

    def solve_alone(self, chunk: Chunk) -> np.ndarray:
        return completed(self.solve([chunk]))[0, : len(chunk.codes)]

    def tasks(self, rung: int, capacity: int, prefix: int = 0, songs: int = 1) -> tuple[CompileTask, CompileTask]:
        """Of an evaluation, and of making a layer's memory."""
        cache, positions = (
            self._prefiller.mover.shapes(1, capacity).cache,
            self._attention.positions(rung, prefix, capacity),
        )
        (heads, _, width), counts, time = cache[0].keys.shape, np.zeros(songs, np.int32), np.float32(0)
        half: Any = jax.ShapeDtypeStruct((songs * heads, positions, width), cache[0].keys.dtype)
        x = jax.ShapeDtypeStruct((songs, rung, self.latent_dim), np.float32)
        return (
            self._program.task((KeyValues(half, half),) * len(cache), Counts(counts, counts), x, time, time, x),
            self._layer_memory.task([cache[0]] * songs, counts, positions=positions),
        )

    def compile_tasks(
        self, songs: int, prefix: int = LONGEST_USUAL_PREFIX, frames: int = CONTEXT
    ) -> Iterator[CompileTask]:
        """For so many `songs` of up to so many `frames`, after up to so long a `prefix`."""
        for lower, rung in zip((0, *self._frames), self._frames.up_to_fit(frames + BOUNDARY_ROWS), strict=False):
            for capacity in self._capacities.up_to_fit(prefix + min(rung - 1, frames + 1)):
                for count in song_counts(self.ladders, rung, songs) if capacity >= lower else ():
                    yield from self.tasks(rung, capacity, songs=count)


class AcousticStage(Stage):
    """Takes one midpoint step in each step of the engine, for the oldest chunk and those that can go with it.

    No chunk waits for company: the decode stage is idle meanwhile, and would have a row less to fill.
    """

    part = "flow"

    def __init__(self, acoustic: Acoustic, batch_size: int, usage: Usage) -> None:
        self._acoustic, self._batch_size, self.usage = acoustic, batch_size, usage
        self.solve = acoustic.solve
        self._queue, self._group = list[Chunk](), list[Chunk]()
        self._work: Work | None = None

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._group)

    def submit(self, chunk: Chunk) -> Pending[np.ndarray]:
        self._queue.append(chunk)
        return chunk.pending

    def _next_group(self) -> list[Chunk]:
        acoustic, kind = self._acoustic, self._acoustic.kind(self._queue[0])
        alike = [chunk for chunk in self._queue if acoustic.kind(chunk) == kind]
        group = alike[: song_counts(acoustic.ladders, kind[0], min(len(alike), self._batch_size))[-1]]
        self._queue = [chunk for chunk in self._queue if chunk not in group]
        return group

    def step(self, more_coming: bool = False) -> bool:
        self._queue = [chunk for chunk in self._queue if not chunk.pending.is_dropped]
        if all(chunk.pending.is_dropped for chunk in self._group):
            self._group = self._next_group() if self._queue else []
            self._work = self.solve(self._group) if self._group else None
        if self._work is None:
            return False
        try:
            done, _ = next(self._work)
        except StopIteration as stop:
            self._settle(
                [_checked(row[: len(chunk.codes)]) for chunk, row in zip(self._group, stop.value, strict=True)]
            )
        except Exception as error:
            if not is_own_fault(error):
                raise
            self._settle([error] * len(self._group))
        else:
            for chunk in self._group:
                chunk.report(done)
        return True

    def _settle(self, results: Sequence[np.ndarray | Exception]) -> None:
        for chunk, value in zip(self._group, results, strict=True):
            chunk.pending.settle(value)
        self._group, self._work = [], None

    def compile_tasks(self) -> Iterator[CompileTask]:
        return self._acoustic.compile_tasks(self._batch_size)


def _checked(latents: np.ndarray) -> np.ndarray | Exception:
    return latents if np.isfinite(latents).all() else not_finite()
