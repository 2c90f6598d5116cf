"""Every matrix product over weights, in the form that is fastest for its device, storage type and row count."""

import math
from functools import reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.lax import optimization_barrier as barrier

from jaxaudio.nn import int4
from jaxaudio.nn.storage import Matrix, PackedMatrix, compute_type, einsum, quantise, stored
from jaxaudio.nn.target import target
from jaxaudio.weights.loading import Tensor, namespace

# From this many rows on, the CPU is bound by arithmetic and not by reading the weights.
_MANY_ROWS = 256
_FOLDED_ROWS = 12800  # with fewer, scaling the weights costs about what it saves
_FINE_STEPS = 254  # to one step of int8: a remainder of up to a half then fills its range
_ROTATION_WIDTH = 64
_BANDS = 4


def cpu_product(x: jax.Array, weight: jax.Array, result: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
    """[rows, in] × [out, in] to [rows, out]."""
    if len(x) >= _MANY_ROWS:
        return einsum("ri,oi->ro", x, weight, result)
    # XLA's CPU kernels repack the right operand on every call. The barrier keeps the weight on the left.
    return barrier(einsum("oi,ri->or", weight, x, result)).T


def _rotated(values: Tensor) -> Tensor:
    """[rows, n], with each block of columns times a Hadamard matrix. Products between such rows stay the same."""
    width = math.gcd(values.shape[1], _ROTATION_WIDTH)
    signs: np.ndarray = np.ones((1, 1))
    while len(signs) < width:
        signs = np.block([[signs, signs], [signs, -signs]])
    hadamard = (signs / math.sqrt(width)).astype(np.float32)
    return (values.reshape(len(values), -1, width) @ hadamard).reshape(values.shape)


def _column_scale(weight: Tensor) -> Tensor:
    """[out, in] to [in]: each column's root mean square, once every row has the same."""
    xp, tiny = namespace(weight), np.float32(1e-20)
    row_squares = xp.einsum("oi,oi->o", weight, weight) / weight.shape[1] + tiny
    return xp.sqrt(xp.einsum("o,oi,oi->i", 1 / row_squares, weight, weight) / len(weight) + tiny)


def _int8_product(x: jax.Array, weights: list[jax.Array]) -> jax.Array:
    """`weights` are a matrix's columns, in equal parts.

    Trained activations have outliers, which leave the rest of a row few of int8's levels. So each row becomes two
    terms: itself rounded, and what that left over. As rows of one product they read the weights once, and are never
    the single row for which JAX 0.10 has no fast integer product.
    """
    coarse, scale = quantise(x)
    fine = jnp.rint((x / scale[:, None] - coarse) * _FINE_STEPS).clip(-127, 127).astype(jnp.int8)
    parts = zip(jnp.split(jnp.concatenate([coarse, fine]), len(weights), axis=1), weights, strict=True)
    first, second = jnp.split(reduce(add, (cpu_product(*part, jnp.int32) for part in parts)), 2)
    return (first + second * (1 / _FINE_STEPS)) * scale[:, None]


def _matrix_times_vector(weight: jax.Array, x: jax.Array) -> jax.Array:
    """One loop sums a row from each of several bands. A core fetches from several places faster than from one."""
    bands = jnp.split(weight, math.gcd(len(weight), _BANDS) if target().fast_loops else 1)
    terms, zeros = [x * band.astype(jnp.float32) for band in bands], [np.float32(0)] * len(bands)
    return jnp.concatenate(barrier(jax.lax.reduce(terms, zeros, lambda a, b: list(map(add, a, b)), (1,))))


def _narrow_cpu_product(x: jax.Array, weight: Matrix | PackedMatrix) -> jax.Array:
    program, is_packed = target(), weight.storage == "int4"
    if is_packed:
        x = int4.to_planes(jnp.pad(x, ((0, 0), (0, int4.GROUP * weight.values.shape[2] - x.shape[1]))))
    if len(x) == 1 and not program.has_narrow_matmul:
        # A dot would first widen the whole matrix; a fused multiply-reduce reads it as stored.
        program.has_fused_matvec = True
        if is_packed:
            return barrier(int4.planes_times_vector(weight.values, barrier(x)[0]))[None]
        return _matrix_times_vector(weight.values, barrier(x))[None]
    if weight.storage == "f16":
        return cpu_product(x, weight.values.astype(jnp.float32))
    program.has_narrow_matmul = True
    if weight.storage == "bf16":
        return cpu_product(x.astype(jnp.bfloat16), weight.values)
    return _int8_product(x, int4.unpack_planes(weight.values) if is_packed else [weight.values])


def _product(x: jax.Array, weight: Matrix | PackedMatrix) -> jax.Array:
    """[rows, in] to [rows, out], before the int8 scale."""
    if target().platform == "cpu":
        x = x.astype(jnp.float32)
        # Where the program has the options for them, fast loops beat a dot in float32 too.
        is_fused = len(x) == 1 and target().has_fused_matvec and not target().has_narrow_matmul
        is_dot = weight.storage == "f32" and not (is_fused and target().fast_loops)
        return cpu_product(x, weight.values) if is_dot else _narrow_cpu_product(x, weight)
    if len(x) == 1:
        return (x.astype(jnp.float32) * weight.unscaled().astype(jnp.float32)).sum(-1)[None]
    program, dtype = target(), compute_type(weight.storage)
    if len(weight.values) > 1:  # XLA turns a product with one output into a sum
        program.product_rows = max(program.product_rows, len(x))
        program.storages |= {weight.storage}
    return einsum("ri,oi->ro", x.astype(dtype), weight.unscaled().astype(dtype), dtype)


class StoredLinear(nnx.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, storage: str) -> None:
        """`weight` is [out, in].

        A row's largest weight sets the step of its integers. So for the CPU the columns are levelled and then mixed,
        and so are the inputs, to match. The accelerators' kernels read plain rows. int4 has a step for each group, and
        is rounded alike on every device.
        """
        column_scale = _column_scale(weight) if storage == "int8" and target().platform == "cpu" else None
        self.column_scale = None if column_scale is None else stored(column_scale)
        weight = weight if column_scale is None else _rotated(weight / column_scale)
        self.weight = PackedMatrix(weight) if storage == "int4" else Matrix(weight, storage)
        self.bias = None if bias is None else stored(bias)

    @property
    def storage(self) -> str:
        return self.weight.storage

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., in] to [..., out], in the storage's compute type."""
        rows = x.reshape(-1, x.shape[-1])
        y = _product(rows if self.column_scale is None else _rotated(rows * self.column_scale), self.weight)
        if self.weight.scale is not None:
            y = y * self.weight.scale
        if self.bias is not None:
            y = y + self.bias.astype(y.dtype)  # in the product's own type, cuBLAS adds it for free
        return y.astype(compute_type(self.weight.storage)).reshape(*x.shape[:-1], -1)


