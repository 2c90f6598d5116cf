"""The published model's way from the hub, against a stand-in on loopback that serves a pack in the published layout."""

import copy
import hashlib
import re
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.numpy
import yaml
from huggingface_hub import constants

import jaxaudio
from jaxaudio import Audio, JaxAudioError, JaxAudioWarning
from jaxaudio.files import write_json
from jaxaudio.models.pocket_tts import config as pocket_config
from jaxaudio.models.registry import open_model
from jaxaudio.weights.checkpoint import Hub
from tests.models.pocket_tts.folders import TINY, pack_tensors, without_encoder
from tests.support import run_command

GATED = "/kyutai/pocket-tts/resolve/db04f0e653473e5c7333c69686ac92b7460b0c1d/languages/english"
OPEN = "/kyutai/pocket-tts-without-voice-cloning/resolve/{}/languages/english"
VOICES = OPEN.format("a7056f505a4a8ca72d8b5fb1440071d6f1a35739")
CLIP = Audio(np.sin(np.arange(24000, dtype=np.float32)), 24000)


class _Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        self.body = self.server.files.get(self.path, b"")
        refused = self.path.startswith(GATED) and not self.server.grants_access
        failure = self.server.failure or (
            (403, "GatedRepo") if refused else None if self.body else (404, "EntryNotFound")
        )
        self.send_response(failure[0] if failure else 200)
        if failure:
            self.send_header("X-Error-Code", failure[1])
            self.body = b""
        self.send_header("X-Repo-Commit", [*self.path.split("/"), "", "", ""][4])
        self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The real names and pins, with the tiny pack's sizes in place of the published ones."""
    catalogue, small = copy.deepcopy(pocket_config._catalogue()), TINY / "checkpoint"
    catalogue["architectures"]["base"] = yaml.safe_load((small / "config.yaml").read_text(encoding="utf-8"))
    write_json(tmp_path / "published.json", catalogue)
    (tmp_path / "starter").symlink_to(pocket_config._HERE / "starter")
    monkeypatch.setattr(pocket_config, "_HERE", tmp_path)

    server = ThreadingHTTPServer(("127.0.0.1", 0), _Hub)
    server.requests, server.grants_access, tensors = [], True, pack_tensors(TINY)
    server.failure = None  # a status and an error code, for every request
    server.files = {
        f"{GATED}/model.safetensors": safetensors.numpy.save(tensors),
        f"{VOICES}/model.safetensors": safetensors.numpy.save(without_encoder(tensors)),
        f"{VOICES}/embeddings/alba.safetensors": (small / "embeddings" / "synthetic.safetensors").read_bytes(),
        OPEN.format("00eac05ed3d16bdc3f6b5d598874019c34a89214") + "/tokenizer.json": (
            small / "tokenizer.json"
        ).read_bytes(),
    }
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def _load(model="pocket-tts"):
    return jaxaudio.load(model, weights="f32", rungs="batch=1,4 capacity=48,96 prefill=12")


def test_the_default_model_downloads_once_and_then_works_offline(hub, tiny):
    request = jaxaudio.SpeechRequest("Hello there.", seed=1, force_seconds=0.32)
    _load().voice()
    assert f"{VOICES}/model.safetensors" not in hub.requests
    hub.requests.clear()
    assert np.array_equal(_load().generate(request, voice="alba").samples, tiny.generate(request).samples)
    assert hub.requests == []


def test_without_access_it_speaks_but_does_not_clone_until_access_is_given(hub, tiny):
    hub.grants_access = False
    with pytest.warns(JaxAudioWarning, match="open weights"):
        model = _load()
    assert model.voice("alba").length == tiny.voice().length
    with pytest.raises(JaxAudioError, match=r"cannot clone.*huggingface.co/kyutai/pocket-tts .*hf auth login"):
        model.voice(CLIP)
    hub.grants_access = True
    assert np.array_equal(model.voice(CLIP).cache, tiny.voice(CLIP).cache)


def test_a_voice_that_is_unknown_or_absent_is_never_replaced(hub):
    model = _load()
    with pytest.raises(JaxAudioError, match=r"neither a file nor a voice.*alba"):
        model.voice("albert")
    with pytest.raises(JaxAudioError, match=r"no file .*marius"):
        model.voice("marius")


def test_a_refusal_says_how_to_get_access_and_names_the_starter(hub, tmp_path, capsys):
    hub.grants_access = False
    del hub.files[f"{VOICES}/model.safetensors"]
    assert run_command("speak", "Hello.", "-o", tmp_path / "out.wav") == 2
    message = capsys.readouterr().err
    assert "hf auth login" in message
    assert "--model starter" in message


