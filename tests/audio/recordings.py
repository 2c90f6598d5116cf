"""Stand-ins for what microphones pick up."""

import io

import numpy as np
import soundfile

RATE = 24000


def speech(seconds=2.0, db=-20):
    """Four voiced syllables a second, of uneven strength, from the first window to the last."""
    time = np.arange(round(seconds * RATE)) / RATE
    phase = 2 * np.pi * (140 * time + 3 * np.sin(5 * time))
    voiced = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6))
    samples = voiced * (0.1 + np.abs(np.sin(4 * np.pi * time))) * (1 + 0.6 * np.sin(3 * time))
    return (samples * 10 ** (db / 20) / samples.std()).astype(np.float32)


def silence(seconds, hiss_db=-np.inf):
    return np.random.default_rng(0).standard_normal(round(seconds * RATE), np.float32) * 10 ** (hiss_db / 20)


def knock(seconds=0.02):
    """Near full scale, and 50 dB down by its end if it is long enough to ring."""
    time = np.arange(round(seconds * RATE)) / RATE
    decay = 10 ** (-2.5 * time / seconds) if seconds > 0.02 else 1
    return (0.95 * np.sin(2 * np.pi * 300 * time) * decay).astype(np.float32)


def wav(samples, subtype="FLOAT"):
    soundfile.write(file := io.BytesIO(), samples, RATE, subtype, format="WAV")
    return file.getvalue()
