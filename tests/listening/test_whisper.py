"""Listening with Whisper, to the starter voice."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxaudio import Audio, JaxAudioError
from jaxaudio.asr import error_rate, whisper
from tests.hearing import RECOGNISER
from tests.support import SENTENCES, run_command

pytestmark = pytest.mark.peers


def test_speech_is_heard_past_thirty_seconds(starter):
    first, last = (starter.generate(text, seed=0).samples for text in SENTENCES[:2])
    pause = np.zeros(30 * starter.sample_rate - len(first), np.float32)
    stereo = np.concatenate([first, pause, last])[:, None].repeat(2, axis=1)
    heard = whisper(RECOGNISER, "en")(Audio(stereo, starter.sample_rate))
    assert error_rate([" ".join(SENTENCES[:2])], [heard]) <= 0.2, heard


def test_the_prompt_for_chinese_stays_out_of_the_transcript(starter):
    assert "简体" not in whisper(RECOGNISER, "zh")(starter.generate("Hello.", seed=0))


@pytest.mark.parametrize("kind", ["whisper", "other"])
def test_a_recogniser_cannot_bring_code(kind, tmp_path):
    classes = dict.fromkeys(["AutoConfig", "AutoModel", "AutoProcessor"], "own.Own")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "auto_map": classes}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(JaxAudioError, match="Name a Whisper model"):
        whisper(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_verify_hears_what_agreeing_with_itself_cannot_show(is_spoilt, starter, tmp_path, capsys):
    folder = shutil.copytree(starter.checkpoint.root, tmp_path / "model")
    if is_spoilt:  # each text token gets its neighbour's meaning
        tensors, name = load_file(folder / "model.safetensors"), "flow_lm.conditioner.embed.weight"
        save_file(tensors | {name: np.roll(tensors[name], 1, axis=0)}, folder / "model.safetensors")
    checks = ["--only", "streamed", "--only", "listen"]
    status = run_command("verify", "--model", folder, "--weights", "f32", "--listen", RECOGNISER, *checks)
    lines = capsys.readouterr().out.splitlines()
    assert status == int(is_spoilt), lines
    assert {line.split()[1] for line in lines if line.split()[0] == "FAIL"} == ({"listen"} if is_spoilt else set())
    assert any(line.split()[:2] == ["ok", "streamed"] for line in lines)
