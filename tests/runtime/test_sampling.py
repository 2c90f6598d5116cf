import jax
import numpy as np
import pytest

from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.sampling import best, nucleus, pick, top_k


@pytest.mark.parametrize("size", [20, 3001, 70001])
def test_accelerators_find_the_same_best_entries_as_a_sort(size):
    scores = np.random.default_rng(0).normal(size=(5, size)).astype(np.float32)
    scores[1] = scores[1].round()
    scores[2, 5:] = -np.inf
    with tracing_for(Target("gpu")):
        values, ids = jax.jit(lambda scores: best(scores, 32))(scores)
    order = np.argsort(-scores, axis=-1, kind="stable")[:, :32]
    np.testing.assert_array_equal(ids, order)
    np.testing.assert_array_equal(values, np.take_along_axis(scores, order, axis=-1))


def test_top_k_keeps_ties_with_a_k_for_each_row():
    kept = jax.jit(top_k)(np.float32([[3, 2, 2, 1]] * 3), np.int32([1, 2, 9]))
    assert np.isfinite(kept).sum(-1).tolist() == [1, 3, 4]


def test_nucleus_keeps_the_entry_that_crosses_the_line():
    shares = np.float32([[0.5, 0.3, 0.15, 0.05]] * 4)
    kept = jax.jit(nucleus)(shares, np.float32([0.1, 0.6, 0.1, 1]), np.int32([1, 1, 3, 1]))
    assert np.count_nonzero(kept, axis=-1).tolist() == [1, 2, 3, 4]


def test_picks_follow_the_weights():
    draws = np.float32([0, *(np.arange(1, 399) + 0.5) / 400, 1 - 2**-24])
    picks = jax.jit(pick)(np.tile(np.float32([0, 1, 0, 3, 0]), (400, 1)), draws)
    assert np.bincount(picks, minlength=5).tolist() == [0, 100, 0, 300, 0]
