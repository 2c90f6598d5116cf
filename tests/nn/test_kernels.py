"""The GPU kernels against the plain XLA path: compiled on a GPU, and elsewhere run in plain JAX and lowered."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaudio.models.pocket_tts.networks import pocket_block
from jaxaudio.models.registry import open_model
from jaxaudio.nn.attention import KeyValues
from jaxaudio.nn.block import Heads
from jaxaudio.nn.kernels import step
from jaxaudio.nn.kernels.launch import check_support
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.modulated import modulated_mlps
from jaxaudio.nn.qwen import QwenShape, qwen_block
from jaxaudio.nn.target import Target, target, tracing_for
from jaxaudio.nn.transformer import Transformer
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Weights
from tests.nn.support import frozen

ON_GPU = jax.default_backend() == "gpu"
gpu_only = pytest.mark.skipif(not ON_GPU, reason="the published sizes are slow in plain JAX")
SHAPES = {
    "pocket": (128, 128, Heads(8, 8, 16, 1e4, rope_adjacent=True)),
    "qwen2": QwenShape(128, 4224, Heads(8, 2, 32, 1e6), 1e-6, qkv_bias=True),  # more rows than one turn takes
    "qwen3": QwenShape(128, 256, Heads(4, 2, 32, 1e6), 1e-6, head_norms=True),
    "Pocket TTS": (1024, 4096, Heads(16, 16, 64, 1e4, rope_adjacent=True)),
    "CosyVoice3": QwenShape(896, 4864, Heads(14, 2, 64, 1e6), 1e-6, qkv_bias=True),
    "YuE2": QwenShape(2048, 6144, Heads(16, 8, 128, 1e6), 1e-6, head_norms=True),
}


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that are traced."""
    names, launch = set(), step.launch
    monkeypatch.setattr(step, "launch", lambda name, *rest: names.add(name) or launch(name, *rest))
    return names


def _both_ways(function, *arguments):
    for kernels in (None, "compiled" if ON_GPU else "interpreted"):
        with tracing_for(Target("gpu", kernels=kernels)):
            traced = jax.jit(lambda *arguments: function(*arguments)).trace(*arguments)
        yield traced.lower().compile()(*arguments)


@tracing_for(Target("gpu"))
def _transformer(kind, storage):
    """Two layers, so that the second launch takes over the first one's barrier."""
    shape, layers = SHAPES[kind], [Weights.abstract()[index] for index in range(2)]
    is_qwen = isinstance(shape, QwenShape)
    blocks = [qwen_block(layer, shape) if is_qwen else pocket_block(layer, *shape) for layer in layers]
    width, heads = (shape.width, shape.heads) if is_qwen else shape[::2]
    return frozen(Transformer(kind, heads, blocks), storage, kind), width


@pytest.mark.parametrize(
    ("kind", "storage", "capacity", "lengths"),
    [
        ("pocket", "bf16", 100, [70]),
        ("qwen2", "int8", 2048, [1500]),
        ("qwen2", "int4", 64, [50]),
        ("qwen3", "f16", 2048, [0, 64, 2047, 2048]),
        pytest.param("Pocket TTS", "bf16", 704, [703], marks=gpu_only),
        pytest.param("CosyVoice3", "f16", 512, [3], marks=gpu_only),
        pytest.param("CosyVoice3", "bf16", 512, list(range(0, 512, 4)), marks=gpu_only),
        pytest.param("YuE2", "int8", 12288, [9001], marks=gpu_only),
        pytest.param("YuE2", "int4", 12288, [9001], marks=gpu_only),
        pytest.param("CosyVoice3", "int4", 512, [300], marks=gpu_only),
        pytest.param("Pocket TTS", "int4", 320, [200], marks=gpu_only),
        pytest.param("YuE2", "bf16", 3072, [5, 3000], marks=gpu_only),
    ],
)
def test_a_step_on_the_kernels_equals_plain_xla(kind, storage, capacity, lengths, launched):
    (transformer, width), lengths = _transformer(kind, storage), np.array(lengths, np.int32)
    random = np.random.default_rng(0)
    x = random.standard_normal((len(lengths), 1, width), np.float32)
    with tracing_for(Target("gpu")):
        shapes = jax.eval_shape(lambda: transformer.blank_cache(len(lengths), capacity))
    cache = jax.tree.map(lambda leaf: (2 * random.standard_normal(leaf.shape, np.float32)).astype(leaf.dtype), shapes)

    (plain, plain_cache), (fused, fused_cache) = _both_ways(Transformer.__call__, transformer, x, cache, lengths)
    assert ("layer" if len(lengths) == 1 else "attention") in launched
    for row in np.flatnonzero(lengths < capacity):
        assert snr_db(plain[row] - x[row], fused[row] - x[row]) > 35
    for old, expected, result in zip(*map(jax.tree.leaves, (cache, plain_cache, fused_cache)), strict=True):
        old, expected, result = (np.asarray(array, np.float32) for array in (old, expected, result))
        written = (old != expected).any(axis=-1)
        assert np.array_equal(result[~written], old[~written])
        assert snr_db(expected[written], result[written]) > 35


