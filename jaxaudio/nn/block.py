"""One pre-norm transformer layer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.linear import Linear, frozen_together
from jaxaudio.nn.norms import LayerNorm, RMSNorm
from jaxaudio.nn.rope import Rotation
from jaxaudio.nn.sizes import Heads
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import MOST_TRITON_ROWS, target


@dataclass(frozen=True)
class Activation:
    function: Callable[[jax.Array], jax.Array]
    gated: bool = False  # the function takes the first half of the channels, and multiplies the second

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.gated:  # in the product's own type, cuBLAS applies a GELU to its float32 sums at no cost
            follows_cublas = target().matrix_kernels and math.prod(x.shape[:-1]) > MOST_TRITON_ROWS
            return self.function(x if follows_cublas and self.function is jax.nn.gelu else x.astype(jnp.float32))
        gate, up = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return self.function(gate) * up


gelu = Activation(jax.nn.gelu)  # the tanh form
silu = Activation(jax.nn.silu)
swiglu = Activation(jax.nn.silu, gated=True)


def _project(x: jax.Array, parts: Sequence[Linear]) -> jax.Array:
    return jnp.concatenate([part(x) for part in parts], axis=-1)


class Block(nnx.Module):
    """`qkv` and `up` (gate, then up) are each one layer, or the separate layers in that order."""

    def __init__(
        self,
        attention_norm: LayerNorm | RMSNorm,
        qkv: Sequence[Linear],
        out: "Linear | ScaledLinear",
        mlp_norm: LayerNorm | RMSNorm,
        up: Sequence[Linear],
        down: "Linear | ScaledLinear",
        activation: Activation,
        query_norm: RMSNorm | None = None,
        key_norm: RMSNorm | None = None,
    ) -> None:
        self.attention_norm, self.qkv, self.out = attention_norm, nnx.List(qkv), out
        self.mlp_norm, self.up, self.down = mlp_norm, nnx.List(up), down
        self.activation = activation
        self.query_norm, self.key_norm = query_norm, key_norm

    def packed_heads(self, x: jax.Array) -> jax.Array:
        return _project(self.attention_norm(x), self.qkv)

    def project(self, x: jax.Array, heads: Heads, rotation: Rotation) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Rotated queries and keys, and values, each [batch, time, heads, width]."""
        packed = self.packed_heads(x).reshape(*x.shape[:2], -1, heads.width)
        queries, keys, values = jnp.split(packed, [heads.queries, heads.queries + heads.key_values], axis=2)
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        return rotation(queries), rotation(keys), values

    def feed_forward(self, x: jax.Array) -> jax.Array:
        return self.down(self.activation(_project(self.mlp_norm(x), self.up)))

    def frozen(self, storage: Storage) -> "Block":
        def projections(layers: Sequence[Linear]) -> nnx.List:
            groups = [list(layers)] if storage.packs else [[layer] for layer in layers]
            return nnx.List([frozen_together(group, storage) for group in groups])

        return storage.copy(self, qkv=projections(self.qkv), up=projections(self.up))


class ScaledLinear(nnx.Module):
    """The end of a branch that has a learnt scale for each channel."""

    storage = "f32"

    def __init__(self, linear: Linear, scale: nnx.Param) -> None:
        self.linear, self.scale = linear, scale

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.linear(x) * self.scale[...]

    def frozen(self, storage: Storage) -> StoredLinear:
        return StoredLinear(storage.read(self.linear.weight) * storage.read(self.scale)[:, None], None, storage.kind)
