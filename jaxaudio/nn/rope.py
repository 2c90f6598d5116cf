"""Rotary position embedding, with float32 angles."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.nn.target import target


@dataclass(frozen=True)
class Rotation:
    """The turn of each channel pair at each position; computed once and used by every layer."""

    cos: jax.Array  # [batch, time, 1, width / 2]
    sin: jax.Array
    adjacent: bool  # pairs are channels (2j, 2j + 1); otherwise (j, j + width / 2)

    @classmethod
    def at(cls, positions: jax.Array, frequencies: jax.Array | np.ndarray, adjacent: bool) -> "Rotation":
        """`positions` is [batch, time]."""
        angles = positions.astype(jnp.float32)[..., None, None] * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        if target().platform == "cpu":  # where XLA would otherwise work them out again for every head of every layer
            cos, sin = jax.lax.optimization_barrier((cos, sin))
        return cls(cos, sin, adjacent)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, time, heads, width], returned as float32."""
        a, b = (x[..., 0::2], x[..., 1::2]) if self.adjacent else jnp.split(x, 2, axis=-1)
        turned = [a * self.cos - b * self.sin, b * self.cos + a * self.sin]
        return jnp.stack(turned, axis=-1 if self.adjacent else -2).reshape(x.shape)


def rope_frequencies(base: float, width: int) -> np.ndarray:
    return np.float32(1) / (base ** (np.arange(0, width, 2) / width)).astype(np.float32)
