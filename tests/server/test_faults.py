"""Kills, full disks, deletions in mid-request and stalled clients. Each race is held open, never left to chance."""

import asyncio
import errno
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from fastapi.responses import FileResponse

from jaxaudio import JaxAudioError
from jaxaudio.server import songs, speech
from tests.server import stand_in
from tests.server.serving import POCKET, YUE, assert_refused, left_by_a_kill, serving
from tests.server.test_songs import once, submit
from tests.server.test_speech import ENDLESS, LONG_TEXT
from tests.server.test_voices import VOICE_FILE
from tests.support import eventually

NO_FLOAT = 10**400


class Pause:
    """Stops a function on its way in, until the block that waits for it ends."""

    def __init__(self):
        self._reached, self._go_on = threading.Event(), threading.Event()

    def before(self, function):
        def paused(*arguments, **more):
            self._reached.set()
            assert self._go_on.wait(60)
            return function(*arguments, **more)

        return paused

    def before_coroutine(self, function):
        async def paused(*arguments):
            await asyncio.to_thread(self.before(lambda: None))
            return await function(*arguments)

        return paused

    def run(self, request, meanwhile):
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(request)
            try:
                assert self._reached.wait(60)
                assert meanwhile().status_code == 200
            finally:
                self._go_on.set()
            return reply.result()


@contextmanager
def restarted(client, folder):
    with serving([], left_by_a_kill(client, folder / "copy")) as second:
        yield second


def fill_the_disk(monkeypatch):
    def refuse(path, *_, **__):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr(Path, "write_bytes", refuse)


def assert_names_no_folder(client, message):
    assert client.data.name not in message and "/" not in message, message


def test_a_number_that_no_float_holds_is_a_400_and_cuts_no_stream(client):
    engine = client.server.pool.models[POCKET].worker.engine
    with client.unread(input=LONG_TEXT, speed=0.25, **ENDLESS) as connection:
        job = eventually(lambda: next(iter(list(engine.jobs)), None))
        for name in ("noise_clamp", "temperature", "eos_threshold", "speed", "force_seconds", "seed", "steps"):
            assert_refused(client.speak(**{name: NO_FLOAT}), 400, name, param=name)
        for fields in ({"cfg_scale": NO_FLOAT}, {"semantic_sampling": {"repetition_penalty": NO_FLOAT}}):
            assert_refused(submit(client, **fields), 400, "must be a number")
        assert client.speak(noise_clamp=1e308).status_code == 200
        reached = job.progress[0]
        while job.progress[0] == reached:
            assert connection.recv(1 << 20)
        assert not job.done
    eventually(lambda: not engine.jobs)


def test_every_accepted_song_is_known_after_a_kill(client, hold_songs, tmp_path):
    made = once(client, submit(client), status="completed")
    hold_songs()
    cancelled, *unfinished = (submit(client).headers["location"] for _ in range(4))
    try:
        client.http.post(f"{cancelled}/cancel")
        listed = {f"/v1/songs/{song['id']}": song["status"] for song in client.http.get("/v1/songs").json()["data"]}
        assert {listed[place] for place in unfinished} <= {"queued", "running"}
        with restarted(client, tmp_path) as second:
            assert second.http.get(f"/v1/songs/{made['id']}").json() == made | {"model": "tiny"}
            assert second.http.get(cancelled).json().get("status") == "cancelled"
            for place in unfinished:
                song = second.http.get(place).json()
                assert (song["status"], song["error"]["code"], song["seed"]) == ("failed", "interrupted", 3)
                assert second.http.delete(place).json()["deleted"]
    finally:
        for place in unfinished:
            client.http.delete(place)


def test_a_song_deleted_while_it_waits_to_be_converted_arrives_whole(client, monkeypatch, tmp_path):
    song = once(client, submit(client), status="completed")["id"]
    audio, pause = f"/v1/songs/{song}/audio?response_format=mp3", Pause()
    whole = client.http.get(audio).content

    def delete():
        deleted = client.http.delete(f"/v1/songs/{song}")
        assert_refused(client.http.get(audio), 404)
        with restarted(client, tmp_path) as second:
            assert_refused(second.http.get(audio), 404)
            assert not (second.data / "songs" / song).exists()
        return deleted

    monkeypatch.setattr(songs, "_converted", pause.before(songs._converted))
    assert pause.run(lambda: client.http.get(audio), delete).content == whole
    assert not (client.data / "songs" / song).exists()


@pytest.mark.parametrize("file", ["audio", "score"])
def test_a_file_deleted_as_it_is_about_to_be_sent_arrives_whole(client, monkeypatch, file):
    song = once(client, submit(client), status="completed")["id"]
    place, pause = f"/v1/songs/{song}", Pause()
    whole = client.http.get(f"{place}/{file}").content
    monkeypatch.setattr(FileResponse, "__call__", pause.before_coroutine(FileResponse.__call__))
    assert pause.run(lambda: client.http.get(f"{place}/{file}"), lambda: client.http.delete(place)).content == whole
    eventually(lambda: not (client.data / "songs" / song).exists())


