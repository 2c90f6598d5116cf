"""Mimi, the causal codec between 24 kHz audio and one latent per 80 ms. Both directions are streamed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.models.pocket_tts import arguments
from jaxaudio.models.pocket_tts.config import MimiConfig, PocketConfig, SEANetConfig, WindowConfig
from jaxaudio.models.pocket_tts.networks import pocket_block
from jaxaudio.nn.attention import attend_window
from jaxaudio.nn.conv import Conv, Stream, Upsample
from jaxaudio.nn.freeze import Derived
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.network_call import network_call
from jaxaudio.nn.stored_conv import ConvBase
from jaxaudio.nn.target import probe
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

    def __call__(self, x: jax.Array, past: Cache | None, starts: jax.Array) -> tuple[jax.Array, Cache]:
        past = past or self.transformer.blank_cache(x.shape[0], self.reach)
        x, past = self.transformer(x if self.entry is None else self.entry(x), past, starts, attend_window)
        return x if self.exit is None else self.exit(x), past


class _Residual(nnx.Module):
    def __init__(self, weights: Weights, channels: int, dilation: int, config: SEANetConfig) -> None:
        narrow, taps = channels // config.compress, config.residual_kernel_size
        self.first = Conv(weights["block.1.conv"], channels, narrow, taps, dilation=dilation)
        self.second = Conv(weights["block.3.conv"], narrow, channels, 1)


@jax.custom_jvp
def _elu(x: jax.Array) -> jax.Array:
    # The CPU's expm1 costs several times its exp, and the difference is far below the signal's rounding.
    wide = x.astype(jnp.float32)
    return jnp.where(wide > 0, wide, jnp.exp(wide) - 1).astype(x.dtype)


# Past 88 the unused branch overflows, and its own derivative would make every gradient NaN.
_elu.defjvps(lambda tangent, y, x: tangent * jnp.where(x > 0, 1, y + 1))


class _SEANet(nnx.Module):
    """Convolutions and residual blocks, numbered as published: each activation between them takes a number too."""

    def __init__(self, name: str, weights: Weights, config: SEANetConfig, decoding: bool) -> None:
        self.name = name
        self.replicate = config.pad_mode == "replicate"
        channels = config.n_filters * (2 ** len(config.ratios) if decoding else 1)
        inputs, outputs = (config.dimension, 1) if decoding else (1, config.dimension)
        layers: list[Conv | Upsample | _Residual] = []
        numbers = iter(range(1 << 16))

        def after_activation() -> Weights:
            next(numbers)
            return weights[next(numbers)]

        def residuals() -> list[_Residual]:
            dilations = (config.dilation_base**depth for depth in range(config.n_residual_layers))
            return [_Residual(weights[next(numbers)], channels, dilation, config) for dilation in dilations]

        layers.append(Conv(weights[next(numbers)]["conv"], inputs, channels, config.kernel_size))
        for ratio in config.ratios if decoding else reversed(config.ratios):
            if decoding:
                layers.append(Upsample(after_activation()["convtr"], channels, channels // 2, ratio))
                channels //= 2
                layers += residuals()
            else:
                layers += residuals()
                down = after_activation()["conv"]
                layers.append(Conv(down, channels, 2 * channels, 2 * ratio, stride=ratio))
                channels *= 2
        layers.append(Conv(after_activation()["conv"], channels, outputs, config.last_kernel_size))
        self.layers = nnx.List(layers)

    def layer_names(self) -> list[str]:
        return [f"{self.name}.{index}" for index in range(len(self.layers))]

    def __call__(self, x: jax.Array, stream: Stream) -> jax.Array:
        for index, layer in enumerate(self.layers):
            with jax.named_scope(f"{self.name}.{index}"):
                if isinstance(layer, _Residual):
                    x = x + layer.second(_elu(stream.run(layer.first, _elu(x), self.replicate)))
                else:
                    x = stream.run(layer, _elu(x) if index else x, self.replicate and isinstance(layer, ConvBase))
            probe(f"{self.name}.{index}", x)
        return x


def _resume(state: MimiState | None, frames_done: jax.Array) -> tuple[Stream, Cache | None]:
    """A row with no frames done starts afresh, whatever its state holds."""
    if state is None:
        return Stream(), None
    started = frames_done > 0
    window = jax.tree.map(
        lambda leaf: jnp.where(jnp.repeat(started, len(leaf) // len(started))[:, None, None], leaf, 0), state.window
    )
    return Stream(state.tails, started), window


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
        self.seanet = _SEANet("seanet", weights["decoder.model"], seanet, decoding=True)

    @network_call(arguments.codec)
    def __call__(self, latents: jax.Array) -> jax.Array:
        """[rows, frames, latent] to float32 [rows, samples]. It is causal, so padding at the end changes nothing."""
        return self.continued(latents, None, jnp.zeros(latents.shape[0], jnp.int32))[0]

    def continued(
        self, latents: jax.Array, state: MimiState | None, frames_done: jax.Array
    ) -> tuple[jax.Array, MimiState]:
        stream, past = _resume(state, frames_done)
        x = stream.extend(self.widen(latents), 1)[:, :, None]
        x = x[:, 1:] * self.upsample_taps[0] + x[:, :-1] * self.upsample_taps[1]
        x, past = self.window(x.reshape(x.shape[0], -1, x.shape[-1]), past, frames_done * self.stride)
        return self.seanet(x, stream)[..., 0].astype(jnp.float32), MimiState(stream.tails, past)


class VoiceEncoder(nnx.Module):
    """Mimi's encoder and the speaker projection."""

    def __init__(self, weights: Weights, config: PocketConfig) -> None:
        mimi, own = config.mimi, weights["mimi"]
        width, stride = mimi.seanet.dimension, mimi.steps_per_frame(mimi.seanet)
        inner, self.frame_samples = mimi.inner_dim or width, mimi.frame_samples
        self.seanet = _SEANet("encoder", own["encoder.model"], mimi.seanet, decoding=False)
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
