import html
import json
import math
import re
import shutil

import numpy as np
import pytest

from jaxaudio import JaxAudioError
from jaxaudio.audio.sound import not_finite
from jaxaudio.study.capture import capture
from jaxaudio.study.numerics.precision import Reference, compare
from jaxaudio.study.numerics.subject import Subject
from jaxaudio.study.numerics.verdict import Verdict
from tests.support import PACKS, run_command

TINY = PACKS / "pocket_tts" / "tiny"
RUNGS = "capacity=128 prefill=40 codec_frames=4"
LANGUAGE_WEIGHT = "flow_lm.transformer.layers.1.linear2.weight"
CODEC_WEIGHT = "mimi.decoder_transformer.transformer.layers.1.linear1.weight"


class Recorded:
    """A pack's model, to be compared with what it made itself."""

    def __init__(self, pack, rungs):
        self.subject = Subject(str(PACKS / pack), {"rungs": rungs}, seconds=0.32)
        self.model = self.subject.load_reference()
        self.reference = Reference.record(self.model, self.subject.study, self.subject.request(), with_layers=True)

    def compare(self, **bars):
        return compare(self.model, self.subject.study, self.reference, **bars)

    def with_fault(self, file, name, factor=1.02, **bars):
        """Scales one weight in the compiled programs' arguments, so that nothing compiles again."""
        weight = self.model.checkpoint.tensors(file).read(name)
        with pytest.MonkeyPatch.context() as patch:
            for program in self.model.programs:
                leaves = [leaf * factor if np.array_equal(leaf, weight) else leaf for leaf in program.weight_leaves]
                patch.setattr(program, "weight_leaves", leaves)
            return self.compare(**bars)

    def assert_located(self, file, name, stage, layer):
        comparison = self.with_fault(file, name)
        assert (comparison.first_divergence["stage"], comparison.first_divergence["layer"]) == (stage, layer)
        assert {fault.partition(":")[0] for fault in comparison.faults} == {stage}, "forcing confines it to its stage"
        return comparison


@pytest.fixture(scope="module")
def pocket():
    return Recorded("pocket_tts/tiny", RUNGS)


def test_a_model_equals_itself(pocket):
    comparison = pocket.compare()
    assert (comparison.faults, comparison.first_divergence) == ([], None)
    assert {entry["snr_db"] for entry in comparison.outputs + comparison.layers} == {math.inf}


@pytest.mark.parametrize(
    ("name", "stage", "layer"), [(LANGUAGE_WEIGHT, "language", "lm.1"), (CODEC_WEIGHT, "codec", "mimi.1")]
)
def test_a_small_fault_is_located(pocket, name, stage, layer):
    pocket.assert_located("model.safetensors", name, stage, layer)


def test_reduced_precision_fails_under_its_floor_or_a_bar_or_on_values_that_are_not_finite(pocket):
    def faults(factor, **bars):
        return pocket.with_fault("model.safetensors", CODEC_WEIGHT, factor, has_backend=True, **bars).faults

    assert faults(1.02) == []
    assert ["under 70" in fault for fault in faults(1.02, min_snr=70)] == [True]
    assert ["under 40" in fault for fault in faults(2)] == [True]
    assert faults(2, min_snr=0) == []
    assert f"codec: {not_finite()}" in faults(math.nan)


def test_the_verdict_has_the_figures_of_precision(pocket):
    verdict = Verdict()
    verdict.add(pocket.with_fault("model.safetensors", CODEC_WEIGHT))
    (check,) = verdict.checks
    assert 30 < check.snr_db == check.details["snr_db"]["codec audio"] < check.min_snr_db == 80
    assert check.details["snr_db"]["language latents"] == math.inf


def test_capture_gives_each_call_of_the_chosen_layers(pocket):
    model, request = pocket.model, pocket.subject.request()
    with capture(model) as everything:
        audio = model.generate(request)
        with pytest.raises(JaxAudioError, match="already"), capture(model):
            pass
    last = [name for name in everything if name.startswith("seanet.")][-1]
    assert np.array_equal(np.concatenate(everything[last], axis=1).ravel()[200:], audio.samples[200:])
    compiled = model.programs.compiled_count
    with capture(model, "lm.*") as values:
        model.generate(request)
    assert model.programs.compiled_count == compiled
    assert model.programs.probe_sink is None
    assert list(values) == ["lm.0", "lm.1"]
    assert [value.shape[1] for value in values["lm.0"]] == [40, 1, 1, 1, 1]


@pytest.mark.full
def test_the_report_locates_a_fault_in_a_checkpoint_through_int8(tmp_path, capsys):
    faulty = shutil.copytree(TINY, tmp_path / "<b>faulty")
    spec = json.loads((faulty / "pack.json").read_text(encoding="utf-8"))
    spec["weights"]["model.safetensors"][LANGUAGE_WEIGHT]["std"] *= -1
    (faulty / "pack.json").write_text(json.dumps(spec))
    flags = ["--weights", "int8", "--seconds", 0.32, "--only", "head_1", "--report", tmp_path / "page.html", "--json"]
    assert run_command("verify", faulty, "--reference", TINY, *flags) == 1
    (study,) = json.loads(capsys.readouterr().out)["precision"]
    assert study["first_divergence"]["layer"] == "lm.1"
    assert 25 < study["layers"][0]["snr_db"] < 80
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "The first layer that diverges is lm.1" in page
    assert "head_1" in page
    assert "Verdict: FAILED. Failed: precision, in language." in page
    assert html.escape("<b>faulty") in page
    assert "<b>" not in page
    assert sorted(re.findall(r'(?:src|href)="([^;"]*)', page)) == ["data:audio/wav"] * 2 + ["data:image/png"] * 2


def assert_logits_are_scored(comparison):
    (logits,) = (output for output in comparison.outputs if output["output"] == "logits")
    assert logits["top1"] > 0.5
    assert 0 < logits["kl"] < 0.1


@pytest.mark.full
def test_faults_in_cosyvoice3_are_located():
    cosy = Recorded("cosyvoice3/tiny", "capacity=512 prefill=256 frames=400 codec_frames=64")
    name = "llm.model.model.layers.1.mlp.down_proj.weight"
    assert_logits_are_scored(cosy.assert_located("llm.pt", name, "language", "lm.1"))
    cosy.assert_located("flow.pt", "decoder.estimator.transformer_blocks.1.ff.ff.2.weight", "flow", "dit.1")


@pytest.mark.full
def test_faults_in_yue2_are_located():
    yue, file = Recorded("yue2/tiny", "capacity=256 prefill=128 frames=16 codec_frames=8"), "YuE2-3B/model.safetensors"
    yue.assert_located(file, "model.layers.1.nar_mlp.down_proj.weight", "acoustic", "flow.1")
    comparison = yue.with_fault(file, "model.layers.1.mlp.down_proj.weight")
    assert comparison.first_divergence["layer"] == "tokens.1"
    assert_logits_are_scored(comparison)
