"""The published models' ladders: their earlier names, and how many programs they come to."""

import pytest

from jaxaudio.models.registry import open_model
from jaxaudio.runtime.backend import Backend
from tests.support import PACKS


@pytest.mark.parametrize(
    ("family", "networks", "movers"), [("pocket-tts", 30, 65), ("cosyvoice3", 34, 58), ("yue2", 45, 43)]
)
def test_the_number_of_programs_that_a_gpu_warms_up(family, networks, movers):
    model = open_model(f"synthetic:{family}", device=Backend.of(None, "gpu"))
    names = [task.program.name for task in model.compile_tasks(model.ladders["batch"].top)]
    assert (len(names) - names.count("slots"), names.count("slots")) == (networks, movers)


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("pocket_tts", "text", "prefill"),
        ("cosyvoice3", "prefill_batch", "prefill_rows"),
        ("cosyvoice3", "flow_batch", "flow_rows"),
        ("cosyvoice3", "vocoder_batch", "codec_rows"),
        ("cosyvoice3", "vocoder_frames", "codec_frames"),
        ("yue2", "prompt", "prefill"),
        ("yue2", "tile", "codec_frames"),
    ],
)
def test_a_ladders_earlier_name_is_accepted(family, old, new):
    for rungs in (f"{old}=3,7", {old: [3, 7]}):
        ladders = open_model(PACKS / family / "tiny", rungs=rungs).ladders
        assert ladders[new].rungs[:2] == (3, 7) and ladders[old] == ladders[new]
