"""The causal HiFT vocoder: mel to pitch, pitch to a harmonic source, and both to audio through a small inverse STFT."""

import functools
import math
import threading
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaudio.audio.features import hann
from jaxaudio.models.cosyvoice3 import arguments
from jaxaudio.models.cosyvoice3.config import (
    FFT_HOP,
    FFT_SIZE,
    FRAME_SAMPLES,
    MAX_FRAMES,
    MEL_BINS,
    SAMPLE_RATE,
    Config,
    HiFTConfig,
)
from jaxaudio.nn.attention import within
from jaxaudio.nn.conv import Conv
from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.network_call import network_call
from jaxaudio.nn.snake import Snake, conv_then_snake
from jaxaudio.nn.storage import einsum
from jaxaudio.nn.target import probe
from jaxaudio.runtime.torch_noise import TorchNoise
from jaxaudio.weights.loading import Weights

LOOKAHEAD_FRAMES = 8  # at the end of a mel that goes on, these frames give no audio yet
_PITCH_HISTORY = 8
_BINS, _OVERLAP, _EDGE = FFT_SIZE // 2 + 1, FFT_SIZE // FFT_HOP, FFT_SIZE // 2
_WINDOW = hann(FFT_SIZE)
_SPECTRA = np.fft.rfft(np.diag(_WINDOW))
_ANALYSIS = np.concatenate([_SPECTRA.real, _SPECTRA.imag], axis=1).astype(np.float32)
_SYNTHESIS = (np.fft.irfft(np.concatenate([np.eye(_BINS), 1j * np.eye(_BINS)])) * _WINDOW).astype(np.float32)
_BLOCK_FRAMES = 500


def history_frames(config: HiFTConfig) -> int:
    """How many frames before its own can change a sample, other than through the source's phase."""

    def block(taps: int, dilations: Sequence[int]) -> int:
        return (taps - 1) * sum(dilation + 1 for dilation in dilations)

    reach, steps = 0.0, 1
    for index, rate in enumerate(config.rates):
        steps *= rate
        source = block(config.source_taps[index], config.source_dilations[index]) + _OVERLAP
        reach = max(reach + config.upsample_taps[index] / steps, _PITCH_HISTORY + source / steps)
        reach += max(map(block, config.block_taps, config.block_dilations)) / steps
    return math.ceil(reach) + 1


def _normalised_conv(
    weights: Weights, inputs: int, outputs: int, taps: int, gain: float = 1.0, dilation: int = 1
) -> Conv:
    return Conv(weights, inputs, outputs, taps, weight_norm=gain, dilation=dilation, is_long=True)


def _causal(conv: Conv, x: jax.Array) -> jax.Array:
    return conv(x, (conv.history, 0))


def _stft(source: jax.Array, counts: jax.Array) -> jax.Array:
    """[rows, samples], each row mirrored at its own end, to [rows, samples / hop + 1, real and imaginary bins]."""
    extended = jnp.pad(source, ((0, 0), (_EDGE, _EDGE)), mode="reflect")
    rows, end, steps = jnp.arange(source.shape[0])[:, None], counts[:, None] * FRAME_SAMPLES + _EDGE, jnp.arange(_EDGE)
    extended = extended.at[rows, end + steps].set(extended[rows, end - 2 - steps])
    hops = extended.reshape(source.shape[0], -1, FFT_HOP)
    count = hops.shape[1] - _OVERLAP + 1
    frames = jnp.concatenate([hops[:, shift : shift + count] for shift in range(_OVERLAP)], axis=-1)
    return einsum("btn,nk->btk", frames, jnp.asarray(_ANALYSIS))


def _overlap_add(frames: jax.Array) -> jax.Array:
    parts = jnp.split(frames, _OVERLAP, axis=-1)
    shifted = [jnp.pad(part, ((0, 0), (shift, _OVERLAP - 1 - shift), (0, 0))) for shift, part in enumerate(parts)]
    return sum(shifted[1:], shifted[0]).reshape(frames.shape[0], -1)[:, _EDGE:-_EDGE]


