import io
import json
import os
import resource
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from jaxaudio.audio.encoders import FORMATS
from jaxaudio.study.packs import open_pack
from tests.support import PACKS, run_command

TINY = ("--model", PACKS / "pocket_tts" / "tiny", "--weights", "f32", "--rungs", "batch=1,4 capacity=48,96 text=12")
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
