"""From logits to the distribution that the next token is drawn from. Tokens here are a phase's choices, not ids."""

from dataclasses import asdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.models.yue2.request import Sampling
from jaxaudio.runtime.sampling import best, nucleus, top_k

_LARGEST_PENALTY = 1e20  # compounded; keeps scores finite


class Rules(NamedTuple):
    """Each row's settings, as arrays [rows]. The two rows of a guided request hold the same values."""

    temperature: Any
    top_p: Any
    top_k: Any
    repetition_penalty: Any
    penalty_window: Any
    min_tokens: Any
    max_tokens: Any
    at_least: Any  # entries that top_p cannot remove
    guidance: Any
    positive: Any  # the rows whose logits guidance combines; the same row if there is none
    negative: Any

    @classmethod
    def idle(cls, rows: int) -> "Rules":
        """With no tokens allowed, a row ends at once and stands still."""
        floats = ("temperature", "top_p", "repetition_penalty", "guidance")
        rules = cls(*(np.ones(rows, np.float32 if name in floats else np.int32) for name in cls._fields))
        rules.max_tokens[:] = 0
        rules.positive[:] = rules.negative[:] = np.arange(rows)
        return rules

    def assign(self, slots: list[int], sampling: Sampling, guidance: float, cot: str) -> None:
        pairing = {"guidance": guidance, "positive": slots[0], "negative": slots[-1]}
        for name, value in {**asdict(sampling), **pairing, "at_least": 3 if cot == "off" else 1}.items():
            getattr(self, name)[slots] = value


def _penalised(scores: jax.Array, history: jax.Array, count: jax.Array, rules: Rules) -> jax.Array:
    """Touches only the few entries in the window."""
    is_recent = jnp.arange(history.shape[1]) < jnp.minimum(count, rules.penalty_window)[:, None]
    repeats = ((history[:, :, None] == history[:, None]) & is_recent[:, None]).sum(-1)
    factor = jnp.clip(rules.repetition_penalty[:, None] ** repeats, 1 / _LARGEST_PENALTY, _LARGEST_PENALTY)
    old = jnp.take_along_axis(scores, history, axis=1, mode="clip")
    place = jnp.arange(len(scores))[:, None], jnp.where(is_recent, history, scores.shape[1])
    return scores.at[place].set(jnp.where(old < 0, old * factor, old / factor), mode="drop")


def distribution(
    logits: jax.Array, history: jax.Array, count: jax.Array, rules: Rules, rung: int
) -> tuple[jax.Array, jax.Array]:
    """The `rung` best choices [rows, rung] and their weights, which are zero for those ruled out.

    `logits` [rows, choices] has the end token last. `history` holds the `count` tokens so far, newest first.
    """
    scores = logits.astype(jnp.float32)
    if len(scores) > 1:
        positive, negative = (jnp.take(scores, rows, axis=0, mode="clip") for rows in (rules.positive, rules.negative))
        scores = negative + rules.guidance[:, None] * (positive - negative)
    is_end = jnp.arange(scores.shape[1]) == scores.shape[1] - 1
    scores = jnp.where(is_end & (count < rules.min_tokens)[:, None], -jnp.inf, scores)
    scores, choices = best(_penalised(scores, history, count, rules), rung)
    scores = top_k(scores, rules.top_k)
    shares = jax.nn.softmax((scores - scores[:, :1]) / jnp.maximum(rules.temperature, 1e-30)[:, None])
    is_greedy = (rules.temperature == 0)[:, None]
    return choices, jnp.where(is_greedy, jnp.arange(shares.shape[1]) == 0, nucleus(shares, rules.top_p, rules.at_least))
