"""Checkpoint layouts and adapters. The loaded weights are compared, so nothing is compiled."""

import hashlib
import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxaudio import JaxAudioError, JaxAudioWarning
from jaxaudio.batch.input.model import model_fingerprint
from jaxaudio.models.registry import open_model
from jaxaudio.models.yue2 import config
from jaxaudio.models.yue2.lora import Adapters
from jaxaudio.weights import hub
from tests.models.yue2.support import TINY, published_copy, short_song
from tests.support import run_command

RANDOM = np.random.default_rng(0)
DOWN, UP = RANDOM.normal(size=(4, 48)).astype(np.float32), RANDOM.normal(size=(128, 4)).astype(np.float32)
KEYS = UP[64:96]  # the rows of a fused qkv_proj that belong to k_proj
NATIVE, PEFT = "layers.1.self_attn.k_proj", "base_model.model.model.layers.1.self_attn.k_proj"
BIAS = np.full(64, 3, np.float32)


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


def adapters_of(yue, given):
    return Adapters(given, {tensor.name: tensor.shape for tensor in yue.loader.tensors})


def changes(yue, given, base=0):
    """What the adapters add to a model whose every value is `base`."""
    adapters, tensors = adapters_of(yue, given), [each for each in yue.loader.tensors if each.name != "lm_head.weight"]
    merged = {each.name: adapters.merged(each.name, np.full(each.shape, base, np.float32), {}) for each in tensors}
    return {name: values - base for name, values in merged.items() if (values != base).any()}


def written(folder, tensors, **config):
    save_file(tensors, path := folder / "adapter_model.safetensors")
    if config:
        (folder / "adapter_config.json").write_text(json.dumps(config))
    return path


def factors(module, down="lora_A", up="lora_B", values=KEYS):
    return {f"{module}.{down}": DOWN, f"{module}.{up}": values}


def comfy(origin):
    module = f"{origin}.model.layers.1.self_attn.qkv_proj"
    only_keys = np.pad(KEYS, ((64, 32), (0, 0)))
    return factors(module, "lora_down.weight", "lora_up.weight", only_keys) | {f"{module}.alpha": np.array(2.0)}


