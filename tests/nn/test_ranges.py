"""Each form of attention over key ranges, against a softmax in NumPy over each query's own keys."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxaudio.nn import attention
from jaxaudio.nn.ranges import KeyRanges, attend_ranges
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.snr import snr_db

CARD = Backend.of(jax.devices()[0])
FORMS = {
    "cpu": Target("cpu"),
    "plain gpu": Target("gpu"),
    "tpu": Target("tpu"),
    "kernel": Target("gpu", matrix_kernels=True),
    "cudnn": Target("gpu", flash_attention=True),
}
ANYWHERE = ["cpu", "plain gpu", "tpu"]
KERNEL = pytest.param("kernel", marks=pytest.mark.skipif(not CARD.matrix_kernels, reason="it needs a Hopper card"))
CUDNN = pytest.param("cudnn", marks=pytest.mark.skipif(not CARD.flash_attention, reason="it needs an NVIDIA card"))
QUERIES, KEYS, ROWS = 450, 600, 3
row = st.tuples(st.integers(1, 150), st.integers(0, 50), st.sampled_from(["whole", "chunks", "window"]))


@functools.cache
def compiled(form, dtype, even=None):
    def attend(*arrays):
        with tracing_for(FORMS[form]):
            return attend_ranges(
                *(x.astype(dtype) for x in arrays[:3]), KeyRanges.of(*arrays[3:], ROWS + (not even), even)
            )

    return jax.jit(attend)


def bounds_of(rows):
    """A row has its queries, the cached keys before them, and a kind of mask."""
    starts, ends = np.full((2, QUERIES), KEYS, np.int32)
    query = key = 0
    for count, cached, kind in rows:
        own, place = slice(query, query + count), cached + np.arange(count)
        reach = {"whole": cached + count, "chunks": (place // 50 + 1) * 50, "window": place + 1}[kind]
        starts[own] = key + (np.maximum(place - 20, 0) if kind == "window" else 0)
        ends[own] = key + np.minimum(reach, cached + count)
        query, key = query + count, key + cached + count
    return starts, ends


def arrays(dtype, gain=1):
    random = np.random.default_rng(0)
    drawn = (random.standard_normal((size, 2, 64)) * each for size, each in ((QUERIES, gain), (KEYS, gain), (KEYS, 1)))
    return [x.astype(dtype).astype(np.float32) for x in drawn]


def expected(queries, keys, values, starts, ends):
    mixed = np.zeros(queries.shape)
    for index in np.flatnonzero(ends > starts):
        own = slice(starts[index], ends[index])
        scores = np.einsum("hd,khd->hk", queries[index].astype(float), keys[own]) / 8
        shares = np.exp(scores - scores.max(1, keepdims=True))
        mixed[index] = np.einsum("hk,khd->hd", shares / shares.sum(1, keepdims=True), values[own])
    return mixed.reshape(len(queries), -1)


@pytest.mark.parametrize("form", ANYWHERE)
@settings(max_examples=8)
@given(rows=st.lists(row, min_size=1, max_size=ROWS), gain=st.sampled_from([1, 1000]))
def test_each_query_sees_its_own_keys_however_large_the_logits(form, rows, gain):
    given = *arrays(np.float32, gain), *bounds_of(rows)
    assert snr_db(expected(*given), compiled(form, "float32")(*given)) > (100 if gain == 1 else 60)  # near ties


@pytest.mark.parametrize("form", [*ANYWHERE, KERNEL])
@pytest.mark.parametrize("spoilt", [1, 2], ids=["keys", "values"])
def test_a_row_that_is_not_finite_spoils_itself_alone(form, spoilt):
    given = *arrays(np.float32), *bounds_of([(130, 0, "whole"), (70, 10, "whole"), (140, 0, "chunks")])
    attend = compiled(form, "bfloat16" if form == "kernel" else "float32")
    sound = np.asarray(attend(*given), np.float32)
    given[spoilt][130:210] = given[spoilt][350:] = np.nan
    result = np.asarray(attend(*given), np.float32)
    assert np.isnan(result[130:200]).all()
    assert np.array_equal(np.delete(result, np.s_[130:200], 0), np.delete(sound, np.s_[130:200], 0))


@pytest.mark.parametrize("form", ["cpu", KERNEL])
def test_pages_serve_as_keys_that_lie_end_to_end(form):
    given = *arrays(jnp.bfloat16), *bounds_of([(100, 50, "chunks"), (50, 0, "chunks"), (150, 200, "chunks")])
    pages, pools = np.random.default_rng(0).permutation(14)[:12], np.full((2, 14, 50, 2, 64), np.nan, jnp.bfloat16)
    pools[:, pages] = np.reshape(given[1:3], (2, 12, 50, 2, 64))
    with tracing_for(FORMS[form]):
        attend = jax.jit(lambda *bounds: attend_ranges(given[0], *jnp.asarray(pools), KeyRanges.of(*bounds, 4), pages))
        assert snr_db(expected(*given), np.asarray(attend(*given[3:]), np.float32)) > 45


@pytest.mark.full
@pytest.mark.parametrize("form", ["plain gpu", "tpu", KERNEL])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("gain", [1, 1000])
def test_sixteen_bits_hold_logits_of_a_million(form, dtype, gain):
    given = *arrays(jnp.dtype(dtype), gain), *bounds_of([(130, 40, "window"), (150, 0, "chunks"), (150, 50, "whole")])
    assert snr_db(expected(*given), np.asarray(compiled(form, dtype)(*given), np.float32)) > 45


@pytest.mark.parametrize("form", ["plain gpu", KERNEL])
@pytest.mark.parametrize(
    ("heads", "width", "time"), [(2, 64, 56), (14, 64, 100), (14, 64, 1), (4, 128, 40), (4, 128, 128)]
)
def test_a_cache_is_read_in_place_and_only_as_far_as_it_is_filled(form, heads, width, time, monkeypatch):
    random, starts = np.random.default_rng(0), np.array([0, 77, 300 - time // 2])  # the last passes the capacity
    new = [random.standard_normal((3, time, count, width)).astype(jnp.bfloat16) for count in (heads, 2, 2)]
    cache = random.standard_normal((2, 6, 300, width)).astype(jnp.bfloat16)

    def attended(form, cache):
        with tracing_for(FORMS[form]):
            attend = jax.jit(lambda *given: attention.attend_cached(*given, starts[:, None] + np.arange(time))[0])
            return np.asarray(attend(*new, attention.KeyValues(*cache)), np.float32)

    plain = attended("plain gpu", cache)
    cache[:, np.arange(300) >= np.repeat(starts, 2)[:, None]] = np.nan
    monkeypatch.setattr(attention, "has_kernel", lambda *_: True)
    assert snr_db(plain, attended(form, cache)) > 40


def test_the_tpus_form_exports():
    exported = jax.export.export(compiled("tpu", "bfloat16"), platforms=["tpu"])
    assert "tpu_custom_call" in exported(*arrays(np.float32), *bounds_of([])).mlir_module()


@pytest.mark.parametrize("form", ["cpu", "plain gpu", KERNEL, CUDNN])
@pytest.mark.parametrize("even", ["whole", "masked"])
def test_rows_of_one_size_in_float16_with_logits_of_a_million(form, even):
    place, origins = np.arange(150), 200 * np.arange(ROWS)[:, None]
    starts, ends = 0 * place + origins, np.array([[200], [1], [133]]) + origins + 0 * place
    if even == "masked":
        ends[1], starts[2], ends[2] = 200 + (place // 50 + 1) * 50, 430 + place, 451 + place
    for gain in (1, 1000):
        given = *arrays(np.float16, gain), starts.ravel().astype(np.int32), ends.ravel().astype(np.int32)
        assert snr_db(expected(*given), np.asarray(compiled(form, "float16", even)(*given), np.float32)) > 45


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels are off")
def test_the_kernel_lowers():
    traced = compiled("kernel", "bfloat16").trace(*arrays(np.float32), *bounds_of([]))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
