import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import httpx2
import numpy as np
import openai
import pytest
import soundfile

from jaxaudio.audio.encoders import FORMATS
from jaxaudio.models.traits import Traits
from jaxaudio.server import http, warm_up
from jaxaudio.text.lexicon import Lexicon
from tests.server.serving import POCKET, POCKET_ID, YUE, YUE_ID, assert_refused, seconds_in
from tests.support import eventually, run_command

FOUR_SENTENCES = "The tide turned at noon. We hauled in the nets. Nobody said a word. Then the rain came down again."
LONG_TEXT = "the boat drifts on " * 1000
ENDLESS = {"eos_threshold": 1e9}


def create(client, text=FOUR_SENTENCES, extra=None, **fields):
    extra = {"seed": 1, "force_seconds": 2, **(extra or {})}
    return client.openai.audio.speech.create(model="tts-1", voice="alloy", input=text, extra_body=extra, **fields)


def assert_same_sound(first, second):
    first, second = (np.frombuffer(content, "<i2").astype(int) for content in (first, second))
    assert first.shape == second.shape and np.abs(first).max() > 100
    assert np.abs(first - second).max() <= 2


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_decodes_to_the_full_duration(client, format, stream):
    reply = create(client, response_format=format, extra={"stream": stream})
    raw_rate = {"pcm": 48_000, "ulaw": 8000, "alaw": 8000}.get(format)  # bytes a second
    seconds = len(reply.content) / raw_rate if raw_rate else seconds_in(reply.content)
    assert 2 - 1e-9 <= seconds <= 2 + (0.1 if format in ("mp3", "aac") else 1e-9)  # those two pad their frames
    assert ("content-length" in reply.response.headers) != stream


def test_the_default_is_mp3_and_the_headers_say_what_served(client):
    headers = create(client).response.headers
    assert (headers["content-type"], headers["transfer-encoding"]) == ("audio/mpeg", "chunked")
    assert (unquote(headers["x-model"]), headers["x-voice"], headers["x-seed"]) == (POCKET_ID, "synthetic", "1")
    assert "noise" in headers["x-warning"]


def test_flac_states_its_length_unless_a_stream_is_asked_for(client):
    assert soundfile.read(io.BytesIO(create(client, response_format="flac").content))[0].shape == (48_000,)


def test_a_stream_is_the_librarys_audio_after_one_header(client):
    content = create(client, response_format="wav").content
    assert content[4:8] == content[40:44] == b"\xff" * 4
    model = client.server.pool.models[POCKET].model
    assert_same_sound(model.generate(FOUR_SENTENCES, seed=1, force_seconds=2).encode("pcm"), content[44:])


def test_events_carry_the_same_audio_then_usage_then_done(client):
    reply = create(client, response_format="pcm", stream_format="sse", extra_headers={"Accept": "audio/pcm"})
    assert reply.response.headers["content-type"] == "text/event-stream"
    *events, last = [block.removeprefix("data: ") for block in reply.text.strip().split("\n\n")]
    *deltas, done = map(json.loads, events)
    assert {delta["type"] for delta in deltas} == {"speech.audio.delta"} and last == "[DONE]"
    read = done["usage"]["input_tokens"]
    usage = {"input_tokens": read, "output_tokens": 25, "total_tokens": read + 25}
    assert read > 20 and done == {"type": "speech.audio.done", "usage": usage}
    plain = create(client, response_format="pcm", extra_headers={"Accept": "text/event-stream"})
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == plain.content


def test_reaching_the_length_limit_is_reported(client, logged):
    assert '"truncated": true' in client.speak(stream_format="sse", **ENDLESS).text
    whole = client.speak(stream=False, **ENDLESS)
    assert "cut short" in whole.headers["x-warning"]
    received, body = [], {"input": "Go on.", "response_format": "pcm", "seed": 1, **ENDLESS}
    with pytest.raises(httpx2.RemoteProtocolError), client.http.stream("POST", "/v1/audio/speech", json=body) as reply:
        received.extend(reply.iter_bytes())
    assert_same_sound(whole.content, b"".join(received))
    assert f"{reply.headers['x-request-id']} The speech reached its length limit" in logged.text


