"""The teacher-forced calls equal the production programs, and can be differentiated and sharded."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

from jaxaudio.models.pocket_tts.seanet import _elu
from tests.flax_api.calls import CALLS, EVERY_CALL, SHARDED_CALLS, differentiated, joined, loss, quickly_compiled
from tests.support import ROOT, assert_equal_to_80_db

# These take longest to differentiate, so the default tests only run them forward.
SLOW = {"pocket_encoder", "cosy_codec", "yue_lm", "yue_flow", "yue_codec", "yue_encoder"}


@pytest.mark.parametrize("name", EVERY_CALL)
def test_a_padded_batch_equals_what_is_decoded(name, loaded):
    family, make = EVERY_CALL[name]
    model, nets = loaded(family)
    call = make(model)
    output = np.asarray(quickly_compiled(call.run)(nets, *call.arguments))
    for decoded, row, real in zip(call.decoded(), output, call.real, strict=True):
        assert_equal_to_80_db(decoded, row[real])


@pytest.fixture(scope="module")
def on_one_device(loaded):
    @functools.cache
    def run(family, make):
        model, nets = loaded(family)
        call = make(model)
        function, params = differentiated(call, nets)
        return call, function, *jax.device_get((params, *function(params, *call.arguments)))

    return run


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.soak] * (name in SLOW)) for name in EVERY_CALL])
def ran(request, on_one_device):
    return on_one_device(*EVERY_CALL[request.param])


def test_every_param_in_use_has_a_gradient(ran):
    call, *_, gradients = ran
    by_path = {".".join(map(str, path)): leaf[...] for path, leaf in nnx.to_flat_state(gradients)}
    assert all(np.isfinite(gradient).all() for gradient in by_path.values())
    for beginning in (*call.trains, *call.but):
        assert any(path.startswith(beginning) for path in by_path), beginning
    without = {path for path, gradient in by_path.items() if path.startswith(call.trains) and not gradient.any()}
    assert without == {path for path in by_path if path.startswith(call.but)}


def test_the_gradient_agrees_with_a_finite_difference(ran):
    call, function, params, output, gradients = ran
    leaves, structure = jax.tree.flatten(params)
    slopes = [slope.astype(np.float64) for slope in jax.tree.leaves(gradients)]
    # Each tensor moves uphill by a share of its own size: too far for rounding to matter, and past few of HiFT's kinks.
    ways = [np.sign(slope) * np.abs(leaf).mean() for leaf, slope in zip(leaves, slopes, strict=True)]
    size = np.linalg.norm(np.concatenate([row[real].ravel() for row, real in zip(output, call.real, strict=True)]))
    step = 0.003 * size / sum(map(np.vdot, slopes, ways))
    up, down = (
        [(leaf + sign * step * way).astype(np.float32) for leaf, way in zip(leaves, ways, strict=True)]
        for sign in (1, -1)
    )
    high, low = (loss(call, function(structure.unflatten(moved), *call.arguments)[0]) for moved in (up, down))
    assert high - low == pytest.approx(sum(map(np.vdot, slopes, map(np.subtract, up, down))), rel=0.01)


def test_mimis_activation_has_a_slope_at_values_as_large_as_the_starters():
    x = np.array([-200, -1, 0.5, 200], np.float32)
    np.testing.assert_allclose(jax.jit(jax.grad(lambda x: _elu(x).sum()))(x), [0, np.exp(-1), 1, 1], atol=1e-6)


@pytest.mark.soak
@pytest.mark.parametrize("family", CALLS)
def test_four_devices_equal_one(family, on_one_device, tmp_path):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "tests.flax_api.four_devices", family, tmp_path]
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=900)
    for make in SHARDED_CALLS[family]:
        *_, output, gradients = on_one_device(family, make)
        with np.load(tmp_path / f"{make.__name__}.npz") as on_four:
            assert_equal_to_80_db(np.concatenate([output, output]), on_four["output"])
            assert_equal_to_80_db(2 * joined(gradients), on_four["gradient"])
