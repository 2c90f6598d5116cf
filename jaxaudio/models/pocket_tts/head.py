"""The sampler head: a small network that turns a hidden vector and noise into one latent."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaudio.models.pocket_tts.config import HeadConfig
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.modulated import modulated_mlp
from jaxaudio.nn.norms import standardise
from jaxaudio.nn.storage import stored
from jaxaudio.weights.loading import Tensor, Weights, namespace

_EPS = 1e-6
_FREQUENCIES = 128
_TIME_INPUTS = {"lsd": 2, "flow_matching": 1, "drifting": 0, "pointwise": 0}


class _Mlp(nnx.Module):
    def __init__(self, weights: Weights, inputs: int, width: int, storage: str) -> None:
        self.first = Linear.load(weights[0], inputs, width, storage, bias=True)
        self.second = Linear.load(weights[2], width, width, storage, bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.second(jax.nn.silu(self.first(x).astype(jnp.float32))).astype(jnp.float32)


class _TimeEmbedding(nnx.Module):
    def __init__(self, weights: Weights, width: int) -> None:
        self.frequencies = stored(weights.take("freqs", _FREQUENCIES, mean=0.5, std=0.25))
        self.mlp = _Mlp(weights["mlp"], 2 * _FREQUENCIES, width, "f32")
        self.gain = stored(weights["mlp"][3].take("alpha", width, mean=1.0))

    def __call__(self, time: jax.Array) -> jax.Array:
        angles = time[:, None] * self.frequencies
        u = self.mlp(jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1))
        # Not an RMS norm: upstream divides by the unbiased deviation without centring.
        return u * self.gain * jax.lax.rsqrt(u.var(-1, ddof=1, keepdims=True) + 1e-5)


def _affine(block: Weights, width: int, parts: int) -> Tensor:
    """A block's modulation layer, [parts * width, width + 1], with its bias as the last column."""
    layer = block["adaLN_modulation.1"]
    weight, bias = layer.take("weight", parts * width, width), layer.take("bias", parts * width)
    return namespace(weight, bias).concatenate([weight, bias[:, None]], axis=1)


def _block_modulation(block: Weights, width: int) -> list[Tensor]:
    """The layers that give gain, offset and gate, with the norm's own weight and bias folded into the first two."""
    shift, scale, gate = _affine(block, width, 3).reshape(3, width, width + 1)
    factor = scale + np.eye(1, width + 1, width, np.float32)  # 1 + scale
    weight, bias = block["in_ln"].take("weight", width, mean=1.0), block["in_ln"].take("bias", width)
    return [weight[:, None] * factor, bias[:, None] * factor + shift, gate]


class SamplerHead(nnx.Module):
    def __init__(self, weights: Weights, config: HeadConfig, hidden: int, latent: int, storage: str) -> None:
        width = config.dim
        blocks = [weights["res_blocks"][index] for index in range(config.depth)]
        final = weights["final_layer"]
        self.kind = config.type
        self.times = nnx.List(_TimeEmbedding(weights["time_embed"][i], width) for i in range(_TIME_INPUTS[self.kind]))
        self.condition = Linear.load(weights["cond_embed"], hidden, width, storage, bias=True)
        # Every block's modulation depends on the same vector, so they are one product.
        parts = [part for block in blocks for part in _block_modulation(block, width)]
        parts.append(_affine(final, width, 2))
        joined = namespace(*parts).concatenate(parts)
        self.modulation = Linear(joined[:, :-1], joined[:, -1], storage)
        self.entry = Linear.load(weights["input_proj"], latent, width, storage, bias=True)
        self.mlps = nnx.List(_Mlp(block["mlp"], width, width, storage) for block in blocks)
        self.exit = Linear.load(final["linear"], width, latent, storage, bias=True)

    @property
    def takes_steps(self) -> bool:
        return len(self.times) > 0

    def embed_time(self, step: jax.Array | int, steps: jax.Array) -> jax.Array | float:
        """For `step` of each row's `steps` [rows]: the mean embedding of its start and, for lsd, its end."""
        embeddings = [embed((step + offset) / steps) for offset, embed in enumerate(self.times)]
        return sum(embeddings) / len(embeddings) if embeddings else 0.0

    def _velocity(self, condition: jax.Array, x: jax.Array) -> jax.Array:
        modulation = self.modulation(jax.nn.silu(condition)).astype(jnp.float32)
        h = self.entry(x).astype(jnp.float32)
        for index, mlp in enumerate(self.mlps):
            h = modulated_mlp(h, mlp.first, mlp.second, modulation, 3 * index * h.shape[1], _EPS)
        shift, scale = jnp.split(modulation[:, -2 * h.shape[1] :], 2, axis=1)
        return self.exit(standardise(h, _EPS) * (1 + scale) + shift).astype(jnp.float32)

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
