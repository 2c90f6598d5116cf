"""A warpgroup's running softmax, for 64 queries and heads of 128, over one block of keys after another."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaudio.nn.hopper.matrix import MATRIX, ROWS, spread
from jaxaudio.nn.hopper.pipeline import HEAD, HEIGHT
from jaxaudio.nn.storage import HIDDEN

_SCALE = math.log2(math.e) / math.sqrt(HEAD)


def scores_of(queries: Any, keys: Any) -> jax.Array:
    def multiply(product: Any) -> jax.Array:
        plgpu.wgmma(product, queries, keys.transpose((1, 0)))
        return product[...]

    return pl.run_scoped(multiply, plgpu.ACC((HEIGHT, keys.shape[0]), jnp.float32))


def hidden_from(first: jax.Array, scores: jax.Array) -> jax.Array:
    return jnp.where(plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX) < first, scores, -jnp.inf)


class Softmax(NamedTuple):
    peak: jax.Array  # as a power of two
    total: jax.Array
    mixed: jax.Array

    @classmethod
    def empty(cls) -> "Softmax":
        peak, total = (plgpu.layout_cast(jnp.full(HEIGHT, value, jnp.float32), ROWS) for value in (HIDDEN, 0))
        return cls(peak, total, plgpu.layout_cast(jnp.zeros((HEIGHT, HEAD), jnp.float32), MATRIX))

    def with_scores(self, scores: jax.Array, dtype: Any) -> tuple["Softmax", jax.Array]:
        """And the shares for `with_values`."""
        peak = jnp.maximum(self.peak, scores.max(axis=1) * _SCALE)
        shares, decay = jnp.exp2(scores * _SCALE - spread(peak, 0, scores)), jnp.exp2(self.peak - peak)
        total, narrow = self.total * decay + shares.sum(axis=1), shares.astype(dtype)
        return Softmax(peak, total, self.mixed * spread(decay, 0, self.mixed)), narrow

    def with_values(self, shares: jax.Array, values: Any) -> "Softmax":
        add = pl.run_state(lambda product: plgpu.wgmma(product, shares, values))
        return self._replace(mixed=add(plgpu.ACC.init(self.mixed)))

    def result(self) -> jax.Array:
        return self.mixed * spread(1 / self.total, 0, self.mixed)
