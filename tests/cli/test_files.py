"""The rules of `jaxaudio.files` that every command relies on."""

import os
import subprocess
import sys

import pytest

from jaxaudio import JaxAudioError
from jaxaudio.files import Inputs, locked


@pytest.mark.parametrize("name", ["me.wav", "new/../me.wav", "soft", "hard", "new/../soft", "down/../../me.wav"])
def test_an_input_is_known_by_any_name(tmp_path, name):
    (tmp_path / "me.wav").write_text("mine")
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "down").symlink_to("a/b")
    (tmp_path / "soft").symlink_to("me.wav")
    os.link(tmp_path / "me.wav", tmp_path / "hard")
    inputs = Inputs([tmp_path / "me.wav", None])
    inputs.check(tmp_path / "down/../me.wav")  # which is a/me.wav
    with pytest.raises(JaxAudioError, match="is an input"):
        inputs.check(tmp_path / name)


def test_a_folder_stands_for_the_files_already_in_it(tmp_path):
    (tmp_path / "old").write_text("mine")
    Inputs([tmp_path]).check(tmp_path / "new")
    with pytest.raises(JaxAudioError, match="is an input"):
        Inputs([tmp_path]).check(tmp_path / "old")


def test_a_lock_has_one_holder_and_leaves_nothing(tmp_path):
    with locked(tmp_path / "a/b/.lock", "first"):
        for _ in range(2):
            with pytest.raises(JaxAudioError, match="second"), locked(tmp_path / "a/c/../b/.lock", "second"):
                pass
    assert not os.listdir(tmp_path)


def test_a_killed_run_leaves_no_lock(tmp_path):
    program = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / ".lock"], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(JaxAudioError, match="busy"), locked(tmp_path / ".lock", "busy"):
            pass
        holder.kill()
    with locked(tmp_path / ".lock", "busy"):
        assert os.listdir(tmp_path) == [".lock"]
