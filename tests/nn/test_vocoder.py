import jax
import numpy as np
import pytest
from jaxaudio.nn.vocoder import Snake, long_conv

from jaxaudio.nn.conv import Conv
from tests.support import assert_equal_to_80_db


def test_snake_is_exact_to_float32_over_many_periods():
    x, frequency, divisor = (
        np.linspace(-40, 40, 4001, dtype=np.float32)[:, None],
        np.float32([0.3, 2]),
        np.float32([1, 4]),
    )
    expected = x + np.sin(x.astype(np.float64) * frequency) ** 2 / divisor
    np.testing.assert_allclose(jax.jit(Snake.__call__)(Snake(frequency, divisor), x), expected, atol=1e-5)


@pytest.mark.parametrize("layout", [{"dilation": 3}, {"stride": 3}, {"groups": 2}])
def test_a_long_convolution_equals_the_plain_one(layout):
    random = np.random.default_rng(0)
    weight = random.standard_normal((6, 4 // layout.get("groups", 1), 5), np.float32)
    conv, x = Conv(weight, np.ones(6, np.float32), "f32", **layout), random.standard_normal((2, 40, 4), np.float32)
    assert_equal_to_80_db(*jax.jit(lambda: (conv(x, (4, 1)), long_conv(conv, x, (4, 1))))())
