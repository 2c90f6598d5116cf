"""The rules of `jaxaudio.files` that every command relies on."""

import os
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest

from jaxaudio import Audio, JaxAudioError
from jaxaudio.files import Inputs, locked, written_whole
from tests.support import eventually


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


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode):
    (path := tmp_path / "me.wav").touch()
    path.chmod(mode)
    Audio(np.zeros(100, np.float32), 8000).save(path)
    assert path.stat().st_size > 200 and stat.S_IMODE(path.stat().st_mode) == mode


def test_what_will_replace_a_private_file_is_private_while_it_is_written(tmp_path):
    (tmp_path / "me").touch(0o600)
    with written_whole(tmp_path / "me") as temporary:
        temporary.write_text("secret")
        assert stat.S_IMODE(temporary.stat().st_mode) == 0o600


# The real entry point, around a command that is in the middle of a file.
WRITING = """
import sys, time
from jaxaudio import cli, files

def main():
    with files.written_whole(sys.argv[1]) as temporary:
        temporary.write_text("half")
        time.sleep(600)

cli.main = main
cli.run()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_command_leaves_no_partial_file(tmp_path, number):
    usual = f"import signal; signal.signal({number}, signal.SIG_DFL)"  # the tests may run under nohup
    with subprocess.Popen([sys.executable, "-c", usual + WRITING, tmp_path / "book.wav"]) as command:
        eventually(lambda: os.listdir(tmp_path))
        command.send_signal(number)
    assert (command.returncode, os.listdir(tmp_path)) == (-number, [])
