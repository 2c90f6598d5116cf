"""What trained activations and weights do to int8 on the CPU, without a download."""

import jax
import numpy as np
import pytest

from jaxaudio.models.registry import open_model
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.snr import snr_db


@tracing_for(Target("cpu"))
def snr_of(x, weight):
    return snr_db(x @ weight.T, jax.jit(lambda layer, x: layer(x))(StoredLinear(weight, None, "int8"), x))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("rows", [2, 5, 200])
def test_an_outlier_leaves_the_rest_of_its_row_precise(rows):
    x, weight = normal(rows, 63), normal(48, 63)  # an odd width, which no rotation evens out
    x[:, 7:9], x[0] = 200, 0
    weight[:, 8] = -weight[:, 7]
    assert snr_of(x, weight) > 40


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("outliers", [np.s_[:, 7], np.diag_indices(48)], ids=["a column", "one in each row"])
def test_a_large_weight_leaves_the_rest_of_its_row_precise(rows, outliers):
    x, weight = normal(rows, 192), normal(48, 192)
    weight[outliers] = 100
    x[:, :48], weight[-1], weight[:, -1] = 0, 0, 0
    assert snr_of(x, weight) > 39


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_accelerators_keep_the_plain_rows_that_their_kernels_read(platform):
    model = open_model("starter", weights="int8", device=Backend.of(None, platform))
    layer = model.loader.part_shapes["lm"].backbone.blocks[0].out
    assert (layer.column_scale is not None) == (platform == "cpu")
