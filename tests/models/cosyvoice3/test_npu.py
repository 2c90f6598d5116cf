"""CosyVoice3 on the Rockchip ladder. onnxruntime plays the NPU, or Rockchip's simulator in the tests marked `rknn`."""

import itertools
import json
import shutil
from contextlib import ExitStack, nullcontext

import numpy as np
import pytest

import jaxaudio
import jaxaudio.cli.rknn  # now, or it would keep the fake `Board` of the test that first ran a command
from jaxaudio import JaxAudioError, SpeechRequest
from jaxaudio.models.cosyvoice3.checks import PACK_STAGES
from jaxaudio.models.registry import open_model
from jaxaudio.npu import board, compiler, contract
from jaxaudio.npu.manifest import Manifest, read_manifest
from jaxaudio.npu.test_inputs import probe, probes
from jaxaudio.study.packs import check_case, open_pack, read_case, snr_db
from tests.hostile import VARIANTS, hostile_networks
from tests.models.cosyvoice3.support import TINY, need_onnxruntime, random_voice
from tests.npu.fakes import FakeDevice, record, write_engines
from tests.support import assert_equal_to_80_db, cases_of, run_command

CASES = {case["name"]: case for case in cases_of("cosyvoice3/tiny")}
TINY_SHA256 = "8faa86c87aaad94c55c6c8cdf0e27ba805fb646508f0668e74ec10842f536e29"
OPTIONS = {"batch_size": 1, "rungs": "frames=64 stream_frames=128 capacity=128 prefill=16 codec_frames=64"}


def step_arguments(inputs):
    return *(inputs[name] for name in ("x", "mu", "cond", "spks")), float(inputs["t"][0]), inputs["mask"]


def use_device(patch, compute):
    device = FakeDevice(mel=80)
    device.compute = compute
    patch.setattr(board, "Board", lambda core_mask: device)


@pytest.fixture(scope="module")
def on_onnxruntime(tmp_path_factory):
    onnxruntime = need_onnxruntime()
    folder, estimator = write_engines(tmp_path_factory.mktemp("engines"), [32, 64]), open_model(TINY).npu_source()
    records = {path.name: record() for path in folder.iterdir()}
    Manifest("rk3588", "tiny", estimator.sha256(), records).write(folder)
    sessions = {}
    for frames in (32, 64):
        estimator.graph(frames).save(folder / "graph.onnx")
        sessions[frames] = onnxruntime.InferenceSession(folder / "graph.onnx")

    def compute(frames, inputs):
        return sessions[frames].run(None, dict(zip(contract.input_shapes(frames, 80), inputs, strict=True)))[0]

    with pytest.MonkeyPatch.context() as patch:
        use_device(patch, compute)
        yield open_pack(TINY, rknn=folder, rknn_budget=1000, **OPTIONS)


@pytest.mark.parametrize("case", ["estimator_whole", "estimator_whole_padded"])
def test_the_graph_matches_upstream(on_onnxruntime, case):
    inputs, expected = read_case(on_onnxruntime, case)
    frames = expected["velocity"].shape[-1]
    assert_equal_to_80_db(expected["velocity"], on_onnxruntime.npu.step(*step_arguments(inputs))[..., :frames])


@pytest.mark.parametrize(
    ("case", "backend"), [("flow_whole", "rknn"), ("flow_no_prompt", "rknn"), ("flow_chunk", "xla")]
)
def test_the_flow_matches_upstream_and_reports_its_backend(on_onnxruntime, case, backend):
    on_onnxruntime.backends_used.clear()
    on_onnxruntime.npu.device.runs.clear()
    assert check_case(on_onnxruntime, CASES[case]).faults == []
    assert on_onnxruntime.backends_used == {backend: 1}
    assert len(on_onnxruntime.npu.device.runs) == (10 if backend == "rknn" else 0)


