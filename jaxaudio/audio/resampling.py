"""Changing the sample rate of what is written out. Models read recordings with upstream's filter, in `sinc.py`."""

from collections.abc import Iterable, Iterator

import numpy as np

from jaxaudio.audio.filters import Filters

_TAPS = 96  # at the lower rate. FFmpeg's 32 would fold sibilants back into a telephone's band
_CUTOFF = 0.94  # of the lower Nyquist frequency, so that the stop band starts there


class Resampler(Filters):
    """FFmpeg's `aresample`. It adds no delay, and where the stream is cut makes no difference."""

    def __init__(self, rate: int, new_rate: int, channels: int = 1) -> None:
        chain = [("aresample", f"{new_rate}:osf=flt:filter_size={_TAPS}:cutoff={_CUTOFF}")]
        tail = 2 * _TAPS * (1 + rate // new_rate)
        super().__init__(chain, rate, channels, rate / new_rate, block=1 << 18, tail=tail)


def resampled(pieces: Iterable[np.ndarray], rate: int, new_rate: int, channels: int) -> Iterator[np.ndarray]:
    if new_rate == rate:
        yield from pieces
        return
    resampler = Resampler(rate, new_rate, channels)
    yield from map(resampler.write, pieces)
    yield resampler.close()
