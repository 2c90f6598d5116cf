"""cuDNN's fused attention, which only a GPU can run."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaudio.nn.attention import KeyValues, attend_whole, attend_window
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.program import Programs
from jaxaudio.runtime.snr import snr_db
from jaxaudio.runtime.weight_store import WeightStore

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="it needs a GPU")


def _normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(jnp.float16)


def test_a_sliding_window_equals_plain_xla():
    new = [_normal(2, 256, 8, 64) * factor for factor in np.float16([1, -1, 0.5])]
    arguments = *new, KeyValues(_normal(2, 249, 512), -_normal(2, 249, 512)), np.arange(256) + np.array([[0], [100]])
    results = []
    for flash in (False, True):
        with tracing_for(Target("gpu", flash_attention=flash)) as target:
            results.append(jax.jit(lambda *arguments: attend_window(*arguments))(*arguments)[0])
        assert target.has_flash_attention == flash
    assert snr_db(*results) > 50


def test_programs_may_first_run_on_several_threads_at_once():
    """Plain `jax.jit` programs can crash the process here."""
    programs, together = Programs(Backend.of(jax.devices()[0]), WeightStore(None, {})), threading.Barrier(3)

    def layers(x, counts):
        for _ in range(6):
            x = jnp.tanh(attend_whole(x, x, x, counts)).reshape(x.shape)
        return x

    def run(thread):
        for turn in range(4):
            program, arguments = (
                programs.add("layers", layers),
                (_normal(2, 64 * (1 + thread + 3 * (turn % 2)), 4, 64),),
            )
            program.compile(*arguments, counts := np.array([9, 20], np.int32))
            together.wait(120)
            assert all(np.isfinite(program(*arguments, counts)).all() for _ in range(3))

    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(run, thread) for thread in range(3)]
        loading = WeightStore(jax.devices()[0], {"part": None})
        while not all(run.done() for run in runs):
            loading.replace({"part": lambda: jax.device_put(np.ones(1 << 18, np.float32)) + 1})
            np.asarray(loading.get("part"))
            threading.Event().wait(0.01)
        for run in runs:
            run.result()
