import pytest

from jaxaudio.models.registry import open_model
from tests.batch.jobs import FEW_RUNGS, TINY


@pytest.fixture(scope="session")
def tiny():
    return open_model(TINY, weights="f32", rungs=FEW_RUNGS).load()
