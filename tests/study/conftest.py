import pytest

from jaxaudio.study.bench import lock
from tests.support import frozen_heap, optimising


@pytest.fixture(scope="module", autouse=True)
def own_lock(tmp_path_factory):
    """So that tests neither wait for each other nor hold up a real benchmark."""
    folder = tmp_path_factory.mktemp("lock")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lock, "cache_folder", lambda: folder)
        yield folder / "bench.lock"


@pytest.fixture(scope="module", autouse=True)
def quick_compiler():
    """These tests are of the instruments, and compiling is nearly all that they cost."""
    with optimising(False), frozen_heap():
        yield
