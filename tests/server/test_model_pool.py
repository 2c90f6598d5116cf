import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx2
import jax
import openai
import pytest

from jaxaudio.server.model_pool import Served, open_served
from tests.server.serving import POCKET, SHORT_SONG, YUE, assert_refused, serving, tiny
from tests.server.stand_in import PIECE
from tests.support import ROOT, eventually, run_command

WORD_BYTES = 2 * len(PIECE)


@pytest.fixture
def pool(controls):
    with ThreadPoolExecutor(4) as pool:
        yield pool
        controls.go_on.set()


def holding(client, pool, count=1, text="one hold two", **fields):
    """Requests that run until the test lets them go on."""
    replies = [pool.submit(client.speak, text, **fields) for _ in range(count)]
    eventually(lambda: client.metric("jaxaudio_first_audio_seconds_count") >= count)
    return replies


def test_health_waits_for_the_warm_up_and_so_do_requests(serve_stand_ins, controls, pool):
    controls.may_load.clear()
    client = serve_stand_ins("a1", wait=False)
    early = pool.submit(client.speak)
    eventually(lambda: client.metric("jaxaudio_active_requests"))
    health = client.http.get("/health")
    assert (health.status_code, health.json()) == (503, {"status": "starting"})
    controls.may_load.set()
    assert early.result().status_code == 200 and controls.loads == ["a1"]
    assert client.http.get("/health").json() == {"status": "healthy"}


