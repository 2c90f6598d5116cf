import io
import json
import struct

import numpy as np
import pytest
import soundfile

from tests.support import PACKS, run_command

TINY = ("--model", PACKS / "pocket_tts" / "tiny", "--weights", "f32", "--rungs", "batch=1,4 capacity=48,96 text=12")
SHORT = (*TINY, "--seed", 1, "--force-seconds", 0.4)


def test_the_starter_speaks(tmp_path, capsys):
    path = tmp_path / "new" / "ferry.wav"
    assert run_command("speak", "The ferry leaves before sunrise.", "--model", "starter", "-o", path, "--json") == 0
    report, (samples, rate) = json.loads(capsys.readouterr().out), soundfile.read(path)
    assert (rate, report["truncated"], report["is_noise"]) == (24000, False, False)
    assert 1.5 < len(samples) / rate == report["seconds"] < 3.5
    assert 0.02 < samples.std() < 0.5
    assert struct.unpack_from("<I", path.read_bytes(), 4)[0] == path.stat().st_size - 8
    assert [file.name for file in path.parent.iterdir()] == ["ferry.wav"]


def test_a_file_from_windows_and_standard_input_give_the_same_speech(tmp_path, monkeypatch, capsysbinary):
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbfHello\r\nthere.\r\n\r\n")
    assert run_command("speak", "Hello there.", *SHORT, "-o", tmp_path / "a.wav") == 0
    assert b"noise" in capsysbinary.readouterr().err
    assert run_command("speak", "-f", tmp_path / "text.txt", *SHORT, "-o", tmp_path / "b.WAV") == 0
    whole = (tmp_path / "a.wav").read_bytes()
    assert whole == (tmp_path / "b.WAV").read_bytes()

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello there.\n")))
    assert run_command("speak", "-", *SHORT, "-o", "-") == 0
    streamed = capsysbinary.readouterr().out
    assert streamed[4:8] == streamed[40:44] == b"\xff" * 4
    np.testing.assert_allclose(np.frombuffer(streamed[44:], "<i2"), np.frombuffer(whole[44:], "<i2"), atol=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["🎉"], "nothing to say"),
        ([], "Give the text"),
        (["Hi.", "-f", "utf16.txt"], "not both"),
        (["-f", "absent.txt"], "Cannot read absent.txt"),
        (["-f", "utf16.txt"], "Save it as UTF-8"),
        (["Hi.", "--voice", "[bold]nobody"], "[bold]nobody is neither"),
        (["Hi.", "-o", "out.txt"], "End it in .wav"),
        (["Hi.", "-o", "old.wav/out.wav"], "not a folder"),
        (["Hi.", "--model", "synthetic:yue2"], "jaxaudio sing"),
    ],
)
def test_a_mistake_exits_with_one_message_and_loses_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "utf16.txt").write_text("Hello.", encoding="utf-16")
    (tmp_path / "old.wav").write_bytes(b"precious")
    assert run_command("speak", "--model", "starter", "-o", "old.wav", *arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (tmp_path / "old.wav").read_bytes() == b"precious"


def test_info_plans_the_published_model_without_its_files(capsys):
    assert run_command("info", "--model", "pocket-tts", "--weights", "f32", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert {"starter", "pocket-tts:french", "cosyvoice3", "yue2"} <= set(report["models"])
    assert report["model"]["memory"]["resident"]["weights"] == pytest.approx(4 * 109_502_146, rel=0.001)


def test_help_lists_every_command(capsys):
    assert run_command("--help") == 0
    assert {"speak", "sing", "voice", "batch", "serve", "convert", "verify", "bench", "rknn", "info"} <= set(
        capsys.readouterr().out.split()
    )
