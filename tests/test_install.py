"""An installed jaxaudio speaks from anywhere."""

import subprocess
import sys
import tomllib
import wave

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT, examples

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
PROJECT = PYPROJECT["project"]


def _run(*command, **settings):
    return subprocess.run([str(part) for part in command], check=True, **settings)


def _requirements(extra):
    """With jaxaudio's own extras expanded."""
    for requirement in map(Requirement, PROJECT["optional-dependencies"][extra]):
        if requirement.name == "jaxaudio":
            for other in requirement.extras:
                yield from _requirements(other)
        else:
            yield requirement


def test_no_jax_or_flax_is_allowed_past_the_newest_pair_that_works():
    allowed = {requirement.name: requirement.specifier for requirement in map(Requirement, PROJECT["dependencies"])}
    assert list(allowed["jax"].filter(["0.10.2", "0.11.2", "0.12.1", "0.12.2", "1.0"])) == [
        "0.10.2",
        "0.11.2",
        "0.12.1",
    ]
    assert list(allowed["flax"].filter(["0.12.12", "0.12.13", "1.0"])) == ["0.12.12"]


@pytest.mark.parametrize(("extra", "plug_in"), [("cuda", "cuda13"), ("cuda12", "cuda12"), ("cuda13", "cuda13")])
def test_each_cuda_release_has_an_extra(extra, plug_in):
    assert [(requirement.name, requirement.extras) for requirement in _requirements(extra)] == [("jax", {plug_in})]


@pytest.mark.parametrize("name", ["test", "lint"])
def test_a_dependency_group_has_the_tools_of_its_extra(name):
    tools = [line for line in PROJECT["optional-dependencies"][name] if not line.startswith("jaxaudio[")]
    assert PYPROJECT["dependency-groups"][name] == tools


@pytest.mark.soak
def test_a_wheel_and_a_git_url_both_speak_from_another_folder(tmp_path):
    """On this Python. `.ci/run` installs on the newest too."""
    _run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    speak = examples("README.md", "sh")[0].partition("&& .venv/bin/jaxaudio ")[2]
    _run(programs / "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    for source in (*tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"):
        _run(programs / "pip", "install", "--quiet", "--no-compile", source)
        _run("sh", "-c", f"venv/bin/jaxaudio {speak}", cwd=tmp_path)
        with wave.open(str(tmp_path / "ferry.wav")) as speech:
            assert 1.5 < speech.getnframes() / speech.getframerate() < 3.5
        (tmp_path / "ferry.wav").unlink()
        _run(programs / "pip", "uninstall", "--quiet", "--yes", "jaxaudio")
