"""Building and checking, with a compiler whose "simulator" computes x + mu."""

import io
import json
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from jaxaudio import JaxAudioError, JaxAudioWarning
from jaxaudio.npu import compiler
from jaxaudio.npu.build import build_ladder
from jaxaudio.npu.check import check_ladder
from jaxaudio.npu.folder import engine_paths
from jaxaudio.npu.ladder import EngineLadder
from jaxaudio.npu.manifest import MANIFEST, read_manifest
from jaxaudio.npu.test_inputs import Estimator
from tests.npu.fakes import MEL, FakeDevice, ladder_of, write_engines
from tests.support import run_command

ESTIMATOR = Estimator(
    "model", MEL, lambda: "weights", graph=lambda frames: frames, step=lambda x, mu, *_: 1.001 * x + mu
)


@pytest.fixture
def fake(tmp_path_factory, monkeypatch):
    state = SimpleNamespace(built=[], interrupt_at=None, simulate=lambda inputs: inputs[0] + inputs[2])

    @contextmanager
    def compiled(frames, chip):
        if frames == state.interrupt_at:
            raise KeyboardInterrupt
        state.built.append(frames)
        path = tmp_path_factory.mktemp("work") / "engine"
        path.write_text(f"{frames} for {chip}")
        yield SimpleNamespace(path=path, seconds=1, log=compiler.BuildLog(100, 10, {}), simulate=state.simulate)

    monkeypatch.setattr(compiler, "compiled", compiled)
    monkeypatch.setattr(compiler, "is_installed", lambda: True)
    return state


def test_an_interrupted_build_resumes(tmp_path, fake):
    fake.interrupt_at = 24
    with pytest.raises(KeyboardInterrupt):
        build_ladder(ESTIMATOR, tmp_path, [24, 8, 16], "rk3588")
    fake.interrupt_at = None
    build_ladder(ESTIMATOR, tmp_path, [24, 8, 16], "rk3588")
    assert fake.built == [8, 16, 24]
    manifest = read_manifest(tmp_path)
    assert (manifest.chip, manifest.checkpoint, manifest.estimator_sha256) == ("rk3588", "model", "weights")
    record = manifest.engines["flow_estimator_seq16.rknn"]
    assert record.inputs["x"] == record.outputs["estimator_out"] == [2, MEL, 16]
    assert 55 < min(record.snr_db.values()) < 65


def test_two_builds_into_one_folder_keep_each_others_rungs(tmp_path, fake):
    def graph_while_another_builds(frames):
        build_ladder(ESTIMATOR, tmp_path, [16], "rk3588")
        return frames

    build_ladder(replace(ESTIMATOR, graph=graph_while_another_builds), tmp_path, [8], "rk3588")
    assert len(read_manifest(tmp_path).engines) == 2


def test_a_missing_or_changed_engine_is_built_again(tmp_path, fake):
    build_ladder(ESTIMATOR, tmp_path, [8, 16, 24], "rk3588")
    engine_paths(tmp_path)[8].unlink()
    engine_paths(tmp_path)[16].write_text("16 for rk3589")
    build_ladder(ESTIMATOR, tmp_path, [8, 16, 24], "rk3588")
    assert fake.built == [8, 16, 24, 8, 16]


@pytest.mark.parametrize(
    ("simulate", "case"),
    [
        (lambda inputs: 1.1 * inputs[0] + inputs[2], "exact"),
        (lambda inputs: inputs[0] * float("nan"), "exact"),
        (lambda inputs: inputs[0] + inputs[2] + 1 - inputs[1].min(), "padded"),
    ],
)
def test_an_engine_that_falls_short_is_refused(tmp_path, fake, simulate, case):
    fake.simulate = simulate
    with pytest.raises(JaxAudioError, match=rf"\({case}\), under 40"):
        build_ladder(ESTIMATOR, tmp_path, [16], "rk3588")
    assert engine_paths(tmp_path) == read_manifest(tmp_path).engines == {}


def test_builds_are_not_mixed_and_other_engines_are_not_replaced(tmp_path, fake):
    with pytest.warns(JaxAudioWarning, match="Multiples of 8"):
        build_ladder(ESTIMATOR, tmp_path, [10], "rk3588")
    for estimator, chip in [(ESTIMATOR, "rk3576"), (replace(ESTIMATOR, sha256=str), "rk3588")]:
        with pytest.raises(JaxAudioError, match="another chip or other weights"):
            build_ladder(estimator, tmp_path, [16], chip)
    with pytest.raises(JaxAudioError, match="Move it away"):
        build_ladder(ESTIMATOR, write_engines(tmp_path, [16]), [16], "rk3588")
    assert fake.built == [10]