@pytest.mark.parametrize("speed", [0.25, 1.5, 4])
def test_speed_scales_the_length(client, speed):
    normal = len(client.speak().content)
    assert len(client.speak(speed=speed).content) == pytest.approx(normal / speed, abs=2)


def test_the_seed_in_the_header_repeats_a_request(client):
    first = client.speak(seed=None)
    assert client.speak(seed=int(first.headers["x-seed"])).content == first.content != client.speak().content


def test_requests_share_steps_and_sound_as_they_do_alone(client):
    def rows_used():
        return [client.metric("jaxaudio_work_total", stage="decode", kind=kind) for kind in ("useful", "total")]

    def speak(seed):
        return client.speak("Go on. " * (1 + seed % 3), seed=seed, force_seconds=6).content

    alone, before = list(map(speak, range(6))), rows_used()
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(speak, range(6)))
    useful, total = np.subtract(rows_used(), before)
    assert useful / total > 1 / 4, "each step of four rows held only one request"
    for pair in zip(alone, together, strict=True):
        assert_same_sound(*pair)


@pytest.mark.parametrize(
    ("fields", "status", "param", "says"),
    [
        ({"model": "tts-9"}, 404, "model", "no speech model called"),
        ({"model": "starter"}, 404, "model", "no speech model called"),
        ({"model": YUE}, 404, "model", "no speech model called"),
        ({"model": ["tts-1"]}, 404, "model", "no speech model called"),
        ({"voice": "nobody"}, 400, "voice", "no voice called"),
        ({"voice": f"{POCKET}/checkpoint/embeddings/synthetic.safetensors"}, 400, "voice", "opens no paths"),
        ({"voice": {"name": "alloy"}}, 400, "voice", "must be a name"),
        ({"source": f"{POCKET}/pack.json"}, 400, "source", "does not take"),
        ({"input": None}, 400, "input", "missing"),
        ({"input": "  \n"}, 400, "input", "blank"),
        ({"input": ["Go."]}, 400, "input", "must be text"),
        ({"input": ""}, 400, "input", "blank"),
        ({"input": "…", "guidance": 1}, 400, None, "no setting guidance"),
        ({"input": "a" * 20_001}, 413, "input", "limit of 20,000"),
        ({"response_format": "wma"}, 400, "response_format", "one of"),
        ({"stream_format": {}}, 400, "stream_format", "one of"),
        ({"stream": "yes"}, 400, "stream", "true or false"),
        ({"speed": 4.01}, 400, "speed", "0.25 to 4.0"),
        ({"speed": "1"}, 400, "speed", "must be a number"),
        ({"seed": -1}, 400, "seed", "whole number"),
        ({"steps": 17}, 400, "steps", "1 to 16"),
        ({"force_seconds": 6, "speed": 4}, 400, "force_seconds", "to 5"),
        ({"guidance": 1}, 400, None, "no setting guidance"),
        ({"model": POCKET, "instructions": "Whisper."}, 400, "instructions", "takes no instructions"),
    ],
)
def test_bad_requests_name_their_cause(client, fields, status, param, says):
    assert_refused(client.speak(**fields), status, says, param=param)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe{\0}\0", b"[" * 99_999, b'{"input": "Go", "speed": NaN}'])
def test_a_broken_body_is_a_400(client, body):
    assert_refused(client.http.post("/v1/audio/speech", content=body), 400)


def test_a_body_saved_on_windows_gives_the_same_audio(client):
    body = b'\xef\xbb\xbf{\r\n"input": "Go on.", "seed": 1, "response_format": "pcm"\r\n}\r\n'
    assert client.http.post("/v1/audio/speech", content=body).content == client.speak().content


def test_the_openai_client_reads_our_errors_and_models(client):
    with pytest.raises(openai.BadRequestError) as caught:
        create(client, speed=9)
    assert (caught.value.param, caught.value.type) == ("speed", "invalid_request_error")
    assert [(model.id, model.kind) for model in client.openai.models.list()] == [
        (POCKET_ID, "speech"),
        (YUE_ID, "song"),
    ]
    assert client.openai.models.retrieve("tts-1").id == POCKET_ID


def test_what_is_ignored_is_reported_and_stays_inside_its_header(client):
    body = json.dumps({"model": "tts-1", "input": "Go.", "instructions": "Sing.", "雨\r\nX-Bad: \ud800": 1})
    headers = client.http.post("/v1/audio/speech", content=body).headers
    assert "x-bad" not in headers
    assert all(part in unquote(headers["x-warning"]) for part in ("takes no instructions", "雨\r\nX-Bad"))


def test_a_client_that_leaves_frees_its_slot(client):
    cancelled = client.metric("jaxaudio_jobs_total", outcome="cancelled")
    with client.unread(input=LONG_TEXT, **ENDLESS) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
    eventually(lambda: not client.server.pool.models[POCKET].worker.engine.jobs)
    assert client.metric("jaxaudio_jobs_total", outcome="cancelled") == cancelled + 1
    assert client.metric("jaxaudio_active_requests") == 0


def test_a_slow_reader_pauses_only_its_own_stream(client):
    engine = client.server.pool.models[POCKET].worker.engine
    with client.unread(input=LONG_TEXT, speed=0.25, **ENDLESS) as connection:
        job = eventually(lambda: next(iter(list(engine.jobs)), None))
        eventually(lambda: job.pieces and not engine.busy)
        assert client.speak().status_code == 200
        paused_at = job.progress[0]
        assert paused_at < job.progress[1] / 10
        while job.progress[0] == paused_at:
            assert connection.recv(1 << 20)
    eventually(lambda: not engine.jobs)


def test_a_reader_that_has_stalled_is_dropped(client, monkeypatch):
    monkeypatch.setattr(http, "STALLED_READER_SECONDS", 0.1)
    with client.unread(input=LONG_TEXT, speed=0.25, **ENDLESS) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        eventually(lambda: client.metric("jaxaudio_active_requests") == 0)
        assert not connection.makefile("rb").read().endswith(b"\r\n0\r\n\r\n"), "it must not look complete"


def test_the_rehearsal_for_accelerators_fills_the_batch_and_leaves_nothing_behind(client, monkeypatch):
    served = client.server.pool.models[POCKET]
    engine, seen = served.worker.engine, []
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: seen.append(len(engine.jobs)) or step())
    warm_up.rehearse(served.model, served.worker)
    assert max(seen) == served.model.batch_size and not engine.jobs and not engine.usage.total


def test_the_servers_lexicon_is_used_and_a_request_cannot_name_one(serve_stand_ins, monkeypatch):
    client = serve_stand_ins("a60", lexicon=Lexicon.of({"Go": "Come"}))
    model, seen = client.server.pool.models["a60"].model, []
    prepare = model.prepare
    monkeypatch.setattr(model, "traits", Traits(None, {}, settings={"lexicon"}))
    monkeypatch.setattr(model, "prepare", lambda request, stream: seen.append(request) or prepare(request, stream))
    assert client.speak().status_code == client.http.post("/tts", data={"text": "Go."}).status_code == 200
    assert [request.lexicon.entries for request in seen] == [(("Go", "Come"),)] * 2
    assert_refused(client.speak(lexicon="words.csv"), 400, "does not take lexicon", param="lexicon")


def test_a_bad_lexicon_stops_the_server_from_starting(tmp_path, capsys):
    assert run_command("serve", "--lexicon", tmp_path / "none.csv", "--model", tmp_path / "no model") == 2
    assert "none.csv" in capsys.readouterr().err
