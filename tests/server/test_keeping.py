"""Only the user deletes a song, and a folder has one server."""

import shutil
from types import SimpleNamespace

import pytest

from jaxaudio import JaxAudioError
from tests.server.serving import assert_refused, left_by_a_kill
from tests.server.stand_in_songs import score_of
from tests.server.test_songs import once, submit
from tests.support import eventually


def listed(server):
    return server.http.get("/v1/songs").json()["data"]


def test_200_songs_outlive_a_restart(start):
    first = start(queue=200)
    places = [submit(first, seed=seed).headers["location"] for seed in range(200)]
    eventually(lambda: not first.metric("jaxaudio_active_requests"))
    first.close()
    second = start()
    assert [(song["seed"], song["status"]) for song in listed(second)[::-1]] == [(n, "completed") for n in range(200)]
    assert all(second.http.get(f"{place}/audio").content.startswith(b"fLaC") for place in places)


def test_songs_with_one_title_keep_their_numbers(start):
    first = start()
    songs = [once(first, submit(first, lyrics=words), status="completed") for words in ("la", "la", "other", "la")]
    first.http.delete(f"/v1/songs/{songs[0]['id']}")
    first.close()
    submit(second := start())
    assert [song["number"] for song in listed(second)] == [4, 3, 1, 2]


def test_a_song_that_may_not_fit_on_the_disk_is_refused_and_none_is_deleted(start, monkeypatch):
    server = start()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=200 << 20))
    made = once(server, submit(server), status="completed")
    held = submit(server, lyrics="hold")
    assert_refused(submit(server), 500, "has 200 MiB free, and needs 256 MiB", code="storage_failed")
    server.go_on.set()
    assert [once(server, held, status="completed"), made] == listed(server)
    assert submit(server).status_code == 202


def test_a_second_server_on_the_folder_is_refused_until_the_first_stops(start):
    first = start()
    song = once(first, submit(first), status="completed")
    for _ in range(2):  # a refusal must leave the first one's lock alone
        with pytest.raises(JaxAudioError, match=r"Another server is using .*--data"):
            start()
    first.close()
    assert listed(start()) == [song]


def test_a_score_that_was_shown_outlives_a_kill(start, tmp_path):
    first = start()
    shown = once(first, submit(first, lyrics="hold"), status="running", has_score=True)
    second = start(left_by_a_kill(first, tmp_path / "killed"))
    [song] = listed(second)
    assert (song["error"]["code"], song.get("has_score")) == ("interrupted", True)
    assert second.http.get(f"/v1/songs/{shown['id']}/score").text == score_of(3)