def test_what_is_longer_than_the_top_rung_goes_to_xla(on_onnxruntime, monkeypatch):
    monkeypatch.setattr(type(on_onnxruntime.npu), "max_frames", 32)
    on_onnxruntime.backends_used.clear()
    assert check_case(on_onnxruntime, CASES["flow_whole"]).faults == []
    assert on_onnxruntime.backends_used == {"xla": 1}


def test_a_fault_of_the_npu_fails_one_job_and_not_the_others(on_onnxruntime, monkeypatch):
    device, engine = on_onnxruntime.npu.device, on_onnxruntime.new_engine()
    compute, runs = device.compute, itertools.count()

    def fail_once(frames, inputs):
        if next(runs) == 13:  # partway through the second solve
            raise JaxAudioError("The NPU timed out.")
        return compute(frames, inputs)

    monkeypatch.setattr(device, "compute", fail_once)
    request = SpeechRequest("Hi.", voice=random_voice(), seed=0, force_seconds=0.2)
    before, failed, after = (engine.add(on_onnxruntime.prepare(request)) for _ in range(3))
    while engine.busy:
        engine.step()
    assert "timed out" in str(failed.error) and next(runs) == 10 + 4 + 10
    assert before.result.seconds == 0.2
    assert_equal_to_80_db(before.result.samples, after.result.samples)


def test_an_update_is_refused_only_if_it_changes_what_the_engines_hold(on_onnxruntime):
    networks, weights = jaxaudio.load_networks(TINY), on_onnxruntime.programs.weights
    loaded = weights.get("flow")
    on_onnxruntime.update(networks)
    assert (updated := weights.get("flow")) is not loaded
    networks.flow.estimator.blocks[1].value.weight[...] *= 1.001
    with pytest.raises(JaxAudioError, match="rknn build"):
        on_onnxruntime.update(networks)
    assert weights.get("flow") is updated
    with pytest.raises(JaxAudioError, match="rknn build"):
        jaxaudio.load(TINY, networks=networks, rknn=on_onnxruntime.npu.folder)


def test_the_memory_plan_includes_the_ladder_up_to_its_budget(on_onnxruntime):
    assert on_onnxruntime.memory_plan().resident["npu"] == 1000 << 20


@pytest.mark.full
def test_the_check_command(on_onnxruntime, capsys, tmp_path):
    folder = shutil.copytree(on_onnxruntime.npu.folder, tmp_path / "engines")
    (folder / "flow_estimator_seq64.rknn").unlink()
    assert run_command("rknn", "check", folder, "--model", TINY, "--json") == 0
    [rung] = json.loads(capsys.readouterr().out)["rungs"]
    assert rung["frames"] == 32
    assert min(rung["snr_db"].values()) > 80
    assert run_command("rknn", "check", folder, "--model", TINY, "--min-snr", 199) == 1
    assert capsys.readouterr().out.startswith("FAIL    32 frames")
    assert run_command("rknn", "check", folder, "--model", "starter") == 2
    assert "Only CosyVoice3" in capsys.readouterr().err


def test_engines_from_other_weights_are_refused(on_onnxruntime, tmp_path):
    pack = shutil.copytree(TINY, tmp_path / "tuned", ignore=shutil.ignore_patterns("cases"))
    spec = json.loads((pack / "pack.json").read_text(encoding="utf-8"))
    spec["weights"]["flow.pt"]["decoder.estimator.transformer_blocks.1.attn.to_v.weight"]["std"] *= 1.001
    (pack / "pack.json").write_text(json.dumps(spec))
    with pytest.raises(JaxAudioError, match="built from tiny"):
        jaxaudio.load(pack, rknn=on_onnxruntime.npu.folder)


def test_the_identity_that_manifests_store_does_not_change(on_onnxruntime):
    assert on_onnxruntime.npu.manifest.estimator_sha256 == TINY_SHA256


def hostile_source(folder, variant):
    jaxaudio.save_networks(hostile_networks(TINY, variant), folder / variant)
    return open_model(folder / variant).npu_source()


