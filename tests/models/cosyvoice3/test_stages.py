"""Tokens, log-probabilities and mels out of `generate`, and into the later stages alone."""

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxaudio
from jaxaudio import JaxAudioError, JaxAudioWarning, SpeechRequest
from jaxaudio.models.cosyvoice3.voices import prompt_mel
from tests.models.cosyvoice3.support import END, TINY, clip, forcing, need_onnxruntime, random_voice
from tests.support import assert_equal_to_80_db

VOICE, ALL = random_voice(), ("tokens", "logprobs", "mel")


def joined(audios):
    return np.concatenate([audio.samples for audio in audios])


@pytest.mark.parametrize("settings", [{}, {"speed": 1.5, "guidance": 2}])
def test_decoding_a_requests_outputs_gives_its_audio_again(cosy, settings):
    request = SpeechRequest("Go. Stop.", voice=VOICE, seed=1, split="sentences", force_seconds=0.6, **settings)
    plain, compiled = cosy.generate(request), cosy.programs.compiled_count
    audio = cosy.generate(request, outputs=ALL)
    np.testing.assert_array_equal(audio.samples, plain.samples)
    assert cosy.programs.compiled_count == compiled and [len(audio.outputs[name]) for name in ALL] == [2, 2, 2]
    assert_equal_to_80_db(audio.samples, joined(cosy.decode_audio(audio.outputs["mel"])))
    assert_equal_to_80_db(audio.samples, joined(cosy.decode_audio(audio.outputs["tokens"], voice=VOICE, **settings)))


def test_logprobs_are_those_of_the_plain_network_teacher_forced(cosy):
    request = SpeechRequest("Go.", voice=VOICE, seed=1, force_seconds=0.4)
    (tokens,), (logprobs,) = cosy.generate_batch([request], outputs=ALL[:2])[0].outputs.values()
    job, lm = cosy.prepare(request), jaxaudio.load_networks(TINY).lm
    (row := job.new_sequence(0, next(job.segments.contents))).resume()
    ids = np.array([[*row.inputs, *~tokens]])
    logits = np.asarray(lm(ids, np.array([ids.size])))[0, len(row.inputs) - 1 : -1]
    assert_equal_to_80_db(log_softmax(logits, axis=1)[np.arange(len(tokens)), tokens], logprobs)


def test_logprobs_stay_with_their_tokens_when_a_silence_is_shortened(cosy):
    def outputs(**settings):
        job = cosy.prepare(SpeechRequest("Go on.", voice=VOICE, **settings), draws=forcing(*[1] * 7, 9, 1, END))
        job.ask_for(ALL)
        return cosy.engine.run([job])[0].outputs

    shortened, whole = outputs(), outputs(force_seconds=0.36)  # a forced length keeps every token
    assert shortened["tokens"][0].tolist() == [1] * 5 + [9, 1]
    assert_equal_to_80_db(np.delete(whole["logprobs"][0], [5, 6]), shortened["logprobs"][0])


def test_a_recording_becomes_the_mel_or_the_tokens_that_a_voice_has(cosy):
    long = clip(30.5, 24000).samples
    mel, short = cosy.encode_audio([long, clip()])
    assert_equal_to_80_db(prompt_mel(long), mel)
    with pytest.warns(JaxAudioWarning, match="`voice` is not used"):
        assert cosy.decode_audio(short, voice=VOICE).seconds == 0.5
    need_onnxruntime()
    np.testing.assert_array_equal(cosy.encode_audio(clip(), "tokens"), cosy.voice(clip()).tokens)
    with pytest.raises(JaxAudioError, match="have no logprobs"):
        cosy.generate(source=clip(), voice=VOICE, outputs=ALL)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cosy: cosy.generate("Go.", voice=VOICE, outputs=["latents"]), "It has tokens, logprobs, mel"),
        (lambda cosy: cosy.decode_audio([[1, 6561]], voice=VOICE), "from 0 to 6560, but one is 6561"),
        (lambda cosy: cosy.decode_audio([[1, -1]], voice=VOICE), "but one is -1"),
        (lambda cosy: cosy.decode_audio([[]], voice=VOICE), "from 1 to 7,492 tokens, not 0"),
        (lambda cosy: cosy.decode_audio([np.zeros((80, 9))]), r"\[frames, 80\].* \[80, 9\]"),
        (lambda cosy: cosy.decode_audio([[1]], voice="nobody"), "neither a file nor a voice"),
        (lambda cosy: cosy.encode_audio([], "logprobs"), "It has mel, tokens"),
    ],
)
def test_mistakes_say_what_was_expected(cosy, call, message):
    with pytest.raises(JaxAudioError, match=message):
        call(cosy)
