"""Residual MLPs whose layer norms and gates are set from outside."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxaudio.nn.norms import standardise
from jaxaudio.nn.target import target


def modulated_mlps(x: jax.Array, mlps: Sequence[Any], modulation: jax.Array, eps: float) -> jax.Array:
    """`x` is float32 [rows, width]. For each MLP, `modulation` holds the norm's gain and offset, then the gate."""
    if target().kernels and len(x) == 1:
        from jaxaudio.nn.kernels.step import can_modulate, modulated_steps

        if can_modulate(mlps):
            return modulated_steps(x, mlps, modulation, eps)
    size = 3 * x.shape[1]
    for index, mlp in enumerate(mlps):
        gain, offset, gate = jnp.split(modulation[:, index * size : (index + 1) * size], 3, axis=1)
        x = x + gate * mlp.second(jax.nn.silu(mlp.first(standardise(x, eps) * gain + offset).astype(jnp.float32)))
    return x
