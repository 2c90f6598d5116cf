"""A recurrent network that turns bytes into frames, and a codec that turns each frame into a note."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaudio.nn.linear import Embedding, Linear
from jaxaudio.weights.loading import Weights

SAMPLE_RATE, FRAME_SAMPLES, WIDTH, TONES = 24_000, 1920, 32, 8


class LanguageModel(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.embedding = Embedding(weights.param("embedding", 256, WIDTH, std=1.0))
        self.recurrence = Linear(weights["recurrence"], WIDTH, WIDTH, bias=True)

    def __call__(self, frame: jax.Array, byte: jax.Array) -> jax.Array:
        """The frame [rows, width] after `frame`, on reading `byte` [rows]."""
        return jnp.tanh(self.recurrence(frame) + self.embedding.rows(byte)).astype(jnp.float32)


class Codec(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.levels = Linear(weights["levels"], WIDTH, TONES)

    def __call__(self, frames: jax.Array) -> jax.Array:
        """[rows, frames, width] to samples [rows, samples]."""
        cycles = 16 * np.outer(np.arange(1, TONES + 1), np.arange(FRAME_SAMPLES) / FRAME_SAMPLES)
        tones = np.sin(2 * np.pi * cycles).astype(np.float32) / TONES
        return (jnp.tanh(self.levels(frames)) @ tones).reshape(len(frames), -1)


class ToyNetworks(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.lm, self.codec = LanguageModel(weights["lm"]), Codec(weights["codec"])
