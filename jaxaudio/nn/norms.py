"""Normalisation over the last axis. Statistics and results are float32 under every storage type."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.weights.loading import Weights


def rms_normalise(x: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps)


def standardise(x: jax.Array, eps: float) -> jax.Array:
    """Layer norm without parameters."""
    x = x.astype(jnp.float32)
    return rms_normalise(x - x.mean(-1, keepdims=True), eps)


class LayerNorm(nnx.Module):
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self.weight = weights.param("weight", width, mean=1.0)
        self.bias = weights.param("bias", width)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return standardise(x, self.eps) * self.weight[...] + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self.weight = weights.param("weight", width, mean=1.0)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_normalise(x, self.eps) * self.weight[...]
