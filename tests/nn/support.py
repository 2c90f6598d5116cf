"""Layers in the form that programs run."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.backend import Backend
from jaxaudio.weights.loading import synthetic_tensor

ON_GPU = jax.default_backend() == "gpu"
_COMPILED_QUICKLY = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _COMPILED_QUICKLY["xla_cpu_use_fusion_emitters"] = False
gpu_only = pytest.mark.skipif(not ON_GPU, reason="too slow to run without a GPU")


def frozen(module, storage, label="test"):
    """`module` is built on `Weights.abstract()`, and gets synthetic values."""
    return Storage(storage, partial(synthetic_tensor, label)).freeze(module)


def both_ways(function, *arguments, multiprocessors=8):
    """The result of a GPU's plain form, and that of its kernels. Few multiprocessors are quicker to emulate."""
    for kernels in (None, "compiled" if ON_GPU else "interpreted"):
        with tracing_for(
            Target("gpu", kernels=kernels, multiprocessors=128 if ON_GPU and multiprocessors else multiprocessors)
        ):
            traced = jax.jit(lambda *arguments: function(*arguments)).trace(*arguments)
        yield traced.lower().compile({} if ON_GPU else _COMPILED_QUICKLY)(*arguments)


def on_the_card(function, *arguments):
    """`function`, compiled for Hopper's kernels. On another device it is lowered, and the test is skipped."""
    with tracing_for(Target("gpu", kernels="compiled", matrix_kernels=True)):
        traced = jax.jit(lambda *arguments: function(*arguments)).trace(*arguments)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    if not Backend.of(jax.devices()[0]).matrix_kernels:
        pytest.skip("it lowers, and needs a Hopper card to run")
    return traced.lower().compile()


@tracing_for(Target("gpu"))
def random_cache(transformer, rows, capacity):
    random, shapes = np.random.default_rng(0), jax.eval_shape(lambda: transformer.blank_cache(rows, capacity))
    return jax.tree.map(lambda leaf: (2 * random.standard_normal(leaf.shape, np.float32)).astype(leaf.dtype), shapes)
