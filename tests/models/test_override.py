"""Storage by layer."""

import json
from functools import partial

import jax
import numpy as np
import pytest

from jaxaudio import JaxAudioError, capture
from jaxaudio.batch.input.model import model_fingerprint
from jaxaudio.models.loader import Loader
from jaxaudio.models.pocket_tts.networks import pocket_block
from jaxaudio.models.registry import open_model
from jaxaudio.nn import transformer
from jaxaudio.nn.block import Heads
from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.nn.transformer import Transformer
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.snr import snr_db
from jaxaudio.server.model_pool import open_served
from jaxaudio.study.numerics.subject import Subject
from jaxaudio.weights.loading import Weights, synthetic_tensor, variables_of
from tests.support import PACKS, run_command

POCKET, COSY, YUE = TINY = [str(PACKS / family / "tiny") for family in ("pocket_tts", "cosyvoice3", "yue2")]
FAMILIES = pytest.mark.parametrize("pack", TINY, ids=["pocket_tts", "cosyvoice3", "yue2"])
GPU = Backend.of(None, "gpu")


@pytest.mark.parametrize(
    "override",
    [
        "lm.*=int8,lm.0=bf16",
        " lm.0 = f16, lm.[0,1]=int8 ,lm.0=bf16,",
        ["lm.?=int8", "lm.0=bf16"],
        {"lm.*": "int8", "lm.0": "bf16"},
    ],
)
def test_the_last_rule_to_match_wins(override):
    model = open_model(POCKET, override=override)
    assert (model.overridden, model.options.override) == ({"lm.0": "bf16", "lm.1": "int8"}, override)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lm.9=bf16", "'lm.9' matches none of the layers .* lm.0 to lm.1"),
        ("lm=bf16", "matches none"),
        ("lm.0=int3", "override of lm.0 must be one of f32"),
        ("lm.0", "needs a layer and a type"),
        ({"lm.0": None}, "needs a layer and a type"),
        ({0: "f32"}, "needs a layer and a type"),
        (3, "must be a mapping, or text"),
    ],
)
def test_a_mistake_is_refused_before_weights_are_read(override, message, monkeypatch):
    monkeypatch.delattr(Loader, "reader")
    with pytest.raises(JaxAudioError, match=message):
        open_model(POCKET, override=override).load()


@FAMILIES
def test_the_named_layers_change_their_type_and_nothing_else_does(pack):
    layers = open_model(pack).loader.layers()
    chosen = list(layers)[::2]
    model = open_model(pack, weights="f32", override=dict.fromkeys(chosen, "f16"))
    narrow = sum(leaf.size for leaf in jax.tree.leaves(model.loader.part_shapes) if leaf.dtype == np.float16)
    tensors = [variable.published for name in chosen for variable in variables_of(layers[name])]
    matrices = [each for each in tensors if len(each.shape) > 1 and not each.name.endswith(("_g", "classifier.weight"))]
    assert narrow == sum(np.prod(each.shape) for each in matrices) > 0


def test_the_memory_plan_follows_the_layers_and_the_cache_does_not():
    usual, wide = (open_model(COSY, device=GPU, override=each, batch_size=1) for each in (None, "*.0=f32"))
    before, after = usual.memory_plan(), wide.memory_plan()
    assert after.resident["weights"] > before.resident["weights"]
    assert after.stages["flow"] > before.stages["flow"] and after.stages["vocoder"] > before.stages["vocoder"]
    assert after.resident["cache"] == before.resident["cache"]
    assert {half.dtype.name for layer in wide.recipe.decoder.mover.shapes(1, 8).cache for half in layer} == {"bfloat16"}


def test_a_pocket_voice_takes_the_caches_type():
    model = open_model(POCKET, device=GPU, override="lm.0=f32", rungs="batch=1 capacity=64")
    opening = next(task for task in model.compile_tasks() if "capacity" in task.static and task.program.part)
    assert opening.result_shapes().cache[0].keys.dtype.name == "bfloat16"


def test_a_layer_of_another_compute_type_is_left_to_xla_between_the_kernels(monkeypatch):
    heads, launches, chained = Heads(8, 8, 16, 1e4), [], transformer.chained_layers
    monkeypatch.setattr(transformer, "chained_layers", lambda *given: launches.append(len(given[0])) or chained(*given))
    plain = Transformer("lm", heads, [pocket_block(Weights.abstract()[index], 128, 128, heads) for index in range(4)])
    own = {id(block): kind for block, kind in zip(plain.blocks, ["f32", "int8", "f16"], strict=False)}
    x = np.random.default_rng(0).standard_normal((1, 1, 128), np.float32)

    def added(kind, by_layer, kernels):
        with tracing_for(Target("gpu", kernels=kernels, multiprocessors=8)):
            frozen = Storage(kind, partial(synthetic_tensor, "test"), by_layer=by_layer).freeze(plain)
            return jax.jit(lambda frozen: frozen(x, frozen.blank_cache(1, 64), np.zeros(1, np.int32))[0] - x)(frozen)

    assert snr_db(added("f32", {}, None), added("bf16", own, "interpreted")) > 30
    assert launches == [1, 1]


def test_a_batchs_fingerprint_follows_the_effect():
    def fingerprint(override):
        return model_fingerprint(open_model(POCKET, override=override))

    assert fingerprint(None) == fingerprint("") != fingerprint("lm.*=int8") != fingerprint("lm.*=int8,lm.0=f16")
    assert fingerprint("lm.0=f16,lm.*=int8") == fingerprint({"lm.1": "int8", "lm.0": "int8"})


def test_a_server_gives_each_model_the_rules_that_match_it():
    served, _ = open_served([POCKET, COSY], {"override": "lm.0=f16,dit.1=int8"})
    assert [each.model.overridden for each in served] == [{"lm.0": "f16"}, {"lm.0": "f16", "dit.1": "int8"}]
    with pytest.raises(JaxAudioError, match=r"'tokens\.0' matches none"):
        open_served([POCKET, COSY], {"override": "tokens.0=f16"})


def test_the_flag_repeats_and_info_shows_it(capsys):
    assert (
        run_command(
            "info", "-m", YUE, "--override", "tokens.[01]=int8,flow.0=f16", "--override", "tokens.0=f32", "--json"
        )
        == 0
    )
    model = json.loads(capsys.readouterr().out)["model"]
    assert model["override"] == {"tokens.0": "f32", "tokens.1": "int8", "flow.0": "f16"}
    assert "vae.decoder.0" in model["layers"]


@pytest.mark.full
@FAMILIES
def test_mixed_types_run_in_an_accelerators_forms_under_captures_names(pack):
    device = Backend.of(jax.devices("cpu")[0], "gpu")
    rungs = {POCKET: "capacity=128 prefill=40 codec_frames=4", COSY: "prefill=64 codec_frames=64"}.get(
        pack, "capacity=128 prefill=64 frames=32 codec_frames=48"
    )
    options = {"device": device, "rungs": f"batch=1 {rungs}", "batch_size": 1, "override": "*.0=f32,*.1=f16"}
    subject = Subject(pack, options, seconds=0.32)
    model = subject.load(weights="int8", codec_weights="bf16")
    with capture(model) as values:
        (result,) = model.engine.run([model.prepare(subject.request())])
    samples = getattr(result, "audio", result).samples
    assert np.isfinite(samples).all() and samples.any()
    assert values.keys() - {"flow.step", "hift.source"} == {
        name for part in model.loader.parts for name in model.loader.layers_in(part)
    }
