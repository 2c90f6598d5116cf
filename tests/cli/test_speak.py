import io
import json
import os
import re
import resource
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from jaxaudio.audio.encoders import FORMATS
from jaxaudio.cli.common import out
from jaxaudio.models.base import Model
from jaxaudio.models.loader import Loader
from jaxaudio.study.packs import open_pack
from tests.support import PACKS, run_command

TINY = ("--model", PACKS / "pocket_tts" / "tiny", "--weights", "f32", "--rungs", "batch=1,4 capacity=48,96 prefill=12")
SHORT = (*TINY, "--seed", 1, "--force-seconds", 0.4)


@pytest.fixture(scope="module")
def loaded():
    return open_pack(TINY[1], rungs=TINY[-1])


@pytest.fixture
def tiny(loaded, monkeypatch):
    """The command runs on this model, to compile nothing more."""
    monkeypatch.setattr("jaxaudio.cli.common.open_model", lambda name, **options: loaded)
    monkeypatch.setattr(loaded, "load", lambda: loaded)
    return loaded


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
        (['Hi.<break time="1h"/>'], "Cannot read the pause"),
        (["Hi.", "--lexicon", "absent.csv"], "Cannot read absent.csv"),
        (["Hi.", "--lexicon", "terms.srt", "-o", "terms.srt", "--format", "wav"], "which is an input"),
        (["Hi.", "--lexicon", "terms.srt", "--subtitles", "terms.srt"], "which is an input"),
        (["-f", "terms.srt", "--subtitles", "./terms.srt"], "which is an input"),
        (["Hi.", "-o", "a.srt", "--format", "wav", "--subtitles", "new/../a.srt"], "Give two names"),
        (["Hi.", "--subtitles", "a.txt"], "End it in .srt or .vtt"),
        (["Hi.", "--subtitles", "old.wav/a.srt"], "not a folder"),
        (["Hi.", "--subtitles", "a.srt", "--split", "upstream"], "Leave out --split"),
        (["Hi.", "-o", "-", "--loudness", -16], "a stream cannot have it"),
        (["Hi.", "--sample-rate", 5], "sample rate"),
        (["Hi.", "--dry-run", "--guidance", 1], "no setting guidance"),
        (["Hi.", "--dry-run", "--voice", "nobody"], "nobody is neither"),
    ],
)
def test_a_mistake_exits_with_one_message_and_loses_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "utf16.txt").write_text("Hello.", encoding="utf-16")
    (tmp_path / "old.wav").write_bytes(b"precious")
    (tmp_path / "terms.srt").write_text("Nguyen,win")
    monkeypatch.delattr(Model, "load")  # each is found before the weights load
    assert run_command("speak", "--model", "starter", "-o", "old.wav", *arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (tmp_path / "old.wav").read_bytes() == b"precious"


@pytest.mark.parametrize("model", ["starter", PACKS / "cosyvoice3" / "tiny"])
def test_a_dry_run_shows_chunks_and_pauses_with_no_weights_voice_or_output(model, tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(Loader, "reader")
    (tmp_path / "terms.csv").write_bytes(b"\xef\xbb\xbfNguyen;Win\r\n")
    text = '**Nguyen** has 3. <break time="250ms"/><break time="2s"/> Go on.<break/>'
    arguments = "speak", text, "--model", model, "--lexicon", tmp_path / "terms.csv"
    assert run_command(*arguments, "--dry-run") == 0
    lines = ["Win has three.", '<break time="0.25s"/>', '<break time="2s"/>', "Go on.", '<break time="0.5s"/>']
    assert capsys.readouterr().out.splitlines() == lines
    assert run_command(*arguments, "--dry-run", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["chunks"] == ["Win has three.", "Go on."]
    assert report["pauses"][1:] == [{"before_chunk": 1, "seconds": 2}, {"before_chunk": 2, "seconds": 0.5}]
    assert run_command(*arguments) == 2 and "Give -o" in capsys.readouterr().err


def test_subtitles_have_a_cue_for_each_sentence_at_any_sample_rate(tiny, tmp_path, capsysbinary):
    text = 'Hi. <break time="1s"/> We go on, and on, and on to 4.'
    flags = "--seed", 1, "--max-tokens", 12, "--force-seconds", 1.6, "--sample-rate", 16000, "--subtitles"
    first, second = tiny.generate(text, max_tokens=12, force_seconds=1.6, split="sentences").segments
    assert run_command("speak", text, *flags, tmp_path / "a.SRT", "-o", tmp_path / "a.wav", "--json") == 0
    assert json.loads(capsysbinary.readouterr().out)["sample_rate"] == 16000
    cues = f"1\n00:00:00,000 --> 00:00:0{first.end:.3f}\nHi.\n\n2\n00:00:0{first.end + 1:.3f} --> 00:00:02,600\n"
    assert (tmp_path / "a.SRT").read_text() == re.sub(r"\.(?=\d)", ",", cues) + f"{second.text}\n\n"
    assert (soundfile.info(tmp_path / "a.wav").frames, second.text) == (41_600, "We go on, and on, and on to 4.")

    assert run_command("speak", text, *flags, tmp_path / "b.srt", "-o", "-") == 0
    assert len(capsysbinary.readouterr().out) == 44 + 2 * 41_600
    assert (tmp_path / "b.srt").read_text() == (tmp_path / "a.SRT").read_text()


def test_a_file_gets_the_loudness_asked_for(tiny, tmp_path):
    import pyloudnorm

    assert run_command("speak", "Hi.", "--force-seconds", 0.8, "--loudness", -35, "-o", tmp_path / "a.wav") == 0
    samples, rate = soundfile.read(tmp_path / "a.wav")
    assert pyloudnorm.Meter(rate).integrated_loudness(samples) == pytest.approx(-35, abs=0.5)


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


@pytest.mark.parametrize(("format", "speed"), [*((format, 1) for format in FORMATS), ("wav", 1.3)])
def test_a_file_is_written_as_chunks_end_and_equals_the_whole(tiny, tmp_path, monkeypatch, format, speed):
    text, sizes, step = " ".join(f"Line {letter} is here." for letter in "abcdefghijklmnop"), [], tiny.engine.step
    whole = tiny.generate(text, seed=1, max_tokens=12, eos_threshold=-1e3, frames_after_eos=5, speed=speed)

    def watched_step():
        sizes.append(sum(path.stat().st_size for path in tmp_path.glob(".*.partial")))
        return step()

    monkeypatch.setattr(tiny.engine, "step", watched_step)
    flags = ["--seed", 1, "--max-tokens", 12, "--eos-threshold", -1e3, "--frames-after-eos", 5, "--speed", speed]
    assert run_command("speak", text, *flags, "-o", tmp_path / f"a.{format}") == 0
    assert (tmp_path / f"a.{format}").read_bytes() == whole.encode(format)
    assert max(sizes) > len(whole.encode(format)) / 3


@pytest.mark.parametrize("format", ["wav", "flac"])
def test_a_failure_midway_keeps_the_old_file(tiny, tmp_path, capfd, format):
    (path := tmp_path / f"a.{format}").write_bytes(b"precious")
    arguments = ["speak", "Hi.", "--force-seconds", 2, "-o"]
    assert run_command(*arguments, os.devnull, "--format", format) == 0  # compiles what it needs
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        code = run_command(*arguments, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    errors = capfd.readouterr().err
    assert code == 2 and "File too large" in errors.splitlines()[-1] and "Traceback" not in errors
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: b"precious"}


def test_a_named_pipe_gets_exact_sizes(tiny, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.wav")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    assert run_command("speak", "Hi.", "--seed", 1, "--force-seconds", 0.16, "-o", pipe) == 0
    assert os.read(reader, 1 << 16) == tiny.generate("Hi.", seed=1, force_seconds=0.16).encode()
    os.close(reader)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [["speak", "Hi.", *SHORT, "-o", "-"], ["info"], ["info", "--json"]])
def test_a_full_standard_output_is_one_message(tiny, monkeypatch, capsys, arguments):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:  # closing it fails if bytes are left to write
        patch.setattr("sys.stdout", full)
        assert run_command(*arguments) == 2
    assert "Cannot write to standard output: No space left" in capsys.readouterr().err.splitlines()[-1]
    out.print()  # the console still holds the text that it could not write, which another test would get


@pytest.mark.soak
def test_memory_does_not_grow_with_the_audio(tmp_path):
    # A child's peak starts at its parent's size, so a small process stands between pytest and the command.
    launcher = "import os, sys; _, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)"
    launcher += "; print(usage.ru_maxrss); sys.exit(bool(status))"

    def peak(sentences):
        (tmp_path / "book.txt").write_text("Line a is here. " * sentences)
        flags = [*TINY, "--seed", 1, "--max-tokens", 12, "--eos-threshold", 1e3, "-f", tmp_path / "book.txt"]
        command = [sys.executable, "-m", "jaxaudio", "speak", *map(str, flags), "-o", str(tmp_path / "book.wav")]
        return int(subprocess.check_output([sys.executable, "-c", launcher, *command])), soundfile.info(
            tmp_path / "book.wav"
        ).duration

    peak(16)  # fills the compilation cache: compiling takes memory of its own
    (short, _), (long, seconds) = peak(16), peak(160)
    assert seconds > 600
    assert long < 1.15 * short
