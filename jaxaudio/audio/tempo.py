"""Changing the speed of a stream of mono speech without changing its pitch."""

from jaxaudio.audio.filters import Filters

_BLOCK = 512  # the filter holds back output until it has as much as its last input frame would make


class Tempo(Filters):
    """FFmpeg's `atempo`, with the result held to exactly the input's length divided by `speed`."""

    def __init__(self, speed: float, rate: int) -> None:
        # One filter is at its best between 0.5 and 2.
        factors = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
        super().__init__([("atempo", str(factor)) for factor in factors], rate, 1, speed, _BLOCK, tail=rate)
