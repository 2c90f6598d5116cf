"""The GPU kernels against the plain XLA path: compiled on a GPU, and elsewhere run in plain JAX and lowered."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaudio.models.pocket_tts.networks import pocket_block
from jaxaudio.models.registry import open_model
from jaxaudio.nn.attention import KeyValues
from jaxaudio.nn.block import Heads
from jaxaudio.nn.kernels import spans
from jaxaudio.nn.kernels.launch import check_support
from jaxaudio.nn.norms import rms_normalise
from jaxaudio.nn.qwen import QwenShape, qwen_block
from jaxaudio.nn.target import Target, target, tracing_for
from jaxaudio.nn.transformer import Transformer
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Weights
from tests.nn.support import both_ways, frozen, gpu_only, on_the_card, random_cache

SHAPES = {
    "pocket": (128, 128, Heads(8, 8, 16, 1e4, rope_adjacent=True)),
    "qwen2": QwenShape(128, 4224, Heads(8, 2, 32, 1e6), 1e-6, qkv_bias=True),  # more than the ring holds
    "qwen3": QwenShape(128, 256, Heads(4, 2, 32, 1e6), 1e-6, head_norms=True),
    "Pocket TTS": (1024, 4096, Heads(16, 16, 64, 1e4, rope_adjacent=True)),
    "CosyVoice3": QwenShape(896, 4864, Heads(14, 2, 64, 1e6), 1e-6, qkv_bias=True),
    "YuE2": QwenShape(2048, 6144, Heads(16, 8, 128, 1e6), 1e-6, head_norms=True),
}


@tracing_for(Target("gpu"))
def _transformer(kind, storage):
    """Two layers, so that the kernel loops."""
    shape, layers = SHAPES[kind], [Weights.abstract()[index] for index in range(2)]
    is_qwen = isinstance(shape, QwenShape)
    blocks = [qwen_block(layer, shape) if is_qwen else pocket_block(layer, *shape) for layer in layers]
    width, heads = (shape.width, shape.heads) if is_qwen else shape[::2]
    return frozen(Transformer(kind, heads, blocks), storage, kind), width


@pytest.mark.parametrize(
    ("kernel", "kind", "storage", "capacity", "lengths"),
    [
        ("layers", "pocket", "bf16", 100, [70]),
        ("layers", "qwen2", "int8", 2048, [1500]),
        ("layers", "qwen2", "int4", 64, [50]),
        ("layers", "qwen3", "f16", 512, [0, 64, 511, 512]),
        ("layers", "qwen3", "bf16", 600, [599, 3]),
        ("layers", "qwen3", "bf16", 800, [799, 3, -1]),  # the positions are split, and some splits are empty
        ("attention", "qwen3", "f16", 2048, [0, 64, -1, 2047, 2048]),
        pytest.param("layers", "Pocket TTS", "bf16", 704, [703], marks=gpu_only),
        pytest.param("layers", "CosyVoice3", "f16", 512, [3], marks=gpu_only),
        pytest.param("attention", "CosyVoice3", "bf16", 512, list(range(0, 512, 4)), marks=gpu_only),
        pytest.param("layers", "YuE2", "int8", 12288, [9001], marks=gpu_only),
        pytest.param("layers", "YuE2", "int4", 12288, [9001], marks=gpu_only),
        pytest.param("layers", "CosyVoice3", "int4", 512, [300], marks=gpu_only),
        pytest.param("layers", "Pocket TTS", "int4", 320, [200], marks=gpu_only),
        pytest.param("layers", "YuE2", "bf16", 3072, [5, 3000], marks=gpu_only),
        pytest.param("attention", "YuE2", "bf16", 3072, [5, 3000], marks=gpu_only),
    ],
)
def test_a_step_on_the_kernels_equals_plain_xla(kernel, kind, storage, capacity, lengths, launched):
    """With no multiprocessors to itself, as under MPS, a step gets no kernel whose blocks wait for each other."""
    (transformer, width), lengths = _transformer(kind, storage), np.array(lengths, np.int32)
    x = np.random.default_rng(0).standard_normal((len(lengths), 1, width), np.float32)
    arguments = transformer, x, (cache := random_cache(transformer, len(lengths), capacity)), lengths

    results = both_ways(Transformer.__call__, *arguments, multiprocessors=9 * (kernel == "layers"))
    _assert_same_step(x, cache, lengths, *results)
    assert launched - {"join_splits"} == {kernel}


def _assert_same_step(x, cache, lengths, plain, fused):
    for row in np.flatnonzero((lengths >= 0) & (lengths < cache[0].keys.shape[1])):
        assert snr_db(plain[0][row] - x[row], fused[0][row] - x[row]) > 35
    for old, expected, result in zip(*map(jax.tree.leaves, (cache, plain[1], fused[1])), strict=True):
        old, expected, result = (np.asarray(array, np.float32) for array in (old, expected, result))
        written = (old != expected).any(axis=-1)
        assert np.array_equal(result[~written], old[~written])
        assert snr_db(expected[written], result[written]) > 35


@pytest.mark.full
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels are off")
@pytest.mark.parametrize(
    ("kernels", "kind", "storage", "capacity", "lengths"),
    [
        # Each side of a turn's end and of a span's, an ended row, and more spans than there are blocks.
        (
            {"spans", "thin"},
            "YuE2",
            "bf16",
            4608,
            [4500, 0, 1, 63, 64, 65, 255, 256, 257, -1, 4097, 4607, 4608, 3000, 2000, 1000],
        ),
        ({"spans"}, "YuE2", "int8", 768, range(0, 768, 96)),
        ({"thin"}, "CosyVoice3", "bf16", 512, range(0, 512, 16)),
        ({"thin"}, "Pocket TTS", "f16", 128, range(0, 128, 2)),
    ],
)
def test_a_batchs_step_on_hopper_equals_plain_xla_and_no_row_depends_on_another(
    kernels, kind, storage, capacity, lengths, launched
):
    (transformer, width), lengths = _transformer(kind, storage), np.array(lengths, np.int32)
    x = np.random.default_rng(0).standard_normal((len(lengths), 1, width), np.float32)
    arguments = transformer, x, (cache := random_cache(transformer, len(lengths), capacity)), lengths
    with tracing_for(Target("gpu", kernels="compiled", matrix_kernels=True)):
        jax.eval_shape(lambda: Transformer.__call__(*arguments))
    assert launched == kernels | {"attention"}
    step = on_the_card(Transformer.__call__, *arguments)
    result = jax.device_get(step(*arguments))
    _assert_same_step(x, cache, lengths, next(both_ways(Transformer.__call__, *arguments)), result)

    x[0], lengths[0] = np.nan, 100
    for half in jax.tree.leaves(cache):
        half[: transformer.heads.key_values] = np.nan
    assert np.array_equal(step(*arguments)[0][1:], result[0][1:])


def _spans_in_plain_jax(inputs, cache, listed, heads, eps):
    """What Hopper's kernel gives for the spans that are `listed`, with NaN where it writes nothing."""
    rows, width = inputs["cos"].shape
    queries = rms_normalise(inputs["packed"].reshape(rows, -1, width)[:, :heads], eps) * inputs["query_gain"]
    queries = queries * inputs["cos"][:, None] + jnp.roll(queries, width // 2, -1) * inputs["sin"][:, None]
    row, number, positions = listed.places.T
    by_span = (half.reshape(rows, len(half) // rows, -1, spans.SPAN, width)[row, :, number] for half in cache)
    keys, values = (jnp.repeat(half, heads // half.shape[1], 1).astype(jnp.float32) for half in by_span)
    scores = jnp.einsum("shd,shkd->shk", queries[row], keys) * width**-0.5
    scores = jnp.where(jnp.arange(spans.SPAN) < positions[:, None, None], scores, -jnp.inf)
    made = {"span_mixed": jnp.einsum("shk,shkd->shd", jax.nn.softmax(scores), values)}
    made["span_scores"] = jax.nn.logsumexp(scores, -1)
    row = jnp.where(jnp.arange(len(row)) < listed.used, row, rows)
    blank = {name: jnp.full((rows, heads, 64, *each.shape[2:]), jnp.nan) for name, each in made.items()}
    return {name: jax.lax.collapse(blank[name].at[row, :, number].set(made[name], mode="drop"), 0, 2) for name in made}


def test_the_spans_cover_each_row_once_and_join_to_its_attention(monkeypatch):
    monkeypatch.setattr(spans, "SPAN", 8)
    monkeypatch.setattr(spans, "can_attend", lambda *_: True)
    monkeypatch.setattr(spans, "attend_spans", _spans_in_plain_jax)
    (transformer, width), lengths = _transformer("qwen3", "f16"), np.int32([0, 511, -1, 8, 9, 512, 1])
    x = np.random.default_rng(0).standard_normal((len(lengths), 1, width), np.float32)
    cache = random_cache(transformer, len(lengths), 512)
    _assert_same_step(x, cache, lengths, *both_ways(Transformer.__call__, transformer, x, cache, lengths))


@pytest.mark.parametrize("kind", ["pocket", pytest.param("Pocket TTS", marks=gpu_only)])
def test_rows_read_a_shared_beginning_from_one_row_and_an_ended_row_writes_nothing(kind):
    (transformer, width), random = _transformer(kind, "bf16"), np.random.default_rng(0)
    lengths, shared = np.array([-1, 150, 140], np.int32), np.array([[0, 145], [0, 145], [2, 0]], np.int32)
    x, heads = random.standard_normal((3, 1, width), np.float32), transformer.heads
    whole = 2 * random.standard_normal((2, 2, 3, heads.key_values, 160, heads.width), np.float32)
    whole[:, :, 1, :, :145] = whole[:, :, 0, :, :145]
    lacking = whole.copy()
    lacking[:, :, 1, :, :128] = 5

    def cache(array):
        return tuple(KeyValues(*layer) for layer in array.astype(jnp.bfloat16).reshape(2, 2, -1, 160, heads.width))

    def run(transformer, *caches):
        return transformer(x, caches[bool(target().kernels)], lengths, shared=shared)

    (plain, _), (fused, after) = both_ways(run, transformer, cache(whole), cache(lacking), multiprocessors=0)
    assert all(snr_db(plain[row] - x[row], fused[row] - x[row]) > 35 for row in (1, 2))
    assert np.array_equal(after[0].keys[: heads.key_values], cache(whole)[0].keys[: heads.key_values])


def test_an_ended_row_writes_nothing_in_one_launch_and_spoils_no_neighbour(launched):
    """Its input has every bit set, which marks a value as not yet written."""
    transformer, width = _transformer("qwen3", "bf16")
    x, cache = np.random.default_rng(0).standard_normal((2, 1, width), np.float32), random_cache(transformer, 2, 64)
    x[1].view(np.int32)[:] = -1
    (plain, _), (fused, after) = both_ways(Transformer.__call__, transformer, x, cache, np.array([40, -1], np.int32))
    assert launched == {"layers"}
    assert snr_db(plain[0] - x[0], fused[0] - x[0]) > 35
    assert (after[0].keys != cache[0].keys).any(axis=-1).sum() == transformer.heads.key_values


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels are off")
@pytest.mark.parametrize(
    ("name", "weights", "rows", "kernel"),
    [
        ("pocket-tts", "int4", 1, "frames"),
        ("cosyvoice3", "bf16", 1, "tokens"),
        ("cosyvoice3", "bf16", 256, "attention"),
    ],
)
def test_a_published_models_decode_step_lowers_for_a_gpu(name, weights, rows, kernel, launched):
    check_support()
    model = open_model(f"synthetic:{name}", weights=weights, device=Backend(None, "gpu", "compiled"))
    (task,) = model.recipe.decoder.tasks(rows, 512)
    assert "mosaic_gpu" in task.lower().as_text()
    assert kernel in launched