@pytest.mark.parametrize(
    ("tensors", "module", "gain"),
    [
        (factors("layers.1.self_attn.k_proj"), "self_attn", 4),
        (factors("layers.1.nar_self_attn.k_proj"), "nar_self_attn", 4),
        (factors("layers.1.self_attn.k_proj", "A", "B"), "self_attn", 4),
        (factors("adapters.model-layers-1-self_attn-k_proj", "lora_down.weight", "lora_up.weight"), "self_attn", 4),
        (factors(PEFT, "lora_A.default.weight", "lora_B.default.weight"), "self_attn", 4),
        (factors(PEFT) | {f"{PEFT}.alpha": np.array(2.0)}, "self_attn", 0.5),
        (factors(PEFT, "lora_A.weight", "lora_B.weight"), "self_attn", 4),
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


def test_adapters_merge_at_load(yue, tmp_path):
    save_file(factors("layers.0.nar_self_attn.k_proj") | {"llm2vae.bias": BIAS}, path := tmp_path / "a.safetensors")
    base, merged = (
        model.programs.weights.get("flow")[0]
        for model in (yue, open_model(TINY, weights="f32", lora={path: 0.5}).load())
    )
    before, after = (network.transformer.blocks[0].qkv[0].weight.values for network in (base, merged))
    np.testing.assert_allclose(np.subtract(after, before), np.pad(0.5 * KEYS @ DOWN, ((64, 32), (0, 0))), atol=1e-5)
    np.testing.assert_allclose(merged.leave.bias, (base.leave.bias + BIAS) / 2, atol=1e-6)


@pytest.mark.parametrize(
    "tensors",
    [
        factors("layers.9.self_attn.k_proj"),
        factors("layers.1.self_attn.q_proj"),
        {"layers.1.self_attn.k_proj.lora_A": DOWN},
        {"lm_head.lora_A": DOWN},
        {"llm2vae.bias": DOWN},
        factors("layers.1.self_attn.other_proj"),
        factors(NATIVE) | {f"{NATIVE}.lora_magnitude_vector": KEYS[:, 0].copy()},
        {f"{NATIVE}.weight": KEYS @ DOWN},
        {"diffusion_model.llm2vae.diff": BIAS},
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(yue, tmp_path, tensors):
    save_file(tensors, path := tmp_path / "a.safetensors")
    with pytest.raises(JaxAudioError, match="fit"):
        changes(yue, path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("config", "gain"),
    [
        ({}, 1),
        ({"rank": 4, "alpha": 8}, 2),
        ({"r": 4, "lora_alpha": 8, "use_rslora": True}, 4),
        ({"r": 8, "lora_alpha": 8, "rank_pattern": {"k_proj": 4}}, 2),
        ({"base_model_name_or_path": "/models/yue2-3b"}, 1),
    ],
)
def test_the_config_beside_a_file_gives_its_gain(yue, tmp_path, config, gain):
    (change,) = changes(yue, {written(tmp_path, factors(NATIVE), **config): 0.5}).values()
    np.testing.assert_allclose(change, 0.5 * gain * KEYS @ DOWN, atol=1e-5)


@pytest.mark.parametrize(
    ("module", "config", "says"),
    [
        (NATIVE, {"use_dora": True}, "DoRA"),
        (NATIVE, {"r": 16, "lora_alpha": 8}, "for rank 16"),
        (PEFT, {}, "beside it"),
    ],
)
def test_an_adapter_whose_strength_is_unsure_is_refused(yue, tmp_path, module, config, says):
    with pytest.raises(JaxAudioError, match=says):
        changes(yue, written(tmp_path, factors(module), **config))


def test_an_adapter_for_another_model_gives_a_warning(yue, tmp_path):
    with pytest.warns(JaxAudioWarning, match="Qwen/Qwen3-1.7B"):
        changes(yue, written(tmp_path, factors(PEFT), base_model_name_or_path="Qwen/Qwen3-1.7B"))


@pytest.mark.parametrize(
    ("key", "name", "change"),
    [
        ("llm2vae.weight", "llm2vae.weight", 0.25 * (3 - 1)),
        ("diffusion_model.llm2vae.diff", "llm2vae.weight", 0.75),
        ("diffusion_model.llm2vae.diff_b", "llm2vae.bias", 0.75),
        ("text_encoders.model.layers.0.input_layernorm.diff", "model.layers.0.input_layernorm.weight", 0.75),
        ("diffusion_model.model.layers.0.input_layernorm.diff", "model.layers.0.nar_input_layernorm.weight", 0.75),
        ("diffusion_model.layers.0.post_attention_layernorm.diff", "model.layers.0.nar_pre_mlp_layernorm.weight", 0.75),
    ],
)
def test_whole_tensors_and_differences_follow_the_scale(yue, tmp_path, key, name, change):
    (shape,) = (tensor.shape for tensor in yue.loader.tensors if tensor.name == name)
    found = changes(yue, {written(tmp_path, {key: np.full(shape, 3, np.float32)}): 0.25}, base=1)
    assert list(found) == [name] and (found[name] == change).all()


@pytest.mark.parametrize(
    ("tensors", "scale", "is_folder", "differs"),
    [
        (factors(NATIVE), 1, True, True),
        (factors(PEFT), 1, False, True),
        (factors(PEFT), 0.5, True, False),
        (comfy("text_encoders"), 0.5, False, False),
        ({"llm2vae.bias": BIAS}, 1, False, False),
        ({"llm2vae.bias": BIAS}, 0.5, False, True),
    ],
)
def test_a_batch_job_learns_of_strengths_that_its_stored_digests_miss(
    yue, tmp_path, tensors, scale, is_folder, differs
):
    path = written(tmp_path, tensors, r=4, lora_alpha=8)
    assert bool(adapters_of(yue, {tmp_path if is_folder else path: scale}).fingerprint()) == differs


def test_a_batch_jobs_fingerprint_is_the_stored_one_until_the_strength_differs(tmp_path):
    ones = {f"{NATIVE}.lora_A": np.ones_like(DOWN), f"{NATIVE}.lora_B": np.ones_like(KEYS)}
    for alpha in (4, 8):
        found = model_fingerprint(open_model(TINY, lora={written(tmp_path, ones, r=4, lora_alpha=alpha): 1}))
        assert (found == "eb10a00a6dfd5bb0add07bc13e169e1c") == (alpha == 4)  # what release 089a3b6 gave for both


def test_comfyuis_single_file_is_explained_even_beside_a_model(folder):
    save_file({"model.diffusion_model.llm2vae.bias": BIAS}, path := folder / "yue2_3b_bf16.safetensors")
    with pytest.raises(JaxAudioError, match=r"upstream's layout.*ComfyUI"):
        open_model(path)
