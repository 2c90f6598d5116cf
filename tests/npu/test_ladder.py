import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio import JaxAudioError, JaxAudioWarning
from jaxaudio.npu import contract
from jaxaudio.npu.board import Board
from jaxaudio.npu.ladder import EngineLadder
from jaxaudio.npu.manifest import MANIFEST, Manifest
from tests.npu.fakes import MEL, PUBLISHED_MIB, FakeDevice, ladder_of, record, step_inputs


def test_engines_are_registered_by_name_and_not_loaded(tmp_path):
    for name in ("FLOW_ESTIMATOR_SEQ500_opt3.RKNN", "hift_seq700.rknn", "._flow_estimator_seq9.rknn", "notes.txt"):
        (tmp_path / name).write_bytes(b"engine")
    ladder = ladder_of(tmp_path, [200, 16])
    assert (ladder.max_frames, ladder.engine_count, ladder.mel_channels) == (500, 3, MEL)
    assert ladder.device.loads == []


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "holds no engine"),
        (["flow_estimator.rknn"], "must give its length"),
        (["flow_estimator_seq0.rknn"], "must give its length"),
        (["flow_estimator_seq200.rknn", "flow_estimator_seq200_opt3.rknn"], "both hold 200 frames"),
    ],
)
def test_unusable_folders_are_refused(tmp_path, names, message):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(JaxAudioError, match=message):
        ladder_of(tmp_path, [])
    with pytest.raises(JaxAudioError, match="Cannot read the folder"):
        ladder_of(tmp_path / "absent", [])


@given(frames=st.integers(1, 40))
def test_a_step_is_padded_to_the_smallest_engine_and_cropped(tmp_path, frames):
    ladder = ladder_of(tmp_path, [8, 16, 40])
    x, mu, cond, spks, *_ = inputs = step_inputs(frames)
    np.testing.assert_array_equal(ladder.step(*inputs), x + mu)
    [(rung, sent)] = ladder.device.runs
    assert rung == min(size for size in (8, 16, 40) if size >= frames)
    for given_, array in zip((x, np.ones((2, 1, frames)), mu, cond), (*sent[:3], sent[5]), strict=True):
        np.testing.assert_array_equal(array[..., :frames], given_)
        assert not array[..., frames:].any()
    np.testing.assert_array_equal(sent[4], spks)
    assert {array.dtype for array in sent} == {np.dtype(np.float32)}


def test_the_callers_own_padding_does_not_raise_the_rung(tmp_path):
    ladder = ladder_of(tmp_path, [8, 16])
    x, mu, *_, mask = inputs = step_inputs(64)
    mask[:, 7:] = 0
    np.testing.assert_array_equal(ladder.step(*inputs), (x + mu) * mask[:, None])
    assert ladder.device.loads == [8]


@pytest.mark.parametrize("raw_time", [False, True])
def test_the_timestep_takes_the_form_that_the_engine_asks_for(tmp_path, raw_time):
    ladder = ladder_of(tmp_path, [8], FakeDevice(raw_time=raw_time))
    ladder.step(*step_inputs(8, t=0.25))
    time = ladder.device.runs[0][1][3]
    np.testing.assert_allclose(time if raw_time else time[:, 0], [0.25 if raw_time else np.sin(250)] * 2, rtol=1e-6)


def test_steps_that_no_engine_can_take_are_refused(tmp_path):
    ladder = ladder_of(tmp_path, [8])
    with pytest.raises(JaxAudioError, match="1 to 8 frames, not 9"):
        ladder.step(*step_inputs(9))
    x, *others = step_inputs(8)
    with pytest.raises(JaxAudioError, match="must have the shapes"):
        ladder.step(x[:1], *others)
    assert ladder.device.loads == []


def _swapped(inputs):
    return {{"mu": "cond", "cond": "mu"}.get(name, name): shape for name, shape in inputs.items()}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (contract.input_shapes(24, MEL), r"x is \[2, 4, 24\]"),
        (contract.input_shapes(16, 80), r"x is \[2, 80, 16\]"),
        ({name: (1, *shape[1:]) for name, shape in contract.input_shapes(16, MEL).items()}, "guidance pair"),
        ({"x": (2, MEL, 16)}, "1 inputs"),
        (_swapped(contract.input_shapes(16, MEL)), "cond where mu belongs"),
    ],
)
def test_an_engine_of_another_shape_is_not_left_resident(tmp_path, inputs, message):
    ladder = ladder_of(tmp_path, [16])
    ladder.device.shapes = lambda frames: (inputs, contract.output_shapes(frames, MEL))
    with pytest.raises(JaxAudioError, match=message):
        ladder.step(*step_inputs(10))
    assert (ladder.device.resident, ladder.residency.costs, ladder.device.runs) == ([], {}, [])


