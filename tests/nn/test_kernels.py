"""The GPU kernels against the plain XLA path: compiled on a GPU, interpreted elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaudio.models.pocket_tts.networks import pocket_block
from jaxaudio.nn.block import Heads
from jaxaudio.nn.linear import Linear
from jaxaudio.nn.modulated import modulated_mlp
from jaxaudio.nn.qwen import QwenShape, qwen_block
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.nn.transformer import Transformer
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Weights
from tests.nn.support import frozen

KERNELS = "compiled" if jax.default_backend() == "gpu" else "interpreted"


def _both_ways(function, *arguments):
    for kernels in (None, KERNELS):
        with tracing_for(Target("gpu", kernels=kernels)):
            traced = jax.jit(lambda *arguments: function(*arguments)).trace(*arguments)
        assert ("pallas_call" in str(traced.jaxpr)) == bool(kernels)
        yield traced.lower().compile()(*arguments)


@tracing_for(Target("gpu"))
def _transformer(kind, storage):
    weights = Weights.abstract()
    if kind == "pocket":
        heads = Heads(2, 2, 16, 1e4, rope_adjacent=True)
        return frozen(Transformer(kind, heads, [pocket_block(weights, 96, 64, heads)]), storage, kind)
    heads = Heads(6, 2, 32, 1e6)
    shape = QwenShape(96, 1104, heads, 1e-6, qkv_bias=kind == "qwen2", head_norms=kind == "qwen3")
    return frozen(Transformer(kind, heads, [qwen_block(weights, shape)]), storage, kind)


@pytest.mark.parametrize(
    ("kind", "storage", "capacity", "lengths"),
    [
        ("pocket", "bf16", 100, [70]),
        ("qwen2", "int8", 2048, [1500]),
        ("qwen3", "f16", 2048, [0, 64, 2047, 2048]),
    ],
)
def test_a_step_on_the_kernels_equals_plain_xla(kind, storage, capacity, lengths):
    transformer, lengths = _transformer(kind, storage), np.array(lengths, np.int32)
    random = np.random.default_rng(0)
    x = random.standard_normal((len(lengths), 1, 96), np.float32)
    with tracing_for(Target("gpu")):
        shapes = jax.eval_shape(lambda: transformer.blank_cache(len(lengths), capacity))
    cache = jax.tree.map(lambda leaf: jnp.asarray(2 * random.standard_normal(leaf.shape), leaf.dtype), shapes)

    (plain, plain_cache), (fused, fused_cache) = _both_ways(transformer, x, cache, lengths)
    for row in np.flatnonzero(lengths < capacity):
        assert snr_db(plain[row] - x[row], fused[row] - x[row]) > 35
    for old, expected, result in zip(*map(jax.tree.leaves, (cache, plain_cache, fused_cache)), strict=True):
        old, expected, result = (np.asarray(array, np.float32) for array in (old, expected, result))
        written = (old != expected).any(axis=-1)
        assert np.array_equal(result[~written], old[~written])
        assert snr_db(expected[written], result[written]) > 35


def test_a_modulated_mlp_on_the_kernels_equals_plain_xla():
    first, second = (frozen(Linear(Weights.abstract()[index], 96, 96, bias=True), "bf16", "mlp") for index in range(2))
    random = np.random.default_rng(0)
    x, modulation = 1 + random.standard_normal((1, 96), np.float32), random.standard_normal((1, 768), np.float32)
    plain, fused = _both_ways(lambda x, given: modulated_mlp(x, first, second, given, 288, 1e-6), x, modulation)
    assert snr_db(plain - x, fused - x) > 35