def _inverse_stft(spectra: jax.Array, counts: jax.Array) -> jax.Array:
    """Padding is left out of the sum and of its divisor, so that a row's last samples are exact."""
    real = (jnp.arange(spectra.shape[1]) <= counts[:, None] * (FRAME_SAMPLES // FFT_HOP))[..., None]
    frames = jnp.where(real, einsum("btk,kn->btn", spectra, jnp.asarray(_SYNTHESIS)), 0)
    return _overlap_add(frames) / jnp.maximum(_overlap_add(real * (_WINDOW**2).astype(np.float32)), 1e-3)


class Pitch(nnx.Module):
    def __init__(self, weights: Weights, width: int) -> None:
        self.ahead = _normalised_conv(weights["condnet.0"], MEL_BINS, width, 4)
        self.behind = nnx.List(_normalised_conv(weights["condnet"][i], width, width, 3) for i in (2, 4, 6, 8))
        self.weight = weights.param("classifier.weight", 1, width, std=100 / width**0.5)
        self.bias = weights.param("classifier.bias", 1)

    @network_call(arguments.pitch)
    def __call__(self, mel: jax.Array) -> jax.Array:
        """[rows, frames, mel], padded with zeros, to hertz [rows, frames]."""
        with jax.named_scope("hift.pitch"):
            h = jax.nn.elu(self.ahead(mel, (0, self.ahead.history)))
            for conv in self.behind:
                h = jax.nn.elu(_causal(conv, h))
            return probe("hift.pitch", jnp.abs((h * self.weight[0]).sum(-1) + self.bias[...]))


class Source(nnx.Module):
    def __init__(self, weights: Weights, config: HiFTConfig) -> None:
        self.config = config
        self.weight = weights.param("weight", 1, config.overtones + 1)
        self.bias = weights.param("bias", 1)

    def __call__(
        self, pitch: jax.Array, noise: jax.Array, phase: jax.Array, anchor: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The source [rows, samples], and the phase after each frame [rows, frames].

        `noise` [rows, frames, samples] has its harmonics mixed already. `phase` [rows] is that before frame `anchor`.
        Phases are uint32 fractions of a turn, whose sums wrap exactly, so they do not drift however long the audio is.
        """
        config = self.config
        with jax.named_scope("hift.source"):
            turns = pitch / (SAMPLE_RATE / FRAME_SAMPLES)
            strides = ((turns - jnp.floor(turns)) * 2.0**32).astype(jnp.uint32)
            before = jnp.where(jnp.arange(pitch.shape[1]) < anchor[:, None], strides, 0).sum(-1, dtype=jnp.uint32)
            phases = (phase - before)[:, None] + jnp.cumsum(strides, axis=-1)
            harmonics = phases[..., None] * jnp.arange(1, config.overtones + 2, dtype=jnp.uint32)
            tone = (jnp.sin(harmonics.astype(jnp.float32) * (2 * np.pi / 2**32)) * self.weight[0]).sum(-1)[..., None]
            voiced = pitch[..., None] > config.voiced_above
            mixed = jnp.where(
                voiced, config.sine_level * tone + config.noise_level * noise, config.sine_level / 3 * noise
            )
            return probe("hift.source", jnp.tanh(mixed + self.bias[...]).reshape(pitch.shape[0], -1)), phases


class ResBlock(nnx.Module):
    def __init__(self, weights: Weights, width: int, taps: int, dilations: Sequence[int]) -> None:
        snakes, convs = [], []
        for index, dilation in enumerate(dilations):
            for half, spacing, gain in ((1, dilation, 1.0), (2, 1, 0.3)):
                snakes.append(Snake(weights[f"activations{half}"][index], width))
                layer = weights[f"convs{half}"][index]
                convs.append(_normalised_conv(layer, width, width, taps, gain=gain, dilation=spacing))
        self.snakes, self.convs = nnx.List(snakes), nnx.List(convs)

    def __call__(self, x: jax.Array, lengths: jax.Array) -> jax.Array:
        activated, count = self.snakes[0](x), len(self.convs)
        for index in range(0, count, 2):
            _, activated = conv_then_snake(self.convs[index], activated, self.snakes[index + 1], lengths)
            x, activated = conv_then_snake(
                self.convs[index + 1], activated, self.snakes[(index + 2) % count], lengths, x
            )
        return x


class UpsampleBlock(nnx.Module):
    """Raises the rate, adds the source at that rate, and filters."""

    def __init__(self, weights: Weights, config: HiFTConfig, index: int) -> None:
        width, stride = config.width >> (index + 1), math.prod(config.rates[index + 1 :])
        self.rate, self.slope, self.is_last = config.rates[index], config.slope, index == len(config.rates) - 1
        self.up = _normalised_conv(weights["ups"][index], 2 * width, width, config.upsample_taps[index])
        taps = 1 if stride == 1 else 2 * stride
        self.down = Conv(weights["source_downs"][index], 2 * _BINS, width, taps, stride=stride, is_long=True)
        self.source_block = ResBlock(
            weights["source_resblocks"][index],
            width,
            config.source_taps[index],
            config.source_dilations[index],
        )
        shapes = list(zip(config.block_taps, config.block_dilations, strict=True))
        self.blocks = nnx.List(
            ResBlock(weights["resblocks"][index * len(shapes) + place], width, *shape)
            for place, shape in enumerate(shapes)
        )

    def __call__(self, x: jax.Array, source_spectra: jax.Array, lengths: jax.Array) -> jax.Array:
        """Past `lengths` [rows], which is at the new rate, the result may be anything."""
        x = _causal(self.up, jnp.repeat(jax.nn.leaky_relu(x, self.slope), self.rate, axis=1))
        if self.is_last:
            x = jnp.concatenate([x[:, 1:2], x], axis=1)
        x = x + self.source_block(self.down(source_spectra, (self.down.stride - 1, 0)), lengths)
        branches = [block(x, lengths) for block in self.blocks]
        return sum(branches[1:], branches[0]) / len(branches)


class HiFT(nnx.Module):
    def __init__(self, weights: Weights, config: HiFTConfig) -> None:
        self.config = config
        self.pitch = Pitch(weights["f0_predictor"], config.pitch_width)
        self.source = Source(weights["m_source.l_linear"], config)
        self.first = _normalised_conv(weights["conv_pre"], MEL_BINS, config.width, 5)
        self.blocks = nnx.List(UpsampleBlock(weights, config, index) for index in range(len(config.rates)))
        narrowest = config.width >> len(config.rates)
        self.last = _normalised_conv(weights["conv_post"], narrowest, 2 * _BINS, 7, gain=0.2)

    def layer_names(self) -> list[str]:
        return ["hift.pitch", "hift.source", *(f"hift.{index}" for index in range(len(self.blocks)))]

    @network_call(arguments.codec)
    def __call__(self, mel: jax.Array, noise: jax.Array, lengths: jax.Array) -> jax.Array:
        """Audio [batch, samples] from `mel` [batch, frames, mel], of which `lengths` [batch] frames are real.

        `noise` [batch, samples, overtones + 1] is uniform in [0, 1). Phases are integers, so pitch gets no gradient.
        """
        mel = jnp.where(within(lengths, mel.shape[1])[..., None], mel, 0)
        mixed = (noise * self.source.weight[0]).sum(-1).reshape(mel.shape[0], -1, FRAME_SAMPLES)
        return self.window(mel, mixed, jnp.zeros(mel.shape[0], jnp.uint32), jnp.zeros_like(lengths), lengths)[0]

    def frozen(self, storage: Storage) -> "HiFT":
        return storage.copy(self, pitch=storage.of_kind("f32").freeze(self.pitch))  # the phase sums its every error

    def window(
        self, mel: jax.Array, noise: jax.Array, phase: jax.Array, anchor: jax.Array, counts: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The audio of some frames, and the phase after each. The arguments are those of `Source` and `decode`."""
        source, phases = self.source(self.pitch(mel), noise, phase, anchor)
        return self.decode(mel, source, counts), phases

    def decode(self, mel: jax.Array, source: jax.Array, counts: jax.Array) -> jax.Array:
        """Audio [rows, samples] from `mel` [rows, frames, mel], which is zero after `counts` [rows] frames."""
        with jax.named_scope("hift.stft"):
            source_spectra = _stft(source, counts)
        x = self.first(mel, (0, self.first.history))
        for index, block in enumerate(self.blocks):
            with jax.named_scope(f"hift.{index}"):
                lengths = counts * (x.shape[1] // mel.shape[1] * block.rate) + block.is_last
                x = probe(f"hift.{index}", block(x, source_spectra, lengths))
        with jax.named_scope("hift.istft"):
            y = _causal(self.last, jax.nn.leaky_relu(x, 0.01)).astype(jnp.float32)
            magnitude, angle = jnp.minimum(jnp.exp(y[..., :_BINS]), 100), jnp.sin(y[..., _BINS:])
            spectra = jnp.concatenate([magnitude * jnp.cos(angle), magnitude * jnp.sin(angle)], axis=-1)
            return jnp.clip(_inverse_stft(spectra, counts), -self.config.limit, self.config.limit)


@functools.cache
def flow_noise() -> np.ndarray:
    """[frames, mel]: where the flow starts. Upstream draws it once as it builds the model, so it is in no file."""
    return np.ascontiguousarray(TorchNoise(0).normal(MEL_BINS, MAX_FRAMES).T)


def source_draws(config: Config) -> TorchNoise:
    """The generator just before the source's noise [samples, harmonics], having initialised the layers in between."""
    width = config.hift.pitch_width
    flow_layers = MEL_BINS * config.flow.speech_tokens + 15440
    pitch_layers = 12 * width**2 + 326 * width + 1
    draws = TorchNoise(0)
    draws.skip(MEL_BINS * MAX_FRAMES + flow_layers + pitch_layers + config.hift.overtones + 1)
    return draws


class SourceNoise:
    """The harmonics' noises are only ever summed, so one value per sample is kept, and only as far as is needed."""

    def __init__(self, config: Config, harmonic_weights: np.ndarray) -> None:
        self._draws = source_draws(config)
        self._weights = harmonic_weights
        self._mixed = np.empty((MAX_FRAMES, FRAME_SAMPLES), np.float32)
        self._drawn = 0
        self._lock = threading.Lock()

    def mix(self, noise: np.ndarray) -> np.ndarray:
        """[samples, harmonics] to [frames, samples of a frame]."""
        return (noise @ self._weights).reshape(-1, FRAME_SAMPLES)

    def __call__(self, start: int, end: int) -> np.ndarray:
        """That of frames `start` to `end`. Slowed speech can outlast it, and then it repeats."""
        with self._lock:
            while self._drawn < min(end, MAX_FRAMES):
                block = self._draws.uniform(_BLOCK_FRAMES * FRAME_SAMPLES, len(self._weights))
                self._mixed[self._drawn : self._drawn + _BLOCK_FRAMES] = self.mix(block)
                self._drawn += _BLOCK_FRAMES
        return self._mixed[start:end] if end <= MAX_FRAMES else self._mixed[np.arange(start, end) % MAX_FRAMES]
