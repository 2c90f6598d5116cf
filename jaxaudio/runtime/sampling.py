"""Drawing a token on the device. Arrays are [rows, entries]; each setting is one number, or one for each row."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxaudio.nn.target import target

_MOST_COMPARED = 8192  # entries; past this, comparing every pair costs more than sorting
_MOST_AT_ONCE = 1 << 19  # entries times the rung; past this, a batch gains from narrowing them down in several rounds


def _column(setting: ArrayLike) -> jax.Array:
    return jnp.asarray(setting)[..., None]


def _best_by_counting(scores: jax.Array, ids: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """An entry's rank is the number that beat it: two wide reductions, where a sort is a long chain of steps."""
    mine, other = scores[:, :, None], scores[:, None]
    ranks = ((other > mine) | ((other == mine) & (ids[:, None] < ids[:, :, None]))).sum(-1)
    chosen = ranks[:, None] == jnp.arange(count)[:, None]
    return jnp.where(chosen, other, -jnp.inf).max(-1), jnp.where(chosen, ids[:, None], 0).max(-1)


def best(scores: jax.Array, rung: int) -> tuple[jax.Array, jax.Array]:
    """The `rung` highest scores in descending order, ties by lower id, and their ids."""
    rows, size = scores.shape
    rung = min(rung, size)
    if target().platform == "cpu" or size * rung > _MOST_COMPARED**2 // 2:
        values, ids = jax.lax.top_k(scores, rung)
        return values, ids
    # The best entries all lie in the `rung` blocks with the highest maxima.
    is_much = rows > 4 and size * rung > _MOST_AT_ONCE
    width = 4 if is_much else 2 ** int(math.log2(size / rung) / 2)
    blocks = jnp.pad(scores, ((0, 0), (0, -size % width)), constant_values=-jnp.inf).reshape(rows, -1, width)
    peaks = blocks.max(-1)
    _, chosen = best(peaks, rung) if is_much else _best_by_counting(peaks, jnp.arange(blocks.shape[1])[None], rung)
    kept = jnp.take_along_axis(blocks, chosen[..., None], axis=1, mode="clip").reshape(rows, -1)
    return _best_by_counting(kept, (chosen[..., None] * width + jnp.arange(width)).reshape(rows, -1), rung)


def top_k(descending: jax.Array, k: ArrayLike) -> jax.Array:
    """Scores from `best`, with those below the k-th at −∞. Those tied with it stay, as far as the rung reaches."""
    floor = jnp.where(jnp.arange(descending.shape[-1]) < _column(k), descending, jnp.inf).min(-1, keepdims=True)
    return jnp.where(descending >= floor, descending, -jnp.inf)


def nucleus(descending: jax.Array, top_p: ArrayLike, at_least: ArrayLike = 1) -> jax.Array:
    """Probabilities, with zero for each whose predecessors sum to more than `top_p`. They are not scaled back to 1."""
    before = jnp.cumsum(descending, axis=-1) - descending
    leading = jnp.arange(descending.shape[-1]) < _column(at_least)
    return jnp.where((before <= _column(top_p)) | (_column(top_p) >= 1) | leading, descending, 0)


def pick(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """The entry [rows] on which a draw `uniform` [rows] from [0, 1) falls. An entry of weight zero is never picked."""
    reach = jnp.where(weights > 0, jnp.cumsum(weights, axis=-1), -1)
    return jnp.argmax(reach >= uniform[:, None] * reach.max(-1, keepdims=True), axis=-1).astype(jnp.int32)
