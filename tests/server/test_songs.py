import io

import numpy as np
import pytest
import soundfile

from jaxaudio.server import songs
from tests.server.serving import POCKET, SHORT_SONG, YUE, YUE_ID, assert_refused
from tests.support import eventually


def submit(client, **fields):
    return client.http.post("/v1/songs", json={"style": "folk", "lyrics": "la", "seed": 3, **SHORT_SONG, **fields})


def once(client, response, **wanted):
    assert response.status_code == 202, response.text

    def reached():
        song = client.http.get(response.headers["location"]).json()
        return wanted.items() <= song.items() and song

    return eventually(reached)


def test_a_song_is_the_librarys_song(client):
    song = once(client, submit(client), status="completed")
    expected = client.server.pool.models[YUE].model
    with pytest.warns(UserWarning, match="cut short"):
        expected = expected.run(style="folk", lyrics="la", seed=3, **SHORT_SONG)
    assert (song["seed"], song["truncated"], song["seconds"]) == (3, True, expected.audio.seconds)
    assert client.http.get(f"/v1/songs/{song['id']}/score").text == expected.abc
    for format in ("flac", "wav"):
        content = client.http.get(f"/v1/songs/{song['id']}/audio", params={"response_format": format}).content
        np.testing.assert_allclose(soundfile.read(io.BytesIO(content))[0], expected.audio.samples, atol=2e-4)
    assert_refused(client.http.get(f"/v1/songs/{song['id']}/audio?response_format=wma"), 400, "one of")
    assert client.http.get("/v1/songs").json()["data"][0] == song
    assert client.http.delete(f"/v1/songs/{song['id']}").json()["deleted"]
    assert_refused(client.http.get(f"/v1/songs/{song['id']}"), 404, code="song_not_found")


def test_a_running_song_shows_its_stage_and_score_and_can_be_cancelled(client, hold_songs):
    hold_songs()
    response = submit(client, abc="X:1\nK:C\nCDE")
    place = response.headers["location"]
    song = once(client, response, status="running", stage="latents", has_score=True)
    assert set(song["progress"]) == {"done", "total"}
    assert client.http.get(f"{place}/score").text == "X:1\nK:C\nCDE"
    assert_refused(client.http.get(f"{place}/audio"), 400, "running")
    assert client.http.post(f"{place}/cancel").json()["status"] == "cancelled"
    assert client.http.get(place).json()["has_score"] and client.http.get(f"{place}/score").text == "X:1\nK:C\nCDE"
    assert_refused(client.http.get(f"{place}/audio"), 400, "cancelled")
    assert client.metric("jaxaudio_active_requests") == 0
    eventually(lambda: not client.server.pool.models[YUE].worker.engine.jobs)


def test_a_song_keeps_its_request_and_is_listed_by_its_first_line(client, hold_songs):
    hold_songs()
    words = {"style": "folk " * 30, "lyrics": "[Verse]\r\n Rain on the road \r\nand home"}
    song = submit(client, **words, seed=2**63 - 1, lang="ignored").json()
    place, kept = f"/v1/songs/{song['id']}", client.data / "songs" / song["id"] / "request.json"
    assert (song["title"], song["style"]) == ("Rain on the road", "folk " * 20)
    expected = {**words, **SHORT_SONG, "seed": 2**63 - 1, "model": YUE_ID}
    assert client.http.get(f"{place}/request").json() == expected
    client.http.post(f"{place}/cancel")
    assert client.http.get(f"{place}/request").json() == expected
    for spoil in (lambda: kept.write_text('{"version": 2, "request": {}}'), kept.unlink):
        spoil()
        assert_refused(client.http.get(f"{place}/request"), 404, code="file_not_found")
    assert_refused(client.http.get("/v1/songs/song_0/request"), 404, code="song_not_found")


def test_a_song_without_a_plan_has_no_score(client):
    song = once(client, submit(client, cot="off"), status="completed")
    assert_refused(client.http.get(f"/v1/songs/{song['id']}/score"), 404, "no score")


def test_a_song_that_cannot_be_saved_says_so(client, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(songs, "write_bytes", full_disk)
    assert "No space left" in once(client, submit(client), status="failed")["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "status", "says"),
    [
        ({"abc_path": f"{YUE}/pack.json"}, 400, "abc_path cannot be used"),
        ({"lyrics": None}, 400, "needs lyrics"),
        ({"lyrics": "a" * 20_001}, 413, "limit"),
        ({"tempo": 90}, 400, "no key tempo"),
        ({"stop_after": "plan"}, 400, "whole songs"),
        ({"cot": "off", "abc": "X:1"}, 400, "no score"),
        ({"model": POCKET}, 404, "no song model"),
    ],
)
def test_a_bad_song_is_refused_at_once(client, fields, status, says):
    assert_refused(submit(client, **fields), status, says)
    assert client.metric("jaxaudio_active_requests") == 0
