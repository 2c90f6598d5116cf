import pytest

from jaxaudio.study.packs import open_pack
from tests.models.yue2.support import RUNGS, TINY


@pytest.fixture(scope="session")
def yue():
    return open_pack(TINY, rungs=RUNGS.replace("frames=32", "frames=32,64 songs=1,2"), vae_tile_frames=16)
