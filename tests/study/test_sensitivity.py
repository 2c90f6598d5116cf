"""`verify --sensitivity`, and `verify` with an override."""

import json

import numpy as np
import pytest

import jaxaudio
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.weight_store import WeightStore
from jaxaudio.study.numerics.precision import Reference, compare
from jaxaudio.study.numerics.sensitivity import harm_by_layer
from jaxaudio.study.numerics.subject import Subject
from tests.support import PACKS, assert_equal_to_80_db, run_command

POCKET, COSY = (str(PACKS / family / "tiny") for family in ("pocket_tts", "cosyvoice3"))
RUNGS = {
    POCKET: "batch=1 capacity=128 prefill=40 codec_frames=4",
    COSY: "batch=1 capacity=512 prefill=64 codec_frames=64",
}


def make_fragile(block, head_width):
    """Stretch each head's values, and undo that in the output's product. Only rounding can tell the difference."""
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((head_width, head_width)))[0]
    stretch = rotation * np.geomspace(1, 100, head_width) @ rotation.T
    values, out = block.qkv[2], block.out
    for variable in (values.weight, values.bias):
        variable[...] = np.kron(np.eye(len(variable[...]) // head_width), stretch) @ np.asarray(variable[...])
    undo = np.kron(np.eye(out.weight.shape[1] // head_width), np.linalg.inv(stretch))
    out.weight[...] = np.asarray(out.weight[...]) @ undo


@pytest.mark.full
def test_a_layer_made_fragile_goes_from_last_to_first(tmp_path, capsys):
    def ranking(model):
        flags = "--weights", "int8", "--layers", "lm.*", "--seconds", 0.4, "--rungs", RUNGS[COSY], "--json"
        assert run_command("verify", "--sensitivity", "--model", model, *flags) == 0
        printed = capsys.readouterr()
        entries = json.loads(printed.out)["sensitivity"]
        assert [entry["rank"] for entry in entries] == list(range(1, len(entries) + 1))
        assert f"  1 {entries[0]['layer']} " in printed.err
        return [entry["layer"] for entry in entries]

    *others, sturdiest = ranking(COSY)
    networks, given = jaxaudio.load_networks(COSY), (np.arange(12)[None], np.array([12]))
    logits, transformer = networks.lm(*given), networks.lm.transformer
    make_fragile(transformer.blocks[int(sturdiest.removeprefix("lm."))], transformer.heads.width)
    assert_equal_to_80_db(logits, networks.lm(*given))
    jaxaudio.save_networks(networks, tmp_path / "fragile")
    assert others and ranking(tmp_path / "fragile") == [sturdiest, *others]


@pytest.mark.full
def test_a_layers_harm_is_what_overriding_it_alone_does(monkeypatch):
    subject = Subject(POCKET, {"rungs": RUNGS[POCKET]}, (("int4", "int8"),), seconds=0.32)
    stores, start = [], WeightStore.__init__
    monkeypatch.setattr(WeightStore, "__init__", lambda store, *given: stores.append(store) or start(store, *given))
    harms = {harm.layer: harm for harm in harm_by_layer(subject, ["lm.*,seanet.[0,1]"])}
    assert [set(store.on_device) for store in stores[:-1]] == [{"lm", "codec"}, {"lm"}]  # one model for each stage
    assert [(harm.stage, harm.storage) for harm in harms.values()] == 2 * [("language", "int4")] + 2 * [
        ("codec", "int8")
    ]

    overridden = Subject(POCKET, {**subject.options, "override": "lm.1=int4,seanet.1=int8"}, seconds=0.32)
    reference = Reference.record(overridden.load_reference(), subject.study, subject.request())
    comparison = compare(overridden.load(weights="f32"), subject.study, reference)
    assert (comparison.faults, comparison.is_reduced) == ([], True)  # by the floors of the narrow layers
    assert comparison.label == "f32, 1 layer in int4, 1 layer in int8"
    for harm in (harms["lm.1"], harms["seanet.1"]):
        worst = min(output["snr_db"] for output in comparison.outputs if output["stage"] == harm.stage)
        assert worst < 80 and harm.snr_db == pytest.approx(worst, abs=0.1)


def test_the_reference_takes_no_override():
    subject = Subject(POCKET, {"override": "lm.0=int8"})
    assert subject.unloaded.overridden and not subject.open_reference().overridden


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sensitivity --layers encoder.*", "matches none of the layers"),
        ("--sensitivity --weights f32", "Name a narrower type"),
        ("--sensitivity --override lm.0=f16", "Leave out --override"),
        ("--sensitivity --only padded", "by itself"),
        ("--layers lm.0", "goes with --sensitivity"),
        ("--override lm.7=f16", "matches none of the layers"),
    ],
)
def test_a_mistake_is_refused_before_weights_are_read(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(type(open_model(POCKET).loader), "reader", None)
    assert run_command("verify", "--model", POCKET, *flags.split()) == 2
    assert message in capsys.readouterr().err