def gated_residual(h: jax.Array, gate: jax.Array, layer: Any, x: jax.Array) -> jax.Array:
    """h + gate · layer(x). Over many rows the gate goes into the weights, and then a GPU's product adds `h` itself."""
    is_plain = isinstance(layer, StoredLinear) and layer.weight.scale is None and gate.ndim == 1
    if not (is_plain and target().platform == "gpu" and math.prod(x.shape[:-1]) >= _FOLDED_ROWS):
        return h + gate * layer(x)
    weight = (layer.weight.values * gate[:, None]).astype(layer.weight.values.dtype)
    added = einsum("ri,oi->ro", x.reshape(-1, x.shape[-1]).astype(weight.dtype), weight)
    return h + (added + gate * layer.bias).reshape(h.shape)


def with_narrow_biases(module: Any) -> Any:
    """With its layers' biases in the type of their products. In a loop, each cast is a launch on every turn."""

    def is_layer(node: Any) -> bool:
        return isinstance(node, StoredLinear)

    def cast(node: Any) -> Any:
        if not is_layer(node) or node.weight.scale is not None:
            return node
        return jax.tree.map(lambda leaf: leaf.astype(compute_type(node.storage)) if leaf.ndim == 1 else leaf, node)

    return jax.tree.map(cast, module, is_leaf=is_layer)
