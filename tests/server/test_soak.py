"""The real command, with the starter."""

import random
import re
import signal
import statistics
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx2
import numpy as np
import pytest

from jaxaudio import Audio
from jaxaudio.audio.encoders import FORMATS
from jaxaudio.models.pocket_tts.voices import PocketVoice
from jaxaudio.models.registry import open_model
from tests.hearing import joined_word_error_rate
from tests.server.conversations import as_pipecat, as_vllm_omni
from tests.server.serving import Client, assert_refused, data_url, recording, seconds_in
from tests.support import ROOT, SENTENCES, eventually

REQUESTS, VOICES = 2000, 50
MALFORMED = [{"input": " "}, {"voice": "nobody"}, {"speed": 0}, {"model": 7}, {"input": "a" * 30_000}, {"seed": "x"}]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("data")
    log = tmp_path / "log"
    arguments = [sys.executable, "-m", "jaxaudio", "serve", "--model", "starter", "--port", "0", "--data", tmp_path]
    arguments += ["--rungs", "batch=1,4 capacity=448 prefill=24"]  # a third of the default's compiling
    with log.open("w") as errors, subprocess.Popen(arguments, cwd=ROOT, stderr=errors) as process:
        try:
            eventually(lambda: "Ready" in log.read_text() or process.poll() is not None, 600)
            assert process.poll() is None, log.read_text()
            yield process, Client(re.search(r"Ready on (\S+)", log.read_text())[1]), log
        finally:
            process.kill()
    assert "Traceback" not in log.read_text()


def upload_voices(client, folder):
    cache = open_model("starter").voice().cache
    for index in range(VOICES):
        PocketVoice(cache[:, :, : cache.shape[2] - index]).save(folder / "voice.safetensors")
        assert client.upload(f"v{index}", (folder / "voice.safetensors").read_bytes()).status_code == 200


def one_session(client, draw, text, voice):
    """A quarter are abandoned or malformed."""
    kind = draw.choice(["whole"] * 5 + ["twice", "left", "broken"])
    with client.session(voice=voice, force_seconds=0.08, stream_audio=draw.random() < 0.5) as session:
        session.write(text[:3], text[3:] + ". ")
        if kind == "left":
            return "abandoned", False
        if kind == "broken":
            session.connection.send("{")
            session.until("error")
        if kind == "twice":
            session.end_turn()
            session.write(text)
        return "session", bool(session.finish()) and not any(each.done["error"] for each in session.sentences)


def one_realtime_session(client, draw, text, voice):
    """Half are abandoned, cancelled or malformed. This protocol cannot force a length, so one word is spoken."""
    kind = draw.choice(["whole"] * 3 + ["left", "cancelled", "broken"])
    with client.realtime() as session:
        session.send("session.update", session={"audio": {"output": {"voice": voice}}})
        if kind == "broken":
            session.send("input_audio_buffer.commit")
            session.until("error")
        response = session.ask(text.split()[0] if kind in ("whole", "broken") else " ".join(SENTENCES), seed=1)
        if kind == "left":
            return "abandoned", False
        if kind == "cancelled":
            session.send("response.cancel")
        expected = {"cancelled"} if kind == "cancelled" else {"completed", "incomplete"}
        return "realtime", session.response(response)["status"] in expected