@pytest.mark.parametrize("variant", ["logits", pytest.param("channels", marks=pytest.mark.full)])
def test_on_hostile_weights_the_padded_graph_equals_the_exact_one(tmp_path, variant):
    source, inputs, results = hostile_source(tmp_path, variant), probe(16, 80, 0.3), []
    for frames in (16, 32):
        source.graph(frames).save(tmp_path / "graph.onnx")
        given = zip(contract.input_shapes(frames, 80), contract.engine_inputs(*inputs, frames), strict=True)
        results.append(need_onnxruntime().InferenceSession(tmp_path / "graph.onnx").run(None, dict(given))[0])
    assert snr_db(results[0], results[1][..., :16]) >= 60
    assert snr_db(source.step(*inputs), results[0]) >= 60
    assert source.wide_blocks() == ([0] if variant == "logits" else [])


@pytest.mark.rknn
@pytest.mark.parametrize("variant", VARIANTS)
def test_on_hostile_weights_the_simulator_is_finite_and_ignores_padding(tmp_path, variant):
    source, inputs = hostile_source(tmp_path, variant), probes(32, 80)["padded"]
    given, real = contract.engine_inputs(*inputs, 32), inputs.x.shape[2]
    with compiler.compiled(source.graph(32), "rk3588") as engine:
        result = engine.simulate(given)[..., :real]
        given[0][..., real:] = 9
        assert np.array_equal(engine.simulate(given)[..., :real], result)
    assert snr_db(source.step(*inputs), result) > 40


@pytest.mark.rknn
def test_real_engines_agree_with_jax_in_the_simulator(tmp_path, monkeypatch, capsys):
    simulators, compiled = {}, compiler.compiled
    with ExitStack() as running:

        def compiled_and_kept(graph, chip):
            """The simulator cannot open a saved engine, so the build's own is kept for the flow."""
            engine = running.enter_context(compiled(graph, chip))
            simulators[[32, 64][len(simulators)]] = engine.simulate
            return nullcontext(engine)

        monkeypatch.setattr(compiler, "compiled", compiled_and_kept)
        build = ["rknn", "build", "--model", TINY, "-o", tmp_path, "--frames", "64,32", "--min-snr", 50]
        assert run_command(*build) == run_command(*build) == 0
        assert capsys.readouterr().err.count("already built") == 2
        records = read_manifest(tmp_path).engines
        assert list(records) == ["flow_estimator_seq32.rknn", "flow_estimator_seq64.rknn"]
        for name, built in records.items():
            assert (tmp_path / name).stat().st_size == built.file_bytes > built.weight_bytes > 0
            assert 50 <= min(built.snr_db["exact"], built.snr_db["padded"]) < 80
            assert built.cpu_operations == {}

        use_device(monkeypatch, lambda frames, inputs: simulators[frames](inputs))
        model, on_xla = open_pack(TINY, rknn=tmp_path, **OPTIONS), open_pack(TINY, **OPTIONS)
        for case in ("flow_no_prompt", "flow_whole"):
            inputs, _ = read_case(model, case)
            flow = PACK_STAGES["flow"]
            on_npu = flow(model, CASES[case]["params"], inputs)["mel"]
            in_jax = flow(on_xla, CASES[case]["params"], inputs)["mel"]
            assert 35 <= snr_db(in_jax, on_npu) < 80
        assert (model.backends_used, model.npu.device.loads) == ({"rknn": 2}, [32, 64])


@pytest.mark.rknn
def test_a_graph_that_the_compiler_refuses_gives_its_reason():
    from jaxaudio.npu.graph import Graph  # which needs onnx

    graph = Graph({"x": (2, 8)}, {"y": (2, 8)})
    graph.op("NoSuchOperation", "x", name="y")
    with (
        pytest.raises(JaxAudioError, match=r"(?s)compiler failed.*NoSuchOperation"),
        compiler.compiled(graph, "rk3588"),
    ):
        pass
