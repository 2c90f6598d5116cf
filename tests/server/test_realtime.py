"""OpenAI's Realtime API, as far as it reads text aloud."""

import base64
import json
from typing import get_args

import numpy as np
import pytest
from openai.types.audio import SpeechModel
from openai.types.realtime import RealtimeServerEvent, RealtimeSessionCreateRequest
from pydantic import TypeAdapter
from websockets.exceptions import InvalidStatus

from jaxaudio.models.traits import Traits
from jaxaudio.server import session as shared
from tests.server import stand_in
from tests.server.serving import reading, recording
from tests.server.test_socket import assert_all_free
from tests.server.test_speech import assert_same_sound
from tests.support import eventually

WORD_BYTES = 2 * len(stand_in.PIECE)


def test_a_response_sounds_as_over_http_in_the_sessions_settings_and_its_own(client):
    client.upload("caller", recording())
    with client.realtime() as session:
        output = {"voice": "caller", "speed": 1.5, "format": {"type": "audio/pcmu"}}
        session.send("session.update", session={"type": "realtime", "audio": {"output": output}})
        assert session.until("session.updated")["session"]["audio"]["output"] == output
        own = {"output": {"voice": "marin", "format": {"type": "audio/pcm", "rate": 24_000}}}
        first, second = map(session.response, [session.ask("Go on.", seed=1), session.ask("Go on.", audio=own)])
    assert first["audio"] == client.speak(voice="caller", speed=1.5, response_format="ulaw").content
    assert_same_sound(client.speak(speed=1.5, seed=second["seed"], stream=False).content, second["audio"])
    assert "noise" in first["warnings"][0]


def test_openais_client_hears_it_and_every_event_has_openais_shape(serve_stand_ins):
    client = serve_stand_ins("a1")
    sdk = client.openai.with_options(websocket_base_url=client.url.replace("http", "ws") + "/v1")
    with sdk.realtime.connect(model="gpt-realtime", websocket_connection_options={"proxy": None}) as connection:
        connection.response.cancel()
        connection.session.update(session={"type": "realtime", "output_modalities": ["audio"]})
        connection.response.create(response=reading("One two.", metadata={"a": "b"}))
        events, shape = [], TypeAdapter(RealtimeServerEvent)
        while not events or events[-1].type != "response.done":
            events.append(shape.validate_json(connection.recv_bytes()))
    deltas = [event.delta for event in events if event.type == "response.output_audio.delta"]
    assert sum(len(base64.b64decode(delta)) for delta in deltas) == 2 * WORD_BYTES
    assert (events[-1].response.status, events[-1].response.metadata) == ("completed", {"a": "b"})


def test_every_model_name_that_openais_client_knows_means_the_default(serve_stand_ins):
    def literals(kind):
        return [kind] if isinstance(kind, str) else [name for each in get_args(kind) for name in literals(each)]

    client = serve_stand_ins("a1")
    realtime = literals(RealtimeSessionCreateRequest.model_fields["model"].annotation)
    names = [*literals(SpeechModel), "gpt-4o-mini-tts-2025-03-20", *(name for name in realtime if "realtime" in name)]
    assert {"tts-1-hd", "gpt-realtime-2.1-mini"} <= set(names)
    assert {client.speak(model=name).headers.get("x-model") for name in names} == {"a1"}
    with pytest.raises(InvalidStatus, match="404"), client.realtime("other"):
        pass


