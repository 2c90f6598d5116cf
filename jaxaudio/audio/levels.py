"""Where the speech in a mono recording starts and ends, and its DC offset, judged from levels alone.

Each limit is wide enough that an ordinary recording is treated as upstream treats it.
"""

import numpy as np

_WINDOWS_PER_SECOND = 50
_NOTHING_DB = -240.0
_SILENCE_DB = -70  # of full scale
_FAINT_DB = -50
_SPEECH_RANGE_DB = 35  # upstream's: what is this far under the loudest speech is a pause
_LASTING_WINDOWS = 21  # their median ignores a sound of up to 0.2 s
_KNOCK_DB = 15  # over the loudest lasting sound
_STEADY_DB = 6
_ONSET_DB, _CLEAR_DB = 10, 20  # over the background: where speech starts, and what it must reach
_USUAL_LEAD_WINDOWS = 3 * _WINDOWS_PER_SECOND
_MARGIN_WINDOWS = 5


def _split(samples: np.ndarray, size: int) -> np.ndarray:
    return samples[: len(samples) // size * size].reshape(-1, size)


def windows_of(samples: np.ndarray, rate: int) -> np.ndarray:
    """[windows, samples], of 20 ms each. What is left over is dropped."""
    return _split(samples, rate // _WINDOWS_PER_SECOND)


def _decibels(amplitudes: np.ndarray) -> np.ndarray:
    return 20 * np.log10(amplitudes + 1e-12)


def _without_clicks(levels: np.ndarray) -> np.ndarray:
    """The levels without knocks and clicks."""
    from scipy.ndimage import median_filter

    edge = _LASTING_WINDOWS // 2
    return median_filter(np.pad(levels, edge, constant_values=_NOTHING_DB), _LASTING_WINDOWS)[edge:-edge]


def speech_end(windows: np.ndarray) -> int:
    """How many of the windows come before the closing silence."""
    levels = _decibels(np.sqrt((windows**2).mean(axis=1)))
    lasting = _without_clicks(levels)
    is_knock = levels > lasting.max() + _KNOCK_DB
    if is_knock.any() and np.sum(lasting > _SILENCE_DB) >= _LASTING_WINDOWS:  # else the short sound is all there is
        levels = np.minimum(levels, lasting)
    return int(np.flatnonzero(levels > levels.max() - _SPEECH_RANGE_DB)[-1]) + 1


class Levels:
    """The levels of a recording that lasts at least one window. A DC offset does not count as sound."""

    def __init__(self, samples: np.ndarray, rate: int) -> None:
        windows = windows_of(samples, rate)
        self._window = windows.shape[1]
        self._levels = _decibels(windows.std(axis=1))
        self._without_clicks = _without_clicks(self._levels)

    @property
    def is_steady(self) -> bool:
        """Like silence, hiss or hum, and unlike speech."""
        return bool(self._without_clicks.max() < np.median(self._without_clicks) + _STEADY_DB)

    @property
    def is_faint(self) -> bool:
        return bool(self._without_clicks.max() < _FAINT_DB)

    @property
    def long_lead(self) -> int:
        """The samples of silence before the speech, or 0 if there are no more than is usual."""
        background, speech = np.percentile(self._levels[:_USUAL_LEAD_WINDOWS], 10), self._without_clicks.max()
        if speech < max(background + _CLEAR_DB, _SILENCE_DB):
            return 0
        threshold = max(background + _ONSET_DB, speech - _SPEECH_RANGE_DB)
        # A short first word is not a lasting sound, so look for one in the second before.
        earliest = max(0, int(np.argmax(self._without_clicks > threshold)) - _WINDOWS_PER_SECOND)
        onset = earliest + int(np.argmax(self._levels[earliest:] > threshold))
        return (onset - _MARGIN_WINDOWS) * self._window if onset > _USUAL_LEAD_WINDOWS else 0


def without_offset(samples: np.ndarray, rate: int) -> np.ndarray:
    """Less their DC offset, unless it is as small as sound cards leave. They must last 0.1 s."""
    offset = np.median(_split(samples, rate // 10).mean(axis=1))  # a knock would move the mean
    spread = samples.std()
    return samples - offset if abs(offset) > np.clip(0.02, spread / 10, spread / 2) else samples
