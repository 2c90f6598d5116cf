"""Three log-mel front ends. Each takes mono samples at their exact length and returns float32 [frames, bins]."""

import numpy as np


def hann(size: int) -> np.ndarray:
    """The periodic window."""
    return np.hanning(size + 1)[:-1]


def _frames(samples: np.ndarray, size: int, hop: int, reflect: int = 0) -> np.ndarray:
    extended = np.pad(samples.astype(np.float64), reflect, mode="reflect")
    return np.lib.stride_tricks.sliding_window_view(extended, size)[::hop]


def _power(frames: np.ndarray, size: int) -> np.ndarray:
    return np.abs(np.fft.rfft(frames, size)) ** 2


def _triangles(places: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """[places, edges − 2]: each rises from one edge to 1 at the next, and falls to the one after."""
    rising = (places[:, None] - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - places[:, None]) / (edges[2:] - edges[1:-1])
    return np.maximum(0, np.minimum(rising, falling))


def _slaney_filters(rate: int, size: int, bins: int) -> np.ndarray:
    """Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic above."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(rate / 2000) / growth, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * growth))
    return _triangles(np.fft.rfftfreq(size, 1 / rate), edges) * 2 / (edges[2:] - edges[:-2])


def whisper_mel(samples: np.ndarray, bins: int = 128) -> np.ndarray:
    """Whisper's features of 16 kHz audio, 100 frames a second."""
    power = _power(_frames(samples, 400, 160, reflect=200)[:-1] * hann(400), 400)
    level = np.log10(np.maximum(power @ _slaney_filters(16000, 400, bins), 1e-10))
    return ((np.maximum(level, level.max() - 8) + 4) / 4).astype(np.float32)


def kaldi_fbank(samples: np.ndarray, bins: int = 80) -> np.ndarray:
    """Kaldi's filter bank of 16 kHz audio without dither, less each bin's mean over time."""
    frames = _frames(samples, 400, 160)
    frames = frames - frames.mean(axis=1, keepdims=True)
    emphasised = frames - 0.97 * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    mels = np.log1p(np.fft.rfftfreq(512, 1 / 16000) / 700)
    filters = _triangles(mels, np.linspace(np.log1p(20 / 700), mels[-1], bins + 2))
    level = np.log(np.maximum(_power(emphasised * np.hanning(400) ** 0.85, 512) @ filters, 2.0**-23))
    return (level - level.mean(axis=0)).astype(np.float32)


def vocoder_mel(samples: np.ndarray, rate: int, size: int, hop: int, bins: int) -> np.ndarray:
    """The magnitude mel that HiFi-GAN vocoders invert: one frame for each whole hop."""
    power = _power(_frames(samples, size, hop, reflect=(size - hop) // 2) * hann(size), size)
    return np.log(np.maximum(np.sqrt(power + 1e-9) @ _slaney_filters(rate, size, bins), 1e-5)).astype(np.float32)
