import logging
import random
import secrets
import time
from contextlib import ExitStack
from unittest import mock

import pytest

from jaxaudio.server import model_pool, warm_up
from tests.server.serving import POCKET, YUE, serving, tiny
from tests.server.stand_in import MIB, stand_in_family
from tests.server.stand_in_songs import stand_ins


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    """Of a server with the tiny Pocket TTS and YuE2 packs."""
    with serving([tiny(POCKET), tiny(YUE)], tmp_path_factory.mktemp("data"), max_upload_mib=4) as client:
        yield client


@pytest.fixture(autouse=True)
def repeatable_seeds(monkeypatch):
    """A rare seed takes random weights to the length limit, which would break a stream."""
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)


@pytest.fixture
def hold_songs(client, monkeypatch):
    """Once this is called, songs stand still in their third stage."""
    engine = client.server.pool.models[YUE].worker.engine
    step = engine.step

    def step_unless_held():
        if any(job.stage == "latents" for job in engine.jobs):
            time.sleep(0.01)
            return []
        return step()

    return lambda: monkeypatch.setattr(engine, "step", step_unless_held)


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "jaxaudio")
    return caplog


@pytest.fixture
def controls(monkeypatch):
    open_model, controls = stand_in_family()
    monkeypatch.setattr(model_pool, "open_model", open_model)
    monkeypatch.setattr(warm_up, "collect_garbage", lambda: None)  # slow, in a process that has run other tests
    return controls


@pytest.fixture
def serve_stand_ins(controls, tmp_path_factory):
    """Starts a server of stand-in models, with a budget of 100 MiB."""
    with ExitStack() as servers:
        yield lambda *names, **settings: servers.enter_context(
            serving(
                [model_pool.Served(name, {}) for name in names], tmp_path_factory.mktemp("data"), 100 * MIB, **settings
            )
        )
        controls.go_on.set()
        controls.may_load.set()


@pytest.fixture
def start(tmp_path):
    """Starts a server of stand-ins. Its `go_on` ends a hold, and its `close` stops it."""

    def start(data=tmp_path / "data", **settings):
        models, go_on = stand_ins()
        own = servers.enter_context(ExitStack())
        server = own.enter_context(serving(models, data, **settings))
        own.callback(go_on.set)
        server.go_on, server.close = go_on, own.close
        return server

    with mock.patch.object(warm_up, "collect_garbage"), ExitStack() as servers:
        yield start
