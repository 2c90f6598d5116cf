"""The log holds nothing that a user wrote, and replies hold none of the server's paths."""

import json
import os
from pathlib import Path
from urllib.parse import unquote

import pytest

from jaxaudio import JaxAudioError
from jaxaudio.server.model_pool import ModelPool, Served
from tests.server.serving import POCKET, POCKET_ID, YUE, YUE_ID, assert_refused
from tests.server.test_songs import once, submit
from tests.server.test_voices import VOICE_FILE

FORGERY = 'Secret <break time="/a/b\nreq_FAKE POST /x 200\x1b[2J'


def assert_holds_no_forgery(log):
    assert not [part for part in ("Secret", "/a/b", "req_FAKE", "\x1b") if part in log]


def logged_by_us(logged):
    return "\n".join(logged.handler.format(record) for record in logged.records if "jaxaudio" in record.name)


def test_a_refused_text_does_not_reach_the_log(client, logged):
    assert_refused(client.speak(FORGERY), 400)
    assert_refused(submit(client, **{FORGERY: 1}), 400)
    assert_holds_no_forgery(logged_by_us(logged))


@pytest.mark.parametrize("kind", [JaxAudioError, ValueError])
def test_an_error_that_quotes_the_text_does_not_bring_it_to_the_log(serve_stand_ins, logged, monkeypatch, kind):
    def prepare(request, stream):
        try:
            raise KeyError(request.text)
        except KeyError as error:
            raise kind(request.text) from error

    client = serve_stand_ins("a1")
    monkeypatch.setattr(client.server.pool.models["a1"].model, "prepare", prepare)
    assert client.speak(FORGERY).status_code == (400 if kind is JaxAudioError else 500)
    assert_holds_no_forgery(log := logged_by_us(logged))
    assert all(part in log for part in ("in prepare", "ValueError", "KeyError")) == (kind is ValueError)


def test_a_models_path_is_taken_as_its_name_but_never_shown(client):
    voice = client.upload("private", VOICE_FILE.read_bytes(), model=POCKET)
    song = submit(client, model=YUE)
    place = song.headers["location"]
    once(client, song, status="completed")
    paths = ["/v1/models", f"/v1/models/{YUE}", "/v1/audio/models", "/v1/audio/voices", "/metrics", "/v1/songs"]
    replies = [voice, song, *map(client.http.get, [*paths, place, f"{place}/request"]), client.speak(model=POCKET)]
    assert all(reply.is_success for reply in replies)
    refusals = [client.speak(**fields) for fields in ({"model": "x"}, {"voice": "x"}, {"guidance": 1})]
    for reply in replies + refusals:
        assert "packs" not in reply.text + unquote(str(reply.headers)), reply.url
    assert client.speak(model=POCKET_ID, voice="private").headers["x-model"] == POCKET_ID
    assert submit(client, **client.http.get(f"{place}/request").json()).json()["model"] == YUE_ID
    stored = json.loads((client.data / "voices" / voice.json()["id"] / "record.json").read_text())
    assert stored["record"]["model"] == POCKET, "another folder of the same name must not get this voice"
    client.http.delete(f"/v1/audio/voices/{voice.json()['id']}")


def test_a_stored_song_hides_the_path_of_a_model_that_is_no_longer_served(start, tmp_path):
    warning = "{} has random weights, so its audio is noise."
    record = {"id": "song_1", "model": "/srv/a b/mine", "warnings": [warning.format("/srv/a b/mine")]}
    (folder := tmp_path / "data" / "songs" / "song_1").mkdir(parents=True)
    (folder / "record.json").write_text(json.dumps({"version": 1, "record": record}))
    assert start().http.get("/v1/songs/song_1").json() == record | {
        "model": "mine",
        "number": 1,
        "warnings": [warning.format("mine")],
    }


def test_each_model_gets_a_name_of_its_own(monkeypatch):
    monkeypatch.chdir(Path(YUE).parent)
    sources = [f"{POCKET}/", os.path.relpath(POCKET), "tiny", "./tiny"]
    pool = ModelPool([Served(source, {"memory": "8GiB"}) for source in sources], 0, 0)
    assert [served.name for served in pool.models.values()] == ["tiny-2", "tiny-3", "tiny", "./tiny"]
