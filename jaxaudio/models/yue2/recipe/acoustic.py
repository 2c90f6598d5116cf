"""The acoustic stage: flow matching from noise to latents, in chunks that fit the context."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxaudio.audio.sound import check_finite
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.yue2.decoding import LONGEST_USUAL_PREFIX, Prefiller
from jaxaudio.models.yue2.networks import BOUNDARY_ROWS, cached_velocity
from jaxaudio.models.yue2.request import CONTEXT
from jaxaudio.models.yue2.text import MUSIC_END, SEMANTIC, joined
from jaxaudio.nn.transformer import Cache
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.ode import euler_step, midpoint_step
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.runtime.shared_lock import device_put
from jaxaudio.runtime.stages import Work

_SCORE_BYTES = 128 << 20


def chunk_frames(prefix_length: int, context: int = CONTEXT) -> int:
    """Each frame takes two positions, as a code and as a latent. The end token and the boundary rows take three."""
    return (context - prefix_length - 1 - BOUNDARY_ROWS) // 2


@dataclass(frozen=True)
class Attention:
    flash: bool
    tile_rows: int | None  # of queries, without flash
    heads: int

    def rows_for(self, keys: int) -> int:
        return self.tile_rows or 1 << (max(1, _SCORE_BYTES // (4 * self.heads * keys)).bit_length() - 1)


class Acoustic:
    """Songs are solved one at a time: one song's frames fill an accelerator, and a batch would pad to its longest."""

    def __init__(
        self, programs: Programs, prefiller: Prefiller, ladders: Mapping[str, Ladder], attention: Attention
    ) -> None:
        self._prefiller, self._attention, self._device = prefiller, attention, programs.backend.device
        self._frames, self._capacities = ladders["frames"], ladders["capacity"]
        self.latent_dim = programs.weights.shapes["flow"][0].latent_dim
        self._program = programs.add("latents", self._traced_euler, "flow")

    def _traced_euler(
        self,
        networks: Any,
        cache: Cache,
        counts: jax.Array,
        x: jax.Array,
        time: jax.Array,
        step: jax.Array,
        at: jax.Array,
    ) -> jax.Array:
        rows = self._attention.rows_for(cache[0].keys.shape[1] + len(x))
        conditions = {"cache": cache, "cached": counts[0], "frames": counts[1]}
        with jax.named_scope("latents"):
            velocity = partial(cached_velocity, networks, **conditions, flash=self._attention.flash, tile_rows=rows)  # type: ignore[arg-type]
            return euler_step(velocity, x, time, step, at)

    def _euler(
        self, cache: Cache, counts: np.ndarray, x: jax.Array, time: float, step: float, at: jax.Array
    ) -> jax.Array:
        return self._program(cache, counts, x, np.float32(time), np.float32(step), at)

    def _conditioned(self, prefix: np.ndarray, codes: np.ndarray, cache: Cache | None) -> partial:
        ids = joined(prefix, codes + SEMANTIC.first, MUSIC_END)
        cache = cache or self._prefiller(ids, self._capacities.fit(len(ids))).cache
        # Waiting lets the token stage's memory go before this stage's is taken.
        return partial(self._euler, jax.block_until_ready(cache), np.array([len(ids), len(codes)], np.int32))

    def rung(self, frames: int) -> int:
        return self._frames.fit(frames + BOUNDARY_ROWS)

    def _on_rung(self, latents: np.ndarray) -> jax.Array:
        rows = np.pad(latents, ((1, self.rung(len(latents)) - len(latents) - 1), (0, 0)))
        return device_put(rows.astype(np.float32), self._device)

    def velocity(self, prefix: np.ndarray, codes: np.ndarray, latents: np.ndarray, time: float) -> np.ndarray:
        moved = self._conditioned(prefix, codes, None)(self._on_rung(0 * latents), time, 1.0, self._on_rung(latents))
        return np.asarray(moved)[1 : len(codes) + 1]

    def solve(
        self,
        prefix: np.ndarray,
        codes: np.ndarray,
        noise: np.ndarray,
        steps: int,
        cache: Cache | None = None,
        context: int = CONTEXT,
    ) -> Work:
        """`cache` is the semantic stage's, which serves as the conditioning if the song is one chunk."""
        size = chunk_frames(len(prefix), context)
        if not len(codes):
            raise JaxAudioError("The model ended the song before its first code. Raise semantic_sampling.min_tokens.")
        if size < 1:
            raise JaxAudioError("The lyrics and score leave no room for music in the context. Shorten them.")
        starts = range(0, len(codes), size)
        cache = cache if len(starts) == 1 else None
        chunks: list[np.ndarray] = []
        for start in starts:
            chunk = slice(start, start + size)
            euler, x = self._conditioned(prefix, codes[chunk], cache), self._on_rung(noise[chunk])
            for index in range(steps):
                earlier, x = x, midpoint_step(euler, x, 1 - index / steps, -1 / steps)
                earlier.block_until_ready()  # one step stays queued, so an accelerator never waits for the host
                yield len(chunks) * steps + index + 1, len(starts) * steps
            chunks.append(np.asarray(x)[1 : len(codes[chunk]) + 1])
            check_finite(chunks[-1])
            del euler  # and its cache, before the next chunk's is made
        return np.concatenate(chunks)

    def task(self, rung: int, capacity: int) -> CompileTask:
        x = jax.ShapeDtypeStruct((rung, self.latent_dim), np.float32)
        time = np.float32(0)
        return self._program.task(
            self._prefiller.mover.shapes(1, capacity).cache, np.zeros(2, np.int32), x, time, time, x
        )

    def compile_tasks(self, prefix: int = LONGEST_USUAL_PREFIX, frames: int = CONTEXT) -> Iterator[CompileTask]:
        """For songs of up to so many `frames`, after up to so long a `prefix`."""
        for lower, rung in zip((0, *self._frames), self._frames.up_to_fit(frames + BOUNDARY_ROWS), strict=False):
            usual = self._capacities.up_to_fit(prefix + min(rung - 1, frames + 1))
            yield from (self.task(rung, capacity) for capacity in usual if capacity >= lower)
