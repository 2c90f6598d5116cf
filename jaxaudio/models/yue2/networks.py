"""The two transformer stacks of YuE2-3B: one predicts tokens, the other the velocity of latents."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaudio.models.yue2.config import LMConfig
from jaxaudio.models.yue2.tokenizer import PLAN, SEMANTIC, Phase
from jaxaudio.nn.attention import KeyValues, attend_whole
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.norms import RMSNorm
from jaxaudio.nn.qwen import LAYER_PARTS, qwen_block
from jaxaudio.nn.storage import Matrix
from jaxaudio.nn.transformer import Cache, Transformer
from jaxaudio.weights.loading import Weights

_FLOW_PARTS = ("nar_input_layernorm", "nar_self_attn", "nar_pre_mlp_layernorm", "nar_mlp")
_HEAD_ALIGNMENT = 128  # rows; accelerators' fast products want round sizes
_TIME_FREQUENCIES = (10_000.0 ** (-np.arange(128) / 128)).astype(np.float32)


def _stack(
    name: str, weights: Weights, config: LMConfig, storage: str, packed: bool, parts: tuple[str, ...]
) -> Transformer:
    layers = (weights["model.layers"][index] for index in range(config.num_hidden_layers))
    blocks = [qwen_block(layer, config.layer, storage, packed, parts) for layer in layers]
    return Transformer(name, config.layer.heads, blocks)


class TokenNetwork(nnx.Module):
    def __init__(self, weights: Weights, config: LMConfig, storage: str, packed: bool) -> None:
        shape = config.vocab_size, config.hidden_size
        self.embedding = Matrix(weights["model.embed_tokens"].take("weight", *shape, std=1.0), storage)
        self.transformer = _stack("tokens", weights, config, storage, packed, LAYER_PARTS)
        self.norm = RMSNorm(weights["model.norm"], config.hidden_size, config.rms_norm_eps)

    def __call__(self, ids: jax.Array, cache: Cache, starts: jax.Array) -> tuple[jax.Array, Cache]:
        """`ids` [batch, time] from positions `starts` [batch], to the last one's normalised state [batch, width]."""
        x, cache = self.transformer(self.embedding.rows(ids), cache, starts)
        return self.norm(x[:, -1]), cache


def token_networks(weights: Weights, config: LMConfig, storage: str, packed: bool) -> dict[str, nnx.Module]:
    """The "trunk", and for each phase a head with only the rows that it can sample."""
    # The largest tensors load first, so that their float32 copies do not come on top of everything else.
    heads = _heads(weights, config, storage)
    return {**heads, "trunk": TokenNetwork(weights, config, storage, packed)}


def _heads(weights: Weights, config: LMConfig, storage: str) -> dict[str, Linear]:
    whole = weights["lm_head"].take("weight", config.vocab_size, config.hidden_size)

    def head(phase: Phase) -> Linear:
        return Linear(whole[np.pad(phase.ids, (0, -len(phase.ids) % _HEAD_ALIGNMENT), "edge")], None, storage)

    return {phase.name: head(phase) for phase in (PLAN, SEMANTIC)}


class FlowNetwork(nnx.Module):
    def __init__(self, weights: Weights, config: LMConfig, storage: str, packed: bool) -> None:
        width = config.hidden_size
        table = weights["latent_pos_embed"].take("pe", config.max_latent_frames, width, std=0.7)
        self.positions = Matrix(table, "bf16" if storage == "int8" else storage)
        # These four are too small for their storage to matter, and every value passes through them.
        self.enter = Linear.load(weights["vae2llm"], config.latent_dim, width, "f32", bias=True)
        self.leave = Linear.load(weights["llm2vae"], width, config.latent_dim, "f32", bias=True)
        self.time_in = Linear.load(weights["time_embedder.mlp.0"], 2 * len(_TIME_FREQUENCIES), width, "f32", bias=True)
        self.time_out = Linear.load(weights["time_embedder.mlp.2"], width, width, "f32", bias=True)
        self.transformer = _stack("flow", weights, config, storage, packed, _FLOW_PARTS)
        self.norm = RMSNorm(weights["model.norm"], width, config.rms_norm_eps)
        self.shift, self.latent_dim = config.timestep_shift, config.latent_dim

    def _embed_time(self, time: jax.Array) -> jax.Array:
        angles = self.shift * time / (1 + (self.shift - 1) * time) * _TIME_FREQUENCIES
        return self.time_out(jax.nn.silu(self.time_in(jnp.concatenate([jnp.cos(angles), jnp.sin(angles)]))))

    def velocity(
        self,
        latents: jax.Array,
        time: jax.Array,
        frames: jax.Array,
        cache: Cache,
        cached: jax.Array,
        flash: bool,
        tile_rows: int,
    ) -> jax.Array:
        """`latents` [rung, latent] has its `frames` from row 1, and one boundary row on each side of them.

        Every row attends to those rows and to the first `cached` positions of the token stack's one-row `cache`.
        """
        row = jnp.arange(len(latents))
        is_frame = (row >= 1) & (row <= frames)
        x = self.enter(jnp.where(is_frame[:, None], latents, 0)) + self._embed_time(time) + self.positions.rows(row)
        attention = partial(_attend_beside, cached=cached, rows=frames + 2, flash=flash, tile_rows=tile_rows)
        x, _ = self.transformer(x[None], cache, cached[None], attention)
        return self.leave(self.norm(x[0]))


def _attend_beside(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    memory: KeyValues,
    positions: jax.Array,
    *,
    cached: jax.Array,
    rows: jax.Array,
    flash: bool,
    tile_rows: int,
) -> tuple[jax.Array, None]:
    def joined(old: jax.Array, new: jax.Array) -> jax.Array:
        """The real keys come first and without a gap, so that one length hides all the padding."""
        new = new.astype(old.dtype)
        both = jnp.concatenate([old.swapaxes(0, 1)[None], new], axis=1)
        return jax.lax.dynamic_update_slice_in_dim(both, new, cached, axis=1)

    keys, values = joined(memory.keys, keys), joined(memory.values, values)
    return attend_whole(queries, keys, values, (cached + rows)[None], flash, tile_rows), None
