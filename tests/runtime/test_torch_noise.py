import numpy as np
import pytest

from jaxaudio.runtime.torch_noise import TorchNoise


def test_the_first_draws_of_seed_zero_are_pytorchs():
    np.testing.assert_allclose(TorchNoise(0).normal(16)[:3], [-1.12584, -1.15236, -0.25058], atol=1e-5)
    np.testing.assert_allclose(TorchNoise(2**32).uniform(2), [0.4962566, 0.7682218], atol=1e-7)


def test_skipping_equals_drawing():
    noise = TorchNoise(5)
    noise.skip(1000)
    np.testing.assert_array_equal(noise.uniform(7), TorchNoise(5).uniform(1007)[1000:])


def test_a_count_that_pytorch_draws_another_way_is_refused():
    with pytest.raises(ValueError, match="multiple of 16"):
        TorchNoise(0).normal(3, 5)
