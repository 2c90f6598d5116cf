"""Mimi's decoder as a stage: rows keep their streaming state in a pool, and any of them decode together."""

from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.models.pocket_tts.mimi import MimiDecoder, MimiState
from jaxaudio.runtime.ladder import Ladder, padded, stacked
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.runtime.rows import put_rows, take_rows


def _blank_pool(mimi: MimiDecoder, size: int, latent: int) -> MimiState:
    shapes = jax.eval_shape(lambda: mimi(jnp.zeros((size, 1, latent)), None, jnp.zeros(size, jnp.int32))[1])
    return jax.tree.map(jnp.zeros_like, shapes)


def _decode(
    mimi: MimiDecoder, pool: MimiState, slots: jax.Array, latents: jax.Array, frames_done: jax.Array
) -> tuple[MimiState, jax.Array, jax.Array]:
    size = len(pool.tails[0])
    samples, state = mimi(latents, take_rows(pool, size, slots), frames_done)
    return put_rows(pool, size, slots, state), samples, jnp.isfinite(samples).all(axis=1)


class Codec:
    def __init__(self, programs: Programs, mimi: MimiDecoder, latent: int, ladders: dict[str, Ladder]) -> None:
        self.rows, self.frames = ladders["codec_rows"], ladders["codec_frames"]
        self._latent = latent
        self._blank = programs.add("slots", _blank_pool, mimi)
        self._decode = programs.add("codec", _decode, mimi, donate=[0])
        self._programs, self._mimi = programs, mimi

    def blank_pool(self, size: int) -> MimiState:
        return self._blank(size=size, latent=self._latent)

    def decode(
        self, pool: MimiState, slots: list[int], latents: Iterable[np.ndarray], frames_done: list[int], frames: int
    ) -> tuple[MimiState, jax.Array, jax.Array]:
        """The new pool, samples [rows, samples], and whether each row's are finite.

        Padding frames spoil a row's state, so only its last call may have fewer than `frames`.
        """
        rows = self.rows.fit(len(slots))
        places = np.array(slots + [len(pool.tails[0])] * (rows - len(slots)), np.int32)
        return self._decode(pool, places, stacked(latents, rows, frames), padded(np.array(frames_done, np.int32), rows))

    def compile_tasks(self, size: int) -> Iterator[CompileTask]:
        pool = self._programs.shapes_of(lambda: _blank_pool(self._mimi, size, self._latent))
        yield self._blank.task(size=size, latent=self._latent)
        for rows in self.rows.up_to_fit(size):
            counts = np.zeros(rows, np.int32)
            for frames in self.frames:
                yield self._decode.task(pool, counts, np.zeros((rows, frames, self._latent), np.float32), counts)