@pytest.mark.parametrize("kind", ["pocket", pytest.param("Pocket TTS", marks=gpu_only)])
def test_rows_read_a_shared_beginning_from_one_row_and_an_ended_row_writes_nothing(kind):
    (transformer, width), random = _transformer(kind, "bf16"), np.random.default_rng(0)
    lengths, shared = np.array([-1, 150, 140], np.int32), np.array([[0, 131], [0, 131], [2, 0]], np.int32)
    x, heads = random.standard_normal((3, 1, width), np.float32), transformer.heads
    whole = 2 * random.standard_normal((2, 2, 3, heads.key_values, 160, heads.width), np.float32)
    whole[:, :, 1, :, :131] = whole[:, :, 0, :, :131]
    lacking = whole.copy()
    lacking[:, :, 1, :, :128] = 5

    def cache(array):
        return tuple(KeyValues(*layer) for layer in array.astype(jnp.bfloat16).reshape(2, 2, -1, 160, heads.width))

    def run(transformer, *caches):
        return transformer(x, caches[bool(target().kernels)], lengths, shared=shared)

    (plain, _), (fused, after) = _both_ways(run, transformer, cache(whole), cache(lacking))
    assert all(snr_db(plain[row] - x[row], fused[row] - x[row]) > 35 for row in (1, 2))
    assert np.array_equal(after[0].keys[: heads.key_values], cache(whole)[0].keys[: heads.key_values])


@pytest.mark.parametrize("width", [128, pytest.param(512, marks=gpu_only)])
def test_modulated_mlps_on_the_kernels_equal_plain_xla(width, launched):
    layers = [frozen(Linear(Weights.abstract()[index], width, width, bias=True), "bf16") for index in range(4)]
    mlps = [SimpleNamespace(first=first, second=second) for first, second in (layers[:2], layers[2:])]
    random = np.random.default_rng(0)
    x, given = 1 + random.standard_normal((1, width), np.float32), random.standard_normal((1, 8 * width), np.float32)
    plain, fused = _both_ways(lambda x, given: modulated_mlps(x, mlps, given, 1e-6), x, given)
    assert launched == {"modulated_mlps"}
    assert snr_db(plain - x, fused - x) > 35


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels are off")
@pytest.mark.parametrize(
    ("name", "weights", "rows", "kernel"),
    [("pocket-tts", "int4", 1, "layer"), ("cosyvoice3", "bf16", 1, "layer"), ("cosyvoice3", "bf16", 256, "attention")],
)
def test_a_published_models_decode_step_lowers_for_a_gpu(name, weights, rows, kernel, launched):
    check_support()
    model = open_model(f"synthetic:{name}", weights=weights, device=Backend(None, "gpu", "compiled"))
    (task,) = model.recipe.decoder.tasks(rows, 512)
    assert "mosaic_gpu" in task.lower().as_text()
    assert kernel in launched


def test_a_card_that_cannot_hold_every_block_gets_no_barriers(launched):
    transformer, width = _transformer("pocket", "bf16")
    with tracing_for(Target("gpu", kernels="interpreted", multiprocessors=114)):
        jax.eval_shape(
            Transformer.__call__,
            transformer,
            jnp.zeros((1, 1, width)),
            transformer.blank_cache(1, 64),
            jnp.zeros(1, jnp.int32),
        )
    assert launched == {"attention"}
