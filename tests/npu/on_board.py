"""Run by test_board.py in an aarch64 Python that has NumPy and rknn-toolkit-lite2, but no JAX and no pytest.

Prints, as JSON, each scenario's traceback, or null if it passed.
"""

import ctypes
import gc
import json
import logging
import sys
import tempfile
import traceback
import types
import unittest
from pathlib import Path

import numpy as np

# ruff: noqa: E402
# The package's own __init__ imports JAX.
sys.modules["jaxaudio"] = types.ModuleType("jaxaudio")
sys.modules["jaxaudio"].__path__ = [str(Path(__file__).parents[2] / "jaxaudio")]

from jaxaudio.errors import JaxAudioError, JaxAudioWarning
from jaxaudio.npu.board import LIBRARY, Board
from jaxaudio.npu.ladder import EngineLadder
from jaxaudio.npu.residency import OutOfMemory

expect = unittest.TestCase()


def stub(counter):
    return ctypes.c_int.in_dll(ctypes.CDLL(str(LIBRARY)), f"stub_{counter}").value


def engine(frames, channels=4, batch=2, time_width=256, weights=600, internal=20, fault="none"):
    return f"stub {frames} {channels} {batch} {time_width} {weights} {internal} {fault}\n"


def ladder_of(engines, budget=None, core_mask=None):
    folder = Path(tempfile.mkdtemp())
    for frames, text in engines.items():
        (folder / f"flow_estimator_seq{frames}.rknn").write_text(text)
    ladder = EngineLadder(folder, 4, str, Board(core_mask), budget)
    ladder.require_device()
    return ladder


def step(ladder, frames, time_feature=None):
    """In float64 and Fortran order, as a careless caller would pass them."""
    x, mu, cond = np.asfortranarray(np.random.default_rng(0).standard_normal((3, 2, 4, frames)))
    spks = np.arange(8.0).reshape(2, 4)
    velocity = ladder.step(x, mu, cond, spks, 0.25, np.ones((2, frames), bool))
    time_feature = np.sin(250) if time_feature is None else time_feature
    np.testing.assert_allclose(velocity, x + 2 * mu + 3 * cond + 4 * spks[..., None] + 5 + 6 * time_feature, atol=1e-4)


def fails(text, message, kind=JaxAudioError):
    ladder = ladder_of({8: text}, budget=0)
    with expect.assertRaisesRegex(kind, message):
        step(ladder, 8)
    assert stub("contexts") == 0 and not ladder.residency.costs


def logging_is_left_intact():
    names = logging.getLevelNamesMapping()
    assert "rknnlite" not in sys.modules
    step(ladder_of({8: engine(8)}), 8)
    assert "rknnlite" in sys.modules
    assert names.items() <= logging.getLevelNamesMapping().items()
    assert [logging.getLevelName(level) for level in (10, 20, 30, 40, 50)] == [
        "DEBUG",
        "INFO",
        "WARNING",
        "ERROR",
        "CRITICAL",
    ]
    assert (logging.root.handlers, logging.root.level) == ([], logging.WARNING)
    logging.getLogger("someone").setLevel("INFO")


def steps_reach_the_library_in_order():
    loads = stub("loads")
    ladder = ladder_of({8: engine(8), 16: engine(16)})
    assert (stub("loads"), stub("contexts")) == (loads, 0)
    for frames in (8, 5, 11):
        step(ladder, frames)
    assert (stub("loads"), stub("contexts"), stub("core_mask")) == (loads + 2, 2, 7)
    ladder.close()
    assert stub("contexts") == 0


def audio_cpp_engines_take_the_raw_timestep_and_the_drivers_price():
    engines = {
        8: engine(8, time_width=1, weights=642, internal=144),
        16: engine(16, time_width=1, fault="no_memory_query"),
    }
    ladder = ladder_of(engines)
    assert [(file.cost_mib, file.priced_by) for file in ladder.engines.values()] == [(786, "driver"), (80, "estimate")]
    step(ladder, 7, time_feature=0.25)


def a_refused_load():
    fails("not an engine", "refused .*RKNN_ERR_MODEL_INVALID")


def out_of_memory():
    fails(engine(8, internal=3500), "no room", OutOfMemory)


def out_of_memory_beside_other_engines_evicts_them():
    ladder = ladder_of({8: engine(8, internal=1500), 16: engine(16, internal=1500)}, budget=9000)
    step(ladder, 8)
    step(ladder, 16)
    assert (list(ladder.residency.costs), stub("contexts")) == ([16], 1)


def eviction_releases():
    ladder = ladder_of({frames: engine(frames) for frames in (8, 16, 24)}, budget=1300)
    for frames in (8, 16, 8, 24):
        step(ladder, frames)
    assert (list(ladder.residency.costs), stub("held_mib")) == ([8, 24], 1240)


def a_chosen_core_mask():
    step(ladder_of({8: engine(8)}, core_mask=2), 8)
    assert stub("core_mask") == 2


def a_refused_core_mask():
    for text, mask in [(engine(8, fault="one_core"), 7), (engine(8), 5)]:
        ladder = ladder_of({8: text}, core_mask=mask)
        with expect.assertWarnsRegex(JaxAudioWarning, f"refused the core mask {mask}"):
            step(ladder, 8)
        assert (stub("contexts"), ladder.device.core_mask) == (1, 0)
        ladder.close()


def a_wrong_length_width_or_pair():
    for text in (engine(16), engine(8, channels=80), engine(8, batch=1)):
        fails(text, "does not fit this model")


def a_none_result():
    fails(engine(8, fault="no_output"), "no result .*RKNN_ERR_FAIL")


def a_failed_run():
    fails(engine(8, fault="run_fails"), "no result .*rknn_run returned -1")


def a_non_finite_result():
    fails(engine(8, fault="nan"), "not finite")


SCENARIOS = [
    logging_is_left_intact,
    steps_reach_the_library_in_order,
    audio_cpp_engines_take_the_raw_timestep_and_the_drivers_price,
    a_refused_load,
    out_of_memory,
    out_of_memory_beside_other_engines_evicts_them,
    eviction_releases,
    a_chosen_core_mask,
    a_refused_core_mask,
    a_wrong_length_width_or_pair,
    a_none_result,
    a_failed_run,
    a_non_finite_result,
]


def outcome(scenario):
    try:
        scenario()
        gc.collect()
        assert stub("contexts") == stub("held_mib") == 0, "a forgotten ladder kept its engines"
    except Exception:
        return traceback.format_exc()


print(json.dumps({scenario.__name__: outcome(scenario) for scenario in SCENARIOS}))
