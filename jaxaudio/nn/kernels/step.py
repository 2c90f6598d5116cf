"""A transformer layer's decode step on the kernels: five or six launches for a single row."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxaudio.nn.attention import KeyValues
from jaxaudio.nn.block import Activation, Heads
from jaxaudio.nn.kernels.decode_attention import QUERY_ROWS, decode_attention
from jaxaudio.nn.kernels.matvec import Form, matvec
from jaxaudio.nn.norms import LayerNorm, RMSNorm
from jaxaudio.nn.rope import Rotation
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import target


def can_step(heads: Heads, cache: KeyValues) -> bool:
    is_narrow = cache.keys.dtype in (jnp.bfloat16, jnp.float16)
    return is_narrow and heads.width in (16, 32, 64, 128) and heads.queries // heads.key_values <= QUERY_ROWS


def _fused(layer: StoredLinear, form: Form, **arrays: Any) -> jax.Array:
    vectors = {**arrays, "scale": layer.weight.scale, "bias": layer.bias}
    given = {name: array.reshape(-1) for name, array in vectors.items() if array is not None}
    return matvec({**given, "weight": layer.weight.values}, form, target().kernels == "interpreted")


def _normed(
    layer: StoredLinear, norm: LayerNorm | RMSNorm, x: jax.Array, activation: Activation | None = None
) -> jax.Array:
    form = Form(norm.eps, activation.function, activation.gated) if activation else Form(norm.eps)
    return _fused(layer, form, x=x, gain=norm.weight, offset=norm.bias if isinstance(norm, LayerNorm) else None)


def modulated_step(
    x: jax.Array, first: StoredLinear, second: StoredLinear, modulation: jax.Array, at: int, eps: float
) -> jax.Array:
    hidden = _fused(first, Form(eps, jax.nn.silu, modulation_at=at), x=x, gain=modulation, offset=modulation)
    return _fused(second, Form(modulation_at=at), x=hidden, gate=modulation, residual=x)[None]


def layer_step(
    block: Any, x: jax.Array, heads: Heads, rotation: Rotation, cache: KeyValues, lengths: jax.Array
) -> tuple[jax.Array, KeyValues]:
    """A frozen `Block` on `x` [rows, 1, width]. With several rows, the products are XLA's, on the matrix units."""
    rows = len(x)
    is_single = rows == len(block.qkv) == len(block.up) == 1
    packed = _normed(block.qkv[0], block.attention_norm, x) if is_single else block.packed_heads(x)
    arrays = {
        "packed": packed.reshape(rows, -1, heads.width),
        "lengths": lengths,
        "cos": rotation.cos.reshape(rows, -1),
        "sin": rotation.sin.reshape(rows, -1),
    }
    eps = None
    if block.query_norm is not None and block.key_norm is not None:
        arrays |= {"query_gain": block.query_norm.weight, "key_gain": block.key_norm.weight}
        eps = block.query_norm.eps
    interpret = target().kernels == "interpreted"
    mixed, cache = decode_attention(cache, arrays, heads.queries, eps, heads.rope_adjacent, interpret)
    if not is_single:
        x = x + block.out(mixed.reshape(rows, 1, -1))
        return x + block.feed_forward(x), cache
    x = _fused(block.out, Form(), x=mixed, residual=x)
    hidden = _normed(block.up[0], block.mlp_norm, x, block.activation)
    return _fused(block.down, Form(), x=hidden, residual=x)[None, None], cache
