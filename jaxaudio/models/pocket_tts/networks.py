"""The language model and its sampler head."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaudio.models.pocket_tts import arguments
from jaxaudio.models.pocket_tts.config import HeadConfig, PocketConfig
from jaxaudio.nn.attention import KeyValues, causal, heads_first, within
from jaxaudio.nn.block import Block, Heads, ScaledLinear, gelu, silu
from jaxaudio.nn.chain.grid import Place
from jaxaudio.nn.chain.recorder import Chain, can_chain, can_multiply
from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.linear import Embedding, Linear
from jaxaudio.nn.network_call import network_call
from jaxaudio.nn.norms import LayerNorm, standardise
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import target
from jaxaudio.nn.transformer import Cache, Transformer
from jaxaudio.weights.loading import Tensor, Weights, namespace

NORM_EPS = 1e-5
_HEAD_EPS = 1e-6
_FREQUENCIES = 128
_TIME_INPUTS = {"lsd": 2, "flow_matching": 1, "drifting": 0, "pointwise": 0}


def pocket_block(layer: Weights, width: int, hidden: int, heads: Heads, scaled: bool = False) -> Block:
    """The layer that the language model and Mimi share. With `scaled`, each branch has a learnt scale."""

    def branch_end(weights: Weights, inputs: int, scale: str) -> Linear | ScaledLinear:
        linear = Linear(weights, inputs, width)
        return ScaledLinear(linear, layer[scale].param("scale", width, mean=0.3)) if scaled else linear

    attention = layer["self_attn"]
    return Block(
        LayerNorm(layer["norm1"], width, NORM_EPS),
        [Linear(attention["in_proj"], width, (heads.queries + 2 * heads.key_values) * heads.width)],
        branch_end(attention["out_proj"], heads.queries * heads.width, "layer_scale_1"),
        LayerNorm(layer["norm2"], width, NORM_EPS),
        [Linear(layer["linear1"], width, hidden)],
        branch_end(layer["linear2"], hidden, "layer_scale_2"),
        gelu,
    )


class _Mlp(nnx.Module):
    def __init__(self, weights: Weights, inputs: int, width: int) -> None:
        self.first = Linear(weights[0], inputs, width, bias=True)
        self.second = Linear(weights[2], width, width, bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.second(jax.nn.silu(self.first(x).astype(jnp.float32))).astype(jnp.float32)


class _TimeEmbedding(nnx.Module):
    def __init__(self, weights: Weights, width: int) -> None:
        self.frequencies = weights.buffer("freqs", _FREQUENCIES, mean=0.5, std=0.25)
        self.mlp = _Mlp(weights["mlp"], 2 * _FREQUENCIES, width)
        self.gain = weights["mlp"][3].param("alpha", width, mean=1.0)

    def __call__(self, time: jax.Array) -> jax.Array:
        angles = time[..., None] * self.frequencies[...]
        u = self.mlp(jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1))
        # Not an RMS norm: upstream divides by the unbiased deviation without centring.
        return u * self.gain[...] * jax.lax.rsqrt(u.var(-1, ddof=1, keepdims=True) + 1e-5)


def _mean_embedding(embeddings: nnx.List, times: Sequence[jax.Array]) -> jax.Array | float:
    return sum(embed(time) for embed, time in zip(embeddings, times, strict=True)) / max(1, len(times))


class _HeadBlock(nnx.Module):
    def __init__(self, weights: Weights, width: int) -> None:
        self.modulation = Linear(weights["adaLN_modulation.1"], width, 3 * width, bias=True)
        self.norm = LayerNorm(weights["in_ln"], width, _HEAD_EPS)
        self.mlp = _Mlp(weights["mlp"], width, width)


class SamplerHead(nnx.Module):
    """A small network that turns a hidden vector and noise into one latent."""

    def __init__(self, weights: Weights, config: HeadConfig, hidden: int, latent: int) -> None:
        width, self.kind = config.dim, config.type
        self.times = nnx.List(_TimeEmbedding(weights["time_embed"][i], width) for i in range(_TIME_INPUTS[self.kind]))
        self.condition = Linear(weights["cond_embed"], hidden, width, bias=True)
        self.entry = Linear(weights["input_proj"], latent, width, bias=True)
        self.blocks = nnx.List(_HeadBlock(weights["res_blocks"][index], width) for index in range(config.depth))
        self.last_modulation = Linear(weights["final_layer.adaLN_modulation.1"], width, 2 * width, bias=True)
        self.exit = Linear(weights["final_layer.linear"], width, latent, bias=True)

    @network_call(arguments.head)
    def __call__(self, hidden: jax.Array, x: jax.Array, times: jax.Array) -> jax.Array:
        """The velocity at `x` [..., latent]. `times` [..., n] has a step's start and, for an "lsd" head, its end."""
        times = jnp.asarray(times, jnp.float32)
        embedded = _mean_embedding(self.times, [times[..., index] for index in range(len(self.times))])
        condition, h = jax.nn.silu(self.condition(hidden) + embedded), self.entry(x)
        for block in self.blocks:
            shift, scale, gate = jnp.split(block.modulation(condition), 3, axis=-1)
            h = h + gate * block.mlp(block.norm(h) * (1 + scale) + shift)
        shift, scale = jnp.split(self.last_modulation(condition), 2, axis=-1)
        return self.exit(standardise(h, _HEAD_EPS) * (1 + scale) + shift)

    def frozen(self, storage: Storage) -> "StoredHead":
        return StoredHead(self, storage)


