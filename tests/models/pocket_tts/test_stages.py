"""Latents out of `generate`, and latents and recordings into the codec alone."""

import numpy as np
import pytest

from jaxaudio import Audio, JaxAudioError, SpeechRequest
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.ladder import Ladder
from tests.support import PACKS, assert_equal_to_80_db

TEXT = "The boat drifts. It passes the pier. Rain falls."


def test_decoding_a_requests_latents_gives_its_audio_again(tiny):
    requests = [SpeechRequest(TEXT, split="sentences", force_seconds=2), SpeechRequest("Go.", force_seconds=0.4)]
    plain, compiled = tiny.generate_batch(requests, seed=1), tiny.programs.compiled_count
    audios = tiny.generate_batch(requests, seed=1, outputs=("latents",))
    assert [len(audio.outputs["latents"]) for audio in audios] == [3, 1]
    for before, audio in zip(plain, audios, strict=True):
        assert before.outputs == {}
        np.testing.assert_array_equal(audio.samples, before.samples)
        parts = tiny.decode_audio(audio.outputs["latents"])
        np.testing.assert_array_equal(np.concatenate([part.samples for part in parts]), audio.samples)
    np.testing.assert_array_equal(tiny.decode_audio(audios[1].outputs["latents"][0]).samples, audios[1].samples)
    assert tiny.programs.compiled_count == compiled
    assert tiny.decode_audio([]) == []


def test_encoding_gives_what_the_decoder_takes_in_a_batch_as_alone(tiny):
    frame, draw = tiny.config.mimi.frame_samples, np.random.default_rng(0)
    clips = [0.1 * draw.standard_normal(frame * count, np.float32) for count in (3, 20)]
    latents = tiny.encode_audio([Audio(clips[0], tiny.sample_rate), clips[1]])
    together = tiny.cloner.latents(clips, Ladder([3]))
    mean, deviation = tiny.recipe.codec.statistics
    for clip, own, batched, audio in zip(clips, latents, together, tiny.decode_audio(latents), strict=True):
        assert_equal_to_80_db(tiny.cloner.encode(clip)[0], own * deviation + mean)
        assert_equal_to_80_db(tiny.cloner.encode(clip)[0], batched)
        assert len(audio.samples) == len(clip)


def test_a_checkpoint_without_an_encoder_is_refused(starter):
    with pytest.raises(JaxAudioError, match="has no voice encoder"):
        starter.encode_audio([np.zeros(9000)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate("Go.", outputs=["mel"]), "no output 'mel'. It has latents"),
        (lambda model: model.generate_batch(["Go."], outputs=3), "no output 3"),
        (lambda model: model.decode_audio([np.zeros((2, 10)), np.zeros((2, 9))]), r"Item 1.*\[frames, 10\].*\[2, 9\]"),
        (lambda model: model.decode_audio([[[0.0], [0.0, 1.0]]]), r"\[frames, 10\]"),
        (lambda model: model.decode_audio(np.zeros((0, 10))), "a frame or more"),
        (lambda model: model.decode_audio(np.full((2, 10), 1e300)), "finite"),
        (lambda model: model.decode_audio([], guidance=1), "no setting guidance"),
        (lambda model: model.encode_audio([np.zeros(9000, np.int16)]), "float samples of shape .* not int16"),
        (lambda model: model.encode_audio([np.zeros(3)]), "must last from"),
        (lambda model: model.encode_audio(["missing.wav"]), "Cannot read missing.wav"),
        (lambda model: model.encode_audio([], "tokens"), "no output 'tokens'"),
        (lambda _: open_model(PACKS / "pocket_tts" / "tiny_2026_01").encode_audio([]), "makes no latents"),
    ],
)
def test_mistakes_say_what_was_expected(tiny, call, message):
    with pytest.raises(JaxAudioError, match=message):
        call(tiny)
