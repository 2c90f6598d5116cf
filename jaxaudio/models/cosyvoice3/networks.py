"""The language model, and the flow with its estimator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaudio.models.cosyvoice3 import arguments
from jaxaudio.models.cosyvoice3.config import (
    LOOKAHEAD_TOKENS,
    MEL_BINS,
    SPEAKER_WIDTH,
    TOKEN_FRAMES,
    FlowConfig,
    LMConfig,
)
from jaxaudio.nn.attention import KeyValues, attend, causal, heads_first, within
from jaxaudio.nn.block import Heads
from jaxaudio.nn.conv import Conv
from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.linear import Embedding, Linear
from jaxaudio.nn.network_call import network_call
from jaxaudio.nn.norms import RMSNorm, standardise
from jaxaudio.nn.qwen import QwenShape, qwen_block
from jaxaudio.nn.rope import Rotation
from jaxaudio.nn.storage import stored
from jaxaudio.nn.stored_linear import gated_residual
from jaxaudio.nn.target import block_names, is_probed_inside, probe_block
from jaxaudio.nn.transformer import Cache, Transformer
from jaxaudio.weights.loading import Tensor, Weights, namespace

EPS = 1e-6
TIME_FEATURES = 256
POSITION_TAPS, POSITION_GROUPS = 31, 16
ESTIMATOR = "decoder.estimator"
EULER_STEPS = 10
ModulationsAt = Callable[[np.ndarray], np.ndarray]  # [times] to [times, 6 · depth + 2, width]
# (queries, keys, values, the block's memory) to (mixed values, the memory to keep)
Attention = Callable[[jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]


def timesteps(steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The time at which each Euler step starts, and its stride: a cosine schedule from 0 to 1."""
    edges = 1 - np.cos(np.linspace(0, np.pi / 2, steps + 1))
    return edges[:-1].astype(np.float32), np.diff(edges).astype(np.float32)


TIMES, STRIDES = timesteps(EULER_STEPS)


