import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaudio.nn.attention import KeyValues, attend_cached
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.study.bench.cost import jaxpr_cost


def cost_of(function, *arguments):
    return jaxpr_cost(jax.make_jaxpr(function)(*arguments))


def zeros(*shape):
    return np.zeros(shape, np.float32)


def test_a_loop_reads_its_weights_on_every_turn():
    def steps(weight, x):
        return jax.lax.scan(lambda x, _: (weight @ x, None), x, length=10)[0]

    cost = cost_of(steps, zeros(64, 64), zeros(64))
    assert cost.operations == {"float32": 10 * 2 * 64 * 64}
    assert cost.bytes == 4 * (10 * (64 * 64 + 64) + 64)


@pytest.mark.parametrize(("platform", "fast_loops"), [("cpu", False), ("cpu", True), ("gpu", False)])
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize(("storage", "width"), [("f32", 4), ("bf16", 2), ("int8", 1)])
def test_every_form_of_product_is_counted_and_reads_weights_as_stored(platform, fast_loops, rows, storage, width):
    with tracing_for(Target(platform, fast_loops=fast_loops)):
        cost = cost_of(lambda layer, x: layer(x), StoredLinear(zeros(512, 1024), None, storage), zeros(rows, 1024))
    is_rotated = (platform, storage) == ("cpu", "int8")  # in blocks of 64; and several rows take two terms each
    terms = 2 if is_rotated and rows > 1 else 1
    assert sum(cost.operations.values()) == 2 * rows * 1024 * (terms * 512 + is_rotated * 64)
    vectors = rows * 1536 + 512 + is_rotated * (1024 + 64 * 64)
    assert cost.bytes == pytest.approx(width * 512 * 1024, abs=4 * vectors)


def test_a_look_up_reads_only_its_rows():
    cost = cost_of(lambda table, ids: jnp.take(table, ids, axis=0), zeros(1000, 16), np.zeros(3, np.int32))
    assert cost.bytes == 4 * (2 * 3 * 16 + 3)


def test_a_cache_is_read_once_and_not_written_whole():
    new, cache = zeros(1, 1, 2, 8), KeyValues(zeros(2, 1000, 8), zeros(2, 1000, 8))
    cost = cost_of(attend_cached, new, new, new, cache, np.zeros((1, 1), np.int32))
    assert cost.operations == {"float32": 2 * 2 * 2 * 1000 * 8}
    assert cost.bytes == pytest.approx(2 * cache.keys.nbytes, rel=0.01)


def test_a_grouped_convolution():
    def convolve(x, weight):
        numbers = ("NWC", "OWI", "NWC")
        return jax.lax.conv_general_dilated(x, weight, (2,), "SAME", dimension_numbers=numbers, feature_group_count=2)

    assert cost_of(convolve, zeros(1, 100, 8), zeros(6, 3, 4)).operations == {"float32": 2 * 50 * 6 * 3 * 4}
