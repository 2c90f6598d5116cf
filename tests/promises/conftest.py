import shutil

import pytest

from tests.promises.support import COSY, POCKET, RUNGS, STORED, YUE, load_tiny, serving


@pytest.fixture(scope="package")
def pocket():
    return load_tiny(POCKET, codec_weights="f32", device="cpu", batch_size=2, memory="8GiB")


@pytest.fixture(scope="package")
def cosy():
    return load_tiny(COSY)


@pytest.fixture(scope="package")
def yue():
    return load_tiny(YUE)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """On a copy of the stored data."""
    data = shutil.copytree(STORED / "server_version_1" / "data", tmp_path_factory.mktemp("server") / "data")
    with serving(data, "--model", POCKET, "--batch-size", "1", "--rungs", RUNGS[POCKET]) as client:
        yield client
