"""A TPU's programs, as far as they can be checked without its compiler."""

import math

import jax
import pytest
from jax.extend.core import jaxprs_in_params

from jaxaudio.models.registry import open_model
from jaxaudio.runtime.backend import Backend
from jaxaudio.study.packs import check_pack, open_pack
from tests.support import ROOT

# A TPU's lowest rungs are for whole songs, and the CPU pays for all of their padding.
SHORTER = {"yue2": "capacity=256,2048 prefill=64 frames=64,768 codec_frames=48,544"}


def _equations(task):
    def walk(jaxpr):
        for equation in jaxpr.eqns:
            inner = list(jaxprs_in_params(equation.params))
            yield from (each for body in inner for each in walk(body)) if inner else [equation]

    return walk(task.program.trace(task.program.owner.backend.target(), task.arguments, task.static).jaxpr.jaxpr)


@pytest.mark.full
@pytest.mark.parametrize("family", ["pocket_tts", "cosyvoice3", "yue2"])
def test_they_pass_the_tiny_pack_on_the_cpu(family):
    device = Backend.of(jax.devices("cpu")[0], "tpu")
    model = open_pack(ROOT / "jaxaudio/models" / family / "tiny_pack", device=device, rungs=SHORTER.get(family))
    results = list(check_pack(model))
    assert results
    assert {result.name: result.faults for result in results if not result.passed} == {}


@pytest.mark.parametrize(("name", "capacity"), [("pocket-tts", 704), ("cosyvoice3", 2048)])
def test_the_cache_fills_its_tiles_and_is_only_written_and_multiplied(name, capacity):
    decoder = open_model(f"synthetic:{name}", device=Backend.of(None, "tpu")).recipe.decoder
    shape = decoder.mover.shapes(8, capacity).cache[0].keys.shape
    assert shape[-1] % 128 == 0
    for task in (*decoder.tasks(8, capacity), list(decoder.prefill_tasks(8, capacity))[-1]):
        readers = {each.primitive.name for each in _equations(task) if shape in [x.aval.shape for x in each.invars]}
        assert readers == {"scatter", "dot_general"}


def test_a_six_minute_song_never_builds_its_whole_score_matrix():
    model = open_model("synthetic:yue2", device=Backend.of(None, "tpu"))
    frames, capacity = model.ladders["frames"].fit(9000), model.ladders["capacity"].top
    task, _ = model.recipe.acoustic.tasks(frames, capacity)
    largest = max(math.prod(x.aval.shape) for equation in _equations(task) for x in equation.outvars)
    assert largest < frames * (frames + capacity)  # which is one head's scores
