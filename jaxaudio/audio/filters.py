"""FFmpeg's filters over a stream of samples."""

from collections.abc import Sequence

import numpy as np


class Filters:
    """A chain of (name, arguments), with the result held to exactly the input's length divided by `shrink`.

    The chain is fed `block` samples at a time, and `tail` samples of silence push out what it holds at the end.
    Samples are [time] for one channel, and otherwise [time, channels].
    """

    def __init__(
        self, chain: Sequence[tuple[str, str]], rate: int, channels: int, shrink: float, block: int, tail: int
    ) -> None:
        import av

        self._rate, self._layout, self._shrink, self._block, self._tail = rate, f"{channels}c", shrink, block, tail
        self._taken = self._fed = self._given = 0
        self._shape = () if channels == 1 else (channels,)
        self._held = np.zeros((0, *self._shape), np.float32)
        self._graph = av.filter.Graph()
        self._graph.link_nodes(
            self._graph.add_abuffer(format="flt", sample_rate=rate, layout=av.AudioLayout(self._layout).name),
            *(self._graph.add(name, arguments) for name, arguments in chain),
            self._graph.add("abuffersink"),
        ).configure()

    def write(self, samples: np.ndarray) -> np.ndarray:
        self._taken += len(samples)
        return self._filter(samples)

    def close(self) -> np.ndarray:
        """The rest."""
        return self._filter(np.zeros((self._tail, *self._shape), np.float32))

    def _filter(self, samples: np.ndarray) -> np.ndarray:
        import av

        for start in range(0, len(samples), self._block):
            block = np.array(samples[start : start + self._block], np.float32, order="C")
            frame = av.AudioFrame.from_ndarray(block.reshape(1, -1), format="flt", layout=self._layout)
            frame.sample_rate, frame.pts = self._rate, self._fed
            self._fed += len(block)
            self._graph.push(frame)
        parts = [self._held]
        try:
            while True:
                parts.append(self._graph.pull().to_ndarray().reshape(-1, *self._shape))  # type: ignore[union-attr]
        except BlockingIOError:
            ready, self._held = np.split(np.concatenate(parts), [round(self._taken / self._shrink) - self._given])
        self._given += len(ready)
        return ready
