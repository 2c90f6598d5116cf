import pytest

from jaxaudio.study.packs import check_case, check_pack, open_pack
from tests.models.cosyvoice3.support import FULL, need_onnxruntime
from tests.support import cases_of


@pytest.mark.parametrize("case", cases_of("cosyvoice3/tiny"), ids=lambda case: case["name"])
def test_tiny(cosy, case):
    if case["stage"] in ("prompt", "tts"):
        need_onnxruntime()
    assert check_case(cosy, case).faults == []


@pytest.mark.full
def test_full():
    need_onnxruntime()
    model = open_pack(FULL, rungs="capacity=512 prefill=64 frames=64 stream_frames=64,100 codec_frames=64")
    assert {result.name: result.faults for result in check_pack(model) if result.faults} == {}
