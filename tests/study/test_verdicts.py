"""What `verify` counts as a pass."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import jaxaudio
from jaxaudio import JaxAudioError
from jaxaudio.audio.sound import not_finite
from jaxaudio.cli import verify
from jaxaudio.models.pocket_tts import checks as pocket
from jaxaudio.study.numerics.checks import Check
from jaxaudio.study.numerics.subject import Subject
from jaxaudio.study.numerics.verdict import Verdict
from jaxaudio.study.packs import read_case
from jaxaudio.study.sentences import SENTENCES
from jaxaudio.weights.checkpoint import Pack
from tests.support import PACKS, cases_of, run_command

TINY = PACKS / "pocket_tts" / "tiny"
RATIOS = [("pack", "lm", 120), ("pack", "head", 79), ("padded", "codec", 120)]


def test_checks_that_are_all_skipped_are_no_pass(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pocket_tts", None)
    assert run_command("verify", "--model", "starter", "--only", "official", "--json") == 2
    output = capsys.readouterr()
    document = json.loads(output.out)
    assert (document["passed"], document["verdict"]["line"]) == (False, output.err.splitlines()[-1])
    assert "Nothing was checked. Not checked: official (it needs `pip install pocket-tts" in output.err


def test_the_last_line_says_what_was_confirmed_and_how_to_check_the_rest(capsys):
    assert run_command("verify", "--model", "starter", "--only", "tokenize") == 0
    line = capsys.readouterr().out.splitlines()[-1]
    assert line.startswith(
        "Verdict: PASSED, but upstream was not run on these weights. Agreed with upstream: pack (1 case on"
    )
    for rest in ("pack", "official", "batched", "listen --listen openai/whisper-base"):
        assert f"`jaxaudio verify --model starter --only {rest}`" in line


def test_a_check_that_fails_in_part_is_not_said_to_agree():
    checks = [Check.of_ratio(name, stage, stage, ratio, 80) for name, stage, ratio in RATIOS]
    verdict = Verdict(checks)
    assert (verdict.exit_code, bool(verdict)) == (1, False)
    assert str(verdict) == "Verdict: FAILED. Failed: pack, in head. Agreed only with itself: padded."


@pytest.mark.parametrize(("cause", "code"), [(ImportError(), 2), (None, 1)])
def test_a_refused_case_is_a_fault_unless_an_extra_is_missing(monkeypatch, cause, code):
    def refuse(*_):
        raise JaxAudioError("Refused.") from cause

    monkeypatch.setitem(pocket.PACK_STAGES, "tokenize", refuse)
    assert jaxaudio.verify("starter", only="tokenize").exit_code == code


def test_values_that_are_not_finite_are_a_fault_and_no_mistake(monkeypatch):
    def refuse(*_):
        raise not_finite()

    monkeypatch.setattr(Subject, "load_reference", lambda *_, **__: refuse())
    assert jaxaudio.verify(TINY, only="streamed").failed == {"streamed": "generation"}


@pytest.mark.peers
def test_any_callable_can_listen():
    said, heard = iter(SENTENCES["en"][1]), []
    verdict = jaxaudio.verify(
        "starter", only="listen", weights="f32", listen=lambda audio: heard.append(audio) or next(said)
    )
    assert verdict.summary()["understood"] == ["f32, codec f32 (error rate 0.0%)"]
    assert all(audio.seconds > 0.5 for audio in heard)
    assert jaxaudio.verify("starter", only="listen", weights="f32", listen=lambda _: "").failed == {"listen": "speech"}


def shorter(made):
    return {**made, "audio": made["audio"][:-1]}


def ended_early(made):
    return {**shorter(made), "frames": made["frames"] - 1}


@pytest.mark.parametrize(
    ("stage", "change", "code"),
    [
        ("mimi_decode", lambda made: {"audio": made["audio"] * 1.1}, 0),
        ("mimi_decode", lambda made: {"audio": made["audio"] * 1.3}, 1),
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
    model = SimpleNamespace(overridden={}, checkpoint=Pack(TINY, "tiny"), weights="int8", codec_weights="f32")
    model.device = model.backend = SimpleNamespace(platform="cpu")
    stages = {stage: lambda *_: change(read_case(model, name)[1])}
    monkeypatch.setattr("jaxaudio.study.packs.checks_of", lambda _: SimpleNamespace(PACK_STAGES=stages))
    monkeypatch.setattr(verify, "open_pack", lambda *_, **__: model)
    monkeypatch.setattr(verify, "study_layers", lambda *_: (None, []))
    monkeypatch.setattr(verify, "page", lambda *_: "")
    assert run_command("verify", TINY, "--weights", "int8", "--only", name, "--report", tmp_path / "a.html") == code
    assert f"{'FAIL' if code else 'ok  '} {name}" in capsys.readouterr().out
