import numpy as np
import pytest

import jaxaudio
from jaxaudio.study.packs import check_case, check_pack, open_pack
from tests.models.cosyvoice3.support import FULL, TINY
from tests.support import assert_lowers_for_tpu, cases_of


@pytest.mark.parametrize("case", cases_of("cosyvoice3/tiny"), ids=lambda case: case["name"])
def test_tiny(cosy, case):
    assert check_case(cosy, case).faults == []


def test_warm_up_compiles_every_stage_and_each_lowers_for_tpu():
    rungs = "capacity=128 prefill=16 frames=128 stream_frames=128 codec_frames=64"
    model = open_pack(TINY, batch_size=1, rungs=rungs)
    model.warm_up()
    assert {"prefill", "decode", "flow", "hift"} <= {program.name for program in model.programs if program.variants}
    assert_lowers_for_tpu(model)

    # Warming up left nothing to compile.
    compiled = model.programs.compiled_count
    voice = jaxaudio.Audio(np.sin(np.arange(4000, dtype=np.float32)), 16000)
    assert np.any(model.generate("Hi.", voice=voice, voice_text="Hello.", seed=0, force_seconds=0.2).samples)
    assert model.programs.compiled_count == compiled


@pytest.mark.full
def test_full():
    model = open_pack(FULL, rungs="capacity=512 prefill=64 frames=64 stream_frames=64,100 codec_frames=64")
    assert {result.name: result.faults for result in check_pack(model) if result.faults} == {}
