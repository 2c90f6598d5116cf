"""Flow matching from speech tokens to a mel: the token encoder, the schedule and the guidance."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaudio.models.cosyvoice3.config import LOOKAHEAD_TOKENS, MEL_BINS, SPEAKER_WIDTH, TOKEN_FRAMES, FlowConfig
from jaxaudio.models.cosyvoice3.dit import DiT, time_modulations
from jaxaudio.nn.conv import Conv
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.storage import Matrix, stored
from jaxaudio.nn.target import probe
from jaxaudio.runtime.ode import euler_step
from jaxaudio.weights.loading import Weights, namespace

ESTIMATOR = "decoder.estimator"
EULER_STEPS = 10
_SCHEDULE = 1 - np.cos(np.linspace(0, np.pi / 2, EULER_STEPS + 1))
TIMES, STRIDES = _SCHEDULE[:-1].astype(np.float32), np.diff(_SCHEDULE).astype(np.float32)


def with_blank_branch(condition: Any) -> Any:
    """[rows, ...] to [2 · rows, ...]: the conditioned branch of the guidance, then the unconditioned."""
    xp = namespace(condition)
    return xp.concatenate([condition, xp.zeros_like(condition)])


def guided_step(estimate: Callable[[Any, Any], Any], guidance: float, x: Any, time: Any, stride: Any) -> Any:
    """One Euler step of `x` [rows, ...], traced or in NumPy. `estimate` takes both branches of `x`, and `time`."""

    def velocity(x: Any, time: Any) -> Any:
        both = estimate(namespace(x).concatenate([x, x]), time)
        return (1 + guidance) * both[: len(x)] - guidance * both[len(x) :]

    return euler_step(velocity, x, time, stride)


class TokenEncoder(nnx.Module):
    """Always float32: it is under a thousandth of the flow's work."""

    def __init__(self, weights: Weights, config: FlowConfig) -> None:
        lookahead, width = weights["pre_lookahead_layer"], config.lookahead_width
        self.embedding = Matrix(weights.take("input_embedding.weight", config.speech_tokens, MEL_BINS, std=1.0), "f32")
        self.speaker = Linear.load(weights["spk_embed_affine_layer"], SPEAKER_WIDTH, MEL_BINS, "f32", bias=True)
        self.ahead = Conv.load(lookahead["conv1"], MEL_BINS, width, LOOKAHEAD_TOKENS + 1, "f32")
        self.behind = Conv.load(lookahead["conv2"], width, MEL_BINS, 3, "f32")

    def __call__(self, tokens: jax.Array, speakers: jax.Array, frames: int) -> tuple[jax.Array, jax.Array]:
        """mu [rows, frames, mel] and spks [rows, mel]. `tokens`, padded with −1, run 3 past `frames`."""
        with jax.named_scope("flow.encode"):
            embedded = jnp.where(tokens[..., None] < 0, 0, self.embedding.rows(tokens))
            context = self.behind(jax.nn.leaky_relu(self.ahead(embedded), 0.01), (self.behind.history, 0))
            mu = jnp.repeat(embedded[:, :-LOOKAHEAD_TOKENS] + context, TOKEN_FRAMES, axis=1)[:, :frames]
            lengths = jnp.maximum(jnp.linalg.norm(speakers, axis=-1, keepdims=True), 1e-12)
            return mu, self.speaker(speakers / lengths)


class Flow(nnx.Module):
    def __init__(self, weights: Weights, config: FlowConfig, storage: str) -> None:
        self.config = config
        self.encoder = TokenEncoder(weights, config)
        self.estimator = DiT(weights[ESTIMATOR], config, storage)
        self.modulations = stored(time_modulations(weights[ESTIMATOR], config, TIMES))

    def solve(
        self, noise: jax.Array, mu: jax.Array, cond: jax.Array, spks: jax.Array, counts: jax.Array, chunked: bool
    ) -> jax.Array:
        """Carry `noise` [frames, mel] to each row's mel [rows, frames, mel]."""
        conditions = [with_blank_branch(condition) for condition in (mu, cond, spks)]

        def estimate(x: jax.Array, modulations: jax.Array) -> jax.Array:
            return self.estimator(x, *conditions, modulations, jnp.tile(counts, 2), chunked)  # type: ignore[call-arg]

        def step(x: jax.Array, moment: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            return probe("flow.step", guided_step(estimate, self.config.guidance, x, *moment)), None

        with jax.named_scope("flow.solve"):
            return jax.lax.scan(step, jnp.broadcast_to(noise, mu.shape), (self.modulations, jnp.asarray(STRIDES)))[0]
