"""One-dimensional convolutions over [batch, time, channels], as published, whole or streamed."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.nn.freeze import Derived, Storage
from jaxaudio.nn.storage import einsum
from jaxaudio.nn.stored_conv import ConvBase, ConvLayout, StoredConv, StoredUpsample
from jaxaudio.nn.target import target
from jaxaudio.weights.loading import Tensor, Weights, namespace


def _weight_normalised(length: Tensor, direction: Tensor) -> Tensor:
    return direction * (length / namespace(direction).sqrt((direction * direction).sum((1, 2), keepdims=True)))


def _kernel(weights: Weights, shape: tuple[int, ...], weight_norm: float | None, std: float | None = None) -> Any:
    """With `weight_norm`, it is published as a length and a direction. The number is a synthetic model's length."""
    if weight_norm is None:
        return weights.param("weight", *shape, std=std)
    length = weights.param("weight_g", shape[0], 1, 1, mean=weight_norm, std=0.02)
    return Derived(_weight_normalised, length=length, direction=weights.param("weight_v", *shape))


class Conv(ConvBase):
    def __init__(
        self,
        weights: Weights,
        inputs: int,
        outputs: int,
        taps: int,
        bias: bool = True,
        weight_norm: float | None = None,
        **layout: Any,
    ) -> None:
        """`layout` has the fields of `ConvLayout`."""
        super().__init__(outputs, taps, ConvLayout(**layout))
        self.weight = _kernel(weights, (outputs, inputs // self.groups, taps), weight_norm)
        self.bias = weights.param("bias", outputs) if bias else None

    def __call__(self, x: jax.Array, padding: tuple[int, int] = (0, 0)) -> jax.Array:
        """Cross-correlate, with `padding` zeros on the left and right."""
        kernel = self.weight[...]
        y = self._convolved(x.astype(kernel.dtype), kernel, "OIW", padding).astype(jnp.float32)
        return y if self.bias is None else y + self.bias[...]

    def frozen(self, storage: Storage) -> StoredConv:
        layout = ConvLayout(self.stride, self.dilation, self.groups, self.is_long)
        return StoredConv(storage.read(self.weight), storage.read(self.bias), storage.kind, layout)


class Upsample(nnx.Module):
    """A transposed convolution with 2 * stride taps."""

    history = 1

    def __init__(
        self, weights: Weights, inputs: int, outputs: int, stride: int, weight_norm: float | None = None
    ) -> None:
        self.weight = _kernel(weights, (inputs, outputs, 2 * stride), weight_norm, std=(2 * inputs) ** -0.5)
        self.bias = weights.param("bias", outputs)

    def __call__(self, x: jax.Array, padding: tuple[int, int] = (0, 0)) -> jax.Array:
        """Each input after the first gives `stride` outputs. Padding of (1, 1) gives the full transposed result."""
        kernel = self.weight[...]
        spread = einsum("bti,ios->btso", jnp.pad(x.astype(kernel.dtype), ((0, 0), padding, (0, 0))), kernel)
        early, late = jnp.split(spread, 2, axis=2)
        return (early[:, 1:] + late[:, :-1]).reshape(x.shape[0], -1, spread.shape[-1]) + self.bias[...]

    def frozen(self, storage: Storage) -> StoredUpsample:
        return StoredUpsample(storage.read(self.weight), storage.read(self.bias), storage.kind)


def joined_in_time(earlier: jax.Array, later: jax.Array) -> jax.Array:
    """Along the second of three axes. XLA's GPU kernel for concatenation moves one value at a time; a sum does not."""
    if target().platform != "gpu":
        return jnp.concatenate([earlier, later], axis=1)
    before, after = earlier.shape[1], later.shape[1]
    return jnp.pad(earlier, ((0, 0), (0, after), (0, 0))) + jnp.pad(later, ((0, 0), (before, 0), (0, 0)))


def carried(kept: jax.Array, x: jax.Array, follows: jax.Array | None) -> jax.Array:
    """What comes before each row of `x`: what was `kept`, or if it `follows` the row above, the end of that row."""
    if follows is None:
        return kept
    entries = len(x) // len(follows)  # of a row: a cache may have one for each head
    above = jnp.roll(x[:, -kept.shape[1] :], entries, axis=0)
    return jnp.where(jnp.repeat(follows, entries)[:, None, None], above, kept)


class Stream:
    """The last inputs of each causal layer, carried from one call to the next in the order the layers run."""

    def __init__(
        self,
        tails: Sequence[jax.Array] | None = None,
        started: jax.Array | None = None,
        follows: jax.Array | None = None,
    ) -> None:
        """With no `tails` the stream begins here. Otherwise `started` [batch] says which rows have had input.

        A row that `follows` continues the row above it, so a long signal can take several rows of one call.
        """
        self._earlier = None if tails is None else iter(tails)
        self._started, self._follows = started, follows
        self.tails: list[jax.Array] = []

    def _before(self, x: jax.Array, count: int, replicate: bool = False) -> jax.Array:
        opening = jnp.broadcast_to(x[:, :1] if replicate else jnp.zeros((), x.dtype), (x.shape[0], count, x.shape[2]))
        tail = opening if self._earlier is None else carried(next(self._earlier), x, self._follows)
        return tail if self._started is None else jnp.where(self._started[:, None, None], tail, opening)

    def extend(self, x: jax.Array, count: int, replicate: bool = False) -> jax.Array:
        """`x` after the `count` inputs before it. A stream begins with zeros, or with copies of its first input."""
        if count == 0:
            return x
        joined = joined_in_time(self._before(x, count, replicate), x)
        self.tails.append(joined[:, -count:])
        return joined

    def overlap(self, x: jax.Array, count: int) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
        """For layers that pad their own inputs with zeros, and together read `count` steps back: their input, and the
        function that crops their outputs. That spares a copy of each layer's input. `x` has at least `count` steps.

        A row that begins here has its extra steps at the end, where they are not mistaken for input.
        """
        started = (jnp.zeros(x.shape[0], bool) if self._started is None else self._started)[:, None, None]

        def cropped(y: jax.Array) -> jax.Array:
            extra = y.shape[1] // (x.shape[1] + count) * count
            return jnp.where(started, y[:, extra:], y[:, :-extra])

        joined = joined_in_time(self._before(x, count), x)
        self.tails.append(x[:, -count:])
        return jnp.where(started, joined, jnp.pad(x, ((0, 0), (0, count), (0, 0)))), cropped

    def run(self, layer: Conv | Upsample, x: jax.Array, replicate: bool = False) -> jax.Array:
        return layer(self.extend(x, layer.history, replicate))
