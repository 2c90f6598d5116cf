"""A residual MLP whose layer norm and gate are set from outside."""

import jax
import jax.numpy as jnp

from jaxaudio.nn.norms import standardise
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import target


def modulated_mlp(
    x: jax.Array, first: StoredLinear, second: StoredLinear, modulation: jax.Array, at: int, eps: float
) -> jax.Array:
    """`x` is float32 [rows, width]. From column `at`, `modulation` holds the norm's gain and offset, then the gate."""
    if target().kernels and len(x) == 1 and first.weight.storage != "f32":
        from jaxaudio.nn.kernels.step import modulated_step

        return modulated_step(x, first, second, modulation, at, eps)
    gain, offset, gate = jnp.split(modulation[:, at : at + 3 * x.shape[1]], 3, axis=1)
    return x + gate * second(jax.nn.silu(first(standardise(x, eps) * gain + offset).astype(jnp.float32)))
