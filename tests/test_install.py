"""An installed jaxaudio speaks from anywhere."""

import os
import subprocess
import wave

import pytest

from tests.support import ROOT, examples


def _run(*command, **settings):
    return subprocess.run([str(part) for part in command], check=True, **settings)


@pytest.mark.soak
@pytest.mark.parametrize("version", ["3.11", "3.12"])
def test_a_wheel_and_a_git_url_both_speak_from_another_folder(version, tmp_path):
    try:
        _run(f"python{version}", "-m", "venv", tmp_path / "venv", env={**os.environ, "PYENV_VERSION": version})
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"Python {version} is not installed")
    programs = tmp_path / "venv" / "bin"
    speak = examples("README.md", "sh")[0].partition("&& .venv/bin/jaxaudio ")[2]
    _run(programs / "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    for source in (*tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"):
        _run(programs / "pip", "install", "--quiet", "--no-compile", source)
        _run("sh", "-c", f"venv/bin/jaxaudio {speak}", cwd=tmp_path)
        with wave.open(str(tmp_path / "ferry.wav")) as speech:
            assert 1.5 < speech.getnframes() / speech.getframerate() < 3.5
        # Each Python gets its own release of PyAV.
        hear = "from jaxaudio.audio.clips import read_clip; assert read_clip('ferry.wav', 30).seconds > 1"
        _run(programs / "python", "-c", hear, cwd=tmp_path)
        (tmp_path / "ferry.wav").unlink()
        _run(programs / "pip", "uninstall", "--quiet", "--yes", "jaxaudio")
