"""Changing the speed of a stream of mono speech without changing its pitch."""

import numpy as np

_BLOCK = 512


class Tempo:
    """FFmpeg's `atempo`, with the result held to exactly the input's length divided by `speed`."""

    def __init__(self, speed: float, rate: int) -> None:
        import av

        self._speed, self._rate = speed, rate
        self._taken = self._fed = self._given = 0
        self._held = np.zeros(0, np.float32)
        self._graph = av.filter.Graph()
        # One filter is at its best between 0.5 and 2.
        factors = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
        self._graph.link_nodes(
            self._graph.add_abuffer(format="flt", sample_rate=rate, layout="mono"),
            *(self._graph.add("atempo", str(factor)) for factor in factors),
            self._graph.add("abuffersink"),
        ).configure()

    def write(self, samples: np.ndarray) -> np.ndarray:
        self._taken += len(samples)
        return self._filter(samples)

    def close(self) -> np.ndarray:
        """The rest. A second of silence pushes out what the filter still holds."""
        return self._filter(np.zeros(self._rate, np.float32))

    def _filter(self, samples: np.ndarray) -> np.ndarray:
        import av

        # The filter holds back output until it has as much as its last input frame would make, so frames are short.
        for start in range(0, len(samples), _BLOCK):
            block = np.array(samples[None, start : start + _BLOCK])
            frame = av.AudioFrame.from_ndarray(block, format="flt", layout="mono")
            frame.sample_rate, frame.pts = self._rate, self._fed
            self._fed += block.size
            self._graph.push(frame)
        parts = [self._held]
        try:
            while True:
                parts.append(self._graph.pull().to_ndarray()[0])  # type: ignore[union-attr]
        except BlockingIOError:
            ready, self._held = np.split(np.concatenate(parts), [round(self._taken / self._speed) - self._given])
        self._given += len(ready)
        return ready
