import pytest

from jaxaudio.study.packs import open_pack
from tests.models.cosyvoice3.support import RUNGS, TINY


@pytest.fixture(scope="session")
def cosy():
    return open_pack(TINY, rungs=RUNGS)
