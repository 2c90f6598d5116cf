import json
import threading
from pathlib import Path

import pytest

from jaxaudio.errors import JaxAudioWarning
from jaxaudio.server import voices
from jaxaudio.server.store import Store
from tests.server.serving import (
    COSY,
    POCKET,
    assert_refused,
    data_url,
    recording,
    seconds_in,
    serving,
    tiny,
)
from tests.support import eventually

VOICE_FILE = Path(POCKET) / "checkpoint" / "embeddings" / "synthetic.safetensors"


def names(client):
    return [voice["name"] for voice in client.http.get("/v1/audio/voices").json()["data"]]


def test_a_voice_is_uploaded_listed_used_and_deleted(client):
    name = "../<b>Zoë</b>\r\nX: 1"
    voice = client.openai.audio.voices.create(name=name, consent="none", audio_sample=("v.wav", recording(1, "mp3")))
    assert names(client)[-1] == voice.name == name
    by_id, by_name = client.speak(voice={"id": voice.id}), client.speak(voice=name)
    assert by_id.content == by_name.content != client.speak().content
    assert by_name.headers["x-voice"] == voice.id
    assert_refused(client.upload(name, recording()), 400, "already", code="voice_exists")
    assert client.openai.audio.voices.delete(voice.id).deleted
    assert name not in names(client)
    assert_refused(client.speak(voice=voice.id), 400, code="voice_not_found")
    for gone in (voice.id, "synthetic"):
        assert_refused(client.http.delete(f"/v1/audio/voices/{gone}"), 404)


def test_a_voice_file_called_nova_replaces_that_alias(client):
    voice = client.upload("nova", VOICE_FILE.read_bytes()).json()
    reply = client.speak(voice="nova")
    assert reply.headers["x-voice"] == voice["id"] and reply.content == client.speak(voice="synthetic").content


def test_a_long_recording_is_trimmed_with_a_warning_each_time(client):
    for name in ("long", "long again"):
        assert "longer than 30 s" in client.upload(name, recording(31, rate=8000)).json()["warnings"][0]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "audio"),
        (bytes(range(256)) * 9, "not audio"),
        (recording()[:30], "audio"),
        (recording(0.05), "minimum"),
        (recording(level=0), "silent"),
        (VOICE_FILE.read_bytes()[:500], "voice file"),
    ],
    ids=["empty", "random", "cut header", "short", "silent", "cut voice file"],
)
def test_a_broken_clip_is_a_400(client, content, says):
    assert_refused(client.upload("broken", content), 400, says, param="audio_sample")
    assert_refused(client.http.post("/tts", data={"text": "Go."}, files={"voice_wav": ("v.wav", content)}), 400, says)
    assert "broken" not in names(client)


def test_uploads_have_limits(client, monkeypatch):
    assert_refused(client.upload("large", bytes(5 << 20)), 413, "4 MiB")
    assert_refused(client.upload("n" * 101, recording()), 413, param="name")
    assert_refused(client.upload(" ", recording()), 400, param="name")
    assert_refused(client.http.post("/v1/audio/voices", data={"name": "none"}), 400, param="audio_sample")
    monkeypatch.setattr(voices, "MAX_VOICES", 0)
    assert_refused(client.upload("one more", recording()), 400, code="too_many_voices")


def test_the_official_form_takes_names_and_uploads(client):
    named = client.http.post("/tts", data={"text": "Go on.", "voice_url": "synthetic_no_pad"})
    uploaded = client.http.post("/tts", data={"text": "Go on."}, files={"voice_wav": ("me.wav", recording())})
    for reply, voice in ((named, "synthetic_no_pad"), (uploaded, "voice_wav")):
        assert (reply.headers["content-type"], reply.headers["x-voice"]) == ("audio/wav", voice)
        again = client.speak(voice="synthetic_no_pad", seed=int(reply.headers["x-seed"]))
        assert (reply.content[44:] == again.content) == (reply is named)


