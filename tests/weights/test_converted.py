"""Conversions are read a layer at a time, and written only where nothing is."""

import gc
import os
import resource
import shutil
import weakref

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import save_file

from jaxaudio import JaxAudioError
from jaxaudio.files import read_json, write_json
from jaxaudio.weights.checkpoint import Folder
from jaxaudio.weights.converted import MANIFEST, Converted, convert
from tests.support import eventually

FILE = "model.safetensors"
NAMES = [f"model.layers.{layer}.{part}.weight" for part in ("text", "sound") for layer in (1, 2, 10)]
TENSORS = {name: np.full((2, 3), index, np.float32) for index, name in enumerate(NAMES)}


@pytest.fixture
def source(tmp_path):
    save_file(TENSORS, tmp_path / FILE)
    return Folder(tmp_path, "source")


@pytest.mark.parametrize(("order", "sizes"), [(sorted(NAMES), [2, 2, 2]), (NAMES, [2, 2, 2, 1, 1])])
def test_a_layer_is_restored_at_a_time_and_none_is_kept(source, tmp_path, monkeypatch, order, sizes):
    convert(source, "any", [], {FILE: source.tensors(FILE)}, tmp_path / "out")
    calls, restore = [], ocp.PyTreeCheckpointer.restore

    def watched(*arguments, **options):
        restored = restore(*arguments, **options)
        calls.append([weakref.ref(tensor) for tensor in restored.values()])
        return restored

    monkeypatch.setattr(ocp.PyTreeCheckpointer, "restore", watched)
    file = Converted(tmp_path / "out", "out").tensors(FILE)
    for name in order:
        assert np.array_equal(file.read(name), TENSORS[name])
    assert [len(call) for call in calls][: len(sizes)] == sizes

    def are_freed():
        gc.collect()
        return all(tensor() is None for call in calls for tensor in call)

    eventually(are_freed, 10)  # one of Orbax's futures can hold a tensor for a moment after the call
    assert np.array_equal(file.read(order[0]), TENSORS[order[0]])


def test_a_tensor_that_only_the_manifest_has_is_an_error(source, tmp_path):
    convert(source, "any", [], {FILE: source.tensors(FILE)}, tmp_path / "out")
    manifest = read_json(tmp_path / "out" / MANIFEST)
    manifest["weights"][FILE]["shapes"]["scale"] = []
    write_json(tmp_path / "out" / MANIFEST, manifest)
    with pytest.raises(JaxAudioError, match="Convert the model again"):
        Converted(tmp_path / "out", "out").tensors(FILE).read("scale")


@pytest.mark.parametrize("target", ["mine", "link", "new/../mine", "new/../mine/notes.txt"])
def test_what_is_there_is_refused_however_it_is_spelt(source, tmp_path, target):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to("mine")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(JaxAudioError, match="already exists"):
        convert(source, "any", [], {FILE: source.tensors(FILE)}, tmp_path / target)
    assert sorted(tmp_path.rglob("*")) == before
    assert (tmp_path / "mine" / "notes.txt").read_text() == "mine"


def test_an_empty_folder_is_filled_and_not_replaced(source, tmp_path):
    """A mount point cannot be replaced, and has a `lost+found`."""
    (out := tmp_path / "out").mkdir(0o700)
    (out / "lost+found").mkdir()
    before = out.stat()
    convert(source, "any", [], {FILE: source.tensors(FILE)}, out)
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert sorted(os.listdir(out)) == [MANIFEST, "lost+found", "weights"]


def test_what_a_killed_conversion_left_is_removed_by_the_next(source, tmp_path):
    (tmp_path / "out" / ".jaxaudio.partial" / "weights" / "0").mkdir(parents=True)
    convert(source, "any", [], {FILE: source.tensors(FILE)}, tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == [MANIFEST, "weights"]


def test_a_full_disk_is_refused_before_the_weights_are_written(source, tmp_path, monkeypatch):
    full = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(JaxAudioError, match=r"Cannot write .*out: its disk has 0 MiB free"):
        convert(source, "any", [], {FILE: source.tensors(FILE)}, tmp_path / "out")
    assert os.listdir(tmp_path) == [FILE]


def test_a_write_that_fails_midway_gives_one_message_and_leaves_nothing(tmp_path, capsys, caplog):
    noise = np.random.default_rng(0).random((20, 20_000), np.float32)
    save_file({f"layers.{index}.weight": row for index, row in enumerate(noise)}, tmp_path / FILE)
    source, limits = Folder(tmp_path, "source"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(JaxAudioError, match=r"Cannot write .*out: File too large\.$"):
            convert(source, "any", [], {FILE: source.tensors(FILE)}, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(tmp_path), capsys.readouterr().err, caplog.text) == ([FILE], "", "")
