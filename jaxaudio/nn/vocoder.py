"""What the convolutional vocoders share: weight-normalised kernels and the snake activation."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.nn.conv import Conv
from jaxaudio.nn.storage import stored
from jaxaudio.nn.target import target
from jaxaudio.weights.loading import Tensor, Weights, namespace


def normalised_kernel(weights: Weights, *shape: int, gain: float = 1.0) -> Tensor:
    """`weight_g` · `weight_v` / ‖`weight_v`‖, with one norm per entry of the first axis.

    `gain` is the `weight_g` of a synthetic model.
    """
    length, direction = weights.take("weight_g", shape[0], 1, 1, mean=gain, std=0.02), weights.take("weight_v", *shape)
    return direction * (length / namespace(direction).sqrt((direction * direction).sum((1, 2), keepdims=True)))


def normalised_conv(
    weights: Weights,
    inputs: int,
    outputs: int,
    taps: int,
    storage: str,
    bias: bool = True,
    gain: float = 1.0,
    **layout: int,
) -> Conv:
    """`layout` is the stride and dilation."""
    kernel = normalised_kernel(weights, outputs, inputs, taps, gain=gain)
    return Conv(kernel, weights.take("bias", outputs) if bias else None, storage, **layout)


def long_conv(conv: Conv, x: jax.Array, padding: tuple[int, int]) -> jax.Array:
    """`conv(x, padding)` for signals of thousands of steps.

    There the CPU's own convolution, given its kernel taps first, is up to twice as fast as a product over unrolled
    taps, and compiles in a quarter of the time.
    """
    if target().platform != "cpu":
        return conv(x, padding)
    kernel = conv.weight.dense().reshape(conv.outputs, conv.taps, -1).transpose(1, 2, 0)
    y = jax.lax.conv_general_dilated(
        x, kernel, (conv.stride,), (padding,), None, (conv.dilation,), ("NWC", "WIO", "NWC"), conv.groups
    )
    return y if conv.bias is None else y + conv.bias


class Snake(nnx.Module):
    """x + sin²(frequency · x) / (divisor + 1e-9), each parameter one value per channel."""

    def __init__(self, frequency: Tensor, divisor: Tensor) -> None:
        self.frequency = stored(frequency)
        self.height = stored(1 / (divisor + 1e-9))

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., channels], returned as float32."""
        x = x.astype(jnp.float32)
        return x + self.height * _squared_sine(x * self.frequency)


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
