"""The driver and the packs that name a model, with a stand-in for upstream's Python."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from jaxaudio.batch.input.model import model_fingerprint
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.checks import Unavailable
from jaxaudio.models.registry import open_model
from jaxaudio.study.packs import tiny_pack_of
from jaxaudio.study.upstream import record_pack
from jaxaudio.study.upstream.layouts import LAYOUTS
from jaxaudio.weights import hub

CASE = {"name": "a", "stage": "tokenize", "params": {}, "min_snr_db": 80}
SUCCEEDS = f"echo '{json.dumps({'upstream': 'stand-in', 'cases': [CASE]})}' > result.json"


@pytest.fixture
def python(tmp_path):
    def doing(line):
        path = tmp_path / "python"
        path.write_text(f"#!/bin/sh\n{line}\n")
        path.chmod(0o755)
        return str(path)

    return doing


@pytest.fixture(scope="module")
def model():
    return open_model("starter")


def tiny(name):
    return open_model(tiny_pack_of(open_model(f"synthetic:{name}")))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_pack_names_its_model_from_any_folder(model, python, tmp_path, monkeypatch):
    shutil.copytree(model.checkpoint.root, tmp_path / "mine")
    monkeypatch.chdir(tmp_path)
    record_pack(open_model("mine"), "pack", None, "./" + Path(python(SUCCEEDS)).name)
    monkeypatch.chdir(tmp_path / "pack")
    opened = open_model(tmp_path / "pack")
    assert names_in(tmp_path / "pack") == ["cases", "pack.json"]
    assert opened.checkpoint.file("model.safetensors") == tmp_path / "mine" / "model.safetensors"
    assert (opened.checkpoint.spec["version"], opened.checkpoint.spec["cases"], opened.is_noise) == (2, [CASE], False)
    assert model_fingerprint(opened) == model_fingerprint(model)
    record_pack(opened, tmp_path / "again", None, python(SUCCEEDS))
    assert open_model(tmp_path / "again").checkpoint.spec["model"] == str(tmp_path / "mine")
    (tmp_path / "mine").rename(tmp_path / "moved")
    with pytest.raises(JaxAudioError, match=r'recorded on .*mine, which cannot be opened.*Correct "model"'):
        open_model(tmp_path / "pack")


def test_a_pack_of_a_synthetic_pack_stands_alone_and_keeps_its_vae(python, tmp_path):
    source = tiny("yue2").checkpoint
    shutil.copytree(source.root / "YuE2-Vae", vae := tmp_path / "vae")
    safetensors.numpy.save_file({"a": np.ones(1)}, vae / "model.safetensors")
    record_pack(open_model(source.root.parent, vae=vae), tmp_path / "pack", None, python(SUCCEEDS))
    opened = open_model(tmp_path / "pack")
    assert opened.checkpoint.root == tmp_path / "pack" / "checkpoint"
    assert opened.checkpoint.spec["weights"] == source.spec["weights"]
    assert opened.loader.sources.vae.checkpoint.root == vae


def test_a_pack_of_the_published_song_model_asks_the_hub_no_more_than_the_model_does(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "fetch", pytest.fail)
    (tmp_path / "pack.json").write_text(json.dumps({"version": 2, "family": "yue2", "model": "yue2", "cases": []}))
    assert open_model(tmp_path).lm_config == open_model("yue2").lm_config


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "Upgrade jaxaudio"), ({"model": "."}, "must name a checkpoint"), ({"model": 1}, "must name a")],
)
def test_a_pack_that_cannot_be_read_says_why(change, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = {"version": 2, "family": "pocket_tts", "model": "starter", "cases": []}
    (tmp_path / "pack.json").write_text(json.dumps(spec | change))
    with pytest.raises(JaxAudioError, match=message):
        open_model(tmp_path)


@pytest.mark.parametrize("target", ["kept", "kept/notes.txt", "link", "missing/../kept"])
def test_a_users_files_are_never_replaced(model, python, target, tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to("kept")
    with pytest.raises(JaxAudioError, match="already exists"):
        record_pack(model, tmp_path / target, None, python(SUCCEEDS))
    assert names_in(tmp_path / "kept") == ["notes.txt"] and (tmp_path / "kept" / "notes.txt").read_text() == "mine"


def test_a_file_that_arrives_while_upstream_runs_is_kept(model, python, tmp_path):
    (tmp_path / "pack").mkdir()
    with pytest.raises(JaxAudioError, match="Cannot write"):
        record_pack(model, tmp_path / "pack", None, python(f"echo mine > '{tmp_path}/pack/pack.json'; {SUCCEEDS}"))
    assert (tmp_path / "pack" / "pack.json").read_text() == "mine\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [("echo No module named x >&2; exit 1", "No module named x"), ("kill -9 $$", "memory"), ("", "recorded nothing")],
)
def test_a_failed_recorder_says_why_and_leaves_nothing(model, python, line, message, tmp_path):
    with pytest.raises(JaxAudioError, match=message):
        record_pack(model, tmp_path / "pack", None, python(line))
    assert names_in(tmp_path) == ["python"]


def test_a_wrong_checkout_or_python_is_refused(model, tmp_path):
    with pytest.raises(JaxAudioError, match="has no folder pocket_tts"):
        record_pack(model, tmp_path / "pack", tmp_path, None)
    with pytest.raises(JaxAudioError, match="is not a program"):
        record_pack(model, tmp_path / "pack", None, str(tmp_path))


def test_upstream_is_only_unavailable_if_it_was_not_asked_for(model, python, tmp_path, monkeypatch):
    with pytest.raises(Unavailable, match="synthetic"):
        record_pack(open_model("synthetic:starter"), tmp_path / "pack")
    with pytest.raises(JaxAudioError, match="synthetic"):
        record_pack(open_model("synthetic:starter"), tmp_path / "pack", None, sys.executable)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(Unavailable, match="pip install pocket-tts"):
        record_pack(model, tmp_path / "pack")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: "installed")
    monkeypatch.setattr(sys, "executable", python("echo an older release; exit 1"))
    with pytest.raises(Unavailable, match="an older release"):
        record_pack(model, tmp_path / "pack")


def test_a_conversion_is_laid_out_with_the_published_tensors(tmp_path):
    source = tiny("pocket-tts")
    source.loader.save(tmp_path / "converted")
    settings = LAYOUTS["pocket_tts"](open_model(tmp_path / "converted"), tmp_path / "out")
    assert names_in(tmp_path / "out") == sorted([*settings["files"].values(), "model.safetensors"])
    written = safetensors.numpy.load_file(tmp_path / "out" / "model.safetensors")
    tensors = source.checkpoint.tensors("model.safetensors")
    np.testing.assert_equal(written, {name: tensors.read(name) for name in tensors.shapes})