def test_cancelling_ends_one_response_whether_it_speaks_or_waits(serve_stand_ins):
    client = serve_stand_ins("a1")
    with client.realtime() as session:
        speaking = session.ask("one hold two")
        session.until("response.output_audio.delta")
        waiting, kept = session.ask("three"), session.ask("four five")
        session.send("response.cancel", response_id=waiting)
        assert session.response(waiting)["status_details"] == {"type": "cancelled", "reason": "client_cancelled"}
        session.send("response.cancel")
        responses = [session.response(id_) for id_ in (speaking, waiting, kept)]
        assert [(each["status"], len(each["audio"]) // WORD_BYTES) for each in responses] == [
            ("cancelled", 1),
            ("cancelled", 0),
            ("completed", 2),
        ]
        session.send("response.cancel", response_id=kept, event_id="mine")
        assert (
            session.until("error")["error"].items()
            >= {"code": "response_cancel_not_active", "event_id": "mine"}.items()
        )
        assert_all_free(client)


def test_a_response_says_that_it_failed_or_was_cut_short_and_the_session_goes_on(start):
    with start().realtime() as session:
        failed, cut, marks = (session.response(session.ask(text)) for text in ("we fail", "endless", "..."))
    assert (failed["status"], failed["status_details"]["error"]["message"]) == ("failed", "This one failed.")
    assert (cut["status"], cut["status_details"]["reason"]) == ("incomplete", "max_output_tokens")
    assert marks["status"] == "completed" and marks["audio"]


def test_only_the_delivery_instructions_reach_a_model_that_takes_them(serve_stand_ins, monkeypatch):
    client = serve_stand_ins("a1")
    model, seen = client.server.pool.models["a1"].model, []
    prepare = model.prepare
    monkeypatch.setattr(model, "prepare", lambda request, stream: seen.append(request) or prepare(request, stream))
    with client.realtime() as session:
        session.send("session.update", session={"instructions": "Read it aloud.\n\nDelivery instructions: Whisper."})
        assert "takes no instructions" in session.response(session.ask("One."))["warnings"][0]
        monkeypatch.setattr(model, "traits", Traits(None, {}, settings={"instruct"}))
        for fields in ({}, {"instructions": "Read it aloud."}):
            assert not session.response(session.ask("One.", **fields))["warnings"]
    assert [request.instruct for request in seen] == [None, "Whisper.", None]


def test_the_rest_of_the_protocol_is_refused_by_name_and_the_session_goes_on(serve_stand_ins):
    def create(text="Go.", **fields):
        return {"type": "response.create", "response": reading(text, **fields)}

    def update(**output):
        return {"type": "session.update", "session": {"audio": {"output": output}}}

    refused = [
        ({"type": "input_audio_buffer.append", "audio": "AAAA"}, "type", "one of session.update, response.create"),
        ({"type": "conversation.item.create", "item": {}}, "type", "not 'conversation.item.create'"),
        ({"type": "response.create"}, "response.conversation", "only reads text aloud"),
        (create(conversation="auto"), "response.conversation", "only reads text aloud"),
        (create(output_modalities=["text"]), "response.output_modalities.0", "audio, not 'text'"),
        (create(tools=[{}]), "response.tools", "does not take"),
        (create(part="input_audio"), "response.input.0.content.0.type", "input_text"),
        (create(" "), "input", "blank"),
        (create("a" * 21), "input", "limit of 20"),
        (create("a" * (128 << 10)), None, "128 KiB"),
        (create(**{"\ud800": 1}), "response", ""),
        ({"type": "session.update", "session": {"type": "transcription"}}, "session.type", "realtime"),
        ({"type": "session.update", "session": []}, "session", "must be an object"),
        (update(voice="nobody"), "voice", "no voice called"),
        (update(speed=9), "speed", "0.25 to 4"),
        (update(speed=10**400), "session.audio.output.speed", "number"),
        (update(format={"rate": 8000}), "session.audio.output.format.rate", "24000"),
        ({}, "type", "missing"),
    ]
    with serve_stand_ins("a1", max_characters=20).realtime() as session:
        for message, param, says in refused:
            session.connection.send(json.dumps(message))
            error = session.until("error")["error"]
            assert (error["param"], error["type"]) == (param, "invalid_request_error") and says in error["message"]
        assert len(session.response(session.ask("One."))["audio"]) == WORD_BYTES


def test_a_session_holds_a_place_only_while_it_speaks_and_may_be_silent_between(serve_stand_ins, monkeypatch):
    client = serve_stand_ins("a1", queue=0)
    monkeypatch.setattr(shared, "IDLE_SECONDS", 0)
    monkeypatch.setattr(shared, "MAX_TURNS", 1)
    with client.realtime() as first, client.realtime() as second, client.realtime() as third:
        for session in (first, second):
            held = session.ask("one hold")
            session.until("response.output_audio.delta")
        assert third.response(third.ask("One."))["status_details"]["error"]["code"] == "queue_full"
        second.send("response.create", response=reading("Two."))
        assert "turns waiting" in second.until("error")["error"]["message"]
        second.send("response.cancel", response_id=held)
        eventually(lambda: client.metric("jaxaudio_active_requests") == 1)
        assert third.response(third.ask("One."))["status"] == "completed"
    assert_all_free(client)


def test_long_audio_comes_in_frames_that_clients_take(serve_stand_ins, monkeypatch):
    monkeypatch.setattr(stand_in, "PIECE", np.zeros(600_000, np.float32))
    with serve_stand_ins("a1").realtime() as session:
        assert len(session.response(session.ask("One."))["audio"]) == 1_200_000


def test_a_stopping_server_finishes_the_response_that_it_is_speaking(serve_stand_ins, controls):
    client = serve_stand_ins("a1")
    with client.realtime() as session:
        held = session.ask("one hold two")
        session.until("response.output_audio.delta")
        waiting = session.ask("three")
        client.server.stop()
        eventually(lambda: client.server.pool.state == "stopping")
        controls.go_on.set()
        assert len(session.response(held)["audio"]) == 3 * WORD_BYTES
        assert session.response(waiting)["status_details"]["error"]["code"] == "stopping"
        assert session.until("closed") in (1012, 1013)
