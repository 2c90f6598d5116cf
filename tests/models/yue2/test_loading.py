"""Checkpoint layouts and adapters. The loaded weights are compared, so nothing is compiled."""

import hashlib
import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxaudio import JaxAudioError
from jaxaudio.models.registry import open_model
from jaxaudio.models.yue2 import config
from jaxaudio.models.yue2.lora import Adapters
from jaxaudio.weights import hub
from tests.models.yue2.support import TINY, published_copy, short_song
from tests.support import run_command

RANDOM = np.random.default_rng(0)
DOWN, UP = RANDOM.normal(size=(4, 48)).astype(np.float32), RANDOM.normal(size=(128, 4)).astype(np.float32)
KEYS = UP[64:96]  # the rows of a fused qkv_proj that belong to k_proj


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return published_copy(tmp_path_factory.mktemp("yue2") / "saved")


def weights_of(model):
    return [program.weight_leaves for program in model.programs if program.name in ("semantic", "latents", "audio")]


def assert_same_model(yue, model):
    jax.tree.map(np.testing.assert_array_equal, weights_of(yue), weights_of(model))
    np.testing.assert_array_equal(yue.plan(short_song()).prefix, model.plan(short_song()).prefix)


def test_upstreams_layouts_load(yue, folder):
    assert_same_model(yue, open_model(folder, weights="f32").load())
    assert_same_model(yue, open_model(folder / "YuE2-3B", weights="f32").load())


def test_a_conversion_loads(yue, folder, tmp_path):
    assert run_command("convert", folder / "YuE2-3B", "-o", tmp_path / "orbax") == 0
    assert_same_model(yue, open_model(tmp_path / "orbax", weights="f32").load())


def test_another_vae_is_checked_against_its_manifest(folder, tmp_path):
    vae = shutil.copytree(folder / "YuE2-Vae", tmp_path / "vae")
    content = (vae / "model.safetensors").read_bytes()
    manifest = {"files": {"model.safetensors": {"sha256": hashlib.sha256(content).hexdigest()}}}
    (vae / "weights_manifest.json").write_text(json.dumps(manifest))
    open_model(TINY, vae=vae).load()
    (vae / "model.safetensors").write_bytes(content[:-4] + bytes(4))
    with pytest.raises(JaxAudioError, match="SHA-256"):
        open_model(TINY, vae=vae).load()


def test_the_licence_is_stated_before_the_first_download_only(monkeypatch, tmp_path):
    notices = []
    monkeypatch.setattr(config.log, "warning", lambda message, *_: notices.append(message))
    monkeypatch.setattr(hub, "cached", lambda address: tmp_path)
    open_model("yue2").loader.sources.state_licence()
    assert not notices
    monkeypatch.setattr(hub, "cached", lambda address: None)
    open_model("yue2").loader.sources.state_licence()
    assert "CC BY-NC 4.0" in notices[0]


def changes(yue, adapters):
    """What the adapters add to a model of zeros."""
    tensors = [tensor for tensor in yue.loader.tensors if tensor.file.startswith("YuE2-3B")]
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    read = Adapters(adapters, shapes).applied_to(lambda tensor: np.zeros(tensor.shape, np.float32))
    return {tensor.name: change for tensor in tensors if (change := read(tensor)).any()}


def factors(module, down="lora_A", up="lora_B", values=KEYS):
    return {f"{module}.{down}": DOWN, f"{module}.{up}": values}


def comfy(origin):
    module = f"{origin}.model.layers.1.self_attn.qkv_proj"
    only_keys = np.pad(KEYS, ((64, 32), (0, 0)))
    return factors(module, "lora_down.weight", "lora_up.weight", only_keys) | {f"{module}.alpha": np.array(2.0)}


@pytest.mark.parametrize(
    ("tensors", "module", "gain"),
    [
        (factors("layers.1.self_attn.k_proj"), "self_attn", 1),
        (factors("layers.1.nar_self_attn.k_proj"), "nar_self_attn", 1),
        (factors("base_model.model.model.layers.1.self_attn.k_proj", "lora_A.weight", "lora_B.weight"), "self_attn", 4),
        (comfy("text_encoders"), "self_attn", 0.5),
        (comfy("diffusion_model"), "nar_self_attn", 0.5),
    ],
)
def test_adapter_layouts(yue, tmp_path, tensors, module, gain):
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 16}')
    ((name, change),) = changes(yue, {tmp_path: 0.25}).items()
    assert name == f"model.layers.1.{module}.k_proj.weight"
    np.testing.assert_allclose(change, 0.25 * gain * KEYS @ DOWN, atol=1e-5)
    assert not changes(yue, {tmp_path: 0})


def test_adapters_merge_at_load_and_replacements_are_not_scaled(yue, tmp_path):
    bias = np.full(64, 3, np.float32)
    save_file(factors("layers.0.nar_self_attn.k_proj") | {"llm2vae.bias": bias}, path := tmp_path / "a.safetensors")
    base, merged = (
        model.programs.weights.get("flow")[0]
        for model in (yue, open_model(TINY, weights="f32", lora={path: 0.5}).load())
    )
    before, after = (network.transformer.blocks[0].qkv[0].weight.values for network in (base, merged))
    np.testing.assert_allclose(np.subtract(after, before), np.pad(0.5 * KEYS @ DOWN, ((64, 32), (0, 0))), atol=1e-5)
    np.testing.assert_array_equal(merged.leave.bias, bias)


@pytest.mark.parametrize(
    "tensors",
    [
        factors("layers.9.self_attn.k_proj"),
        factors("layers.1.self_attn.q_proj"),
        {"layers.1.self_attn.k_proj.lora_A": DOWN},
        {"lm_head.lora_A": DOWN},
        {"llm2vae.bias": DOWN},
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(yue, tmp_path, tensors):
    save_file(tensors, path := tmp_path / "a.safetensors")
    with pytest.raises(JaxAudioError, match="fit"):
        changes(yue, path)
