import json

import numpy as np
import pytest
import safetensors.numpy

from jaxaudio.models.registry import model_names, open_model
from jaxaudio.study.packs import check_pack, open_pack
from tests.models.pocket_tts.folders import TINY, pack_tensors
from tests.support import PACKS, assert_lowers_for_tpu, cases_of, run_command

VARIANTS = json.loads((PACKS / "pocket_tts" / "variants.json").read_text(encoding="utf-8"))
SLOW_PACKS = ["tiny_2026_01", "tiny_24l", "tiny_drifting", "tiny_pointwise", "full"]


@pytest.mark.parametrize(
    "name", ["tiny", "tiny_custom", *(pytest.param(name, marks=pytest.mark.full) for name in SLOW_PACKS)]
)
def test_every_case_matches_upstream(name):
    model = open_pack(PACKS / "pocket_tts" / name, rungs=None if name == "full" else "prefill=24 capacity=704")
    results = list(check_pack(model))
    assert len(results) == len(cases_of(f"pocket_tts/{name}"))
    assert {result.name: result.faults for result in results if not result.passed} == {}


def test_a_tpus_programs_lower():
    assert_lowers_for_tpu(TINY, rungs="batch=1,8 capacity=320 codec_frames=16 prefill_rows=1,8")


def test_verify_fails_when_a_weight_is_off(tmp_path, folder, capsys):
    tensors = pack_tensors(TINY)
    name = "flow_lm.flow_net.input_proj.bias"
    tensors[name] = tensors[name].astype(np.float32) * 1.01
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    folder.rename(tmp_path / "checkpoint")
    (tmp_path / "cases").symlink_to(TINY / "cases")
    spec = json.loads((TINY / "pack.json").read_text())
    (tmp_path / "pack.json").write_text(json.dumps({**spec, "weights": {}}))
    assert run_command("verify", tmp_path, "--only", "head_1") == 1
    assert "under 80" in capsys.readouterr().out


def test_every_published_config_has_its_pins_and_rules():
    assert {name for name in model_names() if name.startswith("pocket-tts:")} == {
        f"pocket-tts:{name}" for name in VARIANTS["configs"]
    }
    for name, facts in VARIANTS["configs"].items():
        model = open_model(f"pocket-tts:{name}")
        config, voice = model.config, facts["default_voice"]
        addresses = {
            "weights": config.weights_path,
            "weights_without_voice_cloning": config.weights_path_without_voice_cloning,
            "tokenizer": config.flow_lm.lookup_table.tokenizer_path,
            "voices": model.loader.layout.voices[voice],
        }
        for key, address in addresses.items():
            assert address == "hf://{repo}/{path}@{revision}".format(**facts[key]).format(voice=voice)
        assert model.voice_names()[0] == voice
        assert set(model.voice_names()) == set(VARIANTS["voice_recordings"])
        assert config.flow_lm.lookup_table.tokenizer == facts["tokenizer"]["kind"]
        for rule in facts.keys() - {*addresses, "architecture", "default_voice"}:
            assert getattr(config, rule) == facts[rule]


@pytest.mark.parametrize("architecture", VARIANTS["architectures"])
def test_the_loader_asks_for_exactly_the_published_tensors(architecture):
    name = next(name for name, facts in VARIANTS["configs"].items() if facts["architecture"] == architecture)
    asked = {tensor.name: tensor.shape for tensor in open_model(f"pocket-tts:{name}").loader.tensors}
    assert {key: list(shape) for key, shape in asked.items()} == VARIANTS["architectures"][architecture]["tensors"]
