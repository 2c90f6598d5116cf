import logging
import os

# Before NumPy and torch load: their threads spin while they wait, which starves the tests that run beside them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# JAX's own cache shares equal programs between the tests' many models, and outlasts an edit of the source.
_CACHES = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxaudio", "tests")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(_CACHES, "xla"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAXAUDIO_CACHE", os.path.join(_CACHES, "programs"))

# ruff: noqa: E402
import pytest
from hypothesis import HealthCheck, settings

import jaxaudio
from jaxaudio.runtime.devices import find_device

find_device()  # so that JAX starts as it does for a user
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
