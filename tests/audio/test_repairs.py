"""Odd recordings are repaired before either speech model hears them, and ordinary ones are left alone."""

import numpy as np
import pytest

from jaxaudio import Audio, JaxAudioError, JaxAudioWarning
from jaxaudio.audio import clips
from jaxaudio.models.cosyvoice3.voices import StandInVoiceEncoder, prompt_mel
from jaxaudio.models.pocket_tts.voices import prompt_audio, read_prompt
from tests.audio.recordings import RATE, knock, silence, speech, wav

pytestmark = pytest.mark.filterwarnings("error")
SPEECH = speech()
MARGIN, CLOSING_PAUSE = RATE // 10, round(0.08 * RATE)
cosy = StandInVoiceEncoder(None)


def joined(*parts):
    return Audio(np.concatenate(parts), RATE)


def pocket_hears(source):
    return prompt_audio(read_prompt(source), RATE)


def assert_cosy_hears(source, samples):
    np.testing.assert_allclose(np.exp(cosy.voice(source).mel), np.exp(prompt_mel(samples)), atol=2e-3)


@pytest.mark.parametrize("given", [wav, lambda samples: Audio(samples, RATE)], ids=["file", "array"])
@pytest.mark.parametrize(
    ("gains", "used"), [([1, -1], 1), ([1, -0.9], 1), ([-0.5, 1], 1), ([0.95, -1], 0.95), ([0, 1, -1, 0], 1)]
)
def test_channels_in_opposite_phase_give_the_voice_of_one(given, gains, used):
    source = given(SPEECH[:, None] * np.float32(gains))
    assert np.array_equal(pocket_hears(source), pocket_hears(joined(used * SPEECH)))
    assert_cosy_hears(source, used * SPEECH)


def test_a_shared_offset_does_not_hide_opposite_phase():
    source = wav(np.stack([SPEECH, -SPEECH], axis=1) + 0.2, "PCM_16")
    np.testing.assert_allclose(read_prompt(source).samples, SPEECH, atol=1e-3)


@pytest.mark.parametrize(
    "others",
    [[SPEECH], [0 * SPEECH], [SPEECH[::-1]], [np.roll(SPEECH, 24)], [0 * SPEECH] * 5],
    ids=["the same", "dead", "another speaker", "a microphone further off", "surround"],
)
def test_other_channels_are_averaged(others):
    channels = np.stack([SPEECH, *others], axis=1)
    assert np.array_equal(read_prompt(Audio(channels, RATE)).samples, channels.mean(axis=1))


@pytest.mark.parametrize(("db", "offset"), [(-20, 0.2), (-20, -0.03), (-50, 0.004)])
def test_an_offset_is_removed_and_so_hides_no_silence(db, offset):
    clean = joined(speech(db=db), silence(3))
    shifted = wav(clean.samples + offset)
    assert len(pocket_hears(shifted)) == len(SPEECH) + CLOSING_PAUSE
    np.testing.assert_allclose(pocket_hears(shifted), pocket_hears(clean), atol=1e-6)
    assert_cosy_hears(shifted, clean.samples)


@pytest.mark.parametrize(
    "lead",
    [silence(10), silence(31), silence(29.5, -70), silence(31, -50), np.concatenate([knock(), silence(5, -60)])],
    ids=["10 s", "31 s", "across the limit", "hiss", "after a knock"],
)
def test_a_voice_starts_at_the_speech(lead):
    source, wanted = wav(np.concatenate([lead, SPEECH])), np.concatenate([lead[-MARGIN:], SPEECH])
    assert np.array_equal(read_prompt(source).samples, wanted)
    assert_cosy_hears(source, wanted)


def test_a_short_first_word_is_kept():
    words = np.concatenate([SPEECH[: RATE // 10], silence(0.6), SPEECH])
    assert np.array_equal(read_prompt(joined(silence(5), words)).samples[MARGIN:], words)


def test_the_length_limit_counts_from_the_speech():
    assert read_prompt(joined(silence(10), speech(29))).seconds == 29.1
    long = joined(silence(10), speech(31))
    with pytest.warns(JaxAudioWarning, match="longer than 30 s"):
        assert read_prompt(long).seconds == 30
    with pytest.raises(JaxAudioError, match="over the limit of 30 s"):
        cosy.voice(long)


@pytest.mark.parametrize("lead", [silence(45), silence(45, -60), silence(20)], ids=["zeros", "hiss", "speech in sight"])
def test_silence_past_the_limit_is_named(lead, monkeypatch):
    monkeypatch.setattr(clips, "MAX_LEAD_SECONDS", 10)
    with pytest.raises(JaxAudioError, match="starts with over 10 s of silence"):
        read_prompt(joined(lead, speech(25)))


def test_a_source_for_conversion_keeps_its_timing():
    (tokens,) = cosy.source_tokens(joined(silence(10), SPEECH))
    assert len(tokens) == 12 * 25


@pytest.mark.parametrize(
    "noise", [knock(), knock(0.3), np.full(RATE // 50, 0.9, np.float32)], ids=["20 ms", "ringing", "pop"]
)
@pytest.mark.parametrize("db", [-40, -55])
def test_a_knock_neither_ends_the_speech_nor_prolongs_it(noise, db):
    quiet = speech(db=db)
    heard = pocket_hears(joined(noise, quiet, silence(1, db - 45)))
    assert np.array_equal(heard[len(noise) :], pocket_hears(joined(quiet)))
    assert np.array_equal(pocket_hears(joined(quiet, silence(2), knock())), pocket_hears(joined(quiet)))


@pytest.mark.parametrize(
    "samples",
    [
        speech(db=-26) + 0.01,
        speech(db=-55),
        speech(0.1),
        np.concatenate([silence(2.9, -70), SPEECH]),
        np.concatenate([silence(4, -30), SPEECH]),
        np.concatenate([speech(5, -45), SPEECH]),
        np.concatenate([SPEECH, silence(8), SPEECH]),
    ],
    ids=["slight offset", "quiet", "shortest", "a breath first", "a loud room", "soft and then loud", "a long pause"],
)
def test_an_ordinary_recording_is_left_as_it_is(samples):
    assert np.array_equal(read_prompt(wav(samples)).samples, samples)
    assert len(pocket_hears(wav(samples))) == len(samples) + CLOSING_PAUSE
