"""One-dimensional convolutions over [batch, time, channels], whole or streamed."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.nn.linear import cpu_product
from jaxaudio.nn.storage import Matrix, einsum, precision, stored
from jaxaudio.nn.target import target
from jaxaudio.weights.loading import Tensor, Weights, namespace

_MOST_UNROLLED = 1 << 25  # values


def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return cpu_product(x, weight) if target().platform == "cpu" else einsum("ri,oi->ro", x, weight, x.dtype)


class Conv(nnx.Module):
    def __init__(
        self, weight: Tensor, bias: Tensor | None, storage: str, stride: int = 1, dilation: int = 1, groups: int = 1
    ) -> None:
        """`weight` is [out, in / groups, taps]."""
        self.outputs, inputs, self.taps = weight.shape
        self.stride, self.dilation, self.groups = stride, dilation, groups
        self.weight = Matrix(weight.transpose(0, 2, 1).reshape(self.outputs, self.taps * inputs), storage)
        self.bias = None if bias is None else stored(bias)

    @classmethod
    def load(
        cls, weights: Weights, inputs: int, outputs: int, taps: int, storage: str, bias: bool = True, **layout: int
    ) -> "Conv":
        weight = weights.take("weight", outputs, inputs // layout.get("groups", 1), taps)
        return cls(weight, weights.take("bias", outputs) if bias else None, storage, **layout)

    @property
    def history(self) -> int:
        """How many earlier inputs make the convolution causal."""
        return (self.taps - 1) * self.dilation + 1 - self.stride

    def __call__(self, x: jax.Array, padding: tuple[int, int] = (0, 0)) -> jax.Array:
        """Cross-correlate, with `padding` zeros on the left and right. The result has the compute type."""
        weight = self.weight.dense()
        x = x.astype(weight.dtype)
        if self._prefers_product(x):
            y = self._as_product(jnp.pad(x, ((0, 0), padding, (0, 0))), weight)
        else:
            y = self._as_convolution(x, weight, padding)
        return y if self.bias is None else y + self.bias.astype(y.dtype)

    def _prefers_product(self, x: jax.Array) -> bool:
        if self.groups > 1:
            return False
        # cuDNN's fast kernels need channels in eights. In float32, its search tries workspaces of tens of gigabytes.
        is_odd = (self.stride > 1 and x.shape[2] % 8 > 0) or self.outputs == 1
        is_small_float32 = x.dtype == jnp.float32 and x.size * self.taps <= _MOST_UNROLLED
        return target().platform == "cpu" or self.taps == 1 or is_odd or is_small_float32

    def _as_convolution(self, x: jax.Array, weight: jax.Array, padding: tuple[int, int]) -> jax.Array:
        """Given uneven padding, XLA's GPU backend fills a dilated kernel out with zeros. So pad evenly, and crop."""
        both = (max(padding), max(padding)) if self.stride == 1 else padding
        y = jax.lax.conv_general_dilated(
            x,
            weight.reshape(self.outputs, self.taps, -1),
            (self.stride,),
            (both,),
            rhs_dilation=(self.dilation,),
            dimension_numbers=("NWC", "OWI", "NWC"),
            feature_group_count=self.groups,
            precision=precision(x.dtype),
        )
        if both == padding:
            return y
        y = jax.lax.optimization_barrier(y)  # or the crop may be folded back into the padding
        return y[:, both[0] - padding[0] : y.shape[1] - both[1] + padding[1]]

    def _as_product(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        """XLA's CPU products are faster than its convolutions. The taps are unrolled on the narrower side."""
        batch, time, inputs = x.shape
        span = time - (self.taps - 1) * self.dilation
        windows = [slice(tap * self.dilation, tap * self.dilation + span, self.stride) for tap in range(self.taps)]
        if self.stride > 1 and self.dilation == 1 and self.taps % self.stride == 0:
            # Each stride of inputs is one wide input, so only taps / stride pieces are laid side by side.
            wide, count = x[:, : time // self.stride * self.stride], self.taps // self.stride
            x, steps = wide.reshape(batch, -1, self.stride * inputs), time // self.stride - count + 1
            windows = [slice(piece, piece + steps) for piece in range(count)]
        if self.outputs >= inputs or self.stride > 1 or self.taps == 1:
            columns = jnp.concatenate([x[:, window] for window in windows], axis=-1)
            return _product(columns.reshape(-1, self.taps * inputs), weight).reshape(batch, -1, self.outputs)
        by_tap = weight.reshape(self.outputs, self.taps, inputs).swapaxes(0, 1).reshape(-1, inputs)
        terms = _product(x.reshape(-1, inputs), by_tap).reshape(batch, time, self.taps, self.outputs)
        return sum((terms[:, window, tap] for tap, window in enumerate(windows)), jnp.zeros((), x.dtype))


class Upsample(nnx.Module):
    """A transposed convolution with 2 * stride taps, computed as a two-tap convolution with stride * out channels."""

    history = 1

    def __init__(self, weight: Tensor, bias: Tensor | None, storage: str) -> None:
        """`weight` is [in, out, 2 * stride]."""
        inputs, self.outputs, taps = weight.shape
        halves = weight.reshape(inputs, self.outputs, 2, taps // 2)[
            :, :, ::-1
        ]  # the earlier input meets the later half
        tiled = None if bias is None else namespace(bias).tile(bias, taps // 2)
        self.conv = Conv(halves.transpose(3, 1, 0, 2).reshape(-1, inputs, 2), tiled, storage)

    def __call__(self, x: jax.Array, padding: tuple[int, int] = (0, 0)) -> jax.Array:
        """Each input after the first gives `stride` outputs. Padding of (1, 1) gives the full transposed result."""
        return self.conv(x, padding).reshape(len(x), -1, self.outputs)


def joined_in_time(earlier: jax.Array, later: jax.Array) -> jax.Array:
    """Along the second of three axes. XLA's GPU kernel for concatenation moves one value at a time; a sum does not."""
    if target().platform != "gpu":
        return jnp.concatenate([earlier, later], axis=1)
    before, after = earlier.shape[1], later.shape[1]
    return jnp.pad(earlier, ((0, 0), (0, after), (0, 0))) + jnp.pad(later, ((0, 0), (before, 0), (0, 0)))


class Stream:
    """The last inputs of each causal layer, carried from one call to the next in the order the layers run."""

    def __init__(self, tails: Sequence[jax.Array] | None = None, started: jax.Array | None = None) -> None:
        """With no `tails` the stream begins here. Otherwise `started` [batch] says which rows have had input."""
        self._earlier = None if tails is None else iter(tails)
        self._started = started
        self.tails: list[jax.Array] = []

    def extend(self, x: jax.Array, count: int, replicate: bool = False) -> jax.Array:
        """`x` after the `count` inputs before it. A stream begins with zeros, or with copies of its first input."""
        if count == 0:
            return x
        opening = jnp.broadcast_to(x[:, :1] if replicate else jnp.zeros((), x.dtype), (len(x), count, x.shape[2]))
        tail = opening if self._earlier is None else next(self._earlier)
        if self._started is not None:
            tail = jnp.where(self._started[:, None, None], tail, opening)
        joined = joined_in_time(tail, x)
        self.tails.append(joined[:, -count:])
        return joined

    def run(self, layer: Conv | Upsample, x: jax.Array, replicate: bool = False) -> jax.Array:
        return layer(self.extend(x, layer.history, replicate))
