"""Qwen3 layers on Hopper, for long rows in which every position sees all the others, and a KV cache."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxaudio.nn.attention import KeyValues
from jaxaudio.nn.block import Block, swiglu
from jaxaudio.nn.hopper.pipeline import HEAD
from jaxaudio.nn.qwen_kernels.beside import BLOCK, attend_beside
from jaxaudio.nn.qwen_kernels.wide import TILE, gated_product, rotated_product
from jaxaudio.nn.rope import rope_frequencies
from jaxaudio.nn.storage import compute_type, einsum
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import is_probed_inside, probe, target
from jaxaudio.nn.transformer import Cache, Transformer


def _products_of(block: Block) -> list[Any]:
    return [*block.qkv, block.out, *block.up, block.down]


def _is_qwen3(transformer: Transformer, dtype: Any) -> bool:
    """Whether it has the form that the kernels compute, with all its products in one 16-bit type."""

    def fits(layer: Any) -> bool:
        is_plain = isinstance(layer, StoredLinear) and layer.bias is None
        return is_plain and compute_type(layer.storage) == dtype and layer.weight.width % TILE == 0

    heads, blocks = transformer.heads, transformer.blocks
    has_heads = heads.width == HEAD and not heads.rope_adjacent and heads.key_values % 2 == 0
    has_blocks = all(b.query_norm and b.activation == swiglu and all(map(fits, _products_of(b))) for b in blocks)
    return has_heads and has_blocks and dtype != jnp.float32 and not is_probed_inside(transformer.name, len(blocks))


def can_run(transformer: Transformer, time: int, cache: Cache) -> bool:
    return time % TILE == 0 and _is_qwen3(transformer, cache[0].keys.dtype)


def _matrix(layers: Iterable[Any], dtype: Any) -> jax.Array:
    """Over so many rows, widening the weights costs little."""
    weights = [layer.weight for layer in layers]
    parts = [each.unscaled() if each.scale is None else each.unscaled() * each.scale[:, None] for each in weights]
    return jnp.concatenate([part.astype(dtype) for part in parts])


def layers_beside(
    transformer: Transformer, x: jax.Array, cache: Cache, cached: jax.Array, rows: jax.Array
) -> jax.Array:
    """Each row of `x` [batch, time, width] has `rows` real positions, which follow `cached` in the cache.

    Past those, the result may be anything.
    """
    (batch, time, _), heads, dtype = x.shape, transformer.heads, cache[0].keys.dtype
    target().has_large_products = True
    positions = (cached[:, None] + jnp.arange(time)).astype(jnp.float32).reshape(-1, 1)
    angles = positions * rope_frequencies(heads.rope_base, HEAD)
    rotation, lengths = jnp.stack([jnp.cos(angles), jnp.sin(angles)]), jnp.stack([cached, rows], 1)
    count = (batch - 1) * time + -(-rows[-1:] // BLOCK) * BLOCK

    @partial(jax.jit, inline=True)  # layers of one storage type share one trace
    def layer(block: Any, x: jax.Array, own: KeyValues) -> jax.Array:
        qkv, out, up, down = (_matrix(each, dtype) for each in (block.qkv, [block.out], block.up, [block.down]))
        gains, eps = (block.query_norm.weight, block.key_norm.weight), block.query_norm.eps
        with jax.named_scope(f"{transformer.name}.attention"):
            packed = rotated_product(block.attention_norm(x).astype(dtype), qkv, count, gains, rotation, heads, eps)
            mixed = attend_beside(packed.reshape(batch, time, -1), own, lengths)
            x += einsum("ri,oi->ro", mixed.reshape(len(x), -1), out)  # in float32, cuBLAS adds the residual itself
        with jax.named_scope(f"{transformer.name}.mlp"):
            return x + einsum("ri,oi->ro", gated_product(block.mlp_norm(x).astype(dtype), up, count), down)

    x = x.astype(jnp.float32)
    for index, (block, own) in enumerate(zip(transformer.blocks, cache, strict=True)):
        x = probe(f"{transformer.name}.{index}", layer(block, x.reshape(batch * time, -1), own).reshape(x.shape))
    return x
