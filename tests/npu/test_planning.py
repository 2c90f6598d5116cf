import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio import JaxAudioError, JaxAudioWarning
from jaxaudio.npu import planning
from jaxaudio.npu.manifest import Manifest
from tests.npu.fakes import PUBLISHED_MIB, record, write_engines
from tests.support import run_command


@given(lengths=st.lists(st.integers(1, 80), min_size=1, max_size=20), count=st.integers(1, 4))
def test_no_other_rungs_waste_less(lengths, count):
    lengths = np.array(lengths)
    rungs = planning.best_rungs(lengths, count)
    others = [planning.waste(lengths, choice) for choice in itertools.combinations(range(8, 88, 8), count)]
    chosen = planning.waste(lengths, rungs)
    assert (chosen.too_long, chosen.real_frames) == (0, lengths.sum())
    assert chosen.padded_frames == min(other.padded_frames for other in others if not other.too_long)
    assert len(set(rungs)) == len(rungs) <= count


def test_lengths_that_no_engine_can_hold_are_left_out():
    lengths = np.array([100, 9000])
    assert planning.waste(lengths, planning.best_rungs(lengths, 2)) == planning.Waste([104], 100, 4, 1)
    with pytest.raises(JaxAudioError, match="Every length is over"):
        planning.best_rungs(lengths[1:], 2)


def test_which_rungs_fit_together():
    assert planning.fitting_sets(PUBLISHED_MIB, 3900) == [(110, 200, 250), (110, 400), (200, 400), (500,)]
    assert planning.fitting_sets(PUBLISHED_MIB, 0) == [tuple(PUBLISHED_MIB)]
    assert planning.always_fitting({8: 700, 16: 710, 24: 720}, 1420) == 1


@pytest.mark.parametrize(
    "content",
    [
        b"118\n250\n",
        b"1.180000000000000000e+02\n2.5E+02\n",
        b'\xef\xbb\xbf\r\nframes;\r\n"118";\r\n;\r\n 250.0 ;',
        b"118\r# a long one\r250",
    ],
)
def test_lengths_are_read_as_people_save_them(tmp_path, content):
    (tmp_path / "lengths").write_bytes(content)
    assert planning.read_lengths(tmp_path / "lengths").tolist() == [118, 250]


@pytest.mark.parametrize("line", ["1,200", "1.200", "2.000", "#DIV/0!", "3.5", "-4", "0", "a.wav,120", "12O", "1 200"])
def test_a_line_that_is_not_one_length_is_named(tmp_path, line):
    (tmp_path / "lengths").write_text(f"frames\n100\n{line}\n")
    with pytest.raises(JaxAudioError, match="Line 3"):
        planning.read_lengths(tmp_path / "lengths")


@pytest.mark.parametrize("line", ["120 frames", "-4", "1,200"])
def test_a_mistake_in_the_first_length_is_not_taken_for_a_heading(tmp_path, line):
    (tmp_path / "lengths").write_text(f"{line}\n100\n")
    with pytest.raises(JaxAudioError, match="Line 1"):
        planning.read_lengths(tmp_path / "lengths")


def test_a_longer_heading_is_reported_since_it_may_hide_a_length(tmp_path):
    (tmp_path / "lengths").write_text("Lengths, May 2026\nframes\nabout 90\n100\n")
    with pytest.warns(JaxAudioWarning, match="3 lines down to 'about 90'"):
        assert planning.read_lengths(tmp_path / "lengths").tolist() == [100]


def test_the_plan_command(tmp_path, capsys):
    records = {"flow_estimator_seq200.rknn": record(), "flow_estimator_seq400.rknn": record(cpu_operations={"Sin": 1})}
    Manifest("rk3588", "cosyvoice3", "weights", records).write(write_engines(tmp_path, [200, 400]))
    (tmp_path / "lengths").write_text("1.1\n1.12\n9\n")
    arguments = ["rknn", "plan", tmp_path, "--lengths", tmp_path / "lengths", "--seconds", "--prompt-frames", 100]
    assert run_command(*arguments, "--rknn-budget", 1000) == 0
    printed = capsys.readouterr().out
    for part in ("620  manifest   59.0 dB, 1 Sin on the CPU", "within 1000 MiB: 200, 400", "--frames 160,552"):
        assert part in printed
    assert run_command(*arguments, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["fitting_sets"] == [[200, 400]]
    assert report["present"] == {"rungs": [200, 400], "real_frames": 311, "padded_frames": 89, "too_long": 1}
    assert run_command("rknn", "plan") == 2
