"""The Oobleck VAE, over [batch, time, channels].

Its inputs are padded to a rung. Biases would make that padding audible, so each convolution's input is zeroed past its
true `length`, which is then what the unpadded convolution sees.
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.models.yue2 import arguments
from jaxaudio.models.yue2.config import VaeConfig
from jaxaudio.nn.attention import within
from jaxaudio.nn.conv import Conv, Upsample
from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.network_call import network_call
from jaxaudio.nn.snake import Snake
from jaxaudio.nn.stored_conv import StoredConv
from jaxaudio.nn.target import probe, target
from jaxaudio.weights.loading import Weights

_DILATIONS = (1, 3, 9)
_QUIET = 0.25  # a synthetic model's gain, where more would grow from layer to layer or clip


def _masked(x: jax.Array, length: jax.Array) -> jax.Array:
    return jnp.where(within(length, x.shape[1])[..., None], x, 0)


def upsampled_length(length: int | jax.Array, stride: int) -> int | jax.Array:
    return length * stride - stride % 2


def downsampled_length(length: int | jax.Array, stride: int) -> int | jax.Array:
    return (length + stride % 2) // stride


class _Unit(nnx.Module):
    def __init__(self, layers: Weights, channels: int, dilation: int) -> None:
        self.first, self.second = (
            Snake(layers[0], channels, logarithms=True),
            Snake(layers[2], channels, logarithms=True),
        )
        self.wide = Conv(layers[1], channels, channels, 7, weight_norm=1.0, dilation=dilation, is_long=True)
        self.mix = Conv(layers[3], channels, channels, 1, weight_norm=_QUIET)

    def __call__(self, x: jax.Array, length: jax.Array) -> jax.Array:
        reach = 3 * self.wide.dilation
        return x.astype(jnp.float32) + self.mix(self.second(self.wide(_masked(self.first(x), length), (reach, reach))))


def _units(layers: Weights, first: int, channels: int) -> nnx.List:
    return nnx.List([_Unit(layers[i]["layers"], channels, d) for i, d in enumerate(_DILATIONS, first)])


class _UpBlock(nnx.Module):
    def __init__(self, layers: Weights, inputs: int, outputs: int, stride: int) -> None:
        self.stride = stride
        self.snake = Snake(layers[0], inputs, logarithms=True)
        self.up = Upsample(layers[1], inputs, outputs, stride, weight_norm=1.0)
        self.units = _units(layers, 2, outputs)

    def __call__(self, x: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
        cut, size = math.ceil(self.stride / 2), x.shape[1] * self.stride
        x = self.up(_masked(self.snake(x), length), (1, 1))[:, cut : cut + size]
        length = jnp.asarray(upsampled_length(length, self.stride))
        for unit in self.units:
            x = unit(x, length)
        return x, length

    def frozen(self, storage: Storage) -> "_UpBlock":
        block = storage.copy(self)
        for leaf in jax.tree.leaves(block.up, is_leaf=lambda node: isinstance(node, StoredConv)):
            if isinstance(leaf, StoredConv):
                leaf.is_long = target().platform == "gpu"  # which spares Hopper cuDNN's search
        return block


class _DownBlock(nnx.Module):
    def __init__(self, layers: Weights, inputs: int, outputs: int, stride: int) -> None:
        self.units = _units(layers, 0, inputs)
        self.snake = Snake(layers[3], inputs, logarithms=True)
        self.down = Conv(layers[4], inputs, outputs, 2 * stride, weight_norm=1.0, stride=stride)

    def __call__(self, x: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
        for unit in self.units:
            x = unit(x, length)
        pad = math.ceil(self.down.stride / 2)
        x = self.down(_masked(self.snake(x), length), (pad, pad))
        return x, jnp.asarray(downsampled_length(length, self.down.stride))


class VaeHalf(nnx.Module):
    """The "decoder" or the "encoder": a convolution, resampling blocks, a snake and a convolution."""

    def __init__(self, weights: Weights, config: VaeConfig, name: str) -> None:
        self.name = name
        layers, decodes = weights[name]["layers"], name == "decoder"
        order = slice(None, None, -1 if decodes else 1)
        widths, strides = config.widths[order], config.strides[order]
        block = _UpBlock if decodes else _DownBlock
        self.channels = config.latent_dim if decodes else config.audio_channels
        self.first = Conv(layers[0], self.channels, widths[0], 7, weight_norm=1.0, is_long=True)
        self.blocks = nnx.List(
            [block(layers[i + 1]["layers"], widths[i], widths[i + 1], s) for i, s in enumerate(strides)]
        )
        self.snake = Snake(layers[len(strides) + 1], widths[-1], logarithms=True)
        outputs, taps = (config.audio_channels, 7) if decodes else (2 * config.latent_dim, 3)
        self.last = Conv(layers[len(strides) + 2], widths[-1], outputs, taps, not decodes, _QUIET, is_long=True)

    def layer_names(self) -> list[str]:
        return [f"vae.{self.name}.{index}" for index in range(len(self.blocks))]

    @network_call(arguments.vae)
    def __call__(self, x: jax.Array, lengths: jax.Array) -> jax.Array:
        """[batch, time, channels], of which `lengths` [batch] steps are real, to float32 at the other rate."""
        with jax.named_scope(f"vae.{self.name}"):
            x = self.first(_masked(x, lengths), (3, 3))
            for index, block in enumerate(self.blocks):
                with jax.named_scope(f"block{index}"):
                    x, lengths = block(x, lengths)
                    x = probe(f"vae.{self.name}.{index}", x)
            reach = self.last.taps // 2
            return self.last(_masked(self.snake(x), lengths), (reach, reach)).astype(jnp.float32)
