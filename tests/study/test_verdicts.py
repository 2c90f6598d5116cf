"""What `verify` counts as a pass."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from jaxaudio.cli import verify
from jaxaudio.study.numerics.checks import Check
from jaxaudio.study.packs import read_case
from jaxaudio.weights.checkpoint import Pack
from tests.support import PACKS, cases_of, run_command

TINY = PACKS / "pocket_tts" / "tiny"


def test_checks_that_are_all_skipped_are_no_pass(monkeypatch, capsys):
    monkeypatch.setattr(verify, "check_model", lambda *_: [Check("official", "package", skipped="not installed")])
    assert run_command("verify", "--model", TINY, "--only", "official", "--json") == 2
    output = capsys.readouterr()
    assert json.loads(output.out)["passed"] is False
    assert "Nothing was checked (official: not installed)" in output.err


def shorter(made):
    return {**made, "audio": made["audio"][:-1]}


def ended_early(made):
    return {**shorter(made), "frames": made["frames"] - 1}


@pytest.mark.parametrize(
    ("stage", "change", "code"),
    [
        ("mimi_decode", lambda made: {"audio": made["audio"] * 1.1}, 0),
        ("mimi_decode", lambda made: {"audio": made["audio"] * np.nan}, 1),
        ("mimi_decode", lambda made: {}, 1),
        ("mimi_decode", shorter, 1),
        ("tokenize", lambda made: {**made, "tokens": made["tokens"] + 1}, 1),
        ("generate", ended_early, 0),
        ("generate", shorter, 1),
        ("generate", lambda made: {**ended_early(made), "audio": made["audio"][None]}, 1),
        ("generate", lambda made: {**ended_early(made), "audio": made["audio"][1:] * np.nan}, 1),
    ],
)
def test_a_report_excuses_only_what_rounding_explains(tmp_path, monkeypatch, capsys, stage, change, code):
    """The model is a stand-in that gives upstream's outputs, changed. The study of layers is left out."""
    name = next(case["name"] for case in cases_of("pocket_tts/tiny") if case["stage"] == stage)
    model = SimpleNamespace(checkpoint=Pack(TINY, "tiny"), weights="int8", codec_weights="f32")
    model.device = SimpleNamespace(platform="cpu")
    stages = {stage: lambda *_: change(read_case(model, name)[1])}
    monkeypatch.setattr("jaxaudio.study.packs.checks_of", lambda _: SimpleNamespace(PACK_STAGES=stages))
    monkeypatch.setattr(verify, "open_pack", lambda *_, **__: model)
    monkeypatch.setattr(verify, "study_layers", lambda *_: (None, []))
    monkeypatch.setattr(verify, "page", lambda _: "")
    assert run_command("verify", TINY, "--weights", "int8", "--only", name, "--report", tmp_path / "a.html") == code
    assert f"{'FAIL' if code else 'ok  '} {name}" in capsys.readouterr().out
