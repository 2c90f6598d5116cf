"""Every matrix product over weights, in the form that is fastest for its device, storage type and row count."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.lax import optimization_barrier as barrier

from jaxaudio.nn.storage import Matrix, compute_type, einsum, quantise, stored
from jaxaudio.nn.target import target
from jaxaudio.weights.loading import Tensor

# From this many rows on, the CPU is bound by arithmetic and not by reading the weights.
_MANY_ROWS = 256
_FINE_STEPS = 254  # to one step of int8: a remainder of up to a half then fills its range


def cpu_product(x: jax.Array, weight: jax.Array, result: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
    """[rows, in] × [out, in] to [rows, out]."""
    if len(x) >= _MANY_ROWS:
        return einsum("ri,oi->ro", x, weight, result)
    # XLA's CPU kernels repack the right operand on every call. The barrier keeps the weight on the left.
    return barrier(einsum("oi,ri->or", weight, x, result)).T


def _int8_product(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Trained activations have outliers, which leave the rest of a row few of int8's levels.

    So each row becomes two terms: itself rounded, and what that left over. As rows of one product they read the
    weights once, and are never the single row for which JAX 0.10 has no fast integer product.
    """
    coarse, scale = quantise(x)
    fine = jnp.rint((x / scale[:, None] - coarse) * _FINE_STEPS).clip(-127, 127).astype(jnp.int8)
    first, second = jnp.split(cpu_product(jnp.concatenate([coarse, fine]), weight, jnp.int32), 2)
    return (first + second * (1 / _FINE_STEPS)) * scale[:, None]


def _narrow_cpu_product(x: jax.Array, weight: Matrix) -> jax.Array:
    program = target()
    if len(x) == 1 and not program.has_narrow_matmul:
        # A dot would first widen the whole matrix; a fused multiply-reduce reads it as stored.
        program.has_narrow_matvec = True
        return barrier((barrier(x) * weight.values.astype(jnp.float32)).sum(-1))[None]
    if weight.storage == "f16":
        return cpu_product(x, weight.dense())
    program.has_narrow_matmul = True
    if weight.storage == "bf16":
        return cpu_product(x.astype(jnp.bfloat16), weight.values)
    return _int8_product(x, weight.values)


def _product(x: jax.Array, weight: Matrix) -> jax.Array:
    """[rows, in] to [rows, out], before the int8 scale."""
    if target().platform == "cpu":
        x = x.astype(jnp.float32)
        return cpu_product(x, weight.values) if weight.storage == "f32" else _narrow_cpu_product(x, weight)
    if len(x) == 1:
        return (x.astype(jnp.float32) * weight.values.astype(jnp.float32)).sum(-1)[None]
    dtype = compute_type(weight.storage)
    return einsum("ri,oi->ro", x.astype(dtype), weight.values.astype(dtype), dtype)


class StoredLinear(nnx.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, storage: str) -> None:
        """`weight` is [out, in]."""
        self.weight = Matrix(weight, storage)
        self.bias = None if bias is None else stored(bias)

    @property
    def storage(self) -> str:
        return self.weight.storage

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., in] to [..., out], in the storage's compute type."""
        y = _product(x.reshape(-1, x.shape[-1]), self.weight)
        if self.weight.scale is not None:
            y = y * self.weight.scale
        if self.bias is not None:
            y = y + self.bias.astype(y.dtype)  # in the product's own type, cuBLAS adds it for free
        return y.astype(compute_type(self.weight.storage)).reshape(*x.shape[:-1], -1)
