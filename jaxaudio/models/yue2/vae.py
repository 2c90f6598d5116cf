"""The Oobleck VAE, over [1, time, channels].

Its inputs are padded to a rung. Biases would make that padding audible, so each convolution's input is zeroed past its
true `length`, which is then what the unpadded convolution sees.
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.models.yue2.config import VaeConfig
from jaxaudio.nn.conv import Upsample
from jaxaudio.nn.target import probe
from jaxaudio.nn.vocoder import Snake, normalised_conv, normalised_kernel
from jaxaudio.weights.loading import Weights, namespace

_DILATIONS = (1, 3, 9)
_QUIET = 0.25  # a synthetic model's gain, where more would grow from layer to layer or clip


def _snake(weights: Weights, channels: int) -> Snake:
    logarithms = weights.take("alpha", channels), weights.take("beta", channels)
    return Snake(*map(namespace(*logarithms).exp, logarithms))


def _masked(x: jax.Array, length: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(x.shape[1])[:, None] < length, x, 0)


def upsampled_length(length: int | jax.Array, stride: int) -> int | jax.Array:
    return length * stride - stride % 2


def downsampled_length(length: int | jax.Array, stride: int) -> int | jax.Array:
    return (length + stride % 2) // stride


class _Unit(nnx.Module):
    def __init__(self, layers: Weights, channels: int, dilation: int, storage: str) -> None:
        self.first, self.second = _snake(layers[0], channels), _snake(layers[2], channels)
        self.wide = normalised_conv(layers[1], channels, channels, 7, storage, dilation=dilation)
        self.mix = normalised_conv(layers[3], channels, channels, 1, storage, gain=_QUIET)

    def __call__(self, x: jax.Array, length: jax.Array) -> jax.Array:
        reach = 3 * self.wide.dilation
        return x.astype(jnp.float32) + self.mix(self.second(self.wide(_masked(self.first(x), length), (reach, reach))))


def _units(layers: Weights, first: int, channels: int, storage: str) -> nnx.List:
    return nnx.List([_Unit(layers[i]["layers"], channels, d, storage) for i, d in enumerate(_DILATIONS, first)])


class _UpBlock(nnx.Module):
    def __init__(self, layers: Weights, inputs: int, outputs: int, stride: int, storage: str) -> None:
        self.stride = stride
        self.snake = _snake(layers[0], inputs)
        kernel = normalised_kernel(layers[1], inputs, outputs, 2 * stride)
        self.up = Upsample(kernel, layers[1].take("bias", outputs), storage)
        self.units = _units(layers, 2, outputs, storage)

    def __call__(self, x: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
        cut, size = math.ceil(self.stride / 2), x.shape[1] * self.stride
        x = self.up(_masked(self.snake(x), length), (1, 1))[:, cut : cut + size]
        length = jnp.asarray(upsampled_length(length, self.stride))
        for unit in self.units:
            x = unit(x, length)
        return x, length


class _DownBlock(nnx.Module):
    def __init__(self, layers: Weights, inputs: int, outputs: int, stride: int, storage: str) -> None:
        self.units = _units(layers, 0, inputs, storage)
        self.snake = _snake(layers[3], inputs)
        self.down = normalised_conv(layers[4], inputs, outputs, 2 * stride, storage, stride=stride)

    def __call__(self, x: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
        for unit in self.units:
            x = unit(x, length)
        pad = math.ceil(self.down.stride / 2)
        x = self.down(_masked(self.snake(x), length), (pad, pad))
        return x, jnp.asarray(downsampled_length(length, self.down.stride))


class VaeHalf(nnx.Module):
    """The "decoder" or the "encoder": a convolution, resampling blocks, a snake and a convolution."""

    def __init__(self, weights: Weights, config: VaeConfig, storage: str, name: str) -> None:
        self.name = name
        layers, decodes = weights[name]["layers"], name == "decoder"
        order = slice(None, None, -1 if decodes else 1)
        widths, strides = config.widths[order], config.strides[order]
        block = _UpBlock if decodes else _DownBlock
        self.first = normalised_conv(
            layers[0], config.latent_dim if decodes else config.audio_channels, widths[0], 7, storage
        )
        self.blocks = nnx.List(
            [block(layers[i + 1]["layers"], widths[i], widths[i + 1], s, storage) for i, s in enumerate(strides)]
        )
        self.snake = _snake(layers[len(strides) + 1], widths[-1])
        outputs, taps = (config.audio_channels, 7) if decodes else (2 * config.latent_dim, 3)
        self.last = normalised_conv(layers[len(strides) + 2], widths[-1], outputs, taps, storage, not decodes, _QUIET)

    def __call__(self, x: jax.Array, length: jax.Array) -> jax.Array:
        """[time, channels], of which `length` are real, to float32 [time, channels] at the other rate."""
        with jax.named_scope(f"vae.{self.name}"):
            x = self.first(_masked(x[None], length), (3, 3))
            for index, block in enumerate(self.blocks):
                with jax.named_scope(f"block{index}"):
                    x, length = block(x, length)
                    x = probe(f"vae.{self.name}.{index}", x)
            reach = self.last.taps // 2
            return self.last(_masked(self.snake(x), length), (reach, reach))[0].astype(jnp.float32)