def test_only_real_frames_must_be_finite(tmp_path):
    ladder = ladder_of(tmp_path, [8])
    ladder.device.compute = lambda frames, inputs: np.where(np.arange(8) < 7, inputs[0], np.nan)
    assert np.isfinite(ladder.step(*step_inputs(7))).all()
    with pytest.raises(JaxAudioError, match="not finite"):
        ladder.step(*step_inputs(8))
    assert ladder.device.resident == []


def test_costs_come_from_the_manifest_then_the_driver_then_an_estimate(tmp_path):
    Manifest("rk3588", "model", "weights", {"flow_estimator_seq8.rknn": record()}).write(tmp_path)
    (tmp_path / "flow_estimator_seq1.rknn").write_bytes(bytes(6 << 20))
    ladder = ladder_of(tmp_path, [8, 110, 300], FakeDevice({8: 999, 110: 786}))
    costs = {frames: (file.cost_mib, file.priced_by) for frames, file in ladder.engines.items()}
    assert costs == {1: (6, "estimate"), 8: (620, "manifest"), 110: (786, "driver"), 300: (1500, "estimate")}


def test_a_cost_that_wrapped_around_32_bits_is_put_right(tmp_path):
    with pytest.warns(JaxAudioWarning, match=r"unused: flow_estimator_seq900.rknn \(5135 MiB\)"):
        ladder = ladder_of(tmp_path, PUBLISHED_MIB, FakeDevice(PUBLISHED_MIB))
    assert ladder.max_frames == 500


@pytest.mark.parametrize(("budget", "planned"), [(None, 3341), (2000, 2000), (0, 3341)])
def test_the_planned_memory_is_capped_by_the_budget(tmp_path, budget, planned):
    assert ladder_of(tmp_path, [110, 200, 250], FakeDevice(PUBLISHED_MIB), budget).planned_bytes == planned << 20


def test_a_budget_that_holds_no_engine_is_refused(tmp_path):
    with pytest.raises(JaxAudioError, match="No engine fits the NPU budget of 700 MiB"):
        ladder_of(tmp_path, [110], FakeDevice(PUBLISHED_MIB), 700)


def test_engines_from_other_weights_or_cut_short_are_refused(tmp_path):
    Manifest("rk3588", "theirs", "other weights", {"flow_estimator_seq8.rknn": record()}).write(tmp_path)
    with pytest.raises(JaxAudioError, match="built from theirs"):
        ladder_of(tmp_path, [8]).require_device()
    (tmp_path / "flow_estimator_seq8.rknn").write_bytes(b"eng")
    with pytest.raises(JaxAudioError, match="has 3 bytes, but was built with 6"):
        ladder_of(tmp_path, [])


VERSION_1 = """{"version": 1, "chip": "rk3588", "checkpoint": "cosyvoice3", "estimator_sha256": "weights", "engines": {
"flow_estimator_seq8.rknn": {"inputs": {"x": [2, 4, 8]}, "outputs": {"estimator_out": [2, 4, 8]}, "file_bytes": 6,
"file_sha256": "00", "weight_bytes": 1048576, "internal_bytes": 1, "snr_db": {"exact": 60.1, "padded": 59.5},
"cpu_operations": {"Reshape": 5}, "build_seconds": 9.0, "compiler": "rknn-toolkit2==2.5.0"}}}"""


def test_a_version_1_manifest_opens(tmp_path):
    (tmp_path / MANIFEST).write_text(VERSION_1.replace("\n", "\r\n"), encoding="utf-8-sig")
    ladder = ladder_of(tmp_path, [8])
    ladder.require_device()
    assert ladder.planned_bytes == 2 << 20


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"version": 3}), "Upgrade jaxaudio"),
        ("[]", "damaged"),
        (VERSION_1.replace("1048576", '"many"'), "damaged"),
        (VERSION_1.replace('"exact": 60.1,', ""), "damaged"),
        (VERSION_1[:50], "not valid JSON"),
    ],
)
def test_a_manifest_that_cannot_be_read_is_refused(tmp_path, text, message):
    (tmp_path / MANIFEST).write_text(text)
    with pytest.raises(JaxAudioError, match=message):
        ladder_of(tmp_path, [8])


def test_asking_for_an_npu_where_there_is_none_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxaudio.npu.board.DEVICE_TREE", tmp_path / "absent")
    (tmp_path / "flow_estimator_seq8.rknn").touch()
    with pytest.raises(JaxAudioError, match="no Rockchip NPU"):
        EngineLadder(tmp_path, MEL, str, Board()).require_device()
