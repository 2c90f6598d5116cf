"""The language model, which turns text into speech tokens, and its sampler."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.models.cosyvoice3.config import LMConfig
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.norms import RMSNorm
from jaxaudio.nn.qwen import QwenShape, qwen_block
from jaxaudio.nn.storage import Matrix
from jaxaudio.nn.transformer import Heads, Transformer
from jaxaudio.runtime.sampling import best, nucleus, pick
from jaxaudio.weights.loading import Weights

UNREAD = ("llm.model.lm_head.weight",)


class SpeechLM(nnx.Module):
    def __init__(self, weights: Weights, config: LMConfig, storage: str) -> None:
        self.config = config
        qwen, width = weights["llm.model.model"], config.width
        heads = Heads(config.heads, config.key_value_heads, width // config.heads, config.rope_base)
        shape = QwenShape(width, config.hidden, heads, config.eps, qkv_bias=True)
        self.text_embedding = Matrix(qwen.take("embed_tokens.weight", config.text_tokens, width, std=1.0), storage)
        self.speech_embedding = Matrix(
            weights.take("speech_embedding.weight", config.vocabulary, width, std=1.0), storage
        )
        blocks = [qwen_block(qwen["layers"][index], shape, storage) for index in range(config.layers)]
        self.transformer = Transformer("lm", heads, blocks)
        self.norm = RMSNorm(qwen["norm"], width, config.eps)
        self.head = Linear.load(weights["llm_decoder"], width, config.vocabulary, storage)

    def embed(self, inputs: jax.Array) -> jax.Array:
        """Text ids are as they are; a speech token t is written ~t, which is negative."""
        return jnp.where(inputs[..., None] < 0, self.speech_embedding.rows(~inputs), self.text_embedding.rows(inputs))

    def logits(self, hidden: jax.Array) -> jax.Array:
        """[rows, width] to float32 [rows, vocabulary]."""
        return self.head(self.norm(hidden)).astype(jnp.float32)


def candidates(config: LMConfig, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The `top_k` likeliest ids [rows, top_k], and their probabilities, which are zero outside the nucleus."""
    scores, ids = best(logits, config.top_k)
    return ids, nucleus(jnp.exp(scores - jax.nn.logsumexp(logits, axis=-1, keepdims=True)), config.top_p)


def sample(config: LMConfig, logits: jax.Array, history: jax.Array, draws: jax.Array) -> jax.Array:
    """Repetition-aware sampling: a pick that is frequent in `history` [rows, window] is drawn again from all the rest.

    `draws` [rows, 2] are uniform. A negative first draw takes the likeliest id, whatever the history.
    """
    ids, shares = candidates(config, logits)
    first = jnp.take_along_axis(ids, pick(shares, jnp.maximum(draws[:, 0], 0))[:, None], axis=1, mode="clip")
    repeats = (history == first).sum(-1) >= config.window * config.repeat_share
    others = jax.nn.softmax(jnp.where(jnp.arange(logits.shape[1]) == first, -jnp.inf, logits))
    return jnp.where(repeats & (draws[:, 0] >= 0), pick(others, draws[:, 1]), first[:, 0])
