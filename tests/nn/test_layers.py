import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxaudio.nn.block import Heads
from jaxaudio.nn.conv import Stream
from jaxaudio.nn.norms import rms_normalise, standardise
from jaxaudio.nn.qwen import QwenShape, qwen_block
from jaxaudio.nn.stored_conv import ConvLayout, StoredConv, StoredUpsample
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.nn.transformer import Transformer
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Weights
from tests.nn.support import frozen
from tests.runtime.support import programs_for
from tests.support import assert_equal_to_80_db

FLOOR_DB = {"f32": 100, "f16": 60, "bf16": 42, "int8": 36}
FORMS = ["cpu", "gpu"]  # either form runs on any device


def _normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _run(platform, function, *arguments):
    with tracing_for(Target(platform)):
        return jax.jit(lambda *arguments: function(*arguments))(*arguments)


@pytest.mark.parametrize("platform", FORMS)
@pytest.mark.parametrize("storage", FLOOR_DB)
def test_a_linear_keeps_its_storages_precision_for_one_row_and_many(platform, storage):
    weight, bias = _normal(48, 64), _normal(48)
    for rows in (1, 5):
        result = _run(platform, StoredLinear(weight, bias, storage), _normal(rows, 64))
        assert snr_db(_normal(rows, 64) @ weight.T + bias, result) > FLOOR_DB[storage]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the CPU's compiler options")
@pytest.mark.parametrize("storage", ["int8", "bf16"])
def test_one_row_reads_narrow_weights_without_widening_them(storage):
    programs = programs_for(layer=StoredLinear(_normal(1024, 1024), None, storage))
    program = programs.add("matvec", StoredLinear.__call__, "layer")
    assert program.compile(_normal(1, 1024)).compiled.memory_analysis().temp_size_in_bytes < 1 << 18


@pytest.mark.parametrize("platform", FORMS)
@pytest.mark.parametrize("storage", FLOOR_DB)
def test_a_later_token_never_changes_an_earlier_output(platform, storage):
    heads = Heads(4, 2, 8, 1e4)
    net = frozen(Transformer("test", heads, [qwen_block(Weights.abstract(), QwenShape(32, 48, heads, 1e-6))]), storage)
    x = np.stack([_normal(14, 32)] * 2)
    x[1, 10] += 5
    before, after = _run(platform, lambda x: net(x, net.blank_cache(2, 16), jnp.zeros(2, int))[0], x)
    assert np.array_equal(before[:10], after[:10])
    assert not np.array_equal(before[11], after[11])


@pytest.mark.parametrize("norm", [rms_normalise, standardise])
def test_squares_past_half_precision_stay_finite(norm):
    x = (3000 * _normal(2, 64)).astype(np.float16)
    assert np.asarray(norm(jnp.asarray(x), 1e-6)).std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("platform", FORMS)
@pytest.mark.parametrize(
    ("outputs", "taps", "stride", "dilation"),
    [(8, 3, 1, 2), (2, 5, 1, 3), (1, 3, 1, 1), (4, 6, 3, 1), (4, 5, 2, 1), (4, 1, 2, 1)],
)
def test_every_form_of_convolution_equals_the_definition(platform, outputs, taps, stride, dilation, monkeypatch):
    monkeypatch.setattr("jaxaudio.nn.stored_conv._MOST_UNROLLED", 0)
    weight, x = _normal(outputs, 6, taps), _normal(2, 20, 6)
    result = _run(platform, lambda x: StoredConv(weight, None, "f32", ConvLayout(stride, dilation))(x, (2, 1)), x)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, ((0, 0), (2, 1), (0, 0))), (taps - 1) * dilation + 1, 1
    )
    assert_equal_to_80_db(np.einsum("btik,oik->bto", windows[:, ::stride, :, ::dilation], weight), result)


@settings(max_examples=4)
@given(st.lists(st.integers(1, 3), min_size=2, max_size=3), st.booleans(), st.sampled_from(FORMS))
def test_streamed_convolutions_equal_whole(sizes, replicate, platform):
    conv, upsample = (
        StoredConv(_normal(3, 2, 3), _normal(3), "f32", ConvLayout(dilation=2)),
        StoredUpsample(_normal(3, 2, 4), _normal(2), "f32"),
    )

    def streamed(*pieces):
        tails, outputs = None, []
        for piece in pieces:
            stream = Stream(tails)
            outputs.append(stream.run(upsample, stream.run(conv, piece, replicate)))
            tails = stream.tails
        return jnp.concatenate(outputs, axis=1)

    x = _normal(1, sum(sizes), 2)
    assert_equal_to_80_db(_run(platform, streamed, x), _run(platform, streamed, *np.split(x, np.cumsum(sizes)[:-1], 1)))
