import pytest


@pytest.fixture(autouse=True)
def no_npu_settings(monkeypatch):
    for project in ("JAXAUDIO", "AUDIOCPP"):
        for name in ("APERTURE_MIB", "CORE_MASK"):
            monkeypatch.delenv(f"{project}_RKNN_{name}", raising=False)
