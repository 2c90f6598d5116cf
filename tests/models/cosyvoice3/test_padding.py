"""Padded equals exact, and batched equals alone. Each length runs at a rung that it fills and at one it does not."""

from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxaudio import SpeechRequest
from jaxaudio.models.checks import decoded
from jaxaudio.models.cosyvoice3.checks import PACK_STAGES, mels_of, new_samples_of
from jaxaudio.models.cosyvoice3.decoding import Draws, StreamedSequence, TokenSequence
from jaxaudio.models.cosyvoice3.recipe import MelBuffer
from jaxaudio.models.cosyvoice3.solver import FlowItem
from jaxaudio.models.cosyvoice3.text import TextSegment
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.stages import completed
from jaxaudio.study.packs import open_pack, snr_db
from tests.models.cosyvoice3.support import TINY, random_voice, recorded
from tests.support import assert_equal_to_80_db


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def other(cosy):
    """The same weights on rungs just under and just over the model's own, in an accelerator's forms."""
    rungs = "batch=1 prefill=15,17 capacity=200 frames=126,130 codec_frames=63,65"
    return open_pack(TINY, rungs=rungs, device=Backend.of(cosy.device, "gpu"))


@pytest.mark.parametrize("length", [15, 16, 17])
def test_language_model(cosy, other, length):
    def logp(model):
        text, forced = TextSegment(deque(range(length - 5)), forced_tokens=130), np.arange(100, 230, dtype=np.int32)
        sequence = TokenSequence(cosy.config.lm, [], [7, 8, 9], text, Draws([0], None, forced), 999)
        return decoded(model.recipe.decoder, sequence).logp

    assert_equal_to_80_db(logp(other), logp(cosy))  # which moves up a rung of capacity on the way


def test_a_sequence_that_pauses_stands_still_while_the_device_runs_ahead(cosy, other):
    config = cosy.config.lm
    forced = np.array([*range(100, 106), config.fill, *range(200, 250), config.speech_tokens + 1], np.int32)

    def run(model):
        rest = TextSegment(deque(range(17))), Draws([0], None, forced), 999
        return decoded(model.recipe.decoder, StreamedSequence(config, [1, 2, 3], [], *rest, marker=3))

    alone, ahead = run(cosy), run(other)
    assert alone.picks == ahead.picks == forced.tolist()
    assert_equal_to_80_db(alone.logp, ahead.logp)


@pytest.mark.parametrize("frames", [126, 128, 130])
def test_estimator(cosy, other, frames):
    arguments = *normal(3, 2, 80, frames), normal(2, 80), 0.0, np.ones((2, frames))
    assert_equal_to_80_db(other.estimator.step(*arguments), cosy.estimator.step(*arguments))


@pytest.mark.parametrize("frames", [126, 128, 130])
def test_flow(cosy, other, frames):
    item = FlowItem(random_voice(8), np.arange(frames // 2 - 8) * 50)
    assert_equal_to_80_db(mels_of(other, [item])[0], mels_of(cosy, [item])[0])


def test_the_flow_gives_the_same_mel_through_the_estimator_seam(cosy):
    item = FlowItem(random_voice(8), np.arange(30) * 50)
    assert_equal_to_80_db(mels_of(cosy, [item])[0], completed(cosy.recipe.solver.solve_with(cosy.estimator, item)))


def test_a_timestep_off_the_schedule_is_computed_from_the_checkpoint(cosy):
    def velocity(t):
        return cosy.estimator.step(*normal(3, 2, 80, 20), normal(2, 80), t, np.ones((2, 20)))

    assert snr_db(velocity(0.0), velocity(2e-7)) > 60 > snr_db(velocity(0.0), velocity(0.005))


@pytest.mark.parametrize("frames", [63, 64, 65])
def test_hift(cosy, other, frames):
    # With a steady pitch, which both compute alike: the phase would sum their rounding errors.
    def audio(model):
        pitch, program = model.programs.weights.get("codec").pitch, model.recipe.vocoder.program
        steady = {id(pitch.weight): 0 * pitch.weight, id(pitch.bias): 0 * pitch.bias + 123}
        assert steady.keys() <= set(map(id, program.weight_leaves))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(program, "weight_leaves", [steady.get(id(leaf), leaf) for leaf in program.weight_leaves])
            return new_samples_of(model, [MelBuffer(normal(frames, 80), is_complete=True)])[0]

    exact, result = audio(other), audio(cosy)
    assert len(result) == 480 * frames
    assert_equal_to_80_db(exact, result)
    assert_equal_to_80_db(exact[-72:], result[-72:])


@pytest.mark.parametrize("frames", [63, 65])
def test_pitch(cosy, other, frames):
    arguments = {"finalize": True}, {"mel": normal(80, frames)}
    assert_equal_to_80_db(*(PACK_STAGES["hift_f0"](model, *arguments)["f0"] for model in (other, cosy)))


@settings(max_examples=5)
@given(st.lists(st.integers(1, 149), max_size=5))
def test_streamed_hift_equals_whole(cosy, ends):
    mel, buffer, pieces = normal(150, 80), MelBuffer(), []
    for end in [*sorted(ends), len(mel)]:
        buffer.mel, buffer.is_complete = mel[:end], end == len(mel)
        pieces += new_samples_of(cosy, [buffer])
    assert_equal_to_80_db(new_samples_of(cosy, [MelBuffer(mel, is_complete=True)])[0], np.concatenate(pieces))


@pytest.mark.parametrize("order", [1, -1])
def test_a_row_of_a_mixed_batch_equals_the_same_row_alone(cosy, order):
    requests = [
        SpeechRequest("One.", voice=random_voice(5), seed=1, force_seconds=0.8),
        SpeechRequest("Two and three.", voice=random_voice(20, seed=1), seed=2, force_seconds=0.6, instruct="Softly."),
        SpeechRequest("A few more words here.", voice=random_voice(11, "", 2), seed=3, force_seconds=0.6, speed=1.2),
        SpeechRequest("Four.", voice=random_voice(0, "", 3), seed=4, force_seconds=0.68),
    ][::order]
    engine = cosy.new_engine()
    jobs = [recorded(cosy, request) for request in requests]
    engine.run(jobs)
    assert engine.usage.total["flow"] < 4 * 128 and engine.usage.total["vocoder"] == 4 * 64
    for request, job in zip(requests, jobs, strict=True):
        alone = recorded(cosy, request)
        cosy.engine.run([alone])
        ((tokens, buffer),), ((own_tokens, own_buffer),) = job.record, alone.record
        assert tokens == own_tokens
        assert_equal_to_80_db(own_buffer.mel, buffer.mel)
        assert snr_db(alone.result.samples, job.result.samples) > 50  # the phase sums the mel's rounding errors


def test_a_row_of_a_vocoder_batch_equals_the_same_row_alone(cosy):
    mels = [normal(frames, 80) for frames in (1, 9, 40, 64)]
    together = new_samples_of(cosy, [MelBuffer(mel, is_complete=True) for mel in mels])
    for mel, samples in zip(mels, together, strict=True):
        assert_equal_to_80_db(new_samples_of(cosy, [MelBuffer(mel, is_complete=True)])[0], samples)


def test_a_streamed_chunk_does_not_depend_on_later_tokens(cosy):
    voice, tokens = random_voice(10), np.arange(43) * 100
    early, later = mels_of(cosy, [FlowItem(voice, tokens[:18], True), FlowItem(voice, tokens, True)])
    assert_equal_to_80_db(early, later[: len(early)])
