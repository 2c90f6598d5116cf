"""The random draws behind a chunk's frames. It needs no JAX, so a batch job's helpers can make them."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxaudio.models.pocket_tts.config import PocketConfig
from jaxaudio.models.pocket_tts.text import Chunk, Chunker
from jaxaudio.models.script import Script
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.runtime.ladder import copy_into

Noise = Callable[[int], np.ndarray]  # the first so many frames' noise, [frames, latent]
_MOST_FRAMES_AHEAD = 1024  # a longer text's noise is drawn as it is needed, to bound memory


def at_temperature(standard: np.ndarray, temperature: float) -> np.ndarray:
    return standard * math.sqrt(temperature)


class SeededNoise:
    """Normal with variance `temperature`, truncated (not clipped) to ±`clamp`.

    It is drawn on the host, so that a seed means the same draws on every device and in any batch.
    """

    def __init__(self, seed: int, chunk: int, width: int, temperature: float, clamp: float | None) -> None:
        self._seeds, self._temperature, self._clamp = (seed, chunk), temperature, clamp
        self._drawn = np.empty((0, width), np.float32)
        self._generator: np.random.Generator | None = None  # slow to make, so that waits until the device is busy

    def _standard(self, shape: tuple[int, int]) -> np.ndarray:
        self._generator = self._generator or np.random.default_rng(self._seeds)
        if self._clamp is None or self._temperature == 0:
            return self._generator.standard_normal(shape, np.float32)
        from scipy.special import ndtr, ndtri

        tail = max(ndtr(-self._clamp / math.sqrt(self._temperature)), 1e-16)
        return ndtri(self._generator.uniform(tail, 1 - tail, shape))

    def __call__(self, frames: int) -> np.ndarray:
        earlier, width = self._drawn.shape
        if frames > earlier:
            drawn = np.empty((frames, width), np.float32)
            copy_into(drawn[:earlier], self._drawn)
            copy_into(drawn[earlier:], at_temperature(self._standard((frames - earlier, width)), self._temperature))
            self._drawn = drawn
        return self._drawn[:frames]


def temperature_of(request: SpeechRequest, config: PocketConfig) -> float:
    return config.default_temperature if request.temperature is None else request.temperature


def noise_of(request: SpeechRequest, chunk: int, config: PocketConfig) -> Noise:
    width = config.mimi.quantizer.dimension
    return SeededNoise(request.seed or 0, chunk, width, temperature_of(request, config), request.noise_clamp)


def read_with_noise(
    chunker: Chunker, config: PocketConfig, text: str, request: SpeechRequest
) -> tuple[Script, list[Chunk]]:
    """`Chunker.read`, with all the noise of a short text that has a seed."""
    script, chunks = chunker.read(text, request)
    if request.seed is None or sum(chunk.max_frames for chunk in chunks) > _MOST_FRAMES_AHEAD:
        return script, chunks
    draws = (noise_of(request, index, config)(chunk.max_frames) for index, chunk in enumerate(chunks))
    return script, [replace(chunk, noise=own.tobytes()) for chunk, own in zip(chunks, draws, strict=True)]
