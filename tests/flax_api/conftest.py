import functools

import pytest

import jaxaudio
from jaxaudio.study.packs import open_pack
from tests.flax_api.calls import OPTIONS
from tests.support import PACKS


@pytest.fixture(scope="session")
def loaded():
    """From a family's name to its tiny model and networks, which tests must leave as they found them."""

    @functools.cache
    def load(family):
        pack = PACKS / family / "tiny"
        return open_pack(pack, **OPTIONS[family]), jaxaudio.load_networks(pack)

    return load
