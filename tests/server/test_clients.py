"""What Open WebUI, LiveKit, Pipecat and vLLM-Omni's clients send, and what operators read."""

import base64
import json
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest

from jaxaudio import JaxAudioError
from jaxaudio.audio.encoders import FORMATS
from tests.server.conversations import as_pipecat, as_vllm_omni
from tests.server.serving import POCKET_ID, assert_refused, data_url, recording, seconds_in
from tests.server.stand_in import PIECE
from tests.server.test_voices import VOICE_FILE, names
from tests.support import eventually, examples

# As the OpenAI plug-ins of livekit-agents and pipecat-ai send them by default.
LIVEKIT = {"model": "gpt-4o-mini-tts", "voice": "ash", "response_format": "mp3", "speed": 1.0, "stream_format": "sse"}
PIPECAT = {"model": "gpt-4o-mini-tts", "voice": "alloy", "response_format": "pcm"}
FRAGMENTS = ["...", "—", "🙂", "**", "<br>"]


@pytest.mark.parametrize("converse", [as_pipecat, as_vllm_omni])
def test_a_voice_agent_holds_five_turns_with_an_interruption(serve_stand_ins, converse):
    turns = [
        ["Hello.", "Who is there?"],
        ["Go on."],
        ["Now hold on.", "This is lost."],
        ["Yes."],
        ["So be it.", "Bye."],
    ]
    client = serve_stand_ins("a1")
    heard = [(text, len(audio) // (2 * len(PIECE))) for text, audio in converse(client, turns)]
    assert heard == [(text, len(text.split())) for turn in turns[:2] + turns[3:] for text in turn]
    eventually(lambda: client.metric("jaxaudio_jobs_total", outcome="cancelled") == 1)


def test_the_manuals_examples_run(start, tmp_path, monkeypatch):
    def on_our_server(language):
        address = server.url.removeprefix("http://")
        return [example.replace("127.0.0.1:8000", address) for example in examples("docs/server.md", language)]

    server, variables = start(), {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    (tmp_path / "me.wav").write_bytes(recording())
    for example in on_our_server("python"):
        exec(example, variables)
    assert len(variables["samples"]) == 8 * 2 * len(PIECE)  # a piece for each word
    assert seconds_in((tmp_path / "ferry.mp3").read_bytes())
    if not shutil.which("curl"):
        pytest.skip("The other examples need curl.")
    subprocess.run(["sh", "-ec", "".join(on_our_server("sh"))], check=True, capture_output=True)
    assert seconds_in((tmp_path / "ferry.wav").read_bytes())
    assert [song["title"] for song in server.http.get("/v1/songs").json()["data"]] == ["Rain on the road"]


def test_open_webui_finds_the_voices_and_the_speech_models(client):
    uploaded = client.upload("Ana", VOICE_FILE.read_bytes()).json()["id"]
    listed = client.http.get("/v1/audio/voices").json()
    assert listed["voices"] == [{"id": voice["id"], "name": voice["name"]} for voice in listed["data"]]
    assert {"id": uploaded, "name": "Ana"} in listed["voices"]
    [model] = client.http.get("/v1/audio/models").json()["models"]
    assert (model["id"], model["can_clone"]) == (POCKET_ID, True)
    assert client.speak(model=model["id"], voice=uploaded).headers["x-voice"] == uploaded


@pytest.mark.parametrize("voice", ["", " ", {"id": ""}])
def test_an_empty_voice_is_the_default(client, voice):
    assert client.speak(voice=voice).headers["x-voice"] == "synthetic"


@pytest.mark.parametrize("fragment", FRAGMENTS)
def test_a_voice_agents_fragment_gets_a_short_silence(client, fragment):
    events = client.http.post("/v1/audio/speech", json={"input": fragment, **LIVEKIT})
    *deltas, done = [json.loads(line[6:]) for line in events.text.splitlines() if line.startswith("data: {")]
    assert 0.1 < seconds_in(b"".join(base64.b64decode(delta["audio"]) for delta in deltas)) < 1
    assert done["type"] == "speech.audio.done"
    samples = client.http.post("/v1/audio/speech", json={"input": fragment, **PIPECAT})
    assert 0 < len(samples.content) < 48_000 and not any(samples.content)
    assert all("no letters or digits" in unquote(reply.headers["x-warning"]) for reply in (events, samples))


@pytest.mark.parametrize("more", [{"stream": True, "speed": 0.25}, {"loudness": -16, "sample_rate": 8000}])
@pytest.mark.parametrize("format", FORMATS)
def test_the_silence_comes_in_the_format_that_was_asked_for(client, format, more):
    reply = client.speak("…", response_format=format, **more)
    width = {"pcm": 2, "ulaw": 1, "alaw": 1}.get(format)
    seconds = len(reply.content) / width / int(reply.headers["x-sample-rate"]) if width else seconds_in(reply.content)
    assert 0.1 < seconds < 1


def test_a_recording_in_the_request_is_that_voice_and_is_not_kept(client):
    clip = recording(seed=5) + bytes(1 << 20)  # readers stop at the size that the header gives
    stored = client.upload("stored", clip).json()["id"]
    before, wrapped = names(client), "DATA:audio/x-wav;codecs=1;base64," + base64.encodebytes(clip).decode()
    for url in (data_url(clip), wrapped):
        reply = client.speak(ref_audio=url, ref_text="Hello.", voice="Vivian")
        assert reply.content == client.speak(voice=stored).content != client.speak().content
    assert reply.headers["x-voice"] == "ref_audio" and "transcript was ignored" in reply.headers["x-warning"]
    assert names(client) == before


@pytest.mark.parametrize(
    ("reference", "status", "says"),
    [
        (str(VOICE_FILE), 400, "opens no paths"),
        (VOICE_FILE.as_uri(), 400, "opens no paths"),
        ("{url}/health", 400, "opens no paths"),
        (["data:audio/wav;base64,AAAA"], 400, "data URL"),
        ("data:audio/wav;base64,雨!", 400, "not valid base64"),
        (data_url(b"text"), 400, "not audio"),
        (data_url(bytes((4 << 20) + 1)), 413, "4 MiB"),
    ],
    ids=["path", "file", "address", "list", "base64", "text", "large"],
)
def test_a_bad_recording_in_the_request_is_refused(client, reference, status, says):
    reference = reference.replace("{url}", client.url) if isinstance(reference, str) else reference
    assert_refused(client.speak(ref_audio=reference), status, says, param="ref_audio")


def test_only_the_recording_may_pass_the_limit_for_json(client):
    assert_refused(client.speak(ref_audio=data_url(recording()), more=[0] * (1 << 19)), 413, "1 MiB")
    assert_refused(client.speak(ref_audio=data_url(bytes(6 << 20))), 413, "4 MiB")


def test_a_transcript_that_cannot_be_used_is_reported_under_either_name(client):
    for field in ("transcript", "ref_text"):
        [warning] = client.upload(field, VOICE_FILE.read_bytes(), **{field: "Hello."}).json()["warnings"]
        assert "transcript was ignored" in warning
    assert "no ref_audio" in client.speak(ref_text="Hello.").headers["x-warning"]


def test_the_starter_does_not_advise_a_recording(starter):
    with pytest.raises(JaxAudioError, match=r"cannot clone a recording\. Use .* \.safetensors voice file"):
        starter.read_voice(b"Some notes.")


def test_each_reply_has_an_id_and_one_line_in_the_log_without_its_text(serve_stand_ins, logged):
    client = serve_stand_ins("a1")
    replies = [
        client.speak("Secret words."),
        client.speak("Secret words.", speed=9),
        client.speak("crash Secret"),
        client.http.get("/v1/no%0Athing?input=Secret"),
        client.http.get("/v1/models", headers={"Origin": "http://other.test"}),
        client.http.get("/page/page.css", headers={"X-Request-Id": "Secret words"}),
        client.http.get("/health", headers={"X-Request-Id": "proxy-7"}),
    ]
    seen = {reply.headers["x-request-id"]: reply.status_code for reply in replies}
    with client.session() as session:
        session.write("Secret words.")
        session.finish()
    seen[session.connection.response.headers["x-request-id"]] = 101
    assert len(seen) == 8 and "proxy-7" in seen

    def lines():
        return [record.getMessage() for record in logged.records if record.name.endswith("middleware")]

    eventually(lambda: len(lines()) == len(seen))
    found = [re.fullmatch(r"(\S+) (?:GET|POST|WS) /\S* (\d+) [\d.]+ s", line).groups() for line in lines()]
    assert {name: int(status) for name, status in found} == seen
    assert "Secret" not in "".join(record.getMessage() for record in logged.records if "jaxaudio" in record.name)
    assert f"{replies[2].headers['x-request-id']} A request failed." in logged.text
