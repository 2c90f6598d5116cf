"""An accelerator's forms of SEANet's decoder, against the plain layers."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaudio.models.pocket_tts.seanet import SEANet
from jaxaudio.models.registry import open_model
from jaxaudio.nn.conv import Stream
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Weights
from tests.models.pocket_tts.folders import TINY
from tests.nn.support import frozen


def _decoder(storage, platform, **sizes):
    config = replace(open_model(TINY).config.mimi.seanet, **sizes)
    with tracing_for(Target(platform)):
        return frozen(SEANet("seanet", Weights.abstract(), config, decoding=True, steps=16), storage), config.dimension


def _traced(target, function, *arguments):
    with tracing_for(target):
        return jax.jit(lambda *arguments: function(*arguments)).trace(*arguments)


def _in_rows(seanet, x):
    """The first third in one call. Then the second resumes it, the last follows that, and the first begins anew."""
    first, *rest = jnp.split(x, 3, axis=1)
    seanet(first, stream := Stream())
    tails = [jnp.concatenate([tail, tail + 9, tail + 9]) for tail in stream.tails]
    started, follows = jnp.array([True, True, False]), jnp.array([False, True, False])
    rows = seanet(jnp.concatenate([*rest, first]), Stream(tails, started, follows))
    return jnp.roll(rows, 1, axis=0).reshape(1, -1, 1).astype(jnp.float32)


def _whole(x, **sizes):
    seanet, _ = _decoder("f32", "cpu", **sizes)
    return _traced(Target("cpu"), lambda seanet, x: seanet(x, Stream()), seanet, x).lower().compile()(seanet, x)


def test_rows_that_overlap_and_follow_each_other_equal_the_whole():
    seanet, width = _decoder("f32", "gpu")
    x = np.random.default_rng(0).standard_normal((1, 48, width), np.float32)
    assert seanet.overlaps
    assert snr_db(_whole(x), _traced(Target("gpu"), _in_rows, seanet, x).lower().compile()(seanet, x)) > 80


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels are off")
def test_the_residual_kernel_equals_the_plain_layers():
    """Without the card it can only be lowered."""
    sizes = {"n_filters": 64, "ratios": (6, 4), "dimension": 64}
    seanet, width = _decoder("f16", "gpu", **sizes)
    x = np.random.default_rng(0).standard_normal((1, 3 * 176, width), np.float32)
    traced = _traced(Target("gpu", matrix_kernels=True), _in_rows, seanet, x)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("func.func private @activated_residual") >= 2
    if Backend.of(jax.devices()[0]).matrix_kernels:
        assert snr_db(_whole(x, **sizes), traced.lower().compile()(seanet, x)) > 55
