import jax
import numpy as np
import pytest

from jaxaudio.nn.snake import Snake
from jaxaudio.nn.stored_conv import ConvLayout, StoredConv
from jaxaudio.weights.loading import Weights
from tests.support import assert_equal_to_80_db


def test_snake_is_exact_to_float32_over_many_periods():
    x, frequency, divisor = (
        np.linspace(-40, 40, 4001, dtype=np.float32)[:, None],
        np.float32([0.3, 2]),
        np.float32([1, 4]),
    )
    expected = x + np.sin(x.astype(np.float64) * frequency) ** 2 / divisor
    snake = Snake(Weights.abstract(), 2)
    snake.factors = np.stack([frequency, 1 / divisor])
    np.testing.assert_allclose(jax.jit(Snake.__call__)(snake, x), expected, atol=1e-5)


@pytest.mark.parametrize("layout", [{"dilation": 3}, {"stride": 3}, {"groups": 2}])
def test_a_long_convolution_equals_the_plain_one(layout):
    random = np.random.default_rng(0)
    weight = random.standard_normal((6, 4 // layout.get("groups", 1), 5), np.float32)
    plain, long = (
        StoredConv(weight, np.ones(6, np.float32), "f32", ConvLayout(**layout, is_long=is_long))
        for is_long in (False, True)
    )
    x = random.standard_normal((2, 40, 4), np.float32)
    assert_equal_to_80_db(*jax.jit(lambda: (plain(x, (4, 1)), long(x, (4, 1))))())
