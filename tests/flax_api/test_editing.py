"""Edited networks reach the production programs, by `update`, `load` and `save_networks` alike."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import save_file

import jaxaudio
from jaxaudio import JaxAudioError, JaxAudioWarning
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Buffer, variables_of
from tests.flax_api.calls import OPTIONS, normal
from tests.models.cosyvoice3.support import random_voice
from tests.models.yue2.support import short_song
from tests.support import PACKS, assert_equal_to_80_db

POCKET, YUE = PACKS / "pocket_tts" / "tiny", PACKS / "yue2" / "tiny"
pytestmark = pytest.mark.filterwarnings("ignore::jaxaudio.JaxAudioWarning")


def heard(model):
    if model.family == "yue2":
        return model.run(short_song(seed=1)).audio.samples
    own = {"voice": random_voice(), "normalize": False} if model.family == "cosyvoice3" else {}
    return model.generate("Go on.", seed=1, force_seconds=0.4, **own).samples


def edited(networks, dtype=np.float32):
    """A copy with every value changed by a few percent."""
    random = np.random.default_rng(0)

    def change(leaf):
        return jax.device_put((np.asarray(leaf) * random.uniform(0.9, 1.1, leaf.shape)).astype(dtype))

    return jax.tree.map(change, networks)


def leaves_of(model, part):
    return jax.device_get(jax.tree.leaves(model.programs.weights.get(part)))


def assert_same_weights(first, second):
    for part in first.loader.part_shapes:
        for one, other in zip(leaves_of(first, part), leaves_of(second, part), strict=True):
            np.testing.assert_array_equal(one, other, strict=True)


def saved_tensors(folder):
    model = open_model(folder)
    (name,) = model.loader.contents()[1]
    return model.checkpoint.tensors(name)


@pytest.fixture
def borrowed(loaded):
    """`loaded`, for tests that update a model."""
    taken = []
    yield lambda family: taken.append(loaded(family)) or taken[-1]
    for model, nets in taken:
        model.update(nets)


@pytest.mark.parametrize("family", OPTIONS)
def test_an_update_compiles_nothing_and_equals_the_saved_checkpoint(family, borrowed, tmp_path):
    model, nets = borrowed(family)
    before, tuned = heard(model), edited(nets)
    compiled = model.programs.compiled_count
    model.update(tuned)
    after = heard(model)
    assert model.programs.compiled_count == compiled
    assert snr_db(before, after) < 30

    jaxaudio.save_networks(tuned, tmp_path / "tuned")
    reloaded = jaxaudio.load(tmp_path / "tuned", weights="f32", **OPTIONS[family])
    assert_same_weights(model, reloaded)
    assert_equal_to_80_db(after, heard(reloaded))


@pytest.mark.parametrize("storage", ["bf16", "int8"])
def test_given_networks_are_stored_as_a_checkpoint_is(storage, loaded, tmp_path):
    tuned, options = edited(loaded("pocket_tts")[1]), {"weights": storage, "codec_weights": storage}
    jaxaudio.save_networks(tuned, tmp_path / "tuned")
    given = jaxaudio.load(POCKET, networks=tuned, **options)
    assert_same_weights(given, jaxaudio.load(tmp_path / "tuned", **options))
    assert {"bf16": "bfloat16", "int8": "int8"}[storage] in {leaf.dtype.name for leaf in leaves_of(given, "lm")}


def test_a_part_leaves_the_other_parts_as_they_are(borrowed):
    model, nets = borrowed("pocket_tts")
    tuned = edited(nets)
    model.update(tuned.lm)
    model.update(nnx.state(tuned.codec))
    expected = nnx.clone(nets)
    expected.lm, expected.codec = tuned.lm, tuned.codec
    assert_same_weights(model, jaxaudio.load(POCKET, weights="f32", networks=expected))


def test_an_update_of_a_layer_keeps_the_earlier_update_of_the_rest(borrowed):
    model, nets = borrowed("pocket_tts")
    expected, tuned = edited(nets), edited(nets)
    expected.lm.head = edited(tuned.lm.head)
    model.update(tuned.lm)
    for leaf in jax.tree.leaves(tuned):
        leaf.delete()
    model.update(expected.lm.head)
    assert_same_weights(model, jaxaudio.load(POCKET, weights="f32", networks=expected.lm))


@pytest.mark.parametrize("method", ["stream", "generate_pieces"])
def test_an_update_is_refused_before_a_streams_first_piece(borrowed, method):
    model, nets = borrowed("pocket_tts")
    stream = getattr(model, method)("Go on.")
    with pytest.raises(JaxAudioError, match="stream open"):
        model.update(nets.lm.head)
    stream.close()
    getattr(model, method)("Dropped unread.")
    model.update(nets.lm.head)


def test_an_update_is_refused_while_a_job_runs(borrowed):
    model, nets = borrowed("pocket_tts")
    settings = {"seed": 1, "force_seconds": 2}
    whole, stream = model.generate("Go on.", **settings), model.stream("Go on.", **settings)
    first = next(stream)
    with pytest.raises(JaxAudioError, match="requests running"):
        model.update(edited(nets))
    assert_equal_to_80_db(whole.samples, np.concatenate([piece.samples for piece in (first, *stream)]))
    with pytest.warns(JaxAudioWarning, match="voice file"):
        model.update(edited(nets))


def test_what_does_not_fit_is_refused_and_changes_nothing(loaded):
    model, nets = loaded("pocket_tts")
    before, wider, replaced, donated = heard(model), edited(nets), edited(nets), edited(nets)
    wider.lm.eos.bias.set_value(jnp.zeros(2))
    replaced.lm.eos.bias = nnx.Param(jnp.zeros(1))
    donated.lm.eos.bias.get_value().delete()
    cases = {
        r"out_eos.bias of shape \[2\]; .* has it as \[1\]": wider,
        "eos.bias is no published tensor": replaced,
        "out_eos.bias was donated": donated,
        "no such tensor": loaded("yue2")[1].norm,
        "holds no weights": {},
        "is no published tensor": "starter",
    }
    for says, networks in cases.items():
        with pytest.raises(JaxAudioError, match=says):
            model.update(networks)
    np.testing.assert_array_equal(heard(model), before)


def test_donating_the_arrays_afterwards_does_no_harm(borrowed):
    """The encoder too, which is edited now and read only later."""
    model, nets = borrowed("pocket_tts")
    clip, tuned = normal(3 * 1920) / 4, edited(nets)
    before = model.cloner.encode(clip)[1]
    model.update(tuned)
    jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(tuned)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(tuned))
    assert_same_weights(model, jaxaudio.load(POCKET, weights="f32", networks=edited(nets)))
    assert snr_db(before, model.cloner.encode(clip)[1]) < 30


def test_fresh_networks_follow_their_seed(loaded):
    model, nets = loaded("pocket_tts")
    first, again, other = (jaxaudio.load_networks(POCKET, rngs=nnx.Rngs(seed)) for seed in (0, 0, 1))
    for one, same, *different in zip(*map(jax.tree.leaves, (first, again, other, nets)), strict=True):
        assert np.array_equal(one, same) and not any(np.array_equal(one, each) for each in different)
    assert [variable.published for variable in variables_of(first)] == model.loader.tensors


@pytest.mark.soak
def test_lora_is_merged_once_wherever_it_is_given(loaded, tmp_path):
    plain, name = loaded("yue2")[1], "model.layers.0.self_attn.o_proj"

    def weight(networks):
        return np.asarray(networks.tokens.transformer.blocks[0].out.weight[...])

    up, down = normal(len(weight(plain)), 2), normal(2, weight(plain).shape[1])
    save_file({f"{name}.lora_B.weight": up, f"{name}.lora_A.weight": down}, path := tmp_path / "lora.safetensors")
    merged = jaxaudio.load_networks(YUE, lora=path)
    assert_equal_to_80_db(weight(plain) + up @ down, weight(merged))
    once = jaxaudio.load(YUE, lora=path)
    assert_same_weights(once, jaxaudio.load(YUE, networks=merged))
    assert_same_weights(once, jaxaudio.load(YUE, networks=plain, lora=path))
    assert_same_weights(once, both := jaxaudio.load(YUE, networks=merged, lora=path))
    both.update(nnx.state(merged.tokens))
    assert_same_weights(once, both)
    with pytest.raises(JaxAudioError, match=r"already hold .* at scale 1\.0"):
        jaxaudio.load(YUE, networks=merged, lora={path: 0.5})


@pytest.mark.soak
def test_the_memory_saver_takes_an_update(loaded):
    tuned, saver = edited(loaded("yue2")[1]), jaxaudio.load(YUE, memory_saver=True)
    saver.update(tuned)
    assert len(saver.programs.weights.on_device) == 1
    assert_same_weights(saver, jaxaudio.load(YUE, networks=tuned))


def test_saving_leaves_an_occupied_folder_alone(loaded, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(JaxAudioError, match="already exists"):
        jaxaudio.save_networks(loaded("pocket_tts")[1], tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("notes.txt", "mine")]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_params_are_saved_in_their_own_type_and_the_rest_as_published(dtype, tmp_path):
    tuned = edited(jaxaudio.load_networks("starter").lm.eos, dtype)
    with pytest.raises(JaxAudioError, match="model="):
        jaxaudio.save_networks(tuned, tmp_path / "tuned")
    jaxaudio.save_networks(tuned, tmp_path / "tuned", model="starter")
    saved, source, other = saved_tensors(tmp_path / "tuned"), saved_tensors("starter"), "flow_lm.out_norm.weight"
    np.testing.assert_array_equal(saved.read("flow_lm.out_eos.weight"), np.asarray(tuned.weight[...]), strict=True)
    np.testing.assert_array_equal(saved.read(other), source.read(other), strict=True)
    assert json.loads((tmp_path / "tuned" / "jaxaudio.json").read_text())["version"] == 1


def test_flax_and_jax_transforms_agree_and_an_optimizer_leaves_buffers_alone(loaded):
    nets = nnx.merge(*nnx.split(edited(loaded("pocket_tts")[1])))
    hidden, x = normal(3, nets.lm.hidden_width), normal(3, nets.codec.latent_width)

    def loss(head):
        return jnp.mean(head(hidden, x, np.array([0.2, 0.7])) ** 2)

    @nnx.jit
    def train(head, optimizer):
        value, gradients = nnx.value_and_grad(loss)(head)
        optimizer.update(head, gradients)
        return value, gradients

    head = nets.lm.head
    buffers, plain = jax.tree.leaves(nnx.state(head, Buffer)), jax.jit(jax.grad(loss))(head)
    optimizer = nnx.Optimizer(head, optax.sgd(1e-3), wrt=nnx.Param)
    (first, gradients), (second, _) = train(head, optimizer), train(head, optimizer)
    assert second < first
    for ours, theirs in zip(jax.tree.leaves(gradients), jax.tree.leaves(nnx.state(plain, nnx.Param)), strict=True):
        assert_equal_to_80_db(theirs, ours)
    assert buffers and all(map(np.array_equal, buffers, jax.tree.leaves(nnx.state(head, Buffer))))
    assert nets.origin.model == str(POCKET)
