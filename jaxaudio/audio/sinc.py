"""Resampling with torchaudio's default filter: a sinc under a Hann window."""

import math

import numpy as np

_ZERO_CROSSINGS = 6
_ROLLOFF = 0.99


def resample(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """[n] to float32 [⌈n · new_rate / rate⌉]."""
    if rate == new_rate:
        return samples
    from scipy.signal import resample_poly

    common = math.gcd(rate, new_rate)
    up, down = new_rate // common, rate // common
    cutoff = _ROLLOFF / max(up, down)
    reach = int(_ZERO_CROSSINGS / cutoff)
    crossings = cutoff * np.arange(-reach, reach + 1)
    taps = cutoff * np.sinc(crossings) * np.cos(np.pi * crossings / (2 * _ZERO_CROSSINGS)) ** 2
    return resample_poly(samples.astype(np.float64), up, down, window=taps).astype(np.float32)
