"""The two transformer stacks of YuE2-3B: one predicts tokens, the other the velocity of latents."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaudio.models.yue2 import arguments
from jaxaudio.models.yue2.config import LMConfig
from jaxaudio.models.yue2.text import PLAN, SEMANTIC, Phase
from jaxaudio.nn.attention import causal, within
from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.linear import Embedding, Linear
from jaxaudio.nn.network_call import network_call
from jaxaudio.nn.norms import RMSNorm
from jaxaudio.nn.qwen import LAYER_PARTS, qwen_block
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.transformer import Cache, Transformer
from jaxaudio.weights.loading import Tensor, Weights

BOUNDARY_ROWS = 2  # one on each side of the latents
_FLOW_PARTS = ("nar_input_layernorm", "nar_self_attn", "nar_pre_mlp_layernorm", "nar_mlp")
_HEAD_ALIGNMENT = 128  # rows; accelerators' fast products want round sizes
_TIME_FREQUENCIES = (10_000.0 ** (-np.arange(128) / 128)).astype(np.float32)


def _transformer(name: str, weights: Weights, config: LMConfig, parts: tuple[str, ...]) -> Transformer:
    layers = (weights["model.layers"][index] for index in range(config.num_hidden_layers))
    return Transformer(name, config.layer.heads, [qwen_block(layer, config.layer, parts) for layer in layers])


class TokenStack(nnx.Module):
    def __init__(self, weights: Weights, config: LMConfig) -> None:
        shape = config.vocab_size, config.hidden_size
        self.embedding = Embedding(weights["model.embed_tokens"].param("weight", *shape, std=1.0))
        self.transformer = _transformer("tokens", weights, config, LAYER_PARTS)

    def __call__(self, ids: jax.Array, cache: Cache, starts: jax.Array) -> tuple[jax.Array, Cache]:
        """`ids` [batch, time] from positions `starts` [batch], to the last one's state [batch, width]."""
        x, cache = self.transformer(self.embedding.rows(ids), cache, starts)
        return x[:, -1], cache


class AcousticStack(nnx.Module):
    def __init__(self, weights: Weights, config: LMConfig) -> None:
        width = config.hidden_size
        self.positions = Embedding(weights["latent_pos_embed"].buffer("pe", config.max_latent_frames, width, std=0.7))
        self.enter = Linear(weights["vae2llm"], config.latent_dim, width, bias=True)
        self.leave = Linear(weights["llm2vae"], width, config.latent_dim, bias=True)
        self.time_in = Linear(weights["time_embedder.mlp.0"], 2 * len(_TIME_FREQUENCIES), width, bias=True)
        self.time_out = Linear(weights["time_embedder.mlp.2"], width, width, bias=True)
        self.transformer = _transformer("flow", weights, config, _FLOW_PARTS)
        self.shift, self.latent_dim = config.timestep_shift, config.latent_dim

    def embed(self, latents: jax.Array, time: jax.Array, frames: jax.Array) -> jax.Array:
        """`latents` [batch, rows, latent] has its `frames` [batch] from row 1. `time` is [batch]."""
        row = jnp.arange(latents.shape[1])
        is_frame = (row >= 1) & (row <= frames[:, None])
        angles = (self.shift * time / (1 + (self.shift - 1) * time))[:, None] * _TIME_FREQUENCIES
        timing = self.time_out(jax.nn.silu(self.time_in(jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1))))
        return self.enter(jnp.where(is_frame[..., None], latents, 0)) + timing[:, None] + self.positions.rows(row)

    def frozen(self, storage: Storage) -> "AcousticStack":
        """The four linear layers are too small for their storage to matter, and every value passes through them."""
        positions, transformer = storage.at_least_16_bits.freeze(self.positions), storage.freeze(self.transformer)
        return storage.of_kind("f32").copy(self, positions=positions, transformer=transformer)


class Stacks(nnx.Module):
    """Both end in the same norm, so it is held here."""

    def __init__(self, weights: Weights, config: LMConfig) -> None:
        self.tokens, self.acoustic = TokenStack(weights, config), AcousticStack(weights, config)
        self.norm = RMSNorm(weights["model.norm"], config.hidden_size, config.rms_norm_eps)
        self.head = Linear(weights["lm_head"], config.hidden_size, config.vocab_size)

    @network_call(arguments.lm)
    def lm(self, ids: jax.Array, lengths: jax.Array) -> tuple[jax.Array, Cache]:
        """Teacher-forced: the logits [batch, time, vocabulary] after each of `ids` [batch, time], and their keys."""
        x, visible = self.tokens.embedding.rows(ids), causal(within(lengths, ids.shape[1]))
        x, keys = self.tokens.transformer.teacher_forced(x, jnp.zeros_like(lengths), visible)
        return self.head(self.norm(x)), keys

    @network_call(arguments.step)
    def step(self, ids: jax.Array, cache: Cache, starts: jax.Array) -> tuple[jax.Array, Cache]:
        """`lm` with a KV cache, to which `ids` [batch, time] are written from the positions `starts` [batch]."""
        x, cache = self.tokens.transformer(self.tokens.embedding.rows(ids), cache, starts)
        return self.head(self.norm(x)), cache

    @network_call(arguments.flow)
    def flow(self, x: jax.Array, t: jax.Array, keys: Cache, lengths: jax.Array) -> jax.Array:
        """The velocity at `x` [batch, frames, latent] and time `t` [batch]: 1 is noise, 0 the latents.

        `keys` are `lm`'s, of the prefix, the codes and the end token. `lengths` [batch, 2] counts real ids and frames.
        """
        ids, frames = lengths[:, 0], lengths[:, 1]
        x = self.acoustic.embed(jnp.pad(x, ((0, 0), (1, 1), (0, 0))), jnp.asarray(t), frames)
        real = [within(ids, keys[0].keys.shape[1]), within(frames + BOUNDARY_ROWS, x.shape[1])]
        x, _ = self.acoustic.transformer.teacher_forced(x, ids, jnp.concatenate(real, axis=1)[:, None], keys)
        return self.acoustic.leave(self.norm(x[:, 1:-1]))

    def frozen_tokens(self, storage: Storage) -> dict[str, Any]:
        """The "stack", the "norm", and for each phase a head with only the rows that it can sample."""
        # The largest tensors load first, so that their float32 copies do not come on top of everything else.
        heads = _sliced_heads(storage.read(self.head.weight), storage.at_least_8_bits.kind)
        return {**heads, "stack": storage.freeze(self.tokens), "norm": storage.freeze(self.norm)}


def _sliced_heads(whole: Tensor, storage: str) -> dict[str, StoredLinear]:
    def head(phase: Phase) -> StoredLinear:
        return StoredLinear(whole[np.pad(phase.ids, (0, -len(phase.ids) % _HEAD_ALIGNMENT), "edge")], None, storage)

    return {phase.name: head(phase) for phase in (PLAN, SEMANTIC)}
