"""The flow's `steps` and `guidance`, against a plain Euler loop over the plain networks."""

import json
import math

import numpy as np
import pytest
import soundfile
from flax import nnx

import jaxaudio
from jaxaudio import JaxAudioError, SpeechRequest
from jaxaudio.models.cosyvoice3.checks import mels_of
from jaxaudio.models.cosyvoice3.codec import flow_noise
from jaxaudio.models.cosyvoice3.solver import FlowItem
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.program import compile_all
from jaxaudio.runtime.snr import snr_db
from jaxaudio.runtime.stages import completed
from tests.models.cosyvoice3.support import RUNGS, TINY, random_voice, recorded
from tests.support import assert_equal_to_80_db, run_command

VOICE, TOKENS = random_voice(8), np.arange(10) * 50


@pytest.fixture(scope="module")
def networks():
    return jaxaudio.load_networks(TINY)


@nnx.jit
def velocities(flow, x, t, tokens):
    """With the conditions, and with zeros in their place."""
    lengths, blank = np.array([x.shape[1]]), 0 * x
    without = flow.estimator(x, blank, blank, blank[:, 0], flow.modulations(t)[0], lengths)
    return flow(x, t, tokens, VOICE.embedding[None], VOICE.mel[None], lengths), without


def plain_mel(flow, tokens, steps, guidance):
    tokens = np.r_[VOICE.tokens, tokens].astype(np.int32)[None]
    x = flow_noise()[None, : 2 * tokens.size]
    for step in range(steps):
        start, end = (1 - math.cos(math.pi / 2 * edge / steps) for edge in (step, step + 1))
        given, blank = map(np.asarray, velocities(flow, x, np.float32([start]), tokens))
        x = x + (end - start) * (given + guidance * (given - blank))
    return x[0, len(VOICE.mel) :]


def spoken(model, stream=False, **settings):
    request = SpeechRequest("Hi.", **{"voice": VOICE, "seed": 1, "force_seconds": 0.4} | settings)
    return recorded(model, request, stream)


@pytest.mark.parametrize(("steps", "guidance"), [(None, None), (None, 0), (1, None), (4, 1.5), (16, 0.2)])
def test_a_request_equals_the_plain_loop(cosy, networks, steps, guidance):
    cosy.engine.run([job := spoken(cosy, steps=steps, guidance=guidance)])
    ((tokens, buffer),) = job.record
    expected = plain_mel(networks.flow, tokens, steps or 10, 0.7 if guidance is None else guidance)
    assert_equal_to_80_db(expected, buffer.mel)


def test_the_npus_loop_takes_the_settings(cosy, networks):
    work = cosy.recipe.solver.solve_with(cosy.estimator, FlowItem(VOICE, TOKENS, steps=3, guidance=2))
    assert_equal_to_80_db(plain_mel(networks.flow, TOKENS, 3, 2), completed(work))


def test_every_piece_of_a_stream_takes_the_settings(cosy, monkeypatch):
    items, submit = [], cosy.recipe.submit
    monkeypatch.setattr(
        cosy.recipe, "submit", lambda stages, item, *rest: items.append(item) or submit(stages, item, *rest)
    )
    assert len(list(cosy.engine.stream(spoken(cosy, True, steps=2, guidance=0.1, force_seconds=2)))) > 1
    assert {(item.steps, item.guidance, item.chunked) for item in items} == {(2, 0.1, True), (2, 0.1, False)}


def test_requests_with_different_settings_each_equal_their_result_alone(cosy):
    settings = [{"guidance": 0}, {}, {"steps": 10, "guidance": 1.5}, {"guidance": 3}]
    settings += [{"steps": 3}, {"steps": 3, "guidance": 2}, {"steps": 3, "guidance": 0}, {"steps": 3}, {"steps": 5}]
    items = [FlowItem(VOICE, TOKENS + row, **each) for row, each in enumerate(settings)]
    stages = cosy.recipe.stages(Ladder([4]), usage := Usage())
    together = mels_of(cosy, items, stages)
    assert usage.total["flow"] < 128 * len(items)  # they shared calls
    for item, mel in zip(items, together, strict=True):
        assert_equal_to_80_db(mels_of(cosy, [item])[0], mel)


def test_one_more_program_serves_every_setting_that_the_server_takes(cosy):
    mels_of(cosy, [FlowItem(VOICE, TOKENS), FlowItem(VOICE, TOKENS, steps=2)])
    compiled = cosy.programs.compiled_count
    mels_of(cosy, [FlowItem(VOICE, TOKENS, steps=steps, guidance=steps / 8) for steps in range(1, 17)])
    guessed = cosy.recipe.likely_tasks(cosy.engine.stages, [spoken(cosy, steps=7)])
    (task,) = (task for task in guessed if task.program.name == "flow")
    compile_all([task])
    assert task.arguments[2].strides.shape == (16,)
    assert cosy.programs.compiled_count == compiled


def test_other_steps_follow_edited_weights_and_notice_a_changed_file(cosy, networks, monkeypatch):
    def mel(steps):
        return mels_of(cosy, [FlowItem(VOICE, TOKENS, steps=steps)])[0]

    before, edited = mel(3), nnx.clone(networks.flow)
    weight = edited.modulations.layers[0].weight
    weight[...] *= 2
    expected = plain_mel(edited, TOKENS, 3, 0.7)
    try:
        cosy.update(edited)
        weight[...] *= 0  # training goes on
        assert_equal_to_80_db(expected, mel(3))
    finally:
        cosy.load()
    assert snr_db(before, expected) < 40
    assert_equal_to_80_db(before, mel(3))

    read = cosy.loader.reader()
    monkeypatch.setattr(cosy.loader, "reader", lambda files: lambda tensor: 1.01 * read(tensor))
    assert_equal_to_80_db(before, mel(3))  # its table is kept
    with pytest.raises(JaxAudioError, match="has changed since it was loaded"):
        spoken(cosy, steps=6)


@pytest.mark.parametrize("guidance", [-0.1, 11, math.nan, "1", True])
def test_a_bad_strength_is_refused(guidance):
    with pytest.raises(JaxAudioError, match="guidance must be a number from 0 to 10"):
        SpeechRequest("Hi.", guidance=guidance)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::jaxaudio.JaxAudioWarning")
def test_speak_a_manifest_and_the_server_pass_the_settings_on(cosy, tmp_path):
    from jaxaudio.server.speech_request import _with_settings

    VOICE.save(voice := tmp_path / "voice.safetensors")
    row = {"text": "Hi.", "voice": str(voice), "seed": 1, "force_seconds": 0.4, "steps": 3, "guidance": 1.5}
    expected = cosy.generate(**row).samples
    assert snr_db(expected, cosy.generate(**row | {"guidance": None}).samples) < 20
    flags = [word for name, value in list(row.items())[1:] for word in (f"--{name.replace('_', '-')}", value)]
    assert run_command("speak", "Hi.", "-m", TINY, "--rungs", RUNGS, "-o", tmp_path / "a.wav", *flags) == 0
    (tmp_path / "rows.jsonl").write_text(json.dumps({"id": "b", **row}))
    jaxaudio.run_batch(tmp_path / "rows.jsonl", tmp_path / "out", cosy)
    for path in (tmp_path / "a.wav", next((tmp_path / "out").rglob("b.wav"))):
        assert snr_db(expected, soundfile.read(path)[0]) > 40
    served = _with_settings(SpeechRequest("Hi."), {"steps": 3, "guidance": 1.5})
    assert (served.steps, served.guidance) == (3, 1.5)