def one_request(client, voice_file, index):
    """Returns its kind and status. Most are cut to a few frames, since it is the count that matters."""
    draw = random.Random(index)
    words = draw.choice(SENTENCES).split()
    text, voice = " ".join(words[: draw.randint(1, 6)]), f"v{draw.randrange(VOICES)}"
    if index % 20 == 0:
        return "malformed", client.speak(**draw.choice(MALFORMED)).status_code
    if index % 20 == 10:
        with client.unread(
            input=" ".join(SENTENCES), voice=voice, response_format=draw.choice(["wav", "mp3", "opus"])
        ) as socket:
            return "abandoned", draw.random() < 0.5 and int(socket.recv(4096).split()[1])
    if index % 40 == 5:
        return one_realtime_session(client, draw, text, voice)
    if index % 10 == 5:
        return one_session(client, draw, text, voice)
    if index % 100 == 2:
        return "valid", client.http.get(draw.choice(["/v1/audio/voices", "/v1/audio/models"])).status_code
    if index % 100 == 3:
        return "valid", client.speak("...", response_format=draw.choice(FORMATS)).status_code
    if index % 100 == 4:
        return "valid", client.speak(text, ref_audio=data_url(voice_file), force_seconds=0.08).status_code
    if index % 100 == 1:
        try:
            return "valid", client.http.post("/tts", data={"text": text, "voice_url": voice}).status_code
        except httpx2.RemoteProtocolError:  # these shortened voices often run on to the length limit
            return "cut short", 200
    fields = {
        "response_format": draw.choice(FORMATS),
        "stream_format": draw.choice(["audio", "sse"]),
        "stream": draw.random() < 0.8,
        "speed": draw.choice([1, 1, 1, 0.5, 1.2]),
        "temperature": draw.random(),
        "force_seconds": draw.choice([0.08, 0.08, 0.08, 0.08, 0.4]),
    }
    return "valid", client.speak(text, voice=voice, seed=index, **fields).status_code


@pytest.mark.peers
@pytest.mark.parametrize("converse", [as_pipecat, as_vllm_omni])
def test_whisper_hears_a_conversation_of_five_turns(command, converse):
    own = list(SENTENCES[:18] if converse is as_pipecat else SENTENCES[12:])
    texts, spoken = zip(*converse(command[1], [own[:3], own[3:6], own[:9], own[6:12], own[12:]]), strict=True)
    assert " ".join(texts) == " ".join(own)
    rate = joined_word_error_rate(
        texts, [Audio(np.frombuffer(pcm, "<i2") / np.float32(32_768), 24_000) for pcm in spoken]
    )
    print(f"Word error: {rate:.1%}")
    assert rate < 0.03


@pytest.mark.soak
def test_2000_mixed_requests_and_then_sigterm(command, tmp_path):
    process, client, log = command
    assert "Compiling" not in log.read_text().partition("Ready")[2]
    compiled = client.metric("jaxaudio_compilations_total")
    assert compiled > 0
    assert_refused(client.upload("me", recording()), 400, "cannot clone")
    assert_refused(client.speak(ref_audio=data_url(recording())), 400, "cannot clone", param="ref_audio")
    assert client.http.get("/v1/models/starter").json()["can_clone"] is False
    upload_voices(client, tmp_path)
    request = partial(one_request, client, (tmp_path / "voice.safetensors").read_bytes())

    outcomes, resident = Counter(), []
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, REQUESTS, REQUESTS // 20):
            outcomes.update(pool.map(request, range(start, start + REQUESTS // 20)))
            eventually(lambda: client.metric("jaxaudio_active_requests") == 0)
            resident.append(client.metric("process_resident_memory_bytes") / 2**20)
    print(dict(outcomes), [round(size) for size in resident])
    assert outcomes["valid", 200] + outcomes["cut short", 200] == 0.8 * REQUESTS
    assert outcomes["cut short", 200] == log.read_text().count("reached its length limit")
    assert outcomes["session", True] > 0.06 * REQUESTS and not outcomes["session", False]
    assert outcomes["realtime", True] > 0.015 * REQUESTS and not outcomes["realtime", False]
    assert {status for kind, status in outcomes if kind == "malformed"} == {400, 404, 413}
    assert client.metric("jaxaudio_responses_total", status="500") == 0
    assert client.metric("jaxaudio_jobs_total", outcome="failed") == 0
    assert client.metric("jaxaudio_compilations_total") == compiled
    if sys.platform == "linux":  # the only system whose memory Prometheus reports
        # The allocator wanders by about 15 MiB, so the two readings are taken 1,000 requests apart.
        assert 0 < statistics.median(resident[15:]) < statistics.median(resident[5:10]) + 50

    body = {"input": " ".join(SENTENCES[:3]), "response_format": "wav", "force_seconds": 16}
    with client.http.stream("POST", "/v1/audio/speech", json=body) as running:
        process.send_signal(signal.SIGTERM)
        assert seconds_in(running.read()) == pytest.approx(16)
    assert process.wait(60) == 0
