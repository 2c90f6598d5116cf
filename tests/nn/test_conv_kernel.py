"""The GPU's kernel for long convolutions, against the plain layer. Without the card it can only be lowered."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxaudio.nn.conv import Conv
from jaxaudio.nn.stored_conv import ConvLayout, StoredConv
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Weights

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels are off")


@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "dilation", "groups", "padding"),
    [(128, 64, 3, 5, 1, (10, 0)), (64, 256, 4, 1, 1, (0, 3)), (128, 128, 31, 1, 2, (30, 0))],
)
def test_it_equals_the_plain_layer(inputs, outputs, taps, dilation, groups, padding):
    layout = ConvLayout(dilation=dilation, groups=groups, is_long=True)
    plain = Conv(Weights.random(nnx.Rngs(0)), inputs, outputs, taps, **layout._asdict())
    stored = StoredConv(np.asarray(plain.weight[...]), np.asarray(plain.bias[...]), "f16", layout)
    x = np.random.default_rng(0).standard_normal((2, 150, inputs), np.float32)
    with tracing_for(Target("gpu", matrix_kernels=True)):
        traced = jax.jit(lambda layer, x: layer(x, padding)).trace(stored, x)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    if not Backend.of(jax.devices()[0]).matrix_kernels:
        return
    assert snr_db(plain(x, padding), np.asarray(traced.lower().compile()(stored, x), np.float32)) > 60
