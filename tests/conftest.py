import logging
import os

# Before NumPy and torch load: their threads spin while they wait, which starves the tests that run beside them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

import jaxaudio
from jaxaudio.runtime.devices import configure_jax

configure_jax()
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, suppress_health_check=HealthCheck)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def plain_log():
    """The command sends the log to standard error, which would outlast the test that ran it."""
    yield
    log = logging.getLogger("jaxaudio")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def starter():
    return jaxaudio.load("starter", weights="f32")
