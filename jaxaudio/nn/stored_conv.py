"""Convolutions over stored weights, in the form that is fastest for the device and the shape."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.nn.storage import Matrix, compute_type, einsum, precision, stored
from jaxaudio.nn.stored_linear import cpu_product
from jaxaudio.nn.target import target
from jaxaudio.weights.loading import Tensor, namespace

_MOST_UNROLLED = 3 << 24  # values


def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return cpu_product(x, weight) if target().platform == "cpu" else einsum("ri,oi->ro", x, weight, x.dtype)


class ConvLayout(NamedTuple):
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    is_long: bool = False  # its signals have thousands of steps


class ConvBase(nnx.Module):
    def __init__(self, outputs: int, taps: int, layout: ConvLayout) -> None:
        self.outputs, self.taps = outputs, taps
        self.stride, self.dilation, self.groups, self.is_long = layout

    @property
    def history(self) -> int:
        """How many earlier inputs make the convolution causal."""
        return (self.taps - 1) * self.dilation + 1 - self.stride

    def _convolved(self, x: jax.Array, kernel: jax.Array, axes: str, padding: tuple[int, int]) -> jax.Array:
        """`axes` is the kernel's order of outputs, inputs and taps, as in "OIW"."""
        target().has_convolution = True
        return jax.lax.conv_general_dilated(
            x,
            kernel,
            (self.stride,),
            (padding,),
            rhs_dilation=(self.dilation,),
            dimension_numbers=("NWC", axes, "NWC"),
            feature_group_count=self.groups,
            precision=precision(x.dtype),
        )


