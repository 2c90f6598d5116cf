import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio import JaxAudioError
from jaxaudio.npu import settings
from jaxaudio.npu.residency import OutOfMemory, Residency, fit_together
from tests.npu.fakes import PUBLISHED_MIB, FakeDevice, ladder_of, step_inputs

RUNGS = [110, 200, 250, 400, 500]


class Held:
    def release(self):
        pass


def published_ladder(folder, budget=None):
    return ladder_of(folder, RUNGS, FakeDevice(PUBLISHED_MIB), budget)


def run(ladder, *lengths):
    for frames in lengths:
        ladder.step(*step_inputs(frames))


@pytest.mark.parametrize(
    ("rungs", "fits"),
    [
        ((110, 200, 250), True),
        ((110, 110, 110, 110), True),
        ((200, 200, 200), True),
        ((250, 250, 110), True),
        ((110, 400), True),
        ((200, 400), True),
        ((250, 400), False),
        ((110, 500), False),
    ],
)
def test_the_default_budget_agrees_with_what_a_board_loaded(rungs, fits):
    costs = [PUBLISHED_MIB[rung] for rung in rungs]
    residency = Residency(settings.budget_mib())
    for index, cost in enumerate(costs):
        residency.get(index, cost, Held)
    assert (len(residency.costs) == len(rungs)) == fit_together(costs, residency.budget_mib) == fits


def test_lengths_that_share_rungs_share_loads(tmp_path):
    ladder = published_ladder(tmp_path)
    run(ladder, 118, 158, 202, 192, 220, 228)
    assert ladder.device.loads == [200, 250]
    assert sum(ladder.residency.costs.values()) == 2555


def test_the_least_recently_used_go_first_and_no_more_than_needed(tmp_path):
    ladder = published_ladder(tmp_path)
    run(ladder, 110, 200, 250, 110, 400)
    assert ladder.device.resident == [110, 400]
    ladder.close()
    assert ladder.device.resident == []
    run(ladder, 110)
    assert ladder.device.resident == [110]


@given(lengths=st.lists(st.integers(1, 500), max_size=12))
def test_the_budget_is_never_passed(tmp_path, lengths):
    ladder = published_ladder(tmp_path)
    ladder.device.aperture = float("inf")
    for frames in lengths:
        run(ladder, frames)
        assert sorted(ladder.device.resident) == sorted(ladder.residency.costs)
        assert sum(PUBLISHED_MIB[rung] for rung in ladder.device.resident) <= 3900


def test_a_driver_with_less_room_than_the_budget_causes_more_eviction(tmp_path):
    ladder = published_ladder(tmp_path)
    ladder.device.aperture = 2600
    run(ladder, 110, 200, 250)
    assert ladder.device.resident == [200, 250]
    with pytest.raises(OutOfMemory):
        run(ladder, 400)


def test_a_budget_of_zero_pins_every_rung(tmp_path):
    ladder = published_ladder(tmp_path, 0)
    ladder.device.aperture = 6000
    run(ladder, 110, 200, 250, 400)
    with pytest.raises(OutOfMemory):
        run(ladder, 500)
    assert ladder.device.resident == [110, 200, 250, 400]


def test_an_argument_wins_over_our_variable_and_ours_over_audio_cpps(monkeypatch):
    assert (settings.budget_mib(), settings.core_mask()) == (3900, None)
    monkeypatch.setenv("AUDIOCPP_RKNN_APERTURE_MIB", " 3000 ")
    monkeypatch.setenv("AUDIOCPP_RKNN_CORE_MASK", "0xFFFF")
    assert (settings.budget_mib(), settings.core_mask()) == (3000, 0xFFFF)
    monkeypatch.setenv("JAXAUDIO_RKNN_APERTURE_MIB", "0")
    monkeypatch.setenv("JAXAUDIO_RKNN_CORE_MASK", "3")
    assert (settings.budget_mib(), settings.core_mask()) == (0, 3)
    assert (settings.budget_mib(100), settings.core_mask(0)) == (100, 0)


@pytest.mark.parametrize("variable", ["JAXAUDIO_RKNN_APERTURE_MIB", "AUDIOCPP_RKNN_APERTURE_MIB"])
@pytest.mark.parametrize("value", ["-1", "3.9", "4GB", "3,900", "lots", "4000000000"])
def test_a_malformed_budget_is_an_error(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(JaxAudioError, match=variable):
        settings.budget_mib()
    with pytest.raises(JaxAudioError, match="NPU budget"):
        settings.budget_mib(value)
