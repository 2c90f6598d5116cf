"""The public values' machinery, on stand-ins: the published weights are not at hand."""

from dataclasses import replace

import numpy as np
import pytest

import jaxaudio
from jaxaudio.models.pocket_tts import checks as pocket
from jaxaudio.study.numerics import evidence
from jaxaudio.study.numerics.subject import Subject
from tests.study.test_faults import RUNGS
from tests.support import PACKS, assert_equal_to_80_db


def verdict_with(monkeypatch, **changes):
    value = replace(pocket.STUDY.public_values[0], fits=lambda *_: True, measure=lambda *_: [1, 2, 3], **changes)
    monkeypatch.setattr(pocket, "STUDY", replace(pocket.STUDY, public_values=[value]))
    monkeypatch.setattr(Subject, "load_reference", lambda subject: subject.unloaded)
    return jaxaudio.verify("starter", only="public")


@pytest.mark.parametrize(
    ("changes", "agrees"),
    [
        ({"expected": (1, 2)}, True),
        ({"expected": (1, 2.1), "tolerance": 0.2}, True),
        ({"expected": (1, 9, 3), "misses_allowed": 1}, True),
        ({"expected": (1, 2.1)}, False),
        ({"expected": (1, 2, 3, 4)}, False),
    ],
)
def test_a_miss_names_its_source_and_counts_neither_way(monkeypatch, changes, agrees):
    verdict = verdict_with(monkeypatch, **changes)
    assert (verdict.exit_code, verdict.failed) == (0 if agrees else 2, {})
    assert ("Agreed with public values: text ids" if agrees else "untried: text ids (CWBudde/go-pocket-tts") in str(
        verdict
    )
    verdict.add(evidence.Check.of_ratio("padded", "codec", "codec", 120, 80))
    assert verdict.passed


@pytest.mark.parametrize(
    ("name", "count"),
    [("pocket-tts:english_2026-01", 3), ("pocket-tts", 0), ("synthetic:pocket-tts:english_2026-01", 0)],
)
def test_values_are_tried_only_on_their_own_checkpoint(name, count):
    assert len(evidence.fitting_values(Subject(name))) == count


@pytest.mark.full
@pytest.mark.parametrize("family", RUNGS)
def test_each_value_can_be_measured_and_random_weights_miss_it(family, tmp_path):
    subject = Subject(str(PACKS / family / "tiny"), {"rungs": RUNGS[family]})
    model, request = subject.load_reference(), subject.request()
    if family == "cosyvoice3":
        noise = np.random.default_rng(0).normal(0, 0.1, 16_000).astype(np.float32)
        jaxaudio.Audio(noise, 16_000).save(tmp_path / "voice.wav")
        request = replace(request, voice=tmp_path / "voice.wav")
    for value in subject.study.public_values:
        check = evidence.against_public_value(value, model, request)
        assert not value.fits(model, request)
        assert check.differs and check.details["found"], check


@pytest.mark.full
def test_pockets_logit_is_that_of_the_sources_inputs():
    subject = Subject(str(PACKS / "pocket_tts" / "tiny"), {"rungs": RUNGS["pocket_tts"]})
    model, language = subject.load_reference(), jaxaudio.load_networks(subject.name).lm
    width = language.first_latent.shape[0]
    language.first_latent[...] = np.array([(index % 23 - 11) * 0.05 for index in range(width)], np.float32)
    unseen_voice, lengths = model.voice().cache[None], np.array([[0, 3]])
    _, logit = language(unseen_voice, np.array([[10, 20, 30]]), np.zeros((1, 1, width), np.float32), lengths)
    assert_equal_to_80_db(np.asarray(logit)[0], subject.study.public_values[1].measure(model, None))
