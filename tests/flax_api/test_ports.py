"""`capture` on plain networks and by request, and `compare`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxaudio
from jaxaudio import JaxAudioError, JaxAudioWarning, SongRequest, SpeechRequest, capture, compare
from jaxaudio.models.cosyvoice3.codec import flow_noise
from jaxaudio.models.yue2.text import SEMANTIC
from tests.flax_api.calls import normal, quickly_compiled
from tests.models.cosyvoice3.support import random_voice

KEYS = 384  # the first row of keys in the starter's joined matrix


@pytest.fixture(scope="module")
def nets():
    return jaxaudio.load_networks("starter")


@pytest.fixture(scope="module")
def values_of(starter):
    """From networks to their captured values for one sentence."""
    voice, tokens = starter.voice(), np.array(starter.chunker.chunks("Hello there.")[0].tokens)
    arguments = voice.cache[None], tokens[None], normal(1, 4, 32), np.array([[voice.length, len(tokens)]])
    run = quickly_compiled(lambda lm: lm(*arguments))

    def values_of(nets):
        with capture(nets) as values:
            run(nets.lm)
        return values

    values_of.run = run
    return values_of


def test_a_block_is_the_sum_of_its_parts(nets, values_of):
    values = values_of(nets)
    assert list(values)[:7] == [f"lm.0{part}" for part in (".input", ".q", ".k", ".v", ".attention", ".mlp", "")]
    assert np.array_equal(values["lm.3.input"], values["lm.2"])
    np.testing.assert_allclose(sum(values[f"lm.3.{n}"][0] for n in ("input", "attention", "mlp")), values["lm.3"][0])
    assert values["lm.3.q"][0].shape[2:] == (nets.lm.backbone.heads.queries, nets.lm.backbone.heads.width)


def test_a_function_has_probes_only_during_a_capture(nets, values_of):
    assert "callback" not in str(values_of.run.trace(nets.lm).jaxpr)
    assert values_of(nets)
    assert "callback" not in str(values_of.run.trace(nets.lm).jaxpr)


@pytest.mark.parametrize(
    ("layer", "place", "rows"),
    [
        ("lm.0.q", lambda block: block.qkv[0], slice(8)),
        ("lm.1.k", lambda block: block.qkv[0], slice(KEYS, KEYS + 8)),
        ("lm.2.v", lambda block: block.qkv[0], slice(-8, None)),
        ("lm.3.attention", lambda block: block.out, slice(8)),
        ("lm.4.mlp", lambda block: block.down, slice(8)),
        ("lm.7.mlp", lambda block: block.mlp_norm, slice(8)),
    ],
)
def test_a_planted_fault_is_named(nets, values_of, layer, place, rows):
    """Eight rows of one weight are 2% too large."""
    faulty = jax.tree.map(lambda leaf: leaf, nets)
    param = place(faulty.lm.backbone.blocks[int(layer.split(".")[1])]).weight
    weight = np.array(param.get_value())
    weight[rows] *= 1.02
    param.set_value(weight)
    mine, reference = values_of(faulty), values_of(nets)
    assert compare(mine, reference).first_divergence == layer
    assert compare(mine, dict(sorted(reference.items()))).first_divergence == layer


@pytest.fixture(scope="module")
def in_bf16(nets):
    graph, params, buffers = nnx.split(nets, nnx.Param, ...)
    return nnx.merge(graph, jax.tree.map(lambda leaf: np.asarray(leaf).astype(jnp.bfloat16), params), buffers)


def test_a_sound_port_in_bf16_has_no_divergence_and_a_faulty_one_has(nets, in_bf16, values_of):
    sound = compare(values_of(in_bf16), values_of(nets))
    assert (sound.first_divergence, sound.weights) == (None, "bf16")
    assert 25 < min(sound.snr_db.values()) < 50
    assert compare(values_of(in_bf16), values_of(nets), weights="f32").first_divergence == "lm.0.input"
    faulty = jax.tree.map(lambda leaf: leaf, in_bf16)
    faulty.lm.backbone.blocks[5].out.weight.set_value(in_bf16.lm.backbone.blocks[4].out.weight.get_value())
    assert compare(values_of(faulty), values_of(nets)).first_divergence == "lm.5.attention"


def test_files_and_other_layouts_are_compared_and_reported(tmp_path):
    steps = {name: [normal(1, 5, 2, 4) + step for step in range(3)] for name in ("dit.0.q", "dit.1.q")}
    np.savez(tmp_path / "reference.npz", **steps)
    mine = {name: [call.reshape(5, 8).astype(jnp.bfloat16) for call in calls] for name, calls in steps.items()}
    np.savez(tmp_path / "mine.npz", **mine)
    assert compare(tmp_path / "mine.npz", str(tmp_path / "reference.npz")).first_divergence is None
    mine["dit.0.q"][1] *= -1
    mine["dit.1.q"][0][0, 0] = np.nan
    found = compare(mine, tmp_path / "reference.npz", report=tmp_path / "page.html")
    assert found.first_divergence == "dit.1.q", "it came first, and the solver fed it back"
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "The first layer that diverges is dit.1.q" in page and "data:image/png" in page
    assert [label.get_text() for label in found.plot().axes[0].get_xticklabels()] == list(steps)


ONES = np.ones((1, 3, 4))


@pytest.mark.parametrize(
    ("mine", "settings", "message"),
    [
        ({"lm.0": ONES.swapaxes(1, 2)}, {}, "shape, [1, 3, 4], not [1, 4, 3]"),
        ({"lm.0": [ONES, ONES]}, {}, "shape, [1, 3, 4], not [1, 3, 4], [1, 3, 4]"),
        ({"lm.0": ONES, "layer1": ONES}, {}, "has lm.0, lm.1, and mine has layer1"),
        ({}, {}, "has lm.0, lm.1"),
        ({"lm.0": "text"}, {}, "array of numbers"),
        ([ONES], {}, "must map names"),
        ("missing.npz", {}, "Cannot read missing.npz"),
        ({"lm.0": ONES}, {"weights": "fp8"}, "one of f32"),
    ],
)
def test_a_mistake_in_compare_is_named(mine, settings, message):
    with pytest.raises(JaxAudioError, match=re.escape(message)):
        compare(mine, {"lm.0": ONES, "lm.1": ONES}, **settings)


def test_a_mistake_in_capture_is_named(nets, starter):
    for model in (nets, starter):
        with pytest.raises(JaxAudioError, match=r"lm\.0 to lm\.7"), capture(model, "backbone.*"):
            pass
    with pytest.raises(JaxAudioError, match="load_networks"), capture("starter"):
        pass
    with pytest.raises(JaxAudioError, match="needs a loaded model"), capture(nets, per_request=True):
        pass
    with pytest.raises(JaxAudioError, match="already"), capture(nets.codec), capture(nets.lm):
        pass
    with pytest.warns(JaxAudioWarning, match="No layer"), capture(nets.codec):
        pass


def assert_same_values(engine, plain):
    agreement = compare({name: engine[name] for name in plain}, plain, weights="f32")
    assert agreement.first_divergence is None, agreement


def test_each_pocket_request_has_the_values_of_a_plain_pass(loaded):
    model, nets = loaded("pocket_tts")
    requests = [
        SpeechRequest("Go on, then.", seed=1, force_seconds=0.56),
        SpeechRequest("No.", seed=2, force_seconds=0.16),
    ]
    jobs = list(map(model.prepare, requests))
    spoken = [next(job.segments.contents) for job in jobs]
    for job, utterance in zip(jobs, spoken, strict=True):
        job.segments.contents = iter([utterance])
    with capture(model, "lm.1,lm.1.k,mimi.1,seanet.2", per_request=True) as captured:
        model.engine.run(jobs)
    assert len(captured) == 2

    @quickly_compiled
    def run(nets, voice, tokens, latents, lengths):
        return nets.lm(voice, tokens, latents, lengths), nets.codec(
            latents * nets.lm.latent_std[...] + nets.lm.latent_mean[...]
        )

    for values, row in zip(captured, spoken, strict=True):
        lengths = np.array([[row.voice.length, len(row.tokens)]])
        with capture(nets, "lm.1,lm.1.k,mimi.1,seanet.2") as plain:
            run(nets, row.voice.cache[None], row.tokens[None], row.latents[None, : row.frames], lengths)
        assert_same_values(values, plain)
    assert model.engine.stages.lm.decoder is model.recipe.decoder, "the usual engine is back"


@pytest.mark.soak
def test_each_song_has_the_values_of_a_plain_pass(loaded):
    model, nets = loaded("yue2")
    song = {"style": "folk", "lyrics": "La.", "cot": "off", "steps": 1}
    requests = [
        SongRequest(**song, seed=1, force_seconds=0.2, cfg_scale=2),
        SongRequest(**song, force_seconds=0.12, cfg_scale=1),
    ]
    with capture(model, "*.1", per_request=True) as captured:
        songs = model.engine.run(list(map(model.prepare, requests)))
    assert [len(values["tokens.1"]) for values in captured] == [2, 1], "guidance has a second sequence"
    for values, song in zip(captured, songs, strict=True):
        ids, frames = np.r_[song.prefix, song.codes + SEMANTIC.first][None], len(song.codes)
        with capture(nets, "tokens.1,vae.decoder.1") as plain:
            quickly_compiled(lambda nets: (nets.lm(ids, [ids.size]), nets.codec(song.latents[None], [frames])))(nets)  # noqa: B023
        plain["vae.decoder.1"][0] = plain["vae.decoder.1"][0][:, :-1]  # a stride of 5 loses one position
        assert_same_values(values | {"tokens.1": values["tokens.1"][:1]}, plain)
        assert [value.shape[:2] for value in values["flow.1"]] == [(1, frames + 2)] * 2


@pytest.mark.soak
def test_each_cosyvoice3_request_has_the_values_of_a_plain_pass(loaded):
    model, nets = loaded("cosyvoice3")
    voice, pattern = random_voice(2), "lm.1,dit.1,dit.1.mlp,hift.0"
    jobs = [model.prepare(SpeechRequest("Go on.", voice=voice, seed=1, force_seconds=s)) for s in (0.12, 2.4)]
    for job in jobs:
        job.record = []
    with capture(model, pattern, per_request=True) as captured:
        model.engine.run(jobs)
    assert [[each.shape[:2] for each in values["dit.1"]] for values in captured] == [[(2, 10)] * 10, [(2, 124)] * 10]
    values, ((tokens, buffer),) = captured[1], jobs[1].record
    prompt = jobs[1].new_sequence(0, next(model.prepare(jobs[1].request).segments.contents))
    prompt.resume()
    ids, mel = np.r_[prompt.inputs, ~np.array(tokens)][None], buffer.mel[None]

    def run(nets):
        conditions = np.r_[voice.tokens, tokens][None], voice.embedding[None], voice.mel[None]
        noise, zero = model.recipe.vocoder.noise(0, 120)[None], np.zeros(1, np.uint32)
        source = nets.codec.window(mel, noise, zero, zero, np.array([120]))
        return nets.lm(ids, [ids.size]), nets.flow(flow_noise()[None, :124], [0.0], *conditions, [124]), source

    with capture(nets, pattern) as plain:
        quickly_compiled(run)(nets)
    assert compare({"hift.0": values["hift.0"]}, {"hift.0": plain.pop("hift.0")}).snr_db["hift.0"] > 55
    assert_same_values({name: calls[0][:1] for name, calls in values.items()}, plain)
