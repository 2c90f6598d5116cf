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
from jaxaudio.nn.target import probe, target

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


@dataclass(frozen=True)
class Activation:
    function: Callable[[jax.Array], jax.Array]
    gated: bool = False  # the function takes the first half of the channels, and multiplies the second

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.gated:
            return self.function(x.astype(jnp.float32))
        gate, up = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return self.function(gate) * up


gelu = Activation(jax.nn.gelu)  # the tanh form
swiglu = Activation(jax.nn.silu, gated=True)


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


def _kernel_step(heads: Heads, cache: KeyValues) -> Callable | None:
    if not target().kernels:
        return None
    from jaxaudio.nn.kernels.step import can_step, layer_step

    return layer_step if can_step(heads, cache) else None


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
        step = _kernel_step(self.heads, memory[0]) if attention is attend_cached and x.shape[1] == 1 else None

        def layer(block: Block, x: jax.Array, memory: Any) -> tuple[jax.Array, Any]:
            if step:
                with jax.named_scope(f"{self.name}.step"):
                    return step(block, x, self.heads, rotation, memory, starts)
            with jax.named_scope(f"{self.name}.attention"):
                mixed, memory = attention(*block.project(x, self.heads, rotation), memory, positions)
                x = x + block.out(mixed)
            with jax.named_scope(f"{self.name}.mlp"):
                return x + block.feed_forward(x), memory

        # Tracing is most of a short run's start-up. The layers are alike, so one trace can be copied for the rest.
        run_layer = jax.jit(layer, inline=True) if target().platform == "cpu" else layer
        for index, (block, layer_memory) in enumerate(zip(self.blocks, memory, strict=True)):
            x, layer_memory = run_layer(block, x, layer_memory)
            probe(f"{self.name}.{index}", x)
            kept.append(layer_memory)
        return x, tuple(kept)
