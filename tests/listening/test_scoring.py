"""Listening with no Whisper: the score, the sentences and the refusals."""

import sys

import numpy as np
import pytest

from jaxaudio import Audio, JaxAudioError
from jaxaudio.asr import error_rate, whisper
from jaxaudio.models.registry import open_model
from jaxaudio.study.listening import CannotListen, languages_of, listen
from jaxaudio.study.sentences import SENTENCES
from tests.support import PACKS

SILENCE = Audio(np.zeros(240, np.float32), 24000)


@pytest.mark.parametrize(
    ("texts", "transcripts", "rate"),
    [
        (["Well, it’s a well-known café."], [" well it's a well known CAFE\u0301"], 0),
        (["one two three four"], ["one too four five"], 3 / 4),
        (["one", "two three four"], ["", "two three four"], 1 / 4),
        (["we're here"], ["were here"], 1 / 2),
        (["今天下雨。"], ["今天 下雪"], 1 / 4),
        (["我用JAX，很好"], ["我用 jacks 很好"], 1 / 5),
        (["yes", "..."], ["yes", "no no"], 2),
    ],
)
def test_the_error_rate_counts_words_and_chinese_characters(texts, transcripts, rate):
    assert error_rate(texts, transcripts) == pytest.approx(rate)


@pytest.mark.parametrize(("texts", "transcripts"), [([], []), (["?"], ["a"]), (["a", "b"], ["a"]), ("ab", "ab")])
def test_texts_that_cannot_be_scored_are_refused(texts, transcripts):
    with pytest.raises(JaxAudioError):
        error_rate(texts, transcripts)


def test_any_callable_can_judge(monkeypatch):
    monkeypatch.setattr(model := open_model("starter"), "generate", lambda text, **settings: SILENCE)
    assert listen(model, lambda _: "Good day!", ["good day"]).passed
    assert not listen(model, lambda _: "good", ["good day"]).passed
    assert listen(model, lambda _: "good", ["good day"], max_error_rate=0.5).passed


def test_every_published_pocket_model_is_tried_in_its_language():
    for name in open_model("starter").loader.names()[2:]:
        [code] = languages_of(open_model(name))
        assert name.startswith(f"pocket-tts:{SENTENCES[code][0]}")
    assert languages_of(open_model("starter")) == ["en"]


def test_cosyvoice_needs_a_voice_and_then_speaks_english_and_chinese(monkeypatch):
    model, asked = open_model(PACKS / "cosyvoice3" / "tiny"), []
    monkeypatch.setattr(model.checkpoint, "is_noise", False)
    monkeypatch.setattr(model, "generate", lambda text, **settings: asked.append((text, settings)) or SILENCE)
    with pytest.raises(CannotListen, match="no voice"):
        listen(model, str)
    hearing = listen(model, lambda _: asked[-1][0], voice="me.wav")
    assert hearing.transcripts == hearing.texts == SENTENCES["en"][1] + SENTENCES["zh"][1]
    assert asked[1][1] == {"seed": 1, "voice": "me.wav"}


@pytest.mark.parametrize(("family", "reason"), [("yue2", "songs"), ("pocket_tts", "random weights")])
def test_a_model_with_no_words_to_hear_says_so(family, reason):
    with pytest.raises(CannotListen, match=reason):
        listen(open_model(PACKS / family / "tiny"), "openai/whisper-base")


@pytest.mark.parametrize("module", ["jiwer", "torch"])
def test_a_missing_extra_is_named(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(JaxAudioError, match=f"needs {module}.*`listen` extra"):
        error_rate(["a"], ["a"])
        whisper("not/loaded")
