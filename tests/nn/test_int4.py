import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxaudio.models.registry import open_model
from jaxaudio.nn import int4
from jaxaudio.nn.storage import PackedMatrix, size_in_bytes
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.snr import snr_db

EITHER_LAYOUT = pytest.mark.parametrize("platform", ["cpu", "gpu"])


def _restored(weight, platform):
    with tracing_for(Target(platform)):
        matrix = PackedMatrix(weight)
    return np.asarray(matrix.unscaled()) * np.asarray(matrix.scale)[:, None]


def _normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@EITHER_LAYOUT
@settings(max_examples=10)
@given(st.sampled_from([24, 192]), st.integers(0, 99), st.sampled_from([1e-12, 1, 1e12]))
def test_weights_of_any_size_come_back_and_zeros_stay_zeros(platform, width, seed, size):
    weight = _normal(32, width, seed=seed) * np.float32(size)
    weight[3] = 0
    restored = _restored(weight, platform)
    assert snr_db(weight, restored) > 20.5
    assert not restored[3].any()


def test_every_device_gets_the_same_weights():
    weight = _normal(32, 192)
    assert np.mean(_restored(weight, "cpu") == _restored(weight, "gpu")) > 0.99  # a tie may fall either way


@EITHER_LAYOUT
def test_a_large_weight_coarsens_only_its_own_group(platform):
    weight = _normal(32, 1024)
    weight[:, 5] = 30
    assert snr_db(weight[:, 6:], _restored(weight, platform)[:, 6:]) > 15


@EITHER_LAYOUT
@pytest.mark.parametrize("width", [40, 128])
def test_one_row_and_many_give_the_same_product(platform, width):
    weight, x = _normal(64, width), _normal(3, width, seed=1)
    with tracing_for(Target(platform)):
        layer = StoredLinear(weight, None, "int4")
        one, many = (np.asarray(jax.jit(lambda x: layer(x))(rows), np.float32) for rows in (x[:1], x))
    assert snr_db(x @ weight.T, many) > 19
    assert snr_db(many[:1], one) > 40


@EITHER_LAYOUT
def test_yue2s_layers_take_four_and_a_half_bits_and_its_tables_eight(platform):
    model = open_model("synthetic:yue2", weights="int4", device=Backend.of(None, platform))
    tokens = model.loader.part_shapes["tokens"]
    weight = tokens["stack"].transformer.blocks[0].down.weight
    assert 8 * size_in_bytes(weight.values) == 4.5 * 2048 * 6144
    for table in (tokens["stack"].embedding, tokens["semantic"].weight):
        assert (table.values.shape[1], table.values.dtype) == (2048, jnp.int8)


def test_weights_that_the_format_can_hold_are_kept_exactly_whichever_sign_their_largest_has():
    random = np.random.default_rng(0)
    levels, multipliers = random.integers(-7, 8, (3, 4, int4.GROUP)), np.array([15, -15, 3, -7])[:, None]
    levels[..., 5] = -8
    weight = (levels * multipliers).reshape(3, -1)
    packed, scale = int4.pack(0.01 * weight)
    np.testing.assert_array_equal(int4.unpack(packed), weight)
    np.testing.assert_allclose(scale, 0.01, rtol=1e-6)
