"""Lists into the VAE, and songs that are continued from given codes."""

import numpy as np
import pytest

from jaxaudio import JaxAudioError
from tests.models.yue2.support import PLANNED, assert_same_song, short_song

pytestmark = pytest.mark.filterwarnings("ignore::jaxaudio.JaxAudioWarning")
# A penalty under 1 favours the codes so far, so a continuation that has not seen them goes another way.
REPETITIVE = {"repetition_penalty": 0.05, "penalty_window": 4}


@pytest.mark.parametrize("settings", [{}, {"cfg_scale": 3, **PLANNED}, {"semantic_sampling": REPETITIVE}])
def test_a_song_continued_from_its_own_first_codes_equals_the_whole(yue, settings):
    whole = yue.run(short_song(**settings))
    for count in (0, 1, 6, 10):
        np.testing.assert_array_equal(yue.generate_semantic(whole, codes=whole.codes[:count]).codes, whole.codes)
    assert_same_song(whole, yue.run(short_song(**settings), codes=whole.codes[:6].tolist()))


def test_another_seed_keeps_the_score_and_the_given_codes(yue):
    whole = yue.generate_semantic(short_song(**PLANNED))
    other = yue.generate_semantic(whole, codes=whole.codes[:4], seed=5, force_seconds=0.48)
    assert (other.abc, len(other.codes), other.stages) == (whole.abc, 12, ("plan", "semantic"))
    assert (other.codes[:4] == whole.codes[:4]).all() and (other.codes[4:10] != whole.codes[4:]).any()


def test_the_vae_takes_lists(yue):
    songs = yue.run_batch([short_song(), short_song(force_seconds=0.2)])
    audios = yue.decode_audio([song.latents for song in songs])
    for song, audio, (mean, deviation) in zip(songs, audios, yue.encode_audio(audios), strict=True):
        np.testing.assert_array_equal(audio.samples, song.audio.samples)
        np.testing.assert_array_equal((mean, deviation), yue.encode_audio(audio))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda yue: yue.generate_semantic(short_song(), codes=[1, 32768]), "from 0 to 32767, but one is 32768"),
        (lambda yue: yue.generate_semantic(short_song(), codes=[[1]]), r"one-axis .* \[1, 1\]"),
        (lambda yue: yue.generate_semantic(short_song(), codes=[0.5]), "whole numbers .* not float64"),
        (lambda yue: yue.generate_semantic(short_song(), codes=[1] * 11), "may have 10 codes, and 11 are given"),
        (lambda yue: yue.decode_audio([np.zeros((3, 64)), np.zeros(64)]), r"Item 1 .* \[frames, 64\]"),
        (lambda yue: yue.encode_audio([np.zeros(4000)]), "Item 0 .*1920 or more"),
    ],
)
def test_mistakes_say_what_was_expected(yue, call, message):
    with pytest.raises(JaxAudioError, match=message):
        call(yue)
