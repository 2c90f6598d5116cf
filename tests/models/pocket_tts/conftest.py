import pytest

from jaxaudio.study.packs import open_pack
from tests.models.pocket_tts.folders import TINY, write_folder


@pytest.fixture(scope="package")
def tiny():
    """Short rungs, so that small requests cross them."""
    return open_pack(TINY, rungs="batch=1,4 capacity=48,96 prefill=12")


@pytest.fixture
def folder(tmp_path):
    return write_folder(TINY, tmp_path / "model")