def test_the_official_form_opens_no_path_or_address(client):
    def post(files=None, **fields):
        return client.http.post("/tts", data={"text": "Go.", **fields}, files=files)

    for place in (f"{client.url}/health", str(VOICE_FILE)):
        assert_refused(post(voice_url=place), 400, "opens no paths", param="voice_url")
        assert_refused(post(voice_wav=place), 400, "opens no paths", param="voice_wav")
    assert_refused(post({"voice_wav": recording()}, voice_url="synthetic"), 400, "not both")
    assert_refused(post(text=" "), 400, param="text")
    assert_refused(client.http.post("/tts", content=b"x", headers={"Content-Type": "multipart/form-data"}), 400)


def test_the_store_reads_version_1_and_leaves_others_alone(tmp_path):
    for version in (1, 2):
        record = {"id": f"voice_{version}", "model": "starter", "created_at": 0, "name": "Me"}
        (tmp_path / "voices" / record["id"]).mkdir(parents=True)
        (tmp_path / "voices" / record["id"] / "record.json").write_text(
            json.dumps({"version": version, "record": record})
        )
    with pytest.warns(JaxAudioWarning, match="later release"):
        store = Store(tmp_path, "voice")
    assert [record["id"] for record in store.records()] == ["voice_1"]
    assert (tmp_path / "voices" / "voice_2").exists()


def test_what_is_put_in_the_store_outlives_the_process(tmp_path):
    store = Store(tmp_path, "voice")
    records = [store.new_record("starter", name=name) for name in ("雨", "b", "a")]
    for record in records:
        store.put(record, lambda folder: (folder / "file").write_text("kept"))
    store.delete(records.pop(1)["id"])
    reopened = Store(tmp_path, "voice")
    assert reopened.records() == records and (reopened.folder(records[0]["id"]) / "file").read_text() == "kept"


@pytest.mark.soak
def test_cosyvoice_clones_follows_instructions_and_takes_words_as_they_come(tmp_path):
    with serving([tiny(COSY)], tmp_path) as client:
        assert_refused(client.speak(voice="alloy"), 400, "no voice yet")
        assert_refused(client.upload("long", recording(30.1)), 400, "30")
        voice = client.upload("me", recording(), transcript="Hello.").json()
        settings = {"voice": "alloy", "force_seconds": 1.2, "normalize": False, "response_format": "wav"}
        plain, instructed = client.speak(**settings), client.speak(instructions="Whisper.", **settings)
        assert plain.headers["x-voice"] == voice["id"]
        assert seconds_in(plain.content) == seconds_in(instructed.content) == pytest.approx(1.2)
        assert plain.content != instructed.content

        by_other_name = client.upload("too", recording(), ref_text="Hello.").json()
        assert by_other_name["warnings"] == []
        for cloned in ({"voice": "too"}, {"ref_audio": data_url(recording()), "ref_text": "Hello."}):
            assert client.speak(**settings | cloned).content == plain.content
        assert client.speak(**settings, ref_audio=data_url(recording())).content != plain.content
        assert seconds_in(client.speak("...", response_format="wav").content) < 1

        words = ["So", "we", "go", "on", "to", "it", "as", "we", "do", "and", "so", "we", "go", "on", "and", "on"]
        with client.session(instructions="Whisper.") as session:
            session.write(*(f"{word} " for word in words))
            session.until("audio")  # though no sentence has ended
            session.write("to the end. And", " again.")
            assert session.finish() == [" ".join([*words, "to the end."]), "And again."]
        assert all(each.frames and not each.done["error"] for each in session.sentences)
        with client.session() as session:
            session.write("So we go on ")
            eventually(lambda: client.server.pool.models[COSY].worker.engine.jobs)
        eventually(lambda: not any(thread.name == "text" for thread in threading.enumerate()))
        eventually(lambda: not client.server.pool.models[COSY].worker.engine.jobs)