@pytest.mark.parametrize("step", ["voice", "read_voice"])
def test_a_voice_deleted_as_it_is_read_still_speaks(client, monkeypatch, step):
    whole, model, pause = client.speak(voice="synthetic").content, client.server.pool.models[POCKET].model, Pause()
    voice = client.upload(f"brief {step}", VOICE_FILE.read_bytes()).json()["id"]
    monkeypatch.setattr(model, step, pause.before(getattr(model, step)))
    reply = pause.run(lambda: client.speak(voice=voice), lambda: client.http.delete(f"/v1/audio/voices/{voice}"))
    assert reply.content == whole
    assert not (client.data / "voices" / voice).exists()


def test_a_voice_deleted_just_after_it_was_looked_up_is_not_found(client, monkeypatch):
    voice, pause = client.upload("briefer", VOICE_FILE.read_bytes()).json()["id"], Pause()
    monkeypatch.setattr(speech.Speech, "_speak", pause.before_coroutine(speech.Speech._speak))
    reply = pause.run(lambda: client.speak(voice=voice), lambda: client.http.delete(f"/v1/audio/voices/{voice}"))
    assert_refused(reply, 400, code="voice_not_found", param="voice")


def test_a_stopping_server_drops_a_stalled_reader_but_not_one_that_waits_for_audio(
    serve_stand_ins, controls, monkeypatch
):
    monkeypatch.setattr(stand_in, "PIECE", np.zeros(1 << 23, np.float32))  # more than a socket holds
    client = serve_stand_ins("a1")
    with client.unread(input="one hold") as stalled, ThreadPoolExecutor(1) as pool:
        assert stalled.recv(4096, socket.MSG_PEEK).startswith(b"HTTP/1.1 200")
        waiting = pool.submit(client.speak, "hold")
        try:
            eventually(lambda: client.metric("jaxaudio_active_requests") == 2)
            client.server.stop()
            eventually(lambda: client.metric("jaxaudio_active_requests") == 1, seconds=20)
        finally:
            controls.go_on.set()
        assert len(waiting.result().content) == 2 << 23
        eventually(lambda: not client.thread.is_alive(), seconds=20)


def test_a_song_that_meets_a_full_disk_gives_the_cause_and_logs_the_path(client, monkeypatch, logged):
    pause = Pause()
    monkeypatch.setattr(songs.Songs, "_make", pause.before_coroutine(songs.Songs._make))
    response = submit(client)
    fill_the_disk(monkeypatch)
    song = pause.run(lambda: once(client, response, status="failed"), lambda: client.http.get("/health"))
    assert "No space left" in song["error"]["message"] and str(client.data) in logged.text
    assert_names_no_folder(client, song["error"]["message"])


def test_what_a_full_disk_cannot_record_is_refused(client, monkeypatch):
    before = sorted(client.data.glob("*/*"))
    fill_the_disk(monkeypatch)
    for reply in (client.upload("no room", VOICE_FILE.read_bytes()), submit(client)):
        assert_refused(reply, 500, "No space left", code="storage_failed")
        assert_names_no_folder(client, reply.json()["error"]["message"])
    assert sorted(client.data.glob("*/*")) == before and not client.server.pool.models[YUE].requests


def test_a_damaged_voice_file_is_named_without_its_folder(client):
    voice = client.upload("damaged", VOICE_FILE.read_bytes()).json()["id"]
    (client.data / "voices" / voice / "voice.safetensors").write_bytes(VOICE_FILE.read_bytes()[:500])
    reply = client.speak(voice=voice)
    client.http.delete(f"/v1/audio/voices/{voice}")
    assert_refused(reply, 400, "voice.safetensors")
    assert_names_no_folder(client, reply.json()["error"]["message"])


@pytest.mark.parametrize(
    ("raised", "shown"),
    [
        ("Cannot read /srv/my models/a.pt: Input/output error.", "Cannot read a.pt: Input/output error."),
        ("No such file: '../b/a.pt', nor ~/c/d.pt.", "No such file: 'a.pt', nor d.pt."),
        ('Cannot read the pause <break time="x"/>.', None),
        ("Accept the terms of owner/repo at https://hub.test/owner/repo.", None),
    ],
)
def test_a_model_that_fails_to_load_shows_no_path(serve_stand_ins, monkeypatch, raised, shown):
    def load():
        raise JaxAudioError(raised)

    client = serve_stand_ins("a60", "b70")
    monkeypatch.setattr(client.server.pool.models["b70"], "load", load)
    assert client.speak(model="b70").json()["error"]["message"] == (shown or raised)
