"""The published models' ladders: their names, and how many programs they come to."""

import pytest

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.backend import Backend
from tests.support import PACKS


@pytest.mark.parametrize(
    ("family", "networks", "movers"), [("pocket-tts", 28, 65), ("cosyvoice3", 35, 58), ("yue2", 54, 68)]
)
def test_the_number_of_programs_that_a_gpu_warms_up(family, networks, movers):
    model = open_model(f"synthetic:{family}", device=Backend.of(None, "gpu"))
    names = [task.program.name for task in model.compile_tasks(model.ladders["batch"].top)]
    assert (len(names) - names.count("slots"), names.count("slots")) == (networks, movers)


def test_an_unknown_ladder_is_refused_with_the_names_that_there_are():
    with pytest.raises(JaxAudioError, match=r"one of batch, capacity, prefill, .*not 'text'"):
        open_model(PACKS / "pocket_tts" / "tiny", rungs="text=3,7")
