"""The flow's estimator: a diffusion transformer over mel frames."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaudio.models.cosyvoice3.config import MEL_BINS, FlowConfig
from jaxaudio.nn.attention import KeyValues, attend, attend_whole, has_flash, heads_first
from jaxaudio.nn.conv import Conv
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.norms import standardise
from jaxaudio.nn.rope import Rotation
from jaxaudio.nn.storage import einsum, stored
from jaxaudio.nn.target import probe, target
from jaxaudio.nn.transformer import gelu
from jaxaudio.weights.loading import Tensor, Weights, namespace

EPS = 1e-6
TIME_FEATURES = 256
POSITION_TAPS, POSITION_GROUPS = 31, 16
TILE_ROWS = 400  # without flash attention, the scores of this many frames are held at a time


def time_modulations(weights: Weights, config: FlowConfig, times: Sequence[float] | np.ndarray) -> Tensor:
    """[times, 6 · depth + 2, width]: each block's shift, scale and gate twice over, then the last scale and shift.

    Over two fifths of the estimator's weights serve only this. They are read one by one and never kept.
    """

    def affine(layer: Weights, x: Tensor, outputs: int) -> Tensor:
        return x @ layer.take("weight", outputs, x.shape[1]).T + layer.take("bias", outputs)

    def silu(x: Tensor) -> Tensor:
        return x * (1 + namespace(x).tanh(x / 2)) / 2

    half, width = TIME_FEATURES // 2, config.width
    frequencies = (10000 ** (-np.arange(half) / (half - 1))).astype(np.float32)
    angles = 1000 * np.asarray(times, np.float32)[:, None] * frequencies
    embedded = np.concatenate([np.sin(angles), np.cos(angles)], axis=1)
    for index in (0, 2):
        embedded = silu(affine(weights["time_embed.time_mlp"][index], embedded, width))
    blocks = weights["transformer_blocks"]
    parts = [affine(blocks[index]["attn_norm.linear"], embedded, 6 * width) for index in range(config.depth)]
    parts.append(affine(weights["norm_out.linear"], embedded, 2 * width))
    return namespace(*parts).concatenate(parts, axis=1).reshape(len(embedded), -1, width)


def _mish(x: jax.Array) -> jax.Array:
    """x · tanh(softplus x), with one exponential."""
    grown = jnp.exp(jnp.minimum(x.astype(jnp.float32), 20))
    grown = grown * (grown + 2)
    return x * grown / (grown + 2)


def _grouped(conv: Conv, x: jax.Array) -> jax.Array:
    """A causal convolution in groups. The CPU's is much slower than a product for each group."""
    if target().platform != "cpu":
        return conv(x, (conv.history, 0))
    rows, frames, width = x.shape
    groups = jnp.pad(x, ((0, 0), (conv.history, 0), (0, 0))).reshape(rows, -1, conv.groups, width // conv.groups)

    def one_group(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        inputs, kernel = pair
        columns = jnp.concatenate([inputs[:, tap : tap + frames] for tap in range(conv.taps)], axis=-1)
        return einsum("bti,oi->bto", columns, kernel)

    kernels = conv.weight.dense().reshape(conv.groups, width // conv.groups, -1)
    y = jax.lax.map(one_group, (groups.transpose(2, 0, 1, 3), kernels))
    return y.transpose(1, 2, 0, 3).reshape(x.shape) + conv.bias


def _attend_chunks(queries: jax.Array, keys: jax.Array, values: jax.Array, counts: jax.Array, chunk: int) -> jax.Array:
    """Each frame sees the real frames up to the end of its own chunk."""
    rows, frames, heads, width = queries.shape
    places = jnp.arange(frames)
    reach = jnp.clip((places // chunk + 1) * chunk, 1, jnp.maximum(counts, 1)[:, None])
    visible = places < reach[..., None]
    if has_flash(values.dtype, width):
        mixed = jax.nn.dot_product_attention(queries, keys, values, mask=visible[:, None], implementation="cudnn")
        return mixed.reshape(rows, frames, heads * width)
    keys, values, tiles = heads_first(keys), heads_first(values), []
    for start in range(0, frames, TILE_ROWS):
        tile = slice(start, start + TILE_ROWS)
        seen = -(-tile.stop // chunk) * chunk
        tiles.append(attend(queries[:, tile], KeyValues(keys[:, :seen], values[:, :seen]), visible[:, tile, :seen]))
    return jnp.concatenate(tiles, axis=1)


class DiTBlock(nnx.Module):
    def __init__(self, weights: Weights, config: FlowConfig, storage: str) -> None:
        width, inner, hidden = config.width, config.heads * config.head_width, config.width * config.hidden_ratio
        self.qkv = Linear.packed([(weights[f"attn.to_{name}"], inner) for name in "qkv"], width, storage, bias=True)
        self.out = Linear.load(weights["attn.to_out.0"], inner, width, storage, bias=True)
        self.up = Linear.load(weights["ff.ff.0.0"], width, hidden, storage, bias=True)
        self.down = Linear.load(weights["ff.ff.2"], hidden, width, storage, bias=True)


class DiT(nnx.Module):
    def __init__(self, weights: Weights, config: FlowConfig, storage: str) -> None:
        self.config = config
        width = config.width
        edges = "bf16" if storage == "int8" else storage  # the mel passes straight through these few weights
        self.project_in = Linear.load(weights["input_embed.proj"], 4 * MEL_BINS, width, edges, bias=True)
        position = weights["input_embed.conv_pos_embed"]
        self.position = nnx.List(
            Conv.load(position[name], width, width, POSITION_TAPS, edges, groups=POSITION_GROUPS)
            for name in ("conv1.0", "conv2.0")
        )
        self.frequencies = stored(weights.take("rotary_embed.inv_freq", config.head_width // 2, mean=0.25, std=0.1))
        self.blocks = nnx.List(
            DiTBlock(weights["transformer_blocks"][index], config, storage) for index in range(config.depth)
        )
        self.project_out = Linear.load(weights["proj_out"], width, MEL_BINS, edges, bias=True)

    def _attention(self, packed: jax.Array, rotation: Rotation, counts: jax.Array, chunked: bool) -> jax.Array:
        def turned(x: jax.Array) -> jax.Array:
            # Upstream rotates before it splits the heads, and so reaches only the first.
            return jnp.concatenate([rotation(x[:, :, :1]).astype(x.dtype), x[:, :, 1:]], axis=2)

        config, frames = self.config, packed.shape[1]
        queries, keys, values = jnp.split(packed.reshape(len(packed), frames, -1, config.head_width), 3, axis=2)
        if chunked:
            return _attend_chunks(turned(queries), turned(keys), values, counts, config.chunk_frames)
        tile_rows = TILE_ROWS if frames > 2 * TILE_ROWS else None
        return attend_whole(turned(queries), turned(keys), values, counts, tile_rows=tile_rows)

    def __call__(
        self,
        x: jax.Array,
        mu: jax.Array,
        cond: jax.Array,
        spks: jax.Array,
        modulations: jax.Array,
        counts: jax.Array,
        chunked: bool = False,
    ) -> jax.Array:
        """The velocity at `x` [rows, frames, mel], of which `counts` [rows] frames are real.

        `mu` and `cond` are like `x`, `spks` is [rows, mel], and `modulations` is one entry of `time_modulations`.
        """
        with jax.named_scope("dit.embed"):
            h = self.project_in(jnp.concatenate([x, cond, mu, jnp.broadcast_to(spks[:, None], x.shape)], axis=-1))
            h = h + _mish(_grouped(self.position[1], _mish(_grouped(self.position[0], h))))
            rotation = Rotation.at(jnp.arange(x.shape[1])[None], self.frequencies, adjacent=True)
        for index, block in enumerate(self.blocks):
            with jax.named_scope("dit.attention"):
                shift, scale, gate = modulations[6 * index : 6 * index + 3]
                packed = block.qkv(standardise(h, EPS) * (1 + scale) + shift)
                h = h + gate * block.out(self._attention(packed, rotation, counts, chunked))
            with jax.named_scope("dit.mlp"):
                shift, scale, gate = modulations[6 * index + 3 : 6 * index + 6]
                h = h + gate * block.down(gelu(block.up(standardise(h, EPS) * (1 + scale) + shift)))
            probe(f"dit.{index}", h)
        scale, shift = modulations[-2:]
        return self.project_out(standardise(h, EPS) * (1 + scale) + shift).astype(jnp.float32)
