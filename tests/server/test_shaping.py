import base64
import json
from urllib.parse import unquote

import numpy as np
import pytest

from jaxaudio import Audio
from tests.audio.meters import lufs, read
from tests.server.serving import SHORT_SONG, assert_refused
from tests.support import eventually

SECOND = {"force_seconds": 0.96, "response_format": "wav"}


@pytest.mark.parametrize("stream", [True, False])
def test_speech_comes_at_the_rate_asked_for(client, stream):
    expected = Audio(*read(client.speak(**SECOND, stream=False).content)).resample(16_000).samples
    reply = client.speak(force_seconds=0.96, sample_rate=16_000, stream=stream)
    assert reply.headers["x-sample-rate"] == "16000" and "Unknown" not in reply.headers["x-warning"]
    assert np.abs(expected).max() > 0.003
    np.testing.assert_allclose(np.frombuffer(reply.content, "<i2") / 32768, expected, atol=2e-4)


@pytest.mark.parametrize(("format", "kind"), [("ulaw", "audio/PCMU"), ("alaw", "audio/PCMA")])
def test_telephone_formats_are_raw_at_8_khz(client, format, kind):
    reply = client.speak(force_seconds=0.96, response_format=format)
    assert (reply.headers["content-type"], reply.headers["x-sample-rate"], len(reply.content)) == (kind, "8000", 7680)
    events = client.speak(force_seconds=0.96, response_format=format, stream_format="sse").text.split("data: ")[1:-2]
    assert b"".join(base64.b64decode(json.loads(event)["audio"]) for event in events) == reply.content


def test_loudness_makes_the_reply_a_whole_file(client):
    reply = client.speak(**SECOND, loudness=-20)
    assert "content-length" in reply.headers and lufs(*read(reply.content)) == pytest.approx(-20, abs=0.2)
    form = client.http.post("/tts", data={"text": "Go on.", "sample_rate": "16000", "loudness": "-20.5"})
    assert "content-length" in form.headers and read(form.content)[1] == 16_000


def test_a_loudness_out_of_reach_is_a_warning(client):
    assert "LUFS, not 0" in unquote(client.speak(**SECOND, loudness=0).headers["x-warning"])


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"loudness": -16, "stream_format": "sse"}, "loudness", "whole audio"),
        ({"loudness": -16, "stream_format": "sse", "stream": False}, "loudness", "whole audio"),
        ({"loudness": -16, "stream": True}, "loudness", "whole audio"),
        ({"loudness": 16}, "loudness", "-60 to 0"),
        ({"loudness": "nan"}, "loudness", "-60 to 0"),
        ({"sample_rate": [8000]}, "sample_rate", "whole number"),
        ({"sample_rate": "fast"}, "sample_rate", "whole number"),
        ({"sample_rate": 44_100, "response_format": "opus"}, "sample_rate", "cannot hold"),
    ],
)
def test_bad_shaping_names_its_field(client, fields, param, says):
    assert_refused(client.speak(**fields), 400, says, param=param)


def test_a_song_is_shaped_as_it_was_submitted_unless_the_query_differs(client):
    song = {"style": "folk", "lyrics": "la", **SHORT_SONG, "force_seconds": 0.48}
    assert_refused(client.http.post("/v1/songs", json=song | {"loudness": 3}), 400, param="loudness")
    place = client.http.post("/v1/songs", json=song | {"sample_rate": 44_100, "loudness": -20}).headers["location"]
    eventually(lambda: client.http.get(place).json()["status"] == "completed")
    for query, rate, target in (("", 44_100, -20), ("?sample_rate=16000&loudness=-30", 16_000, -30)):
        reply = client.http.get(f"{place}/audio{query}")
        samples, found = read(reply.content)
        assert (found, reply.headers["x-sample-rate"], samples.shape[1]) == (rate, str(rate), 2)
        assert lufs(samples, rate) == pytest.approx(target, abs=0.2)
    assert read(client.http.get(f"{place}/audio?sample_rate=&loudness=").content)[1] == 48_000
    assert_refused(client.http.get(f"{place}/audio?response_format=opus"), 400, "cannot hold", param="sample_rate")
    client.http.delete(place)
