import json

import pytest

from jaxaudio.models.registry import open_model
from jaxaudio.models.yue2.config import (
    LM_REPO,
    LM_REVISION,
    VAE_REPO,
    VAE_REVISION,
    GenerationConfig,
    LMConfig,
    VaeConfig,
)
from jaxaudio.study.packs import check_case, check_pack, open_pack
from tests.support import PACKS, cases_of

PUBLISHED = json.loads((PACKS / "yue2" / "published.json").read_text())


@pytest.mark.parametrize("case", cases_of("yue2/tiny"), ids=lambda case: case["name"])
def test_tiny(yue, case):
    assert check_case(yue, case).faults == []


@pytest.mark.full
def test_wide():
    rungs = "batch=1,2 capacity=96 prefill=64 frames=16 codec_frames=8,37"
    results = list(check_pack(open_pack(PACKS / "yue2" / "wide", rungs=rungs, memory="16GiB")))
    assert {result.name: result.faults for result in results if not result.passed} == {}


def test_the_loader_takes_exactly_the_published_tensors():
    model = open_model("synthetic:yue2")
    for repo, file in zip((LM_REPO, VAE_REPO), model.loader.weight_files(), strict=True):
        tensors = PUBLISHED[repo]["weights"]["model.safetensors"]
        shapes = {tensor.name: tensor.shape for tensor in model.loader.tensors if tensor.file == file}
        assert shapes == {name: tuple(tensor["shape"]) for name, tensor in tensors.items()}
    assert len(model.prepare(model.workload(0)).song.prefix) == 1500
    assert model.memory_plan(1).peak < 12e9


def test_the_defaults_are_the_published_configs():
    lm, vae = PUBLISHED[LM_REPO], PUBLISHED[VAE_REPO]
    assert (lm["revision"], vae["revision"]) == (LM_REVISION, VAE_REVISION)
    assert LMConfig.parse(lm["configs"]["config.json"], "") == LMConfig()
    assert GenerationConfig.parse(lm["configs"]["yue2_generation_config.json"], "") == GenerationConfig()
    assert VaeConfig.parse(vae["configs"]["config.json"], "") == VaeConfig()
