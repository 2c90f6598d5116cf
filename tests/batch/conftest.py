import pytest

from jaxaudio.batch import run_batch
from jaxaudio.models.registry import open_model
from tests.batch.jobs import FEW_RUNGS, TINY, write_manifest


@pytest.fixture(scope="session")
def tiny():
    return open_model(TINY, weights="f32", rungs=FEW_RUNGS).load()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(tiny, tmp_path, out):
    return lambda rows, **how: run_batch(write_manifest(tmp_path, rows), out, tiny, **how)
