"""The flow's estimator: a diffusion transformer over mel frames."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaudio.models.cosyvoice3.config import MEL_BINS, FlowConfig
from jaxaudio.nn.attention import attend_whole, has_flash, heads_first
from jaxaudio.nn.conv import Conv
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.norms import standardise
from jaxaudio.nn.rope import Rotation
from jaxaudio.nn.storage import einsum, stored
from jaxaudio.nn.target import probe, target
from jaxaudio.nn.vocoder import long_conv
from jaxaudio.weights.loading import Tensor, Weights, namespace

EPS = 1e-6
TIME_FEATURES = 256
POSITION_TAPS, POSITION_GROUPS = 31, 16
TILE_ROWS = 800  # without flash attention, the scores of this many frames are held at a time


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


def _attend_by_head(queries: jax.Array, keys: jax.Array, values: jax.Array, reach: jax.Array) -> jax.Array:
    """Frame i of each row sees the first `reach` [rows, frames] frames. Only a few heads' scores are held at a time.

    The CPU takes one head, whose scores stay in its cache: three times as fast as all heads at once.
    """
    rows, frames, heads, width = queries.shape

    def one_head(head: tuple[jax.Array, ...]) -> jax.Array:
        queries, keys, values, reach = head

        def one_frame(frame: tuple[jax.Array, jax.Array]) -> jax.Array:
            scores = jnp.where(jnp.arange(frames) < frame[1], einsum("d,kd->k", frame[0], keys), -jnp.inf)
            shares = jnp.exp(scores - scores.max())
            return einsum("k,kd->d", shares.astype(values.dtype), values) / shares.sum()

        return jax.lax.map(one_frame, (queries, reach), batch_size=min(frames, TILE_ROWS))

    split = *map(heads_first, (queries * width**-0.5, keys, values)), jnp.repeat(reach, heads, axis=0)
    mixed = jax.lax.map(one_head, split, batch_size=None if target().platform == "cpu" else 2 * heads)
    return mixed.reshape(rows, heads, frames, width).swapaxes(1, 2).reshape(rows, frames, heads * width)


def _attend(queries: jax.Array, keys: jax.Array, values: jax.Array, counts: jax.Array, chunk: int | None) -> jax.Array:
    """Each frame sees the `counts` [rows] real frames, or with `chunk` those up to the end of its own chunk."""
    rows, frames, heads, width = queries.shape
    flash = has_flash(values.dtype, width)
    if flash and chunk is None:
        return attend_whole(queries, keys, values, counts)
    places, chunk = jnp.arange(frames), chunk or frames
    reach = jnp.minimum((places // chunk + 1) * chunk, jnp.maximum(counts, 1)[:, None])
    if not flash:
        return _attend_by_head(queries, keys, values, reach)
    visible = places < reach[:, None, :, None]
    mixed = jax.nn.dot_product_attention(queries, keys, values, mask=visible, implementation="cudnn")
    return mixed.reshape(rows, frames, heads * width)


class DiTBlock(nnx.Module):
    def __init__(self, weights: Weights, config: FlowConfig, storage: str) -> None:
        width, inner, hidden = config.width, config.heads * config.head_width, config.width * config.hidden_ratio
        # Not packed: attention needs three contiguous arrays, and cutting them out costs more than it saves.
        self.query, self.key, self.value = (
            Linear.load(weights[f"attn.to_{name}"], width, inner, storage, bias=True) for name in "qkv"
        )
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

    def _attention(
        self, block: DiTBlock, x: jax.Array, rotation: Rotation, counts: jax.Array, chunked: bool
    ) -> jax.Array:
        width = self.config.head_width

        def turned(x: jax.Array) -> jax.Array:
            # Upstream rotates before it splits the heads, and so reaches only the first. The rest is not copied.
            first = rotation(x[:, :, None, :width])[:, :, 0].astype(x.dtype)
            return jax.lax.dynamic_update_slice(x, jax.lax.optimization_barrier(first), (0, 0, 0))

        parts = turned(block.query(x)), turned(block.key(x)), block.value(x)
        queries, keys, values = (part.reshape(*x.shape[:2], -1, width) for part in parts)
        return _attend(queries, keys, values, counts, self.config.chunk_frames if chunked else None)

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
            position = h
            for conv in self.position:
                position = _mish(long_conv(conv, position, (conv.history, 0)))
            h = h + position
            rotation = Rotation.at(jnp.arange(x.shape[1])[None], self.frequencies, adjacent=True)
        for index, block in enumerate(self.blocks):
            with jax.named_scope("dit.attention"):
                shift, scale, gate = modulations[6 * index : 6 * index + 3]
                normed = standardise(h, EPS) * (1 + scale) + shift
                h = h + gate * block.out(self._attention(block, normed, rotation, counts, chunked))
            with jax.named_scope("dit.mlp"):
                shift, scale, gate = modulations[6 * index + 3 : 6 * index + 6]
                # With no cast before it, a GPU computes the GELU as part of the product.
                h = h + gate * block.down(jax.nn.gelu(block.up(standardise(h, EPS) * (1 + scale) + shift)))
            probe(f"dit.{index}", h)
        scale, shift = modulations[-2:]
        return self.project_out(standardise(h, EPS) * (1 + scale) + shift).astype(jnp.float32)
