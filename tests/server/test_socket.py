"""Text streamed in over the WebSocket."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

from jaxaudio.server import session as shared
from jaxaudio.server import speech_socket
from tests.server import stand_in
from tests.server.serving import POCKET, assert_refused, data_url, recording, seconds_in
from tests.server.test_speech import ENDLESS, LONG_TEXT, assert_same_sound
from tests.support import eventually


def assert_all_free(client, model="a1"):
    served = client.server.pool.models[model]
    eventually(lambda: not served.requests and not served.worker.engine.jobs, 20)


def test_a_sentence_is_heard_before_the_next_is_written_and_sounds_as_over_http(client):
    with client.session(force_seconds=1) as session:
        session.write("The tide tur", "ned at 6.", "5 knots. We")
        session.until("audio.done")
        session.write(" hauled in.", " ... ", "🙂")
        first, second = session.finish()
    assert first == "The tide turned at 6.5 knots." and second.startswith("We hauled in.")
    for sentence in session.sentences:
        assert (sentence.start["format"], sentence.start["sample_rate"], sentence.done["error"]) == (
            "pcm",
            24000,
            False,
        )
        whole = client.speak(sentence.start["sentence_text"], force_seconds=1)
        assert_same_sound(whole.content, b"".join(sentence.frames))


def test_by_default_each_sentence_is_a_whole_wav_file(client):
    with client.socket() as session:
        session.send("session.config", voice=None, ref_audio=data_url(recording()), task_type="Base", **ENDLESS)
        session.write("Go on. Go on.")
        session.finish()
    first, second = session.sentences
    [file] = first.frames
    assert int.from_bytes(file[4:8], "little") == len(file) - 8 and seconds_in(file) > 0
    again = client.speak(ref_audio=data_url(recording()), seed=first.start["seed"], stream=False, **ENDLESS)
    assert_same_sound(again.content, file[44:])
    assert first.done["truncated"]
    assert ["task_type" in str(each.start["warnings"]) for each in (first, second)] == [True, False]


def test_a_session_takes_turn_after_turn_and_a_new_config_between_them(client):
    def heard(**fields):
        return client.speak("Go on.", force_seconds=0.4, **fields).content

    client.upload("talker", recording())
    with client.session(force_seconds=0.4, speaker="talker") as session:
        session.write("Go on.")
        session.send("session.config")
        assert "input.done" in session.until("error")["message"]
        assert session.end_turn() == ["Go on."] and session.end_turn() == []
        session.send("session.config", voice="nobody")
        assert session.until("error")["code"] == "voice_not_found"
        session.write("Go on.")
        session.send("input.done")  # the next turn does not wait for this one
        session.send("session.config", response_format="pcm", seed=2, force_seconds=0.4)
        session.write("Go on.")
        session.until("session.done")
        assert session.finish() == ["Go on."]
    assert [each.start["utterance_index"] for each in session.sentences] == [0, 2, 3]
    for sentence, fields in zip(session.sentences, [{"voice": "talker"}] * 2 + [{"seed": 2}], strict=True):
        assert_same_sound(heard(**fields), b"".join(sentence.frames))
    assert heard(speaker="talker") == heard(voice="talker") != heard()


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("none", ["Yes, they go; we stay. Why?"]),
        ("sentence", ["Yes, they go; we stay.", "Why?"]),
        ("clause", ["Yes,", "they go;", "we stay.", "Why?"]),
    ],
)
def test_split_granularity_says_where_the_text_is_cut(serve_stand_ins, split, expected):
    with serve_stand_ins("a1").session(split_granularity=split) as session:
        session.write(*"Yes, they go; we stay. Why?")
        assert session.finish() == expected and not session.sentences[0].start["warnings"]


def test_closing_speaks_the_turns_that_have_ended_and_drops_an_open_one(serve_stand_ins):
    client = serve_stand_ins("a1")
    with client.session() as session:
        session.write("One two.")
        session.send("input.done")
        session.write("We hold on. And")
        session.send("session.close")
        assert session.until("closed") == 1000
    assert [each.done["sentence_text"] for each in session.sentences if each.done] == ["One two."]
    assert_all_free(client)


def test_a_client_may_read_until_the_server_closes(serve_stand_ins, monkeypatch):
    monkeypatch.setattr(shared, "IDLE_SECONDS", 1)
    with serve_stand_ins("a1").session() as session:
        session.write("One two.")
        session.send("input.done")
        assert session.until("closed") == 1000 and session.events[-1]["type"] == "session.done"


def test_a_finished_sentence_does_not_wait_for_the_space_after_it(serve_stand_ins):
    with serve_stand_ins("a1").session() as session:
        session.write("Let me check.")
        assert session.until("audio.start")["sentence_text"] == "Let me check."


def test_a_long_file_comes_in_frames_that_clients_take(serve_stand_ins, monkeypatch):
    monkeypatch.setattr(stand_in, "PIECE", np.zeros(600_000, np.float32))
    with serve_stand_ins("a1").session(stream_audio=False) as session:
        session.write("One.")
        session.finish()
    assert session.sentences[0].done["total_bytes"] == 1_200_000


def test_malformed_messages_and_a_failed_sentence_do_not_end_the_session(serve_stand_ins):
    long = json.dumps({"type": "input.text", "text": "a" * (128 << 10)})
    frames = [b"{}", "{", "[]", "[" * 99_999, '{"type": ["input.text"]}', '{"type": "input.text", "text": 7}', long]
    with serve_stand_ins("a1").socket() as session:
        for _ in ("before the config", "after it"):
            for frame in frames:
                session.connection.send(frame)
                assert session.until("error")["message"]
            session.send("session.config")
        session.write("We fail here. \ud800We go on.")
        assert session.until("error")["message"] == "This one failed."
        assert len(session.finish()) == 2
    assert [each.done["error"] for each in session.sentences] == [True, False]


@pytest.mark.parametrize(
    ("config", "param"),
    [
        ({"voice": "nobody"}, "voice"),
        ({"model": "tts-9"}, "model"),
        ({"input": "Go."}, "input"),
        ({"stream_audio": "yes"}, "stream_audio"),
        ({"stream_format": "sse"}, "stream_format"),
        ({"loudness": -16}, "loudness"),
        ({"steps": 17}, "steps"),
        ({"ref_audio": data_url(b"text")}, "ref_audio"),
        ({"guidance": 1}, None),
        ({"speaker": "nobody"}, "speaker"),
        ({"speaker_embedding": [0.5]}, "speaker_embedding"),
        ({"split_granularity": "word"}, "split_granularity"),
        ({"word_timestamps": True}, "word_timestamps"),
    ],
)
def test_a_config_that_is_refused_ends_the_session_before_any_text(client, config, param):
    with client.session(**config) as session:
        assert session.until("error")["param"] == param and session.until("closed") == 1008
    assert_all_free(client, POCKET)


@pytest.mark.parametrize("route", ["/v1/audio/speech/stream", "/v1/realtime"])
def test_the_key_and_the_origin_rule_hold(serve_stand_ins, route):
    def status(client, path=route, **headers):
        try:
            with client.socket(path, **headers) as session:
                return session.connection.response.status_code
        except InvalidStatus as refused:
            assert json.loads(refused.response.body)["error"]["message"] and refused.response.headers["x-request-id"]
            return refused.response.status_code

    locked, local = serve_stand_ins("a1", api_key="right"), serve_stand_ins("a1")
    keys = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer right"}]
    assert [status(locked, **key) for key in keys] == [401, 401, 101]
    offers = [["realtime"], ["realtime", "openai-insecure-api-key.wrong"], ["openai-insecure-api-key.right"]]
    assert [status(locked, subprotocols=offer) for offer in offers] == [401, 401, 101]
    assert [status(local, Origin=origin) for origin in ("http://other.test", local.url)] == [403, 101]
    assert status(local, path="/page/page.css") == 404
    assert_refused(local.http.get(route), 400, "Upgrade")


def test_a_session_holds_a_place_in_the_queue_during_a_turn(serve_stand_ins):
    client = serve_stand_ins("a1", queue=0)
    with client.session() as first, client.session() as second:
        for session in (first, second):
            session.write("One. Two")
            session.until("audio.done")
        eventually(lambda: client.metric("jaxaudio_active_requests") == 2)
        assert_refused(client.speak(), 429)
        with client.session() as third:
            assert third.until("error")["code"] == "queue_full" and third.until("closed") == 1013
        first.end_turn()
        with client.session() as third:
            third.write("One. Two")
            third.until("audio.done")
            first.write("Again")
            assert first.until("error")["code"] == "queue_full" and first.until("closed") == 1013
    assert_all_free(client)


def test_text_within_the_limit_is_spoken_and_the_rest_is_refused(serve_stand_ins):
    with serve_stand_ins("a1", max_characters=20).session() as session:
        session.write("One two. Three four", " five.", "!")
        assert "limit of 20" in session.until("error")["message"] and session.until("closed") == 1009
    assert [each.done["sentence_text"] for each in session.sentences] == ["One two.", "Three four"]


def test_a_silent_client_loses_its_place_but_not_one_that_waits_for_audio(serve_stand_ins, controls, monkeypatch):
    client = serve_stand_ins("a1")
    monkeypatch.setattr(shared, "IDLE_SECONDS", 0.5)
    with client.session() as waiting:
        waiting.write("We hold on. ")
        waiting.until("audio")
        with client.session() as silent:
            silent.write("And then")
            assert silent.until("error")["code"] == "timeout" and silent.until("closed") == 1008
        assert client.metric("jaxaudio_active_requests") == 1
        controls.go_on.set()
        assert waiting.finish() == ["We hold on."]
    monkeypatch.setattr(speech_socket, "CONFIG_SECONDS", 0.05)
    with client.socket() as unconfigured:
        assert "session.config" in unconfigured.until("error")["message"]
    assert_all_free(client)


def test_a_reader_that_has_stalled_loses_its_place(serve_stand_ins, monkeypatch):
    client = serve_stand_ins("a1")
    monkeypatch.setattr(shared, "STALLED_READER_SECONDS", 0.1)
    monkeypatch.setattr(stand_in, "PIECE", np.zeros(1 << 23, np.float32))
    with client.session() as session:
        session.write("One two three four hold on. ")
        session.until("audio")
        assert_all_free(client)


def test_a_stopping_server_speaks_what_it_has_and_says_that_it_stopped(serve_stand_ins):
    client = serve_stand_ins("a1")
    with client.session() as session:
        session.write("One. Two three")
        session.until("audio.done")
        client.server.stop()
        assert session.until("error")["code"] == "stopping" and session.until("closed") == 1013
    assert session.sentences[-1].done["sentence_text"] == "Two three"
    eventually(lambda: not client.thread.is_alive(), 20)


def test_forty_sessions_leave_no_place_held_and_no_error(client, logged):
    def run(index):
        with client.session(**(ENDLESS if index % 8 == 0 else {"force_seconds": 0.3})) as session:
            if index % 8 == 0:
                session.write(LONG_TEXT)
                if index % 16:
                    session.until("audio")
                return session.connection.socket.shutdown(socket.SHUT_RDWR)  # with no closing frame
            if index % 8 == 4:
                session.write("Go on. Go on. And")
                session.connection.send("{")
                return session.connection.socket.sendall(b"\xff" * 64) if index % 16 == 4 else None
            session.write("Go ", "on. We ", "go.")
            return session.finish() == ["Go on.", "We go."] and not any(
                each.done["error"] for each in session.sentences
            )

    failed = client.metric("jaxaudio_jobs_total", outcome="failed")
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(run, range(40))).count(True) == 30
    assert_all_free(client, POCKET)
    assert client.metric("jaxaudio_jobs_total", outcome="failed") == failed
    assert [record.getMessage() for record in logged.records if record.levelname == "ERROR"] == []