class StoredConv(ConvBase):
    def __init__(self, weight: Tensor, bias: Tensor | None, storage: str, layout: ConvLayout) -> None:
        """`weight` is [out, in / groups, taps]."""
        outputs, inputs, taps = weight.shape
        super().__init__(outputs, taps, layout)
        self.weight = Matrix(weight.transpose(0, 2, 1).reshape(outputs, taps * inputs), storage)
        self.bias = None if bias is None else stored(bias)

    def __call__(self, x: jax.Array, padding: tuple[int, int] = (0, 0)) -> jax.Array:
        """Cross-correlate, with `padding` zeros on the left and right. The result has the compute type."""
        weight = self.weight.dense()
        x = x.astype(weight.dtype)
        if self.has_kernel:
            return self.on_kernel(x, padding)[0]
        if self.is_long and target().platform == "cpu":
            # Given its kernel taps first, the CPU's own convolution is then up to twice as fast as a product over
            # unrolled taps, and compiles in a quarter of the time.
            y = self._convolved(x, weight.reshape(self.outputs, self.taps, -1).transpose(1, 2, 0), "WIO", padding)
        elif self._prefers_product(x) or (self._avoids_cudnn and self.groups == 1):
            y = self._as_product(x, weight, padding)
        else:
            y = self._as_convolution(x, weight, padding)
        return y if self.bias is None else y + self.bias.astype(y.dtype)

    @property
    def _avoids_cudnn(self) -> bool:
        return self.is_long and target().matrix_kernels and compute_type(self.weight.storage) != jnp.float32

    @property
    def has_kernel(self) -> bool:
        """Whether Hopper's serves the program being traced."""
        has_tiles = math.gcd(self.weight.width // self.taps, self.outputs // self.groups) % 64 == 0
        return self._avoids_cudnn and self.stride == 1 and has_tiles and self.history <= 64

    def on_kernel(self, x: jax.Array, padding: tuple[int, int], *fused: jax.Array | None) -> list[jax.Array]:
        """See `convolved`."""
        from jaxaudio.nn.hopper.conv import convolved

        weight = self.weight.dense()
        bias = jnp.zeros(self.outputs, jnp.float32) if self.bias is None else self.bias
        return convolved(x.astype(weight.dtype), weight, bias, self.dilation, padding, self.groups, *fused)

    def _prefers_product(self, x: jax.Array) -> bool:
        if self.groups > 1:
            return False
        # cuDNN's fast kernels need channels in eights. In float32, its search tries workspaces of tens of gigabytes.
        is_odd = (self.stride > 1 and x.shape[2] % 8 > 0) or self.outputs == 1
        # Its search also takes seconds for each shape, and a vocoder has dozens: too long for a single row to wait.
        is_small = (x.dtype == jnp.float32 or (self.is_long and len(x) == 1)) and x.size * self.taps <= _MOST_UNROLLED
        return target().platform == "cpu" or self.taps == 1 or is_odd or is_small

    def _as_convolution(self, x: jax.Array, weight: jax.Array, padding: tuple[int, int]) -> jax.Array:
        """Given uneven padding, XLA's GPU backend fills a dilated kernel out with zeros. So pad evenly, and crop."""
        both = (max(padding), max(padding)) if self.stride == 1 else padding
        y = self._convolved(x, weight.reshape(self.outputs, self.taps, -1), "OWI", both)
        if both == padding:
            return y
        y = jax.lax.optimization_barrier(y)  # or the crop may be folded back into the padding
        return y[:, both[0] - padding[0] : y.shape[1] - both[1] + padding[1]]

    def _as_product(self, x: jax.Array, weight: jax.Array, padding: tuple[int, int]) -> jax.Array:
        """XLA's CPU products are faster than its convolutions. Padding and taps are laid out on the narrower side."""
        batch, time, inputs = len(x), x.shape[1] + sum(padding), x.shape[2]
        unrolls_inputs = self.outputs >= inputs or self.stride > 1 or self.taps == 1
        x = jnp.pad(x, ((0, 0), padding, (0, 0))) if unrolls_inputs else x
        span = time - (self.taps - 1) * self.dilation
        windows = [slice(tap * self.dilation, tap * self.dilation + span, self.stride) for tap in range(self.taps)]
        if self.stride > 1 and self.dilation == 1 and self.taps % self.stride == 0:
            # Each stride of inputs is one wide input, so only taps / stride pieces are laid side by side.
            wide, count = x[:, : time // self.stride * self.stride], self.taps // self.stride
            x, steps = wide.reshape(batch, -1, self.stride * inputs), time // self.stride - count + 1
            windows = [slice(piece, piece + steps) for piece in range(count)]
        if unrolls_inputs:
            columns = jnp.concatenate([x[:, window] for window in windows], axis=-1)
            return _product(columns.reshape(-1, self.taps * inputs), weight).reshape(batch, -1, self.outputs)
        by_tap = weight.reshape(self.outputs, self.taps, inputs).swapaxes(0, 1).reshape(-1, inputs)
        terms = _product(x.reshape(-1, inputs), by_tap).reshape(batch, -1, self.taps, self.outputs)
        terms = jnp.pad(terms, ((0, 0), padding, (0, 0), (0, 0)))
        return sum((terms[:, window, tap] for tap, window in enumerate(windows)), jnp.zeros((), x.dtype))


class StoredUpsample(nnx.Module):
    """A transposed convolution with 2 * stride taps, computed as a two-tap convolution with stride * out channels."""

    history = 1

    def __init__(self, weight: Tensor, bias: Tensor | None, storage: str) -> None:
        """`weight` is [in, out, 2 * stride]."""
        inputs, self.outputs, taps = weight.shape
        # The earlier input meets the later half.
        halves = weight.reshape(inputs, self.outputs, 2, taps // 2)[:, :, ::-1]
        tiled = None if bias is None else namespace(bias).tile(bias, taps // 2)
        self.conv = StoredConv(halves.transpose(3, 1, 0, 2).reshape(-1, inputs, 2), tiled, storage, ConvLayout())

    def __call__(self, x: jax.Array, padding: tuple[int, int] = (0, 0)) -> jax.Array:
        return self.conv(x, padding).reshape(len(x), -1, self.outputs)
