"""The flow's fused blocks against its plain ones. Without a Hopper card, `jax.numpy` stands in for the kernels."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaudio.models.cosyvoice3.config import FlowConfig
from jaxaudio.models.cosyvoice3.fused_blocks import FusedBlocks, can_fuse, vectors_of
from jaxaudio.models.cosyvoice3.networks import Flow
from jaxaudio.models.cosyvoice3.packing import Part, Shape, laid_out, solve
from jaxaudio.nn.hopper import products
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Weights
from tests.models.cosyvoice3.support import random_voice
from tests.nn.support import frozen

HAS_CARD = Backend.of(jax.devices()[0]).matrix_kernels
CONFIG = FlowConfig(lookahead_width=8, width=256, depth=2, heads=4)


@cache
def flow_in(storage):
    return frozen(Flow(Weights.abstract(), CONFIG), storage)


def normed_products(h, weights, vectors, work, rotation, eps, multiprocessors):
    rows, width = h.scaled.shape
    (mean, square), (of_gain, offset) = h.sums.sum(0)[:, :rows, None] / width, vectors[work[1]]
    y = (h.scaled.astype(float) @ jnp.vstack(weights).T - mean * of_gain) / jnp.sqrt(square - mean**2 + eps) + offset
    if rotation is None:
        return [jax.nn.gelu(y)]
    angles, (*turning, values) = jnp.outer(*rotation)[:rows], jnp.split(y, 3, 1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return [*(x.at[:, :64].set(x[:, :64] * cos + x[:, np.arange(64) ^ 1] * sin) for x in turning), values]


def residual_product(h, x, weight, vectors, work, multiprocessors):
    inverse, bias, gate, gain = vectors[work[1]]
    return products.Residual.of((h.values * inverse + bias + x.astype(float) @ weight.T) * gate, gain)


def test_they_equal_the_plain_blocks_with_a_mean_outliers_and_closed_gates(monkeypatch):
    for stand_in in () if HAS_CARD else (normed_products, residual_product):
        monkeypatch.setattr(products, stand_in.__name__, stand_in)
    flow, random, positions = flow_in("bf16"), np.random.default_rng(0), np.r_[:150, [-1] * 154]
    table, h = (random.standard_normal(shape, np.float32) for shape in ((3, 14, 256), (1, 304, 256)))
    table[:, 2, :9], h[..., 5] = 0, 30 * h[..., 5]

    def attention(queries, keys, values, memory):
        return (queries * keys + values).reshape(1, 304, -1).astype(jnp.bfloat16), memory

    @jax.jit
    def both(flow, table, h):
        fused = FusedBlocks(flow.estimator, table, vectors_of(flow, table), jnp.asarray(positions))
        plain = flow.estimator.velocity(h, positions[None], table[2], attention, [None] * 2)
        return plain[0][0, :150], fused.velocity(h, jnp.int32(2), attention, [None] * 2)[0][0, :150]

    assert can_fuse(flow.estimator)
    assert snr_db(*(np.asarray(x) for x in both(flow, table / 2, h + 1))) > 37


@pytest.mark.full
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels are off")
def test_they_lose_no_more_than_the_plain_blocks_and_keep_a_bad_row_to_itself():
    random = np.random.default_rng(0)
    tokens, noise = random.integers(6561, size=100), random.standard_normal((200, 80), np.float32)
    parts = [Part(random_voice(), tokens[:count], noise, 0.7, False, 0, 2 * count, [[], []]) for count in (75, 20, 100)]
    sound = laid_out(parts, shape := Shape(1000, 1000, 3, False), 50)
    spoilt = laid_out([parts[0], parts[1]._replace(noise=np.nan * noise), parts[2]], shape, 50)

    def traced(storage, is_fused):
        def run(flow, layout):
            return solve(flow, None, layout, None, vectors_of(flow, None) if is_fused else None, even=None, rows=0)[1]

        with tracing_for(Target("gpu", matrix_kernels=True)):
            return jax.jit(run).trace(flow_in(storage), sound)

    assert not can_fuse(flow_in("f32").estimator)
    assert "residual_product" in traced("bf16", True).lower(lowering_platforms=("cuda",)).as_text()
    if not HAS_CARD:
        return
    forms = ("f32", False), ("bf16", False), ("bf16", True)
    runs = [partial(traced(*form).lower().compile({"xla_gpu_autotune_level": 0}), flow_in(form[0])) for form in forms]
    (exact, plain, fused), others = (np.asarray(run(sound))[:780] for run in runs), np.r_[:300, 380:780]
    assert snr_db(exact, fused) > snr_db(exact, plain) - 1 > 30
    result = np.asarray(runs[2](spoilt))
    assert np.isnan(result[300:380]).all() and np.array_equal(result[others], fused[others])