class SpeechLM(nnx.Module):
    """Turns text into speech tokens."""

    def __init__(self, weights: Weights, config: LMConfig) -> None:
        self.config = config
        qwen, width = weights["llm.model.model"], config.width
        heads = Heads(config.heads, config.key_value_heads, width // config.heads, config.rope_base)
        shape = QwenShape(width, config.hidden, heads, config.eps, qkv_bias=True)
        self.text_embedding = Embedding(qwen.param("embed_tokens.weight", config.text_tokens, width, std=1.0))
        self.speech_embedding = Embedding(weights.param("speech_embedding.weight", config.vocabulary, width, std=1.0))
        blocks = [qwen_block(qwen["layers"][index], shape) for index in range(config.layers)]
        self.transformer = Transformer("lm", heads, blocks)
        self.norm = RMSNorm(qwen["norm"], width, config.eps)
        self.head = Linear(weights["llm_decoder"], width, config.vocabulary)

    def frozen(self, storage: Storage) -> "SpeechLM":
        return storage.copy(self, head=storage.at_least_8_bits.freeze(self.head))

    def embed(self, inputs: jax.Array) -> jax.Array:
        """Text ids are as they are; a speech token t is written ~t, which is negative."""
        return jnp.where(inputs[..., None] < 0, self.speech_embedding.rows(~inputs), self.text_embedding.rows(inputs))

    def logits(self, hidden: jax.Array) -> jax.Array:
        """[..., width] to float32 [..., vocabulary]."""
        return self.head(self.norm(hidden)).astype(jnp.float32)

    @network_call(arguments.lm)
    def __call__(self, ids: jax.Array, lengths: jax.Array) -> jax.Array:
        """Teacher-forced: the logits [batch, time, vocabulary] after each of `ids` [batch, time]; see `embed`."""
        starts, visible = jnp.zeros_like(lengths), causal(within(lengths, ids.shape[1]))
        return self.logits(self.transformer.teacher_forced(self.embed(ids), starts, visible)[0])

    @network_call(arguments.step)
    def step(self, ids: jax.Array, cache: Cache, starts: jax.Array) -> tuple[jax.Array, Cache]:
        """The same with a KV cache, to which `ids` [batch, time] are written from the positions `starts` [batch]."""
        hidden, cache = self.transformer(self.embed(ids), cache, starts)
        return self.logits(hidden), cache


class TimeModulations(nnx.Module):
    """Over two fifths of the estimator's weights serve only this. Freezing keeps a table of its results instead."""

    def __init__(self, weights: Weights, config: FlowConfig) -> None:
        width, mlp, blocks = config.width, weights["time_embed.time_mlp"], weights["transformer_blocks"]
        self.mlp = nnx.List([Linear(mlp[0], TIME_FEATURES, width, bias=True), Linear(mlp[2], width, width, bias=True)])
        layers = [
            Linear(blocks[index]["attn_norm.linear"], width, 6 * width, bias=True) for index in range(config.depth)
        ]
        self.layers = nnx.List([*layers, Linear(weights["norm_out.linear"], width, 2 * width, bias=True)])

    def __call__(self, times: Tensor, storage: Storage | None = None) -> Tensor:
        """[times, 6 · depth + 2, width]: each block's shift, scale and gate twice over, then the last scale and shift.

        With `storage`, the weights are read from it one by one, and never kept.
        """

        def affine(layer: Linear, x: Tensor) -> Tensor:
            return layer(x) if storage is None else x @ storage.read(layer.weight).T + storage.read(layer.bias)

        half, xp = TIME_FEATURES // 2, namespace(times)
        angles = 1000 * times[:, None] * (10000 ** (-np.arange(half) / (half - 1))).astype(np.float32)
        x = xp.concatenate([xp.sin(angles), xp.cos(angles)], axis=1)
        for layer in self.mlp:
            x = affine(layer, x)
            x = x * (1 + namespace(x).tanh(x / 2)) / 2  # SiLU
        parts = [affine(layer, x) for layer in self.layers]
        return namespace(*parts).concatenate(parts, axis=1).reshape(x.shape[0], -1, x.shape[1])


def _mish(x: jax.Array) -> jax.Array:
    """x · tanh(softplus x), with one exponential."""
    grown = jnp.exp(jnp.minimum(x.astype(jnp.float32), 20))
    grown = grown * (grown + 2)
    return x * grown / (grown + 2)


def _attend_within(reach: jax.Array, queries: jax.Array, keys: jax.Array, values: jax.Array, memory: None) -> Any:
    """Frame i of each row sees the first `reach` [rows, frames] frames."""
    visible = jnp.arange(keys.shape[1]) < reach[..., None]
    return attend(queries, KeyValues(heads_first(keys), heads_first(values)), visible), memory


def _modulated(h: jax.Array, shift: jax.Array, scale: jax.Array) -> jax.Array:
    return standardise(h, EPS) * (1 + scale) + shift


class DiTBlock(nnx.Module):
    def __init__(self, weights: Weights, config: FlowConfig) -> None:
        width, inner, hidden = config.width, config.heads * config.head_width, config.width * config.hidden_ratio
        # Not packed: attention needs three contiguous arrays, and cutting them out costs more than it saves.
        self.query, self.key, self.value = (
            Linear(weights[f"attn.to_{name}"], width, inner, bias=True) for name in "qkv"
        )
        self.out = Linear(weights["attn.to_out.0"], inner, width, bias=True)
        self.up = Linear(weights["ff.ff.0.0"], width, hidden, bias=True)
        self.down = Linear(weights["ff.ff.2"], hidden, width, bias=True)


class DiT(nnx.Module):
    """The flow's estimator: a diffusion transformer over mel frames."""

    def __init__(self, weights: Weights, config: FlowConfig) -> None:
        self.config = config
        width = config.width
        self.project_in = Linear(weights["input_embed.proj"], 4 * MEL_BINS, width, bias=True)
        position = weights["input_embed.conv_pos_embed"]
        self.position = nnx.List(
            Conv(position[name], width, width, POSITION_TAPS, groups=POSITION_GROUPS, is_long=True)
            for name in ("conv1.0", "conv2.0")
        )
        self.frequencies = weights.buffer("rotary_embed.inv_freq", config.head_width // 2, mean=0.25, std=0.1)
        self.blocks = nnx.List(DiTBlock(weights["transformer_blocks"][index], config) for index in range(config.depth))
        self.project_out = Linear(weights["proj_out"], width, MEL_BINS, bias=True)

    def layer_names(self) -> list[str]:
        return [*block_names("dit", len(self.blocks)), "flow.step"]

    def frozen(self, storage: Storage) -> "DiT":
        return storage.at_least_16_bits.copy(self, blocks=storage.freeze(self.blocks))

    def _heads(self, block: DiTBlock, x: jax.Array, rotation: Rotation) -> list[jax.Array]:
        """Queries, keys and values, each [rows, frames, heads, width]."""
        width = self.config.head_width

        def turned(x: jax.Array) -> jax.Array:
            # Upstream rotates before it splits the heads, and so reaches only the first. The rest is not copied.
            first = rotation(x[:, :, None, :width])[:, :, 0].astype(x.dtype)
            return jax.lax.dynamic_update_slice(x, jax.lax.optimization_barrier(first), (0, 0, 0))

        parts = turned(block.query(x)), turned(block.key(x)), block.value(x)
        return [part.reshape(*x.shape[:2], -1, width) for part in parts]

    def embed(self, x: jax.Array, mu: jax.Array, cond: jax.Array, spks: jax.Array, real: Any = True) -> jax.Array:
        """Each is [rows, frames, mel]. The convolutions read zeros where frames are not `real`."""
        with jax.named_scope("dit.embed"):
            position = h = self.project_in(jnp.concatenate([x, cond, mu, spks], axis=-1))
            for conv in self.position:
                position = _mish(conv(jnp.where(real, position, 0), (conv.history, 0)))
            return h + position

    def velocity(
        self, h: jax.Array, positions: jax.Array, modulations: jax.Array, attention: Attention, memories: Sequence[Any]
    ) -> tuple[jax.Array, list[Any]]:
        """From `embed`'s result at `positions` [rows or 1, frames]. Each block's attention has one of `memories`."""
        rotation, kept = Rotation.at(positions, self.frequencies[...], adjacent=True), []
        shows_inside = is_probed_inside("dit", len(self.blocks))

        def layer(block: DiTBlock, h: jax.Array, modulations: jax.Array, memory: Any) -> tuple[Any, ...]:
            with jax.named_scope("dit.attention"):
                shift, scale, gate = modulations[:3]
                queries, keys, values = self._heads(block, _modulated(h, shift, scale), rotation)
                mixed, memory = attention(queries, keys, values, memory)
                middle = gated_residual(h, gate, block.out, mixed)
                inside = [h, queries, keys, values, gate * block.out(mixed)] if shows_inside else []
            with jax.named_scope("dit.mlp"):
                shift, scale, gate = modulations[3:]
                # With no cast before it, a GPU computes the GELU as part of the product.
                hidden = jax.nn.gelu(block.up(_modulated(middle, shift, scale)))
                inside += [gate * block.down(hidden)] if shows_inside else []
                return gated_residual(middle, gate, block.down, hidden), memory, *inside

        run_layer = jax.jit(layer, inline=True)  # blocks of one storage type share one trace
        for index, (block, memory) in enumerate(zip(self.blocks, memories, strict=True)):
            h, memory, *inside = run_layer(block, h, modulations[6 * index : 6 * index + 6], memory)
            kept.append(memory)
            probe_block(f"dit.{index}", h, inside)
        return self.project(h, modulations), kept

    def project(self, h: jax.Array, modulations: jax.Array) -> jax.Array:
        """The velocity, from the last block's result."""
        scale, shift = modulations[-2:]
        return self.project_out(_modulated(h, shift, scale)).astype(jnp.float32)

    @network_call(arguments.estimator)
    def __call__(
        self,
        x: jax.Array,
        mu: jax.Array,
        cond: jax.Array,
        spks: jax.Array,
        modulations: jax.Array,
        counts: jax.Array,
        chunked: bool = False,
        attend: Callable[..., Any] = _attend_within,
    ) -> jax.Array:
        """The velocity at `x` [rows, frames, mel], of which `counts` [rows] frames are real.

        `mu` and `cond` are like `x`, `spks` is [rows, mel], and `modulations` is one entry of `TimeModulations`. If it
        is `chunked`, a frame sees only as far as the end of its own chunk.
        """
        positions, chunk = jnp.arange(x.shape[1])[None], self.config.chunk_frames if chunked else x.shape[1]
        reach = jnp.minimum((positions // chunk + 1) * chunk, jnp.maximum(counts, 1)[:, None])
        h = self.embed(x, mu, cond, jnp.broadcast_to(spks[:, None], x.shape))
        return self.velocity(h, positions, modulations, partial(attend, reach), [None] * len(self.blocks))[0]


def token_room(frames: int) -> int:
    return -(-frames // TOKEN_FRAMES) + LOOKAHEAD_TOKENS


class TokenEncoder(nnx.Module):
    def __init__(self, weights: Weights, config: FlowConfig) -> None:
        lookahead, width = weights["pre_lookahead_layer"], config.lookahead_width
        self.embedding = Embedding(weights.param("input_embedding.weight", config.speech_tokens, MEL_BINS, std=1.0))
        self.speaker = Linear(weights["spk_embed_affine_layer"], SPEAKER_WIDTH, MEL_BINS, bias=True)
        self.ahead = Conv(lookahead["conv1"], MEL_BINS, width, LOOKAHEAD_TOKENS + 1)
        self.behind = Conv(lookahead["conv2"], width, MEL_BINS, 3)

    def __call__(self, tokens: jax.Array, speakers: jax.Array, frames: int) -> tuple[jax.Array, jax.Array]:
        """mu [rows, frames, mel] and spks [speakers, mel]. `tokens` run 3 past `frames`, and −1 is padding."""
        with jax.named_scope("flow.encode"):
            embedded = jnp.where(tokens[..., None] < 0, 0, self.embedding.rows(tokens))
            ahead = jax.nn.leaky_relu(self.ahead(embedded), 0.01)
            context = self.behind(
                jnp.where(tokens[:, :-LOOKAHEAD_TOKENS, None] < 0, 0, ahead), (self.behind.history, 0)
            )
            mu = jnp.repeat(embedded[:, :-LOOKAHEAD_TOKENS] + context, TOKEN_FRAMES, axis=1)[:, :frames]
            lengths = jnp.maximum(jnp.linalg.norm(speakers, axis=-1, keepdims=True), 1e-12)
            return mu, self.speaker(speakers / lengths)


class Flow(nnx.Module):
    """Flow matching from speech tokens to a mel."""

    def __init__(self, weights: Weights, config: FlowConfig) -> None:
        self.config = config
        self.encoder = TokenEncoder(weights, config)
        self.estimator = DiT(weights[ESTIMATOR], config)
        self.modulations: Any = TimeModulations(weights[ESTIMATOR], config)  # once frozen, its table for TIMES

    @network_call(arguments.flow)
    def __call__(
        self,
        x: jax.Array,
        t: jax.Array,
        tokens: jax.Array,
        speaker: jax.Array,
        prompt_mel: jax.Array,
        lengths: jax.Array,
    ) -> jax.Array:
        """The velocity, without guidance, at `x` [batch, frames, mel] and time `t` [batch]: 0 is noise, 1 the mel.

        `tokens` [batch, frames / 2] are the voice's and then the speech's. `speaker` is [batch, 192], and `prompt_mel`
        [batch, at most frames, mel] is the voice's, padded with zeros. `lengths` [batch] counts the real frames.
        """
        frames = x.shape[1]
        tokens = jnp.where(within(-(-lengths // TOKEN_FRAMES), tokens.shape[1]), tokens, -1)
        tokens = jnp.pad(tokens, ((0, 0), (0, token_room(frames) - tokens.shape[1])), constant_values=-1)
        mu, spks = self.encoder(tokens, speaker, frames)
        cond = jnp.pad(prompt_mel, ((0, 0), (0, frames - prompt_mel.shape[1]), (0, 0)))
        modulations = self.modulations(jnp.asarray(t)).swapaxes(0, 1)[:, :, None]
        return self.estimator(x, mu, cond, spks, modulations, lengths)

    def frozen(self, storage: Storage) -> "Flow":
        encoder = storage.of_kind("f32").freeze(self.encoder)  # under a thousandth of the flow's work
        return storage.copy(self, encoder=encoder, modulations=stored(self.modulations(TIMES, storage)))
