"""The numbers that PyTorch's CPU generator draws for a seed, in NumPy."""

import math

import numpy as np

_BLOCK = 16  # normal values are made this many at a time


class TorchNoise:
    """Draws follow one another as they do after `torch.manual_seed(seed)`."""

    def __init__(self, seed: int) -> None:
        # NumPy's legacy seeding is the standard MT19937 one, and NumPy keeps its stream frozen.
        self._words = np.random.MT19937()
        self._words.state = np.random.RandomState(seed % 2**32).get_state(legacy=False)  # type: ignore[assignment]

    def skip(self, count: int) -> None:
        """Pass over `count` uniform draws."""
        self._words.random_raw(count, output=False)

    def uniform(self, *shape: int) -> np.ndarray:
        """`torch.rand(shape)`: float32 in [0, 1)."""
        words = self._words.random_raw(math.prod(shape))
        return ((words & 0xFFFFFF).astype(np.float32) * np.float32(2.0**-24)).reshape(shape)

    def normal(self, *shape: int) -> np.ndarray:
        """`torch.randn(shape)`, for a count of values that is a multiple of 16; PyTorch draws others another way."""
        if math.prod(shape) % _BLOCK:
            raise ValueError(f"{shape} does not hold a multiple of {_BLOCK} values")
        pairs = self.uniform(math.prod(shape) // _BLOCK, 2, _BLOCK // 2)
        radius, angle = np.sqrt(-2 * np.log(1 - pairs[:, 0])), np.float32(2 * np.pi) * pairs[:, 1]
        return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).reshape(shape)
