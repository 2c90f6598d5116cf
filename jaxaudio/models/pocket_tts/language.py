"""The language model: reads a voice and text, then yields one hidden vector per frame."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.models.pocket_tts.config import PocketConfig
from jaxaudio.models.pocket_tts.head import SamplerHead
from jaxaudio.models.pocket_tts.layers import NORM_EPS, pocket_block
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.norms import LayerNorm
from jaxaudio.nn.storage import Matrix, stored
from jaxaudio.nn.transformer import Cache, Transformer
from jaxaudio.weights.loading import Weights


class LanguageModel(nnx.Module):
    def __init__(self, weights: Weights, config: PocketConfig, storage: str, head_storage: str) -> None:
        """`storage` is the backbone's; the small, more sensitive layers around it use `head_storage`."""
        language, backbone, table = config.flow_lm, config.flow_lm.transformer, config.flow_lm.lookup_table
        width, latent = backbone.d_model, config.mimi.quantizer.dimension
        self.hidden_width = language.z_dim or width
        embeddings = weights["conditioner.embed"].take("weight", table.n_bins + 1, table.rank or table.dim, std=1.0)
        self.embeddings = Matrix(embeddings, head_storage)
        self.widen_text = (
            Linear.load(weights["conditioner.proj"], table.rank, table.dim, head_storage) if table.rank else None
        )
        has_opening = language.insert_bos_before_voice
        self.voice_opening = stored(weights.take("bos_before_voice", 1, 1, width, std=1.0)) if has_opening else None
        self.first_latent = stored(weights.take("bos_emb", latent, std=1.0))
        self.latent_mean = stored(weights.take("emb_mean", latent))
        self.latent_std = stored(weights.take("emb_std", latent, mean=1.0))
        self.widen_latent = Linear.load(weights["input_linear"], latent, width, head_storage)
        hidden = backbone.dim_feedforward or width * backbone.hidden_scale
        layers = (weights["transformer.layers"][index] for index in range(backbone.num_layers))
        blocks = [pocket_block(layer, width, hidden, backbone.heads, storage) for layer in layers]
        self.backbone = Transformer("lm", backbone.heads, blocks)
        self.norm = LayerNorm(weights["out_norm"], width, NORM_EPS)
        self.narrow = Linear.load(weights["z_proj"], width, language.z_dim, head_storage) if language.z_dim else None
        self.eos = Linear.load(weights["out_eos"], self.hidden_width, 1, "f32", bias=True)
        self.head = SamplerHead(weights["flow_net"], language.flow, self.hidden_width, latent, head_storage)

    def embed_text(self, tokens: jax.Array) -> jax.Array:
        rows = self.embeddings.rows(tokens)
        return rows if self.widen_text is None else self.widen_text(rows)

    def step(self, latent: jax.Array, cache: Cache, lengths: jax.Array) -> tuple[jax.Array, jax.Array, Cache]:
        """Feed `latent` [rows, latent]. Returns the hidden vectors and the end-of-speech logits [rows]."""
        x, cache = self.backbone(self.widen_latent(latent)[:, None], cache, lengths)
        hidden = self.norm(x[:, 0])
        if self.narrow is not None:
            hidden = self.narrow(hidden).astype(jnp.float32)
        return hidden, self.eos(hidden)[:, 0], cache
