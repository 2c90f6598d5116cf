"""The snake activation of the convolutional vocoders."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.nn.conv import Conv
from jaxaudio.nn.freeze import Derived
from jaxaudio.nn.stored_conv import StoredConv
from jaxaudio.weights.loading import Tensor, Weights, namespace


def _from_alpha(alpha: Tensor) -> Tensor:
    return namespace(alpha).stack([alpha, 1 / (alpha + 1e-9)])


def _from_logarithms(alpha: Tensor, beta: Tensor) -> Tensor:
    xp = namespace(alpha, beta)
    return xp.stack([xp.exp(alpha), 1 / (xp.exp(beta) + 1e-9)])


class Snake(nnx.Module):
    """x + sin²(α · x) / (β + 1e-9), for each channel. Either β is α, or both are published as logarithms."""

    def __init__(self, weights: Weights, channels: int, logarithms: bool = False) -> None:
        if logarithms:
            alpha, beta = weights.param("alpha", channels), weights.param("beta", channels)
            self.factors = Derived(_from_logarithms, alpha=alpha, beta=beta)
        else:
            self.factors = Derived(_from_alpha, alpha=weights.param("alpha", channels, mean=1.0))

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., channels], returned as float32."""
        x, (frequency, height) = x.astype(jnp.float32), self.factors[...]
        return x + height * _squared_sine(x * frequency)


def conv_then_snake(
    conv: Conv | StoredConv, x: jax.Array, snake: Snake, lengths: jax.Array, residual: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """For a causal `conv` that keeps the shape: `residual` + conv(x), and its snake.

    Hopper's kernel leaves out the steps past `lengths` [batch], and with no `residual` it gives only the snake.
    """
    padding = conv.history, 0
    if isinstance(conv, StoredConv) and conv.has_kernel:
        y, activated = conv.on_kernel(x, padding, lengths, snake.factors[...], residual)
        return y, activated
    y = conv(x, padding) if residual is None else residual + conv(x, padding)
    return y, snake(y)


# The Taylor series of sin(πr)/r in r², which is exact to float32 for |r| ≤ 1/2.
_SINE_SERIES = (3.141592654, -5.167712780, 2.550164040, -0.599264529, 0.082145887, -0.007370431, 0.000466303)


def _squared_sine(angle: jax.Array) -> jax.Array:
    """A polynomial over one period: XLA's own sine is a scalar call on the CPU, and has a slow branch on GPUs."""
    turns = angle * (1 / jnp.pi)
    rest = turns - jnp.round(turns)
    square = rest * rest
    series = jnp.full_like(square, _SINE_SERIES[-1])
    for term in _SINE_SERIES[-2::-1]:
        series = series * square + term
    return square * series * series
