"""Real servers on loopback, and clients for them."""

import base64
import io
import json
import shutil
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import av
import httpx2
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from jaxaudio import Audio
from jaxaudio.server.model_pool import ModelPool, Served
from jaxaudio.server.process import Server
from jaxaudio.server.settings import Settings
from tests.support import PACKS, eventually

POCKET, COSY, YUE = (str(PACKS / family / "tiny") for family in ("pocket_tts", "cosyvoice3", "yue2"))
POCKET_ID, YUE_ID = "tiny", "tiny-2"  # what the server of the `client` fixture calls them
_RUNGS = {
    POCKET: "batch=4 capacity=320 prefill=56 codec_frames=4",
    COSY: "batch=1 capacity=256 prefill=64 frames=128 stream_frames=200 codec_frames=64",
    YUE: "batch=2 capacity=256 prefill=64 frames=32 codec_frames=48",
}
SHORT_SONG = {"force_seconds": 0.4, "steps": 2, "abc_sampling": {"min_tokens": 6, "max_tokens": 6}}


def tiny(name):
    own = {"vae_tile_frames": 16} if name == YUE else {}
    return Served(name, {"weights": "f32", "rungs": _RUNGS[name], "memory": "8GiB", **own})


def reading(text, part="input_text", **fields):
    """The fields of a Realtime response that reads `text` aloud."""
    item = {"type": "message", "role": "user", "content": [{"type": part, "text": text}]}
    return {"conversation": "none", "input": [item], **fields}


class Session:
    """Of the WebSocket. It keeps what has come, with each sentence's audio beside its two events."""

    def __init__(self, connection):
        self.connection, self.events, self.sentences = connection, [], []

    def send(self, kind, **keys):
        self.connection.send(json.dumps({"type": kind, **keys}))

    def write(self, *pieces):
        for piece in pieces:
            self.send("input.text", text=piece)

    def until(self, kind):
        """The next event of this type. Audio has the type `audio`, and the connection's end `closed`."""
        while True:
            try:
                frame = self.connection.recv(120)
            except ConnectionClosed as closed:
                assert kind == "closed", self.events
                return closed.rcvd.code
            event = {"type": "audio"} if isinstance(frame, bytes) else json.loads(frame)
            if event["type"] == "audio.start":
                self.sentences.append(SimpleNamespace(start=event, frames=[], done=None))
            elif event["type"] == "audio":
                assert not self.sentences[-1].done
                self.sentences[-1].frames.append(frame)
            elif event["type"] == "audio.done":
                self.sentences[-1].done = event
            self.events.append(event)
            if event["type"] == kind:
                return event

    def end_turn(self):
        """The texts that were spoken in it."""
        self.send("input.done")
        done = self.until("session.done")
        spoken = [each for each in self.sentences if each.start["utterance_index"] == done["utterance_index"]]
        assert done["total_sentences"] == len(spoken)
        for index, each in enumerate(spoken):
            assert each.start["sentence_index"] == each.done["sentence_index"] == index
            assert each.done["utterance_index"] == done["utterance_index"]
            assert each.done["total_bytes"] == sum(map(len, each.frames))
        return [each.done["sentence_text"] for each in spoken]

    def finish(self):
        texts = self.end_turn()
        self.send("session.close")
        assert self.until("closed") == 1000
        return texts

    def ask(self, text, **fields):
        """Create a Realtime response, and return its id."""
        self.send("response.create", response=reading(text, **fields))
        return self.until("response.created")["response"]["id"]

    def response(self, id_):
        """A Realtime response once it is done, with its `audio`."""

        def found():
            ended = (event["response"] for event in self.events if event["type"] == "response.done")
            return next((response for response in ended if response["id"] == id_), None)

        while not found():
            self.until("response.done")
        deltas = (event.get("delta", "") for event in self.events if event.get("response_id") == id_)
        return found() | {"audio": b"".join(map(base64.b64decode, deltas))}


class Client:
    def __init__(self, url, key="unused"):
        self.url = url
        self.http = httpx2.Client(base_url=url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=self.http)

    def speak(self, text="Go on.", **fields):
        return self.http.post("/v1/audio/speech", json={"input": text, "response_format": "pcm", "seed": 1, **fields})

    def upload(self, name, content, file_name="clip.wav", **fields):
        files = {"audio_sample": (file_name, content)}
        return self.http.post("/v1/audio/voices", data={"name": name, **fields}, files=files)

    def metric(self, name, **labels):
        """Summed over the labels that are not given."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    @contextmanager
    def socket(self, path="/v1/audio/speech/stream", subprotocols=None, **headers):
        address = self.url.replace("http", "ws") + path
        with connect(
            address,
            additional_headers=headers,
            subprotocols=subprotocols,
            proxy=None,
            open_timeout=120,
            close_timeout=0.1,
        ) as connection:
            yield Session(connection)

    @contextmanager
    def session(self, **config):
        with self.socket() as session:
            session.send("session.config", **{"response_format": "pcm", "stream_audio": True, "seed": 1, **config})
            yield session

    @contextmanager
    def realtime(self, model="gpt-realtime"):
        with self.socket(f"/v1/realtime?model={model}") as session:
            session.until("session.created")
            yield session

    @contextmanager
    def unread(self, **body):
        """A request for speech on a socket that reads nothing unless the test does."""
        content = json.dumps({"response_format": "pcm", **body}).encode()
        head = f"POST /v1/audio/speech HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n"
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32_768)
            connection.settimeout(120)
            connection.connect(("127.0.0.1", urlsplit(self.url).port))
            connection.sendall(f"{head}Connection: close\r\n\r\n".encode() + content)
            yield connection


@contextmanager
def serving(models, data, budget=1 << 40, wait=True, **chosen):
    settings = Settings(port=0, data=data, **chosen)
    server = Server(ModelPool(models, budget, settings.queue), settings)
    thread = threading.Thread(target=server.run_until_stopped, daemon=True)
    thread.start()
    client = Client(server.url, settings.api_key or "unused")
    client.server, client.thread, client.data = server, thread, data
    try:
        if wait:
            eventually(lambda: server.pool.state != "starting", 600)
        yield client
    finally:
        client.http.close()
        server.stop()
        thread.join(120)
    assert not thread.is_alive()


def left_by_a_kill(client, folder):
    """A copy of the server's data as it is now."""
    return shutil.copytree(client.data, folder, ignore=shutil.ignore_patterns("*.partial"))


def assert_refused(response, status, says="", **fields):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert says in error["message"] and fields.items() <= error.items(), error


def seconds_in(content):
    with av.open(io.BytesIO(content)) as media:
        return sum(frame.samples / frame.sample_rate for frame in media.decode(audio=0))


def data_url(content):
    return f"data:audio/wav;base64,{base64.b64encode(content).decode()}"


def recording(seconds=1.0, format="wav", seed=0, level=0.1, rate=16_000):
    samples = level * np.random.default_rng(seed).standard_normal(round(rate * seconds), np.float32)
    return Audio(samples, rate).encode(format)