def _failure(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
    with pytest.raises(JaxAudioError) as caught:
        Hub("model", "owner/repo", "v9").file("config.yaml")
    return str(caught.value)


@pytest.mark.parametrize(
    ("status", "code", "expected", "needs_login"),
    [
        (403, "GatedRepo", "is gated. Accept its terms", True),
        (401, "RepoNotFound", "no such repository", True),
        (403, "", "refused access.*HF_TOKEN", True),
        (404, "RevisionNotFound", "no revision v9", False),
        (500, "", "answered 500. Try again later", False),
    ],
)
def test_each_answer_of_the_hub_has_its_own_remedy(hub, monkeypatch, status, code, expected, needs_login):
    hub.failure = status, code
    message = _failure(monkeypatch)
    assert re.search(expected, message)
    assert ("hf auth login" in message) == needs_login
    assert ("terms" in message) == (code == "GatedRepo")


@pytest.mark.parametrize("cause", ["offline", "cache", "connection"])
def test_each_cause_on_this_side_has_its_own_remedy(hub, monkeypatch, tmp_path, cause):
    hub.files["/owner/repo/resolve/v9/config.yaml"] = b"a: 1"
    if cause == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif cause == "cache":
        (tmp_path / "cache").touch()
    else:
        monkeypatch.setattr(_Hub, "do_HEAD", lambda handler: None)  # hangs up
    message = _failure(monkeypatch)
    remedies = {"offline": "HF_HUB_OFFLINE", "cache": f"{tmp_path / 'cache'} cannot be", "connection": "the connection"}
    assert [name for name, remedy in remedies.items() if remedy in message] == [cause]
    assert "login" not in message


def test_converting_a_repository_takes_only_the_voices_already_downloaded(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(pocket_config, "_catalogue", lambda: jaxaudio.files.read_json(tmp_path / "published.json"))
    commit = "c" * 40
    files = {
        f"/owner/repo/resolve/{commit}/{name.split('/', 5)[5]}": body for name, body in reversed(hub.files.items())
    }
    voices = f"/owner/repo/resolve/{commit}/languages/english/embeddings"
    hub.files = files | {
        f"{voices}/{name}.safetensors": files[f"{voices}/alba.safetensors"] for name in ("marius", "jean")
    }
    repository = Hub("model", "owner/repo", commit)
    assert repository.find("languages/english/embeddings/jean.safetensors")
    assert not repository.find("languages/english/embeddings/javert.safetensors")
    hub.requests.clear()
    assert run_command("convert", f"owner/repo@{commit}", "-o", tmp_path / "converted") == 0
    assert [path for path in hub.requests if path.startswith(voices) and "alba" not in path] == []
    copied = {path.stem for path in (tmp_path / "converted").glob("files/*/*.safetensors")}
    assert copied == {"alba", "jean"}


def test_a_conversion_of_the_published_model_needs_neither_hub_nor_cache(hub, tmp_path, monkeypatch):
    assert run_command("convert", "pocket-tts", "-o", tmp_path / "converted") == 0
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    hub.requests.clear()
    model = _load(tmp_path / "converted")
    assert model.voice().length > 1
    assert model.voice(CLIP).length > 1
    assert hub.requests == []


def test_a_copy_of_the_repositories_loads_as_a_folder(hub, tmp_path, monkeypatch):
    for address, content in reversed(hub.files.items()):
        path = tmp_path / "copy" / address.split("/", 5)[5]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    monkeypatch.setattr(pocket_config, "_catalogue", lambda: jaxaudio.files.read_json(tmp_path / "published.json"))
    assert _load(tmp_path / "copy").voice("alba").length > 1
    assert hub.requests == []


@pytest.mark.parametrize("place", ["", "configs/"])
def test_a_config_and_a_voice_are_named_by_address_and_then_work_offline(hub, tiny, tmp_path, monkeypatch, place):
    commit, small = "c" * 40, TINY / "checkpoint"
    weights = f"hf://owner/repo/tuned.safetensors@{commit}"
    files = {
        f"{place}frisian.yaml": (small / "config.yaml").read_bytes().replace(b"model.safetensors", weights.encode()),
        f"{place}tokenizer.json": (small / "tokenizer.json").read_bytes(),
        "tuned.safetensors": hub.files[f"{GATED}/model.safetensors"],
        "voices/anna.safetensors": hub.files[f"{VOICES}/embeddings/alba.safetensors"],
    }
    hub.files = {f"/owner/repo/resolve/{commit}/{name}": content for name, content in files.items()}
    config, voice = (f"hf://owner/repo/{name}@{commit}" for name in (f"{place}frisian.yaml", "voices/anna.safetensors"))
    assert np.array_equal(_load(config).voice(voice).cache, tiny.voice().cache)
    with pytest.raises(JaxAudioError, match=r"owner/repo has no file other\.yaml"):
        open_model(f"hf://owner/repo/other.yaml@{commit}")
    with pytest.raises(JaxAudioError, match=r"hf://owner/repo/NAME\.yaml"):
        open_model(f"owner/repo@{commit}")

    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shutil.rmtree(tmp_path / "cache" / "models--owner--repo" / ".no_exist")  # as if another program had filled it
    _load(config).prepare(jaxaudio.SpeechRequest("Hello.", voice=voice))
    assert hub.requests == []
