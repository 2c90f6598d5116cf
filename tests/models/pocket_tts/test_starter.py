"""The starter voice says the words, and says them as the official package does."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

import jaxaudio
from jaxaudio.runtime.snr import snr_db
from tests.hearing import joined_word_error_rate
from tests.support import ROOT, SENTENCES

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("weights", ["f32", "bf16", "int8"])
def test_whisper_hears_the_sentences(weights, record_property):
    tts = jaxaudio.load("starter", weights=weights)
    rate = joined_word_error_rate(SENTENCES, [tts.generate(text, seed=seed) for seed, text in enumerate(SENTENCES)])
    record_property("word_error_rate", rate)
    assert rate <= 0.05


def test_four_bits_are_understood_when_batched(record_property):
    texts = (ROOT / "benchmarks" / "sentences.txt").read_text(encoding="utf-8").splitlines()
    tts = jaxaudio.load("starter", weights="int4", rungs="batch=8 capacity=256 codec_frames=8")
    audios = tts.generate_batch([jaxaudio.SpeechRequest(text, seed=seed) for seed, text in enumerate(texts)])
    record_property("word_error_rate", rate := joined_word_error_rate(texts, audios))
    assert rate < 0.03


def test_the_waveform_matches_the_official_package(starter, tmp_path, record_property):
    from pocket_tts import TTSModel

    with contextlib.chdir(Path(starter.checkpoint.root)):
        official = TTSModel.load_model(config="config.yaml", temp=0.0)
    starter.voice().save(tmp_path / "ours.safetensors")
    voice = official.get_state_for_audio_prompt(tmp_path / "ours.safetensors")
    ratios = []
    for text in [*SENTENCES[:5], " ".join(SENTENCES[5:10])]:
        theirs, ours = official.generate_audio(voice, text).numpy(), starter.generate(text, temperature=0).samples
        assert len(ours) == len(theirs)
        ratios.append(snr_db(theirs, ours))
    record_property("snr_db", np.round(ratios, 1).tolist())
    assert min(ratios) >= 70  # rounding is fed back with each latent, so the worst varies by 3 dB between processors
