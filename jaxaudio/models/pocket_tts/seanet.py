"""SEANet: Mimi's causal convolutions between samples and the steps of its transformer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.models.pocket_tts.config import SEANetConfig
from jaxaudio.nn.conv import Conv, Stream, Upsample
from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.storage import compute_type
from jaxaudio.nn.stored_conv import ConvBase, StoredConv
from jaxaudio.nn.target import probe, target
from jaxaudio.weights.loading import Weights

_SHORT_LAYERS = 2  # of a decoder: up to its first upsampling
_OVERLAP = 16  # steps after those; the kernel takes steps in sixteens
_KERNEL_SHAPES = (64, 32, 3, 1), (128, 64, 3, 1)  # channels, hidden channels, taps and dilation
_KERNEL_STEPS = 1024  # at least


class _Residual(nnx.Module):
    def __init__(self, weights: Weights, channels: int, dilation: int, config: SEANetConfig) -> None:
        narrow, taps = channels // config.compress, config.residual_kernel_size
        self.first = Conv(weights["block.1.conv"], channels, narrow, taps, dilation=dilation)
        self.second = Conv(weights["block.3.conv"], narrow, channels, 1)

    def has_kernel(self, x: jax.Array) -> bool:
        """Hopper's gives only the activation of the result, which is not what a capture asks for."""
        if not target().matrix_kernels or target().probe_sink or x.dtype == jnp.float32 or x.shape[1] < _KERNEL_STEPS:
            return False
        layers: Any = self.first, self.second
        is_alike = all(isinstance(each, StoredConv) and compute_type(each.weight.storage) == x.dtype for each in layers)
        return is_alike and (x.shape[2], self.first.outputs, self.first.taps, self.first.dilation) in _KERNEL_SHAPES

    def activated(self, x: jax.Array) -> jax.Array:
        from jaxaudio.nn.hopper.residual import activated_residual

        layers: Any = self.first, self.second
        return activated_residual(x, *(array for each in layers for array in (each.weight.dense(), each.bias)))


@jax.custom_jvp
def _elu(x: jax.Array) -> jax.Array:
    # The CPU's expm1 costs several times its exp, and the difference is far below the signal's rounding.
    wide = x.astype(jnp.float32)
    return jnp.where(wide > 0, wide, jnp.exp(wide) - 1).astype(x.dtype)


# Past 88 the unused branch overflows, and its own derivative would make every gradient NaN.
_elu.defjvps(lambda tangent, y, x: tangent * jnp.where(x > 0, 1, y + 1))


class SEANet(nnx.Module):
    """Convolutions and residual blocks, numbered as published: each activation between them takes a number too."""

    def __init__(self, name: str, weights: Weights, config: SEANetConfig, decoding: bool, steps: int = 0) -> None:
        """A decoder is given at least so many `steps` at a time."""
        self.name = name
        self.replicate = config.pad_mode == "replicate"
        channels = config.n_filters * (2 ** len(config.ratios) if decoding else 1)
        inputs, outputs = (config.dimension, 1) if decoding else (1, config.dimension)
        layers: list[Conv | Upsample | _Residual] = []
        numbers = iter(range(1 << 16))

        def after_activation() -> Weights:
            next(numbers)
            return weights[next(numbers)]

        def residuals() -> list[_Residual]:
            dilations = (config.dilation_base**depth for depth in range(config.n_residual_layers))
            return [_Residual(weights[next(numbers)], channels, dilation, config) for dilation in dilations]

        layers.append(Conv(weights[next(numbers)]["conv"], inputs, channels, config.kernel_size))
        for ratio in config.ratios if decoding else reversed(config.ratios):
            if decoding:
                layers.append(Upsample(after_activation()["convtr"], channels, channels // 2, ratio))
                channels //= 2
                layers += residuals()
            else:
                layers += residuals()
                down = after_activation()["conv"]
                layers.append(Conv(down, channels, 2 * channels, 2 * ratio, stride=ratio))
                channels *= 2
        layers.append(Conv(after_activation()["conv"], channels, outputs, config.last_kernel_size))
        self.layers = nnx.List(layers)
        is_within_a_call = decoding and _reach(layers, config) <= _OVERLAP <= steps * config.ratios[0]
        self.overlaps = is_within_a_call and not self.replicate
        # The most earlier inputs that it keeps for any one layer.
        self.history = max(_OVERLAP, *(_history(layer) for layer in layers))

    def frozen(self, storage: Storage) -> "SEANet":
        """The search for cuDNN's kernels would take most of a GPU's start, so there its convolutions count as long."""
        frozen = storage.copy(self)
        for leaf in jax.tree.leaves(frozen, is_leaf=lambda node: isinstance(node, StoredConv)):
            if isinstance(leaf, StoredConv):
                leaf.is_long = target().platform == "gpu"
        return frozen

    def layer_names(self) -> list[str]:
        return [f"{self.name}.{index}" for index in range(len(self.layers))]

    def __call__(self, x: jax.Array, stream: Stream) -> jax.Array:
        """On an accelerator, the long signals are not joined to each layer's earlier inputs, which would copy them."""
        overlaps = self.overlaps and target().platform != "cpu" and not target().is_plain

        def run(layer: Conv | Upsample, x: jax.Array) -> jax.Array:
            if cropped:
                return layer(x, (layer.history, 0))
            return stream.run(layer, x, self.replicate and isinstance(layer, ConvBase))

        cropped: Callable[[jax.Array], jax.Array] | None = None
        activated = x
        for index, layer in enumerate(self.layers):
            with jax.named_scope(f"{self.name}.{index}"):
                if not isinstance(layer, _Residual):
                    x = run(layer, activated)
                elif cropped and not isinstance(self.layers[index + 1], _Residual) and layer.has_kernel(x):
                    activated = layer.activated(x)
                    continue
                else:
                    x = x + layer.second(_elu(run(layer.first, activated)))
                if overlaps and index == _SHORT_LAYERS - 1:
                    x, cropped = stream.overlap(x, _OVERLAP)
                activated = _elu(x)
            if target().probe_sink:
                probe(f"{self.name}.{index}", cropped(x) if cropped else x)
        return cropped(x) if cropped else x


def _history(layer: Conv | Upsample | _Residual) -> int:
    return layer.first.history if isinstance(layer, _Residual) else layer.history


def _reach(layers: list[Any], config: SEANetConfig) -> int:
    """How far back a decoder's long layers read, in steps of their input."""
    steps, ratios = 0, list(config.ratios)
    for layer in reversed(layers[_SHORT_LAYERS:]):
        if isinstance(layer, Upsample):
            steps = -(-steps // ratios.pop())
        steps += _history(layer)
    return steps
