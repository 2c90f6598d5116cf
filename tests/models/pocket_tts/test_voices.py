import numpy as np
import pytest
import safetensors.numpy
import soundfile

import jaxaudio
from jaxaudio import JaxAudioError, JaxAudioWarning
from jaxaudio.study.packs import read_case
from tests.models.pocket_tts.folders import TINY, pack_tensors, without_encoder
from tests.support import PACKS, assert_equal_to_80_db, run_command


def _clip(path, seconds, level=0.1, rate=8000):
    soundfile.write(path, level * np.sin(np.arange(round(seconds * rate)) * 0.2), rate, subtype="FLOAT")
    return path


def test_the_voice_command_clones_a_file_as_upstream_does(tiny, tmp_path):
    inputs, expected = read_case(tiny, "voice")
    soundfile.write(tmp_path / "me.wav", inputs["pcm"], 16000)
    assert run_command("voice", tmp_path / "me.wav", "--model", TINY, "-o", tmp_path / "me.safetensors") == 0
    assert_equal_to_80_db(expected["cache"], tiny.voice(tmp_path / "me.safetensors").cache)
    ours, theirs = (
        {name: (values.shape, values.dtype) for name, values in safetensors.numpy.load_file(path).items()}
        for path in (tmp_path / "me.safetensors", TINY / "checkpoint" / "embeddings" / "synthetic.safetensors")
    )
    assert ours == theirs


def test_a_voice_file_is_told_by_content_and_read_again_when_it_changes(tiny, tmp_path):
    path, voice = tmp_path / "voice.wav", tiny.voice()
    voice.save(path)
    assert tiny.voice(path) is tiny.voice(str(path))
    assert np.array_equal(tiny.voice(path.read_bytes()).cache, voice.cache)
    type(voice)(voice.cache[:, :, :3]).save(path)
    assert tiny.voice(path).length == 3


def test_a_long_clip_is_trimmed_with_a_warning(tiny, tmp_path, recwarn):
    assert tiny.voice(_clip(tmp_path / "under.wav", 29.9)).length == 376
    assert not recwarn.list
    for seconds in (30.1, 600):
        with pytest.warns(JaxAudioWarning, match="longer than 30 s"):
            assert tiny.voice(_clip(tmp_path / f"{seconds}.wav", seconds)).length == 377


@pytest.mark.parametrize(
    ("seconds", "level", "message"), [(1 / 8000, 1, "minimum"), (0.05, 1, "minimum"), (5, 0, "silent")]
)
def test_a_short_or_silent_clip_is_refused(tiny, tmp_path, seconds, level, message):
    with pytest.raises(JaxAudioError, match=message):
        tiny.voice(_clip(tmp_path / "clip.wav", seconds, level))


def test_quiet_speech_is_cloned(tiny, tmp_path):
    assert tiny.voice(_clip(tmp_path / "quiet.wav", 0.96, level=10 ** (-55 / 20))).length == 14


def test_a_voice_that_does_not_fit_is_refused(tiny, tmp_path):
    other = PACKS / "pocket_tts" / "tiny_24l" / "checkpoint" / "embeddings" / "synthetic.safetensors"
    with pytest.raises(JaxAudioError, match="another model"):
        tiny.voice(other)
    with pytest.raises(JaxAudioError, match="not a readable voice file"):
        tiny.voice(other.read_bytes()[:-9])
    with pytest.raises(JaxAudioError, match="not a Pocket TTS voice file"):
        tiny.voice(safetensors.numpy.save({"audio_prompt": np.zeros((1, 3, 8), np.float32)}))


def test_weights_without_the_encoder_refuse_a_clip(folder, tmp_path):
    safetensors.numpy.save_file(without_encoder(pack_tensors(TINY)), folder / "model.safetensors")
    with pytest.raises(JaxAudioError, match=r"cannot clone.*accept the terms"):
        jaxaudio.load(folder).generate("Hello.", voice=_clip(tmp_path / "me.wav", 1))
