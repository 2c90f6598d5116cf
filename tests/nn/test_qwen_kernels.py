"""Hopper's kernels for Qwen3 layers, against plain XLA. Without the card they can only be lowered."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxaudio.nn.attention import within
from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.qwen import qwen_block
from jaxaudio.nn.sizes import Heads, QwenShape
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.nn.transformer import Transformer
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Weights, variables_of
from tests.nn.support import on_the_card

pytestmark = [pytest.mark.full, pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels are off")]
GPU = partial(tracing_for, Target("gpu"))


def qwen(storage, rows, capacity):
    """Two layers, and a cache for them."""
    weights, shape = Weights.random(nnx.Rngs(0)), QwenShape(1024, 1536, Heads(8, 4, 128, 1e6), 1e-6, head_norms=True)
    plain = Transformer("qwen", shape.heads, [qwen_block(weights[index], shape) for index in range(2)])
    values = {variable.published: np.asarray(variable[...]) for variable in variables_of(plain)}
    with GPU():
        frozen = Storage(storage, values.get).freeze(plain)
        return frozen, jax.tree.map(
            lambda half: normal(*half.shape).astype(half.dtype), frozen.blank_cache(rows, capacity)
        )


def normal(*shape, rng=np.random.default_rng(0)):  # noqa: B008
    return jnp.asarray(rng.standard_normal(shape, np.float32))


@pytest.mark.parametrize("storage", ["bf16", "int8"])
def test_long_rows_equal_the_plain_layers_and_do_not_spoil_each_other(storage):
    from jaxaudio.nn.qwen_kernels.layers import can_run, layers_beside

    # A whole wave of tiles and a part of one, lengths on each side of a block's end, and a row that is not finite.
    cached, rows = jnp.array([1, 384, 129, 200]), jnp.array([3328, 129, 700, 2300])
    (transformer, cache), x = qwen(storage, 4, 384), normal(4, 3328, 1024).at[2, 5].set(jnp.nan)
    with GPU():
        assert can_run(transformer, 3328, cache) and not can_run(transformer, 3300, cache)
    result = on_the_card(layers_beside, transformer, x, cache, cached, rows)(transformer, x, cache, cached, rows)
    visible = jnp.concatenate([within(cached, 384), within(rows, 3328)], 1)[:, None]
    with GPU():
        plain, _ = jax.jit(Transformer.teacher_forced)(transformer, x, cached, visible, cache)
    for row in (0, 1, 3):
        assert snr_db(*(np.asarray(each - x)[row, : rows[row]] for each in (plain, result))) > 35
