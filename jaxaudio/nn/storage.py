"""How weights are held on the device, and the type that products over them run in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaudio.nn import int4
from jaxaudio.nn.sizes import STORAGE_TYPES
from jaxaudio.nn.target import has_callers_precision, target
from jaxaudio.weights.loading import Tensor, namespace

HIDDEN = -1e30  # an attention score. It is finite, so that a query that sees no key gives no NaN.


def stored(tensor: Tensor, dtype: Any = np.float32) -> jax.Array:
    """`tensor` on the default device. A module attribute made this way is one of its weights."""
    return jax.device_put(tensor if tensor.dtype == dtype else tensor.astype(dtype))


def compute_type(storage: str, platform: str | None = None) -> Any:
    """The type of activations and caches. The CPU has no fast 16-bit arithmetic, so there it is always float32."""
    if (platform or target().platform) == "cpu":
        return jnp.float32
    return jnp.bfloat16 if STORAGE_TYPES[storage] == jnp.int8 else STORAGE_TYPES[storage]


def precision(dtype: Any) -> jax.lax.Precision | None:
    """GPUs and TPUs round float32 operands unless told not to. A plain network takes its caller's choice instead."""
    if has_callers_precision():
        return None
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.DEFAULT


def einsum(subscripts: str, a: jax.Array, b: jax.Array, result: Any = jnp.float32) -> jax.Array:
    return jnp.einsum(subscripts, a, b, precision=precision(a.dtype), preferred_element_type=result)


def quantise(values: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, n] as int8 [rows, n] and the float32 scale [rows] that restores each row."""
    xp = namespace(values)
    scale = xp.maximum(xp.abs(values).max(axis=-1), np.float32(1e-30)) / np.float32(127)
    return xp.rint(values / scale[:, None]).astype(np.int8), scale


class Matrix(nnx.Module):
    """A [rows, columns] weight in one storage type; int8 has a scale per row.

    Only linear layers take int4, as a `PackedMatrix`. Embeddings and convolutions keep eight bits.
    """

    def __init__(self, values: Tensor, storage: str) -> None:
        self.storage = "int8" if storage == "int4" else storage
        values, scale = quantise(values) if self.storage == "int8" else (values, None)
        self.values = stored(values, STORAGE_TYPES[storage])
        self.scale = None if scale is None else stored(scale)

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def unscaled(self) -> jax.Array:
        return self.values

    def dense(self) -> jax.Array:
        """The whole matrix in the compute type."""
        values = self.values if self.scale is None else self.values * self.scale[:, None]
        return values.astype(compute_type(self.storage))

    def rows(self, ids: jax.Array) -> jax.Array:
        """An embedding look-up: [...] to float32 [..., columns]."""
        values = jnp.take(self.values, ids, axis=0, mode="clip").astype(jnp.float32)
        return values if self.scale is None else values * jnp.take(self.scale, ids, mode="clip")[..., None]


class PackedMatrix(nnx.Module):
    """A [rows, width] weight in int4."""

    storage = "int4"

    def __init__(self, values: Tensor) -> None:
        self.width = values.shape[1]
        pack = int4.pack_planes if target().platform == "cpu" else int4.pack
        # Without the wait, the float32 copies of many layers would queue on the device.
        self.values, self.scale = jax.block_until_ready(pack(values))

    def unscaled(self) -> jax.Array:
        if self.values.ndim == 3:
            return int4.from_planes(jnp.hstack(int4.unpack_planes(self.values)))[:, : self.width]
        return int4.unpack(self.values)[:, : self.width]


def size_in_bytes(tree: Any) -> int:
    """Of a module or a state, real or abstract."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
