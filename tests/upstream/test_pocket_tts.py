"""The recorder against the `pocket-tts` package."""

import importlib.util
import json
from dataclasses import replace

import pytest

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.registry import checks_of, open_model
from jaxaudio.study.packs import check_pack, open_pack, tiny_pack_of
from jaxaudio.study.upstream import record_pack
from jaxaudio.weights.weight_file import WeightFile
from tests.support import run_command

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    folder, starter = tmp_path_factory.mktemp("packs"), open_model("starter")
    checkout = tmp_path_factory.mktemp("checkout")
    (checkout / "pocket_tts").symlink_to(importlib.util.find_spec("pocket_tts").submodule_search_locations[0])
    record_pack(starter, folder / "starter")
    record_pack(open_model(tiny_pack_of(starter)), folder / "tiny", checkout)
    return folder


def cases_in(pack):
    return json.loads((pack / "pack.json").read_text(encoding="utf-8"))["cases"]


def test_a_folder_that_only_has_the_packages_name_is_refused(tmp_path):
    (tmp_path / "pocket_tts").mkdir()
    with pytest.raises(JaxAudioError, match=r"imported from .* Is --upstream a checkout"):
        record_pack(open_model("starter"), tmp_path / "pack", tmp_path)
    assert not (tmp_path / "pack").exists()


def test_the_cases_cover_every_stage(packs):
    assert {case["stage"] for case in cases_in(packs / "tiny")} == set(checks_of(open_model("starter")).PACK_STAGES)
    assert "generate_sentence" in [case["name"] for case in cases_in(packs / "starter")]


@pytest.mark.parametrize("name", ["tiny", "starter"])
def test_verify_passes_what_upstream_recorded(packs, name):
    assert run_command("verify", packs / name) == 0


@pytest.mark.parametrize(
    ("name", "swapped", "stages"),
    [
        ("starter", ("flow_lm.emb_mean", "flow_lm.emb_std"), {"generate"}),
        ("tiny", ("flow_lm.out_norm.weight", "flow_lm.out_norm.bias"), {"lm", "generate"}),
    ],
)
def test_a_loader_that_swaps_two_tensors_fails_the_stages_that_use_them(packs, name, swapped, stages, monkeypatch):
    sound, other = WeightFile.reader, dict([swapped, swapped[::-1]])

    def reader(self, wanted):
        return sound(replace(self, rename=lambda stored: other.get(stored, stored)), wanted)

    monkeypatch.setattr(WeightFile, "reader", reader)
    assert {result.stage for result in check_pack(open_pack(packs / name)) if not result.passed} == stages
