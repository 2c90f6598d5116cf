"""The pre-norm transformer that all three families decode with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.nn.attention import KeyValues, attend_cached
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.norms import LayerNorm, RMSNorm
from jaxaudio.nn.rope import Rotation, rope_frequencies
from jaxaudio.nn.storage import compute_type
from jaxaudio.nn.target import probe

Cache = tuple[KeyValues, ...]  # one entry per layer
# (queries, keys, values, the layer's memory, positions) to (mixed values, the memory to keep)
Attention = Callable[[jax.Array, jax.Array, jax.Array, Any, jax.Array], tuple[jax.Array, Any]]


@dataclass(frozen=True)
class Heads:
    queries: int
    key_values: int
    width: int
    rope_base: float
    rope_adjacent: bool = False


def gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x.astype(jnp.float32), approximate=True)


def swiglu(x: jax.Array) -> jax.Array:
    gate, up = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jax.nn.silu(gate) * up


def _project(x: jax.Array, parts: Sequence[Linear]) -> jax.Array:
    return jnp.concatenate([part(x) for part in parts], axis=-1)


class Block(nnx.Module):
    """`qkv` and `up` (gate, then up) are each one packed layer, or the separate layers in that order."""

    def __init__(
        self,
        attention_norm: LayerNorm | RMSNorm,
        qkv: Sequence[Linear],
        out: Linear,
        mlp_norm: LayerNorm | RMSNorm,
        up: Sequence[Linear],
        down: Linear,
        activation: Callable[[jax.Array], jax.Array],
        query_norm: RMSNorm | None = None,
        key_norm: RMSNorm | None = None,
    ) -> None:
        self.attention_norm, self.qkv, self.out = attention_norm, nnx.List(qkv), out
        self.mlp_norm, self.up, self.down = mlp_norm, nnx.List(up), down
        self.activation = activation
        self.query_norm, self.key_norm = query_norm, key_norm

    def project(self, x: jax.Array, heads: Heads, rotation: Rotation) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Rotated queries and keys, and values, each [batch, time, heads, width]."""
        packed = _project(self.attention_norm(x), self.qkv).reshape(*x.shape[:2], -1, heads.width)
        queries, keys, values = jnp.split(packed, [heads.queries, heads.queries + heads.key_values], axis=2)
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        return rotation(queries), rotation(keys), values

    def feed_forward(self, x: jax.Array) -> jax.Array:
        return self.down(self.activation(_project(self.mlp_norm(x), self.up)))


class Transformer(nnx.Module):
    """Layers are unrolled and hold separate arrays: scanning over stacked weights copies them on every step."""

    def __init__(self, name: str, heads: Heads, blocks: Sequence[Block]) -> None:
        self.name = name  # in profiles and captures
        self.heads = heads
        self.blocks = nnx.List(blocks)

    def blank_cache(self, batch: int, capacity: int) -> Cache:
        dtype = compute_type(self.blocks[0].out.weight.storage)
        return tuple(
            KeyValues.zeros(batch, self.heads.key_values, capacity, self.heads.width, dtype) for _ in self.blocks
        )

    def __call__(
        self, x: jax.Array, memory: Sequence[Any], starts: jax.Array, attention: Attention = attend_cached
    ) -> tuple[jax.Array, tuple[Any, ...]]:
        """Run `x` [batch, time, width], whose first position in each row is `starts` [batch]. No final norm."""
        positions = starts[:, None] + jnp.arange(x.shape[1])
        frequencies = rope_frequencies(self.heads.rope_base, self.heads.width)
        rotation = Rotation.at(positions, frequencies, self.heads.rope_adjacent)
        x = x.astype(jnp.float32)  # the residual stream gathers every layer's rounding, so it stays wide
        kept = []
        for index, (block, layer_memory) in enumerate(zip(self.blocks, memory, strict=True)):
            with jax.named_scope(f"{self.name}.attention"):
                mixed, layer_memory = attention(*block.project(x, self.heads, rotation), layer_memory, positions)
                x = x + block.out(mixed)
            with jax.named_scope(f"{self.name}.mlp"):
                x = probe(f"{self.name}.{index}", x + block.feed_forward(x))
            kept.append(layer_memory)
        return x, tuple(kept)
