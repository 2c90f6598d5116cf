"""Mimi, the causal codec between 24 kHz audio and one latent per 80 ms. Both directions are streamed."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.models.pocket_tts import arguments
from jaxaudio.models.pocket_tts.config import MimiConfig, PocketConfig, WindowConfig
from jaxaudio.models.pocket_tts.networks import pocket_block
from jaxaudio.models.pocket_tts.seanet import SEANet
from jaxaudio.nn.attention import attend_window
from jaxaudio.nn.conv import Conv, Stream
from jaxaudio.nn.freeze import Derived
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.network_call import network_call
from jaxaudio.nn.target import target
from jaxaudio.nn.transformer import Cache, Transformer
from jaxaudio.weights.loading import Tensor, Weights


class MimiState(NamedTuple):
    tails: list[jax.Array]
    window: Cache


class _Window(nnx.Module):
    """A transformer over a sliding window, between optional changes of width."""

    def __init__(self, name: str, weights: Weights, config: WindowConfig) -> None:
        width, inputs, outputs = config.d_model, config.input_dimension, config.output_dimensions[0]
        layers = (weights["transformer.layers"][index] for index in range(config.num_layers))
        blocks = [pocket_block(layer, width, config.dim_feedforward, config.heads, scaled=True) for layer in layers]
        self.transformer = Transformer(name, config.heads, blocks)
        self.reach = config.context - 1
        self.entry = Linear(weights["input_proj"], inputs, width) if inputs != width else None
        self.exit = Linear(weights["output_projs.0"], width, outputs) if outputs != width else None

    def __call__(
        self, x: jax.Array, past: Cache | None, starts: jax.Array, follows: jax.Array | None = None
    ) -> tuple[jax.Array, Cache]:
        past = past or self.transformer.blank_cache(x.shape[0], self.reach, flat=target().platform == "gpu")
        attention = partial(attend_window, follows=follows)
        x, past = self.transformer(x if self.entry is None else self.entry(x), past, starts, attention)
        return x if self.exit is None else self.exit(x), past


def _resume(
    state: MimiState | None, frames_done: jax.Array, follows: jax.Array | None = None
) -> tuple[Stream, Cache | None]:
    """A row with no frames done starts afresh, whatever its state holds."""
    if state is None:
        return Stream(), None
    started = frames_done > 0
    window = jax.tree.map(
        lambda leaf: jnp.where(jnp.repeat(started, len(leaf) // len(started))[:, None, None], leaf, 0), state.window
    )
    return Stream(state.tails, started, follows), window


def _by_input(taps: Tensor) -> Tensor:
    """[width, 1, 2 * stride] to [2, stride, width]: the taps for the present input, then those for the one before."""
    return taps.reshape(len(taps), 2, -1).transpose(1, 2, 0)


class MimiDecoder(nnx.Module):
    def __init__(self, weights: Weights, config: MimiConfig) -> None:
        seanet, window = config.decoder_seanet or config.seanet, config.decoder_transformer or config.transformer
        self.stride = config.steps_per_frame(seanet)
        latent, width = config.quantizer.dimension, config.quantizer.output_dimension
        self.latent_width = latent
        self.widen = Conv(weights["quantizer.output_proj"], latent, width, 1, bias=False)
        taps = weights["upsample.convtr.convtr"].param("weight", width, 1, 2 * self.stride, std=0.7)
        self.upsample_taps = Derived(_by_input, taps=taps)
        self.window = _Window("mimi", weights["decoder_transformer"], window)
        self.seanet = SEANet("seanet", weights["decoder.model"], seanet, decoding=True, steps=self.stride)
        # The fewest frames in a row that the next row can continue.
        self.frames_to_follow = -(-max(self.window.reach, self.seanet.history) // self.stride)

    @network_call(arguments.codec)
    def __call__(self, latents: jax.Array) -> jax.Array:
        """[rows, frames, latent] to float32 [rows, samples]. It is causal, so padding at the end changes nothing."""
        return self.continued(latents, None, jnp.zeros(latents.shape[0], jnp.int32))[0]

    def continued(
        self, latents: jax.Array, state: MimiState | None, frames_done: jax.Array, follows: jax.Array | None = None
    ) -> tuple[jax.Array, MimiState]:
        stream, past = _resume(state, frames_done, follows)
        x = stream.extend(self.widen(latents), 1)[:, :, None]
        x = x[:, 1:] * self.upsample_taps[0] + x[:, :-1] * self.upsample_taps[1]
        x, past = self.window(x.reshape(x.shape[0], -1, x.shape[-1]), past, frames_done * self.stride, follows)
        return self.seanet(x, stream)[..., 0].astype(jnp.float32), MimiState(stream.tails, past)


class VoiceEncoder(nnx.Module):
    """Mimi's encoder and the speaker projection."""

    def __init__(self, weights: Weights, config: PocketConfig) -> None:
        mimi, own = config.mimi, weights["mimi"]
        width, stride = mimi.seanet.dimension, mimi.steps_per_frame(mimi.seanet)
        inner, self.frame_samples = mimi.inner_dim or width, mimi.frame_samples
        self.seanet = SEANet("encoder", own["encoder.model"], mimi.seanet, decoding=False)
        self.window = _Window("encoder.window", own["encoder_transformer"], mimi.transformer)
        self.downsample = Conv(own["downsample.conv.conv"], width, inner, 2 * stride, bias=False, stride=stride)
        self.speaker = Linear(weights["flow_lm"], inner, config.flow_lm.transformer.d_model, name="speaker_proj_weight")

    @network_call(arguments.encoder)
    def __call__(
        self, audio: jax.Array, state: MimiState | None, frames_done: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], MimiState]:
        """[rows, samples] to latents [rows, frames, inner] and their rows for the language model."""
        stream, past = _resume(state, frames_done)
        x, past = self.window(self.seanet(audio[..., None], stream), past, frames_done * self.downsample.stride)
        latents = stream.run(self.downsample, x, replicate=True)
        return (latents, self.speaker(latents)), MimiState(stream.tails, past)