def test_checking_goes_on_past_a_rung_that_fails(tmp_path):
    ladder = ladder_of(tmp_path, [8, 16, 24, 32])
    error = {8: 0, 16: 0.1, 24: float("nan"), 32: 0}
    ladder.device.compute = lambda frames, inputs: inputs[0] + inputs[2] + error[frames]
    good, inexact, broken, last = check_ladder(ladder, ESTIMATOR, min_snr_db=40, repeats=2)
    assert good.fault is last.fault is None
    assert good.snr_db.keys() == {"exact", "padded"}
    assert min(good.npu_step_seconds, good.xla_step_seconds) > 0
    assert "short of 40 dB" in inexact.fault
    assert "not finite" in broken.fault
    assert (ladder.device.loads, ladder.device.resident) == ([8, 16, 24, 32], [])


def test_an_engine_of_an_earlier_release_runs_but_fails_its_check_until_it_is_built_again(tmp_path, fake):
    build_ladder(ESTIMATOR, tmp_path, [8, 16], "rk3588")
    stored = json.loads((tmp_path / MANIFEST).read_text())
    del stored["engines"]["flow_estimator_seq16.rknn"]["graph"]
    (tmp_path / MANIFEST).write_text(json.dumps(stored | {"version": 1}))
    ladder = EngineLadder(tmp_path, MEL, ESTIMATOR.sha256, FakeDevice())
    ladder.device.compute = lambda frames, inputs: inputs[0] + inputs[2]
    with pytest.warns(JaxAudioWarning, match="seq16.*earlier release"):
        new, old = check_ladder(ladder, ESTIMATOR, min_snr_db=40, repeats=1)
    assert new.fault is None and "rknn build" in old.fault and min(old.snr_db.values()) > 40
    build_ladder(ESTIMATOR, tmp_path, [8, 16], "rk3588")
    assert fake.built == [8, 16, 16]


def test_the_log_gives_memory_and_the_operations_left_on_the_cpu():
    rows = ["InputOperator FLOAT16 CPU", "Sin FLOAT CPU", "Conv FLOAT16 NPU", "OutputOperator FLOAT16 CPU"]
    text = "".join(f"D RKNN: [10:00:00.000] {index}  {row}  (2,4)\n" for index, row in enumerate(rows))
    sizes = "Total Internal Memory Size: 1.5KB\nTotal Weight Memory Size: 1.2e+06KB\n"
    assert compiler.parse_log(text + sizes) == compiler.BuildLog(1_228_800_000, 1536, {"Sin": 1})
    with pytest.raises(JaxAudioError, match="lacks its memory sizes"):
        compiler.parse_log(text)
    with pytest.raises(JaxAudioError, match="too long"):
        compiler.parse_log(text + sizes + "REGTASK\n" * 100_000)


@pytest.mark.parametrize(
    ("answer", "flags", "code"), [("y\n", [], 0), ("n\n", [], 2), ("", [], 2), ("", ["--accept-licence"], 0)]
)
def test_setup_names_the_licence_and_installs_only_once_it_is_accepted(
    tmp_path, monkeypatch, capsys, answer, flags, code
):
    installs = []
    monkeypatch.setenv("JAXAUDIO_RKNN_COMPILER", str(tmp_path))
    monkeypatch.setattr(compiler, "install", installs.append)
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    assert run_command("rknn", "setup", *flags) == code
    assert "RKNN SDK License" in capsys.readouterr().err
    assert len(installs) == (code == 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--frames", "112"], "jaxaudio rknn setup"),
        (["--frames", "112", "--chip", "rk9"], "must be one of rk3588"),
        (["--frames", "9000"], "8 to 8160"),
        (["--frames", "a,b"], "--frames takes"),
    ],
)
def test_build_refuses_before_it_loads_a_model(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.setenv("JAXAUDIO_RKNN_COMPILER", str(tmp_path))
    assert run_command("rknn", "build", "--model", "absent", "-o", tmp_path / "engines", *flags) == 2
    assert message in capsys.readouterr().err


def test_setup_leaves_a_folder_of_other_files_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXAUDIO_RKNN_COMPILER", str(write_engines(tmp_path, [8])))
    with pytest.raises(JaxAudioError, match="holds other files"):
        compiler.install()