def _affine(layer: Linear, storage: Storage) -> Tensor:
    """[out, in + 1], with the bias as the last column."""
    weight, bias = storage.read(layer.weight), storage.read(layer.bias)
    return namespace(weight, bias).concatenate([weight, bias[:, None]], axis=1)


def _folded_modulation(block: _HeadBlock, storage: Storage) -> list[Tensor]:
    """The layers that give gain, offset and gate, with the norm's own weight and bias folded into the first two."""
    weight, bias = storage.read(block.norm.weight), storage.read(block.norm.bias)
    width = len(weight)
    shift, scale, gate = _affine(block.modulation, storage).reshape(3, width, width + 1)
    factor = scale + np.eye(1, width + 1, width, np.float32)  # 1 + scale
    return [weight[:, None] * factor, bias[:, None] * factor + shift, gate]


class StoredHead(nnx.Module):
    """`SamplerHead` as the decode step runs it. The modulations all read one vector, so they are one product."""

    def __init__(self, head: SamplerHead, storage: Storage) -> None:
        self.kind, self.times = head.kind, storage.of_kind("f32").freeze(head.times)
        self.condition, self.entry, self.exit = map(storage.freeze, (head.condition, head.entry, head.exit))
        self.mlps = nnx.List(storage.freeze(block.mlp) for block in head.blocks)
        parts = [part for block in head.blocks for part in _folded_modulation(block, storage)]
        parts.append(_affine(head.last_modulation, storage))
        joined = namespace(*parts).concatenate(parts)
        self.modulation = StoredLinear(joined[:, :-1], joined[:, -1], storage.kind)

    @property
    def takes_steps(self) -> bool:
        return len(self.times) > 0

    def embed_time(self, step: jax.Array | int, steps: jax.Array) -> jax.Array | float:
        """For `step` of each row's `steps` [rows]: the mean embedding of its start and, for lsd, its end."""
        return _mean_embedding(self.times, [(step + offset) / steps for offset in range(len(self.times))])

    def can_chain(self, rows: int) -> bool:
        inner = [layer for mlp in self.mlps for layer in (mlp.first, mlp.second)]
        return can_multiply(rows, [self.condition, self.modulation, self.entry, *inner, self.exit])

    def chained(self, chain: Chain, activated: Any, x: Any, **ending: Any) -> Place:
        """`_velocity` as phases of a kernel, from the condition after its activation."""
        modulation = chain.product(activated, self.modulation)
        h = chain.product(x, self.entry)
        parts = (modulation.part(start, h.width) for start in range(0, modulation.width, h.width))
        for mlp in self.mlps:
            inner = chain.product(h, mlp.first, eps=_HEAD_EPS, gain=next(parts), offset=next(parts), activation=silu)
            h = chain.product(inner, mlp.second, gate=next(parts), residual=h)
            chain.repeats(2)
        return chain.product(h, self.exit, eps=_HEAD_EPS, offset=next(parts), gain=next(parts), gain_base=1, **ending)

    def _velocity(self, condition: jax.Array, x: jax.Array) -> jax.Array:
        if self.can_chain(len(x)):
            velocity = self.chained(chain := Chain(len(x)), jax.nn.silu(condition), x)
            chain.run("head")
            return chain[velocity][0]
        modulation = self.modulation(jax.nn.silu(condition)).astype(jnp.float32)
        h = self.entry(x).astype(jnp.float32)
        parts = iter(jnp.split(modulation, modulation.shape[1] // h.shape[1], axis=1))
        for mlp in self.mlps:
            gain, offset, gate = next(parts), next(parts), next(parts)
            h = h + gate * mlp.second(silu(mlp.first(standardise(h, _HEAD_EPS) * gain + offset)))
        shift, scale = parts
        return self.exit(standardise(h, _HEAD_EPS) * (1 + scale) + shift).astype(jnp.float32)

    def one_step(self, hidden: jax.Array, noise: jax.Array, time: jax.Array | float) -> jax.Array:
        """Latents [rows, latent] in a single step, given its `embed_time`."""
        velocity = self._velocity(self.condition(hidden).astype(jnp.float32) + time, noise)
        return velocity if self.kind == "drifting" else noise + velocity

    def many_steps(self, hidden: jax.Array, noise: jax.Array, steps: jax.Array) -> jax.Array:
        """Latents after each row's own number of `steps`."""
        condition = self.condition(hidden).astype(jnp.float32)

        def advance(step: jax.Array, x: jax.Array) -> jax.Array:
            velocity = self._velocity(condition + self.embed_time(step, steps), x)
            return jnp.where((step < steps)[:, None], x + velocity / steps[:, None], x)

        return jax.lax.fori_loop(0, steps.max(), advance, noise)


def _after(first: jax.Array, rest: jax.Array) -> jax.Array:
    """`first` [width] before each row of `rest` [batch, time, width]."""
    return jnp.concatenate([jnp.broadcast_to(first, (rest.shape[0], 1, rest.shape[2])), rest], axis=1)


class LanguageModel(nnx.Module):
    """Reads a voice and text, then gives one hidden vector for each frame."""

    def __init__(self, weights: Weights, config: PocketConfig) -> None:
        language, backbone, table = config.flow_lm, config.flow_lm.transformer, config.flow_lm.lookup_table
        width, latent = backbone.d_model, config.mimi.quantizer.dimension
        self.hidden_width = language.z_dim or width
        rows = weights["conditioner.embed"].param("weight", table.n_bins + 1, table.rank or table.dim, std=1.0)
        self.embeddings = Embedding(rows)
        self.widen_text = Linear(weights["conditioner.proj"], table.rank, table.dim) if table.rank else None
        has_opening = language.insert_bos_before_voice
        self.voice_opening = weights.param("bos_before_voice", 1, 1, width, std=1.0) if has_opening else None
        self.first_latent = weights.param("bos_emb", latent, std=1.0)
        self.latent_mean = weights.buffer("emb_mean", latent)
        self.latent_std = weights.buffer("emb_std", latent, mean=1.0)
        self.widen_latent = Linear(weights["input_linear"], latent, width)
        hidden = backbone.dim_feedforward or width * backbone.hidden_scale
        layers = (weights["transformer.layers"][index] for index in range(backbone.num_layers))
        blocks = [pocket_block(layer, width, hidden, backbone.heads) for layer in layers]
        self.backbone = Transformer("lm", backbone.heads, blocks)
        self.norm = LayerNorm(weights["out_norm"], width, NORM_EPS)
        self.narrow = Linear(weights["z_proj"], width, language.z_dim) if language.z_dim else None
        self.eos = Linear(weights["out_eos"], self.hidden_width, 1, bias=True)
        self.head: Any = SamplerHead(weights["flow_net"], language.flow, self.hidden_width, latent)

    def embed_text(self, tokens: jax.Array) -> jax.Array:
        rows = self.embeddings.rows(tokens)
        return rows if self.widen_text is None else self.widen_text(rows)

    def _outputs(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        hidden = self.norm(x)
        if self.narrow is not None:
            hidden = self.narrow(hidden).astype(jnp.float32)
        return hidden, self.eos(hidden)[..., 0]

    def _voice_keys(self, voice: jax.Array, lengths: jax.Array) -> tuple[Cache, jax.Array]:
        """Each layer's keys and values for a voice, and how many of their positions are real."""
        if voice.ndim > 3:
            layers = voice.swapaxes(0, 1)
            return tuple(KeyValues(heads_first(layer[:, 0]), heads_first(layer[:, 1])) for layer in layers), lengths
        if self.voice_opening is not None:
            voice, lengths = _after(self.voice_opening[0, 0], voice), lengths + 1
        visible = causal(within(lengths, voice.shape[1]))
        return self.backbone.teacher_forced(voice, jnp.zeros_like(lengths), visible)[1], lengths

    @network_call(arguments.lm)
    def __call__(
        self, voice: jax.Array, tokens: jax.Array, latents: jax.Array, lengths: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Teacher-forced: each frame's hidden vector [batch, frames, hidden] and end logit, given the frames before it.

        `voice` is the encoder's rows [batch, positions, width], or it stacks voices' `cache`, as [batch, layers, 2,
        positions, kv_heads, width]. `tokens` is [batch, tokens], and `latents` [batch, frames, latent] are normalised.
        `lengths` [batch, 2] counts the real positions and tokens.
        """
        frames, (before, starts) = latents.shape[1], self._voice_keys(voice, lengths[:, 0])
        fed = _after(self.first_latent[...], latents[:, :-1])
        x = jnp.concatenate([self.embed_text(tokens), self.widen_latent(fed)], axis=1)
        real = jnp.pad(within(lengths[:, 1], tokens.shape[1]), ((0, 0), (0, frames)), constant_values=True)
        sees_voice = jnp.repeat(within(starts, before[0].keys.shape[1])[:, None], x.shape[1], axis=1)
        positions = starts[:, None] + real.cumsum(axis=1) - 1
        x, _ = self.backbone.teacher_forced(x, positions, jnp.concatenate([sees_voice, causal(real)], axis=2), before)
        return self._outputs(x[:, -frames:])

    @network_call(arguments.prefill)
    def prefill(self, voice: jax.Array, tokens: jax.Array, lengths: jax.Array, frames: int) -> tuple[Cache, jax.Array]:
        """For `step`: a cache that has read the voice and the text, with room for `frames` more, and its lengths."""
        before, starts = self._voice_keys(voice, lengths[:, 0])
        room = (0, 0), (0, tokens.shape[1] + frames), (0, 0)
        cache = jax.tree.map(lambda half: jnp.pad(half, room), before)
        return self.backbone(self.embed_text(tokens), cache, starts)[1], starts + lengths[:, 1]

    @network_call(arguments.step)
    def step(self, latent: jax.Array, cache: Cache, lengths: jax.Array) -> tuple[jax.Array, jax.Array, Cache]:
        """Feed `latent` [rows, latent] at positions `lengths`. Returns the hidden vectors, end logits and cache."""
        return self.step_sharing(latent, cache, lengths, None)

    def step_sharing(
        self, latent: jax.Array, cache: Cache, lengths: jax.Array, shared: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, Cache]:
        x, cache = self.backbone(self.widen_latent(latent)[:, None], cache, lengths, shared=shared)
        return *self._outputs(x[:, 0]), cache

    def can_chain(self, rows: int, cache: Cache) -> bool:
        backbone, around = self.backbone, [self.widen_latent] + [self.narrow] * (self.narrow is not None)
        fits = can_chain(rows, backbone.blocks, backbone.heads, cache) and can_multiply(rows, around)
        return fits and self.head.can_chain(rows) and target().probe_sink is None

    def chained_frames(
        self, latent: jax.Array, cache: Cache, lengths: jax.Array, noise: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array, Cache]:
        """One launch that takes `step` and then the head's `one_step`, for each of `lengths` [steps, rows].

        Returns every step's latents, hidden vectors and end logits, and the cache.
        """
        backbone, head, chain = self.backbone, self.head, Chain(len(latent), len(noise))
        (previous, made), drawn = chain.carried(latent), chain.given(noise, each_step=True)
        x = chain.product(previous, self.widen_latent)
        x = chain.layers(x, backbone.blocks, backbone.heads, cache, lengths)[-1]
        last, norm = (chain.product(x, self.narrow, norm=self.norm), None) if self.narrow else (x, self.norm)
        bias = (head.condition.bias + head.embed_time(0, jnp.ones(1))).reshape(-1)
        activated = chain.product(last, head.condition, norm=norm, bias=bias, activation=silu)
        head.chained(chain, activated, drawn, residual=None if head.kind == "drifting" else drawn, out=made)
        cache = chain.run("frames")
        return chain[made], *self._outputs(chain[x]), cache

    def frozen_with(self, storage: Storage, around: Storage) -> "LanguageModel":
        """`storage` is the backbone's; the small, more sensitive layers `around` it have their own."""
        return around.copy(self, backbone=storage.freeze(self.backbone), eos=storage.of_kind("f32").freeze(self.eos))
