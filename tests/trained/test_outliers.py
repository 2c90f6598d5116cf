"""What trained activations do to int8 on the CPU, without a download."""

import jax
import numpy as np
import pytest

from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.snr import snr_db


@pytest.mark.parametrize("rows", [2, 5, 200])
def test_an_outlier_leaves_the_rest_of_its_row_precise(rows):
    generator = np.random.default_rng(rows)
    x, weight = (generator.standard_normal((count, 64), np.float32) for count in (rows, 48))
    x[:, 7], weight[:, 7], x[0] = 200, 0, 0
    with tracing_for(Target("cpu")):
        result = jax.jit(lambda layer, x: layer(x))(StoredLinear(weight, None, "int8"), x)
    assert snr_db(x @ weight.T, result) > 40
