import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import jaxaudio
from jaxaudio import JaxAudioError
from jaxaudio.models.registry import open_model
from tests.models.pocket_tts.folders import TINY, pack_tensors
from tests.support import ROOT, run_command
from tests.weights.torch_files import save_like_torch

REQUEST = jaxaudio.SpeechRequest("Hello there.", seed=1, force_seconds=0.32)


def _speech(model):
    return jaxaudio.load(model, weights="f32", rungs="batch=1,4 capacity=48,96 prefill=12").generate(REQUEST).samples


def test_a_conversion_loads_without_its_source(tiny, folder, tmp_path):
    assert run_command("convert", folder, "-o", tmp_path / "converted") == 0
    assert run_command("convert", folder, "-o", tmp_path / "converted") == 2
    shutil.rmtree(folder)
    moved = (tmp_path / "converted").rename(tmp_path / "moved")
    assert np.array_equal(_speech(moved), tiny.generate(REQUEST).samples)
    assert jaxaudio.load(moved).voice_names() == tiny.voice_names()

    manifest = json.loads((moved / "jaxaudio.json").read_text())
    shutil.rmtree(moved / "weights")
    with pytest.raises(JaxAudioError, match="damaged"):
        jaxaudio.load(moved)
    (moved / "jaxaudio.json").write_text(json.dumps({**manifest, "version": 2}))
    with pytest.raises(JaxAudioError, match="format version 2"):
        jaxaudio.load(moved)


def test_a_version_1_conversion_still_opens():
    model = jaxaudio.load(ROOT / "tests" / "stored" / "converted_version_1", weights="f32")
    source = jaxaudio.load(TINY.with_name("tiny_custom"), weights="f32")
    assert model.config == source.config
    assert np.array_equal(model.voice().cache, source.voice().cache)
    for ours, theirs in zip(*(each.recipe.decoder.speak.weight_leaves for each in (model, source)), strict=True):
        assert np.array_equal(ours, theirs)


def test_a_config_saved_on_windows_loads_by_any_name(tiny, folder):
    text = (folder / "config.yaml").read_text(encoding="utf-8")
    (folder / "config.yaml").unlink()
    (folder / "Mine.YML").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert jaxaudio.load(folder / "Mine.YML").config == tiny.config


def test_a_renamed_tensor_is_listed_as_missing_and_unused(folder):
    tensors = pack_tensors(TINY)
    tensors["flow_lm.bos_embedding"] = tensors.pop("flow_lm.bos_emb")
    tensors["flow_lm.emb_std"] = tensors["flow_lm.emb_std"][1:]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    faults = (
        r"missing \(1\): flow_lm.bos_emb\n  unused \(1\): flow_lm.bos_embedding\n  wrong shape \(1\): flow_lm.emb_std"
    )
    with pytest.raises(JaxAudioError, match=faults):
        jaxaudio.load(folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("flow_lm:", "surprise: 1\nflow_lm:", "unknown keys: surprise"),
        ("weights_path: model.safetensors", "", "lacks the keys weights_path"),
        ("weights_path: model.safetensors", "weights_path: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("pad_mode: constant", "pad_mode: reflect", "constant or replicate"),
        ("n_bins: 512", "n_bins: many", "n_bins must be a valid int"),
        ("num_layers: 2", "num_layers: 900000", "from 1 to 256 layers"),
        ("tokenizer.json", "absent.json", "no file absent.json"),
    ],
)
def test_a_bad_config_names_its_fault(folder, old, new, message):
    text = (folder / "config.yaml").read_text(encoding="utf-8")
    assert old in text
    (folder / "config.yaml").write_text(text.replace(old, new), encoding="utf-8")
    with pytest.raises(JaxAudioError, match=message):
        jaxaudio.load(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_file_cut_short_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    with pytest.raises(JaxAudioError, match=name):
        jaxaudio.load(folder)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("pocket", {}, "not a known name"),
        ("pocket-tts:klingon", {}, "no config 'klingon'"),
        ("starter", {"weights": "int3"}, "f32, bf16, f16, int8, int4"),
        ("starter", {"device": "gpu:99"}, "no device 'gpu:99'"),
        ("starter", {"memory": "lots"}, "8GiB"),
        ("starter", {"rungs": "frames=4"}, "ladder"),
        ("starter", {"rknn": "engines"}, "no option rknn"),
    ],
)
def test_nothing_is_substituted(model, options, message):
    with pytest.raises(JaxAudioError, match=message):
        jaxaudio.load(model, **options)


def test_a_folders_only_config_may_have_any_name(tiny, folder, tmp_path):
    (folder / "config.yaml").rename(folder / "frisian.yaml")
    (folder / "args.yaml").write_text("steps: 100")
    open_model(folder).loader.save(tmp_path / "converted")
    assert open_model(folder).config == open_model(tmp_path / "converted").config == tiny.config
    shutil.copy(folder / "frisian.yaml", folder / "dutch.yml")
    with pytest.raises(JaxAudioError, match=r"several configs: dutch\.yml, frisian\.yaml"):
        open_model(folder)


def test_a_configs_paths_may_start_from_the_working_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (config := folder / "configs" / "mine.yaml").parent.mkdir()
    shutil.move("config.yaml", config)
    model = open_model("configs/mine.yaml")
    assert model.checkpoint.file("model.safetensors") == folder / "model.safetensors" and model.chunker
    with pytest.raises(JaxAudioError, match="relative to the config's folder"):
        jaxaudio.load("configs")
    shutil.copy("model.safetensors", "configs")
    assert model.checkpoint.file("model.safetensors") == config.with_name("model.safetensors")


def test_a_training_state_is_named_as_one(folder):
    state = {"step": b"Kd", "model": {"flow_lm.bos_emb": np.zeros(4, np.float32)}, "optimizer": b"}K\x00Ns"}
    save_like_torch(folder / "checkpoint_100.pt", state)
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("model.safetensors", "checkpoint_100.pt"))
    for name in (folder, folder / "checkpoint_100.pt"):
        with pytest.raises(JaxAudioError, match=r"training state.*model\.safetensors"):
            jaxaudio.load(name)
