"""The page in front of real models."""

import wave
from unittest import mock

import av
import pytest
import soundfile

from jaxaudio.models.pocket_tts import model as pocket_tts
from jaxaudio.server import warm_up
from jaxaudio.server.model_pool import Served
from tests.server.page.users import both_ways
from tests.server.serving import POCKET, SHORT_SONG, recording, serving, tiny

pytestmark = pytest.mark.browser


def is_drawn(user, what):
    return user.find(what).evaluate("c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)")


@both_ways
def test_the_seed_is_shown_and_gives_the_same_file_in_the_chosen_format(client, visit, by_keyboard):
    user = visit(client.url, by_keyboard)
    user.speaks("Go on.", "its audio is noise")
    seed, first = user.find("#seed-used").inner_text(), user.downloads("#speech-download")
    expected = client.speak("Go on.", seed=int(seed)).content
    with wave.open(first) as file:
        assert file.getnframes() == len(expected) // 2 == sum(user.page.evaluate("played"))
        assert file.readframes(file.getnframes()) == expected
    assert is_drawn(user, "#speech-waveform") and first.suggested_name == f"speech-{seed}.wav"
    assert user.find("#first-audio").inner_text().endswith(" ms") and "real time" in user.find("#pace").inner_text()

    user.press("#reuse-seed")
    user.speaks("Go on.", "noise")
    assert user.downloads("#speech-download").getvalue() == first.getvalue()

    largest = 2**63 - 1
    user.type("#speech-seed", str(largest))
    for label, container in [("Opus", "ogg"), ("AAC", "aac")] if by_keyboard else [("MP3", "mp3"), ("FLAC", "flac")]:
        user.choose("#format", label)
        user.page.evaluate("played.length = 0")
        user.speaks("Go on.", "noise")
        user.sees("#seed-used", str(largest))
        file = user.downloads(user.page.get_by_role("link", name=f"Download {label}"))
        assert av.open(file).format.name == container and user.page.evaluate("played.length")
        assert file.getvalue() == client.speak(seed=largest, response_format=label.lower(), stream=False).content
    user.speaks("...", "no letters")


def test_a_song_is_made_and_its_score_edited_and_rendered_again(client, visit):
    sent = []

    def shorten(route):
        """Random weights never end a song."""
        if route.request.method != "POST":
            return route.continue_()
        sent.append(route.request.post_data_json)
        route.continue_(post_data={**sent[-1], **SHORT_SONG})

    user = visit(client.url)
    user.page.route("**/v1/songs", shorten)
    user.type("#style", "folk")
    user.type("#lyrics", "la")
    user.page.keyboard.press("Control+Enter")
    user.sees("#song-status", "may be cut short")
    first = soundfile.read(user.downloads("#song-download"))[0]
    assert first.shape[1] == 2 and is_drawn(user, "#song-waveform") and user.find("#score").input_value()

    user.type("#score", "X:1\nCDE")
    with user.page.expect_response("**/audio"):
        user.press("#render")
    user.sees("#song-status", "Done")
    assert (sent[1]["abc"], sent[1]["seed"]) == ("X:1\nCDE", sent[0]["seed"])
    assert (soundfile.read(user.downloads("#song-download"))[0] != first).any()


@pytest.fixture(scope="module")
def starter(tmp_path_factory):
    """It never speaks here, so it compiles nothing."""
    with (
        mock.patch.object(pocket_tts.PocketTTS, "warm_up"),
        mock.patch.object(warm_up, "collect_garbage"),
        serving([Served("starter", {}), tiny(POCKET)], tmp_path_factory.mktemp("data")) as client,
    ):
        yield client


def test_the_starters_advice_about_voices_works(starter, visit, by_keyboard):
    user = visit(starter.url, by_keyboard)
    user.adds_voice("me", recording(), "starter cannot clone a recording. Choose the model tiny, which can")
    user.sees("#sample-hint", "For a recording, choose the model tiny.")
    with mock.patch.object(starter.server.pool.models[POCKET], "can_clone", False):
        user.adds_voice("me", recording(), "no voice encoder")
        user.adds_voice("notes", b"Some words.", "Voice file: That is not a voice file")
    user.sees("#voice-status", ".safetensors")
    model = starter.server.pool.models["starter"].model
    voice_file = model.checkpoint.file(model.loader.layout.voices["default"]).read_bytes()
    user.adds_voice(f"mine {by_keyboard}", voice_file, "Added mine")
    assert user.find("#song").is_hidden() and user.find("#songs").is_hidden()
