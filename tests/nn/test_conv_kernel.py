"""The GPU's kernel for long convolutions, against the plain layer. Without the card it can only be lowered."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxaudio.nn.conv import Conv
from jaxaudio.nn.snake import Snake, conv_then_snake
from jaxaudio.nn.stored_conv import ConvLayout, StoredConv
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Weights

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels are off")


def layers(inputs, outputs, taps, **layout):
    layout = ConvLayout(**layout, is_long=True)
    plain = Conv(Weights.random(nnx.Rngs(0)), inputs, outputs, taps, **layout._asdict())
    return plain, StoredConv(np.asarray(plain.weight[...]), np.asarray(plain.bias[...]), "f16", layout)


def on_kernel(function, *arguments):
    """None without the card."""
    with tracing_for(Target("gpu", matrix_kernels=True)):
        traced = jax.jit(function).trace(*arguments)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    if not Backend.of(jax.devices()[0]).matrix_kernels:
        return None
    return np.asarray(traced.lower().compile()(*arguments), np.float32)


@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "dilation", "groups", "padding"),
    [(192, 64, 3, 5, 1, (10, 0)), (64, 256, 4, 1, 1, (0, 3)), (128, 128, 31, 1, 2, (30, 0))],
)
def test_it_equals_the_plain_layer(inputs, outputs, taps, dilation, groups, padding):
    plain, stored = layers(inputs, outputs, taps, dilation=dilation, groups=groups)
    x = np.random.default_rng(0).standard_normal((2, 150, inputs), np.float32)
    if (result := on_kernel(lambda layer, x: layer(x, padding), stored, x)) is not None:
        assert snr_db(plain(x, padding), result) > 60


@pytest.mark.full
@pytest.mark.parametrize("width", [64, 256])
def test_it_adds_the_residual_and_takes_the_snake_as_far_as_each_rows_length(width):
    (plain, stored), snake = layers(width, width, 11, dilation=5), Snake(Weights.random(nnx.Rngs(1)), width)
    x, lengths = np.random.default_rng(0).standard_normal((2, 300, width)).astype(np.float16), np.int32([300, 129])

    def twice(conv):
        _, inner = conv_then_snake(conv, x, snake, lengths)
        return jax.numpy.stack(conv_then_snake(conv, inner, snake, lengths, x))

    if (result := on_kernel(twice, stored)) is not None:
        is_real = np.arange(300) < lengths[:, None]
        assert snr_db(np.asarray(twice(plain))[:, is_real], result[:, is_real]) > 60
