"""Each check passes on a sound model, and fails once the fault that it looks for is put in."""

import functools
import json

import numpy as np
import pytest

import jaxaudio
from jaxaudio.models.pocket_tts import recipe
from jaxaudio.study.numerics.checks import check_against_itself
from jaxaudio.study.numerics.subject import Subject
from tests.support import PACKS, run_command

TINY = str(PACKS / "pocket_tts" / "tiny")


class KeptSubject(Subject):
    """Loads each form of the model once, so that the tests share its programs."""

    def load_reference(self, rungs):
        return self._loaded(rungs == self.exact_rungs())

    @functools.cached_property
    def _loaded(self):
        load = super().load_reference
        return functools.cache(lambda exact: load(rungs=self.exact_rungs() if exact else self.batching_rungs()))


@pytest.fixture(scope="module")
def subject():
    """With the CPU's own rung for the codec's rows."""
    options = {"rungs": "batch=1,3 capacity=128 prefill=40 codec_frames=2,4 codec_rows=1", "batch_size": 1}
    return KeptSubject(TINY, options, seconds=0.56)


def failures(subject, name):
    checks = list(check_against_itself(subject, [name]))
    assert checks
    assert all(check.check == name and not check.skipped for check in checks)
    return [check.what for check in checks if not check.passed]


def spoil_latents(monkeypatch, change):
    """On their way into the codec, as [rows, frames, latent]."""
    pack = recipe.Codec.pack

    def spoilt(*arguments):
        latents, *rest = pack(*arguments)
        return np.ascontiguousarray(change(latents)), *rest

    monkeypatch.setattr(recipe.Codec, "pack", spoilt)


def test_rows_that_are_mixed_up_fail_the_batched_check(subject, monkeypatch):
    assert failures(subject, "batched") == []
    spoil_latents(monkeypatch, lambda latents: latents[::-1])
    assert failures(subject, "batched") == ["codec audio"]


def test_lost_state_fails_the_streamed_check(subject, monkeypatch):
    assert failures(subject, "streamed") == []
    monkeypatch.setattr(recipe, "column", lambda starts, rows: np.zeros(rows, np.int32))
    assert failures(subject, "streamed") == ["codec"]


def test_padding_that_leaks_fails_the_padded_check(subject, monkeypatch):
    assert failures(subject, "padded") == []
    spoil_latents(monkeypatch, lambda latents: latents - latents.mean(axis=1, keepdims=True))
    assert failures(subject, "padded") == ["codec audio"]


@pytest.mark.peers
def test_the_official_package_agrees_and_its_pack_is_kept(tmp_path, capsys):
    flags = ["--only", "official", "--save-pack", tmp_path / "pack", "--rungs", "prefill=24 capacity=704", "--json"]
    assert run_command("verify", "--model", TINY, *flags) == 0
    document = json.loads(capsys.readouterr().out)
    assert {check["stage"] for check in document["checks"]} >= {"text", "voice", "lm", "head", "generate"}
    assert document["verdict"]["line"].startswith("Verdict: PASSED. Agreed with upstream: official (")
    assert run_command("verify", tmp_path / "pack", "--only", "text") == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Give either"),
        ([TINY, "--model", "starter"], "Give either"),
        ([TINY, "--min-snr", 20], "its own thresholds"),
        (["--model", "starter", "--only", "speed"], "pack, official, public, listen, batched"),
        (["--model", "starter", "--only", "listen"], "needs a recogniser"),
        (["--model", "starter", "--save-pack", PACKS], "already exists"),
        (["--model", "starter", "--upstream", TINY], "Is it a checkout?"),
        ([TINY, "--listen", "openai/whisper-base"], "go with --model"),
        (["--model", "starter", "--weights", "bf16,int3"], "not 'int3'"),
        (["--model", "starter", "--weights", "bf16,f16", "--codec-weights", "f32,f16,bf16"], "pair up"),
        (["--model", "starter", "--as", "npu"], "one of gpu, tpu"),
        (["--model", "starter", "--seconds", 0], "force_seconds"),
        (["--model", "starter", "--reference", TINY], "need --report"),
        (["--model", "starter", "--report", PACKS], "a folder"),
        (["--model", PACKS / "yue2" / "tiny", "--voice", "me.wav"], "no setting voice"),
    ],
)
def test_a_mistake_is_named(capsys, arguments, cause):
    assert run_command("verify", *arguments) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.soak
def test_as_a_gpu_the_starter_rounds_as_it_does_on_one():
    """An H200 gave 43 dB, and the CPU's own programs give 50."""
    (check,) = jaxaudio.verify("starter", only="precision", weights="bf16", codec_weights="f16", as_="gpu").checks
    assert 40 < check.details["snr_db"]["language latents"] < 45
    assert (check.snr_db, check.min_snr_db) == (check.details["snr_db"]["language latents"], 20)
