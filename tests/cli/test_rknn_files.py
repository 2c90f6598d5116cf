"""`rknn build` and the other files in its folder."""

import pytest

from jaxaudio.errors import JaxAudioError, JaxAudioWarning
from jaxaudio.npu.build import build_ladder
from jaxaudio.npu.folder import engine_paths
from tests.npu.fakes import write_engines
from tests.npu.test_build import ESTIMATOR, fake  # noqa: F401

pytestmark = pytest.mark.usefixtures("fake")


def test_an_engine_from_elsewhere_is_seen_through_a_missing_folder(tmp_path):
    write_engines(tmp_path, [16])
    with pytest.raises(JaxAudioError, match="Move it away"):
        build_ladder(ESTIMATOR, tmp_path / "new/..", [16], "rk3588")


def test_a_changed_engine_is_kept(tmp_path):
    build_ladder(ESTIMATOR, tmp_path, [16], "rk3588")
    engine_paths(tmp_path)[16].write_text("my own")
    with pytest.warns(JaxAudioWarning, match="It is kept as"):
        build_ladder(ESTIMATOR, tmp_path, [16], "rk3588")
    assert sorted(path.read_text() for path in tmp_path.glob("*.rknn*")) == ["16 for rk3588", "my own"]
