"""The flow's estimator one step at a time, as an NPU runs it, and the tensors that its engines are built from."""

import hashlib
from collections.abc import Iterable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.models.cosyvoice3.networks import ESTIMATOR, TIMES, DiT, Flow, ModulationsAt
from jaxaudio.nn.ranges import KeyRanges, attend_ranges
from jaxaudio.runtime.ladder import Ladder, padded
from jaxaudio.runtime.program import Programs
from jaxaudio.weights.loading import Published, Read

_SAFE_PRODUCT = 8192  # an eighth of float16's largest number, since speech may give more than a probe does


class Estimator(Protocol):
    def step(
        self, x: np.ndarray, mu: np.ndarray, cond: np.ndarray, spks: np.ndarray, t: float, mask: np.ndarray
    ) -> np.ndarray:
        """The velocity of both guidance branches, the conditioned one first, at the raw timestep `t`.

        `x`, `mu`, `cond` and the result are [2, mel, frames], `spks` is [2, mel], and `mask` [2, frames] is 1 at the
        real frames, which come first.
        """


def _attend_end_to_end(reach: jax.Array, queries: jax.Array, keys: jax.Array, values: jax.Array, memory: None) -> Any:
    """With the attention that the solver uses."""
    rows, frames = reach.shape
    starts = jnp.repeat(frames * jnp.arange(rows), frames)
    ranges = KeyRanges.of(starts, starts + reach.ravel(), rows, "masked")
    queries, keys, values = map(jnp.concatenate, (queries, keys, values))
    return attend_ranges(queries, keys, values, ranges).reshape(rows, frames, -1), memory


def _peak_products(flow: Flow, x: jax.Array, mu: jax.Array, cond: jax.Array, spks: jax.Array) -> jax.Array:
    """For each block, the largest product of a query and a centred key, at every third step."""
    estimator, positions = flow.estimator, jnp.arange(x.shape[1])[None]
    h, blocks = estimator.embed(x, mu, cond, jnp.broadcast_to(spks[:, None], x.shape)), [None] * len(estimator.blocks)

    def attention(queries: jax.Array, keys: jax.Array, values: jax.Array, memory: None) -> Any:
        mixed, _ = _attend_end_to_end(jnp.full(x.shape[:2], x.shape[1]), queries, keys, values, memory)
        return mixed, jnp.abs(jnp.einsum("rqhd,rkhd->rhqk", queries, keys - keys[:, :1])).max()

    def at_step(modulations: jax.Array) -> jax.Array:
        return jnp.stack(estimator.velocity(h, positions, modulations, attention, blocks)[1])

    return jax.lax.map(at_step, flow.modulations[::3]).max(axis=0)


class XlaEstimator:
    """The estimator one step at a time, to compare other backends with."""

    def __init__(self, programs: Programs, frames: Ladder, modulations_at: ModulationsAt) -> None:
        """`modulations_at` serves a timestep that is not on the default schedule."""
        velocity = partial(DiT.__call__, attend=_attend_end_to_end)
        self._program = programs.add("estimator", velocity, "flow", lambda flow: flow.estimator)
        self._peaks = programs.add("peak_products", _peak_products, "flow")
        self._weights, self._modulations_at = programs.weights, modulations_at
        self._frames = frames

    def wide_blocks(self, x: np.ndarray, mu: np.ndarray, cond: np.ndarray, spks: np.ndarray) -> list[int]:
        """Those whose attention comes near the end of float16's range, on inputs like those of `step`."""
        peaks = np.asarray(self._peaks(*(mel.swapaxes(1, 2) for mel in (x, mu, cond)), spks))
        return np.flatnonzero(peaks > _SAFE_PRODUCT).tolist()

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
        scheduled = np.asarray(self._weights.get("flow").modulations)
        modulations = scheduled[matches[0]] if len(matches) else self._modulations_at(np.array([t], np.float32))[0]
        inputs = [
            padded(np.asarray(mel, np.float32).swapaxes(1, 2), self._frames.fit(frames), 1) for mel in (x, mu, cond)
        ]
        counts = np.count_nonzero(mask, axis=1).astype(np.int32)
        velocity = self._program(*inputs, np.asarray(spks, np.float32), modulations, counts, chunked=chunked)
        return np.asarray(velocity)[:, :frames].swapaxes(1, 2)


class EstimatorTensors:
    """The estimator's published tensors in float32, with the values that the model itself loads."""

    def __init__(self, tensors: Iterable[Published], read: Read, is_synthetic: bool) -> None:
        self.published = {tensor.name: tensor for tensor in tensors if tensor.name.startswith(ESTIMATOR)}
        self.shapes = {name: tensor.shape for name, tensor in self.published.items()}
        self._read, self._is_synthetic = read, is_synthetic

    def read(self, name: str) -> np.ndarray:
        return np.ascontiguousarray(self._read(self.published[name]), np.float32)

    def sha256(self) -> str:
        """The same for a checkpoint and its conversion. Manifests store it, so it must not change."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.published.items()):
            digest.update(f"{name}{list(tensor.shape)}".encode())
            # Drawn values may differ in their last bit between the machine that builds and the board.
            digest.update(
                f"{tensor.mean:.6g} {tensor.std:.6g}".encode() if self._is_synthetic else self.read(name).data
            )
        return digest.hexdigest()
