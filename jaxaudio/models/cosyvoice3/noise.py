"""The noise that upstream draws once as it builds the model. It is in no file, and the same for every request."""

import functools
import threading

import numpy as np

from jaxaudio.models.cosyvoice3.config import FRAME_SAMPLES, MAX_FRAMES, MEL_BINS, Config
from jaxaudio.runtime.torch_noise import TorchNoise

_BLOCK_FRAMES = 500


@functools.cache
def flow_noise() -> np.ndarray:
    """[frames, mel]: where the flow starts."""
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
