"""Choosing the rungs of a ladder, for XLA and the NPU alike."""

import numpy as np


def least_padded(lengths: np.ndarray, count: int, multiple: int, weights: np.ndarray | None = None) -> list[int]:
    """The `count` or fewer rungs that hold all `lengths` with the least padding. `weights` say how often each comes."""
    candidates, places = np.unique(-(-lengths // multiple) * multiple, return_inverse=True)
    covered = np.cumsum(np.bincount(places, weights))
    # added[i, j]: the work that rung j does when the rung below it is i.
    added = np.where(candidates[:, None] < candidates, (covered - covered[:, None]) * candidates, np.inf)
    least, below = covered * candidates, []
    for _ in range(min(count, len(candidates)) - 1):
        totals = least[:, None] + added
        below.append(totals.argmin(axis=0))
        least = totals.min(axis=0)
    chosen = [len(candidates) - 1]
    for choices in reversed(below):
        chosen.append(choices[chosen[-1]])
    return candidates[chosen[::-1]].tolist()