def test_a_full_queue_answers_429_and_the_openai_client_comes_back(serve_stand_ins, controls, pool):
    client = serve_stand_ins("a1", queue=1)
    held = holding(client, pool, 3)
    refused = client.speak()
    assert_refused(refused, 429, code="queue_full")
    assert refused.headers["retry-after"] == "1"
    speech = client.openai.with_options(max_retries=20).audio.speech
    patient = pool.submit(speech.create, model="tts-1", voice="alloy", input="one", response_format="pcm")
    eventually(lambda: client.metric("jaxaudio_responses_total", status="429") > 1)
    controls.go_on.set()
    assert [len(reply.result().content) // WORD_BYTES for reply in (*held, patient)] == [3, 3, 3, 1]


def test_leaving_before_any_audio_frees_the_place(serve_stand_ins):
    client = serve_stand_ins("a1")
    engine = client.server.pool.models["a1"].worker.engine
    with client.unread(input="hold"):
        eventually(lambda: engine.jobs)
    eventually(lambda: not engine.jobs and not client.metric("jaxaudio_active_requests"))


def test_idle_models_make_room_longest_idle_first(serve_stand_ins, controls):
    client = serve_stand_ins("a40", "b40", "c40")
    assert controls.loads == ["a40", "b40"]
    weights = weakref.ref(client.server.pool.models["b40"].model)
    assert_refused(client.speak("?", model="c40"), 400, "Nothing to say")
    for name in ("b40", "a40", "c40"):
        assert client.speak(model=name).headers["x-model"] == name
    assert [model.id for model in client.openai.models.list() if model.loaded] == ["a40", "c40"]
    assert controls.loads == ["a40", "b40", "c40"] and weights() is None


@pytest.mark.soak
def test_unloading_a_real_model_frees_its_weights(tmp_path):
    models = [tiny(POCKET), tiny(YUE)]
    with serving(models, tmp_path, budget=max(served.needs for served in models)) as client:
        first = client.speak().content
        weights = list(map(weakref.ref, jax.tree.leaves(models[0].model.programs.weights.on_device)))
        song = client.http.post("/v1/songs", json={"style": "folk", "lyrics": "la", **SHORT_SONG})
        eventually(lambda: client.http.get(song.headers["location"]).json()["status"] == "completed", 600)
        assert weights and all(leaf() is None for leaf in weights)
        eventually(lambda: not models[1].requests)
        assert client.speak().content == first


def test_a_busy_model_stays_and_the_refusal_gives_the_amounts(serve_stand_ins, controls, pool):
    client = serve_stand_ins("a60", "b70")
    (held,) = holding(client, pool)
    refused = client.speak(model="b70")
    assert_refused(refused, 503, "b70 needs 70 MiB of memory, but only 40 MiB of 100 MiB", code="insufficient_memory")
    assert "a60 (60 MiB)" in refused.text and "retry-after" in refused.headers
    controls.go_on.set()
    assert len(held.result().content) == 3 * WORD_BYTES
    assert client.speak(model="b70").status_code == 200


def test_a_load_that_fails_is_tried_again(serve_stand_ins, controls):
    client = serve_stand_ins("a60", "b70")
    controls.broken = True
    assert_refused(client.speak(model="b70"), 503, "weights are gone")
    controls.broken = False
    assert [client.speak(model=name).status_code for name in ("b70", "a60")] == [200, 200]


def test_a_failed_request_leaves_its_batch_running(serve_stand_ins, controls, pool):
    client = serve_stand_ins("a1")
    (held,) = holding(client, pool)
    assert_refused(client.speak("refuse"), 400, "cannot start")
    assert_refused(client.speak("fail"), 400, "This one failed")
    controls.go_on.set()
    assert len(held.result().content) == 3 * WORD_BYTES


def test_a_stream_that_fails_midway_does_not_look_complete(serve_stand_ins, controls, pool):
    client = serve_stand_ins("a1")
    (chunked,) = holding(client, pool, text="one hold fail")
    events = pool.submit(client.speak, "one hold fail", stream_format="sse")
    eventually(lambda: client.metric("jaxaudio_first_audio_seconds_count") == 2)
    controls.go_on.set()
    with pytest.raises(httpx2.RemoteProtocolError):
        chunked.result()
    assert '"type": "error"' in events.result().text and "[DONE]" not in events.result().text


def test_the_server_outlives_a_fault_of_its_own(serve_stand_ins):
    client = serve_stand_ins("a1")
    failed = client.speak("crash")
    assert_refused(failed, 500, type="server_error")
    assert "secret" not in failed.text and client.speak().status_code == 200


def test_stopping_finishes_what_is_running_and_admits_no_more(serve_stand_ins, controls, pool):
    client = serve_stand_ins("a1")
    (held,) = holding(client, pool)
    client.server.stop()
    eventually(lambda: client.http.get("/health").json() == {"status": "stopping"})
    assert_refused(client.speak(), 503, code="stopping")
    controls.go_on.set()
    assert len(held.result().content) == 3 * WORD_BYTES
    eventually(lambda: not client.thread.is_alive())


def test_a_key_guards_all_but_health_and_the_page(serve_stand_ins):
    client = serve_stand_ins("a1", api_key="sesame")
    assert client.openai.audio.speech.create(model="tts-1", voice="alloy", input="Go.").content
    with pytest.raises(openai.AuthenticationError):
        client.openai.with_options(api_key="sesam").models.list()
    for path in ("/v1/models", "/metrics", "/v1/songs", "/v1/audio/voices"):
        assert_refused(client.http.get(path), 401, code="invalid_api_key")
    assert [client.http.get(path).status_code for path in ("/", "/page/main.js", "/health")] == [200] * 3


def test_without_a_key_other_sites_are_refused(serve_stand_ins):
    client = serve_stand_ins("a1")
    assert client.url.startswith("http://127.0.0.1:")
    assert client.http.get("/v1/models", headers={"Origin": client.url}).status_code == 200
    assert_refused(client.http.get("/v1/models", headers={"Origin": "http://other.test"}), 403, "--api-key")
    assert_refused(client.http.get("/v1/models", headers={"Host": "other.test"}), 403, "--api-key")


def test_large_bodies_and_unknown_routes_get_our_error_shape(serve_stand_ins):
    client = serve_stand_ins("a1")
    for body in (bytes(2 << 20), (bytes(1 << 16) for _ in range(32))):
        assert_refused(client.http.post("/v1/audio/speech", content=body), 413, "1 MiB")
    assert_refused(client.http.get("/v1/nothing"), 404)
    assert_refused(client.http.get("/v1/audio/speech"), 405)
    assert_refused(client.http.post("/v1/songs", json={}), 404, "no song model")


def test_a_song_model_in_company_is_held_to_its_share():
    (_, shared), budget = open_served([POCKET, YUE, POCKET], {"memory": "64GiB"})
    alone = Served(YUE, {"memory": budget})
    assert alone.needs < shared.needs == shared.model.budget < alone.model.budget == budget


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--memory", "1MiB"], "of memory, but has 1 MiB"),
        (["--rknn", "engines"], "has the option rknn"),
        (["--api-key", ""], "API key"),
        (["--port", 70_000], "--port must be"),
    ],
)
def test_the_command_refuses_before_it_listens(flags, says, tmp_path, capsys):
    assert run_command("serve", "--model", POCKET, "--data", tmp_path, *flags) == 2
    assert says in capsys.readouterr().err


def test_a_port_in_use_is_a_clear_error(serve_stand_ins, tmp_path, monkeypatch, capsys):
    port = serve_stand_ins("a1").url.rpartition(":")[2]
    monkeypatch.undo()
    assert run_command("serve", "--model", POCKET, "--data", tmp_path, "--port", port) == 2
    assert "Choose another" in capsys.readouterr().err


def test_without_the_extra_the_worker_imports_and_the_command_says_what_to_install():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'uvicorn', 'starlette', 'av', 'soundfile']));"
        "import jaxaudio.server.worker, jaxaudio.cli; jaxaudio.cli.main(['serve'])"
    )
    run = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 2 and ".[serve]" in run.stderr
