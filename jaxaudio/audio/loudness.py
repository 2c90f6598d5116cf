"""Bringing audio to a loudness, as ITU-R BS.1770 measures it, a block at a time and with its peaks limited."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

MIN_LUFS, MAX_LUFS = -60, 0
_AIM, _TOLERANCE = 0.1, 0.5  # LU
_MAX_MAKE_UP = 24  # dB added for what the limiter takes; more would only raise the noise in the pauses
_MAX_TRIES = 8
_HOLD_SECONDS, _RAMP_SECONDS = 0.008, 0.004  # on each side of a peak; the hold spans a low voice's pitch period
_BLOCK_HOPS = 200
_IN_MEMORY_BYTES = 16 << 20
# Windowed sincs that give the signal a quarter, a half and three quarters of the way to the next sample.
_OFFSETS = np.arange(-8, 9) - np.array([[0.25], [0.5], [0.75]])
_BETWEEN_SAMPLES = np.sinc(_OFFSETS) * np.sinc(_OFFSETS / 9)

Blocks = Iterator[np.ndarray]  # each is [channels, time]


def _hop(rate: int) -> int:
    return round(rate / 10)


def _lufs(power: np.ndarray) -> float:
    return -0.691 + 10 * math.log10(power.mean())


def _measure(blocks: Blocks, rate: int, channels: int) -> float:
    """LUFS, or -inf for silence. `pyloudnorm.Meter` needs all the audio in memory, so only its filters are used."""
    from pyloudnorm import IIRfilter
    from scipy.signal import sosfilt

    shelf = IIRfilter(3.9998, 0.70718, 1681.97, rate, "high_shelf_DeMan")
    high_pass = IIRfilter(0.0, 0.50033, 38.135, rate, "high_pass_DeMan")
    weighting = [np.concatenate(stage.generate_coefficients()) for stage in (shelf, high_pass)]
    state, hop, length, energies = np.zeros((2, channels, 2)), _hop(rate), 0, [np.zeros(0)]
    for block in blocks:
        weighted, state = sosfilt(weighting, block, zi=state)
        energies.append(np.add.reduceat(np.square(weighted).sum(axis=0), np.arange(0, block.shape[1], hop)))
        length += block.shape[1]
    energy = np.concatenate(energies)
    if length < 4 * hop:  # the standard has no figure for less than its window of 400 ms
        power = energy.sum(keepdims=True) / max(length, 1)
    else:
        power = np.convolve(energy[: length // hop], np.ones(4), "valid") / (4 * hop)
    power = power[power > 10 ** ((-70 + 0.691) / 10)]
    return _lufs(power[power > power.mean() / 10]) if len(power) else -math.inf


def _limit(block: np.ndarray, rate: int, ceiling: float) -> np.ndarray:
    """One gain for all channels, which dips smoothly around each peak, those between samples included."""
    from scipy.ndimage import correlate1d, maximum_filter1d, uniform_filter1d

    peaks = np.abs(block).max(axis=0)
    if peaks.max() < ceiling / 2:
        return block
    for taps in _BETWEEN_SAMPLES:
        np.maximum(peaks, np.abs(correlate1d(block, taps, mode="constant")).max(axis=0), out=peaks)
    held = maximum_filter1d(np.maximum(peaks, ceiling), 2 * round(_HOLD_SECONDS * rate) + 1)
    return block * uniform_filter1d(ceiling / held, 2 * round(_RAMP_SECONDS * rate) + 1)


def _blocks(
    read: Callable[[int, int], np.ndarray], length: int, rate: int, peak_db: float, decibels: float | None
) -> Blocks:
    """Amplified and limited, unless `decibels` is None. The limiter sees past a block's ends, so it leaves no seam."""
    margin, size = _hop(rate), _BLOCK_HOPS * _hop(rate)
    for start in range(0, length, size):
        first = max(0, start - margin)
        block = read(first, start + size + margin)
        if decibels is not None:
            block = _limit(block * 10 ** (decibels / 20), rate, 10 ** (peak_db / 20))
        yield block[:, start - first :][:, :size]


def _find_gain(loudness_at: Callable[[float], float], target: float, gain: float) -> tuple[float, float]:
    """The gain in dB and the loudness that it gives, by the secant method: a limiter gives less than 1 LU a dB."""
    most, slope, reached = gain + _MAX_MAKE_UP, 1.0, loudness_at(gain)
    for _ in range(_MAX_TRIES):
        step = min((target - reached) / slope, most - gain)
        if abs(target - reached) <= _AIM or abs(step) < _AIM / 10:
            break
        gain, before, reached = gain + step, reached, loudness_at(gain + step)
        slope = max((reached - before) / step, 0.01)
    return gain, reached


def at_loudness(
    pieces: Iterable[np.ndarray], rate: int, channels: int, target: float, peak_db: float, warn: Callable[[str], None]
) -> Iterator[np.ndarray]:
    """Takes all the pieces before it gives any. Long audio waits in a temporary file."""
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as spool:
        for samples in pieces:
            spool.write(np.ascontiguousarray(samples, np.float32).ravel().data)
        width = 4 * channels

        def read(start: int, stop: int) -> np.ndarray:
            spool.seek(start * width)
            return np.frombuffer(spool.read((stop - start) * width), np.float32).reshape(-1, channels).T.copy()

        blocks = partial(_blocks, read, spool.tell() // width, rate, peak_db)
        gain, loudness = 0.0, _measure(blocks(None), rate, channels)
        if loudness == -math.inf:
            warn(f"The audio is silent, so it was not brought to {target:g} LUFS.")
        else:
            gain, loudness = _find_gain(lambda gain: _measure(blocks(gain), rate, channels), target, target - loudness)
            if abs(loudness - target) > _TOLERANCE:
                warn(f"The audio reached {loudness:.1f} LUFS, not {target:g}, with its peaks held to {peak_db} dB.")
        for block in blocks(gain):
            yield block[0] if channels == 1 else block.T
