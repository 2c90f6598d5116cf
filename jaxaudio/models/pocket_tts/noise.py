"""The sampler's noise, drawn on the host so that a seed means the same draws on every device and in any batch."""

import math
from collections.abc import Callable

import numpy as np

Noise = Callable[[int], np.ndarray]  # the first so many frames' noise, [frames, latent]


def seeded_noise(seed: int, chunk: int, width: int, temperature: float, clamp: float | None) -> Noise:
    """Normal with variance `temperature`, truncated (not clipped) to ±`clamp`."""
    scale = math.sqrt(temperature)

    def draw(frames: int) -> np.ndarray:
        generator = np.random.default_rng([seed, chunk])
        if clamp is None or scale == 0:
            return generator.standard_normal((frames, width), np.float32) * scale
        from scipy.special import ndtr, ndtri

        tail = max(ndtr(-clamp / scale), 1e-16)
        return ndtri(generator.uniform(tail, 1 - tail, (frames, width))) * scale

    return draw
