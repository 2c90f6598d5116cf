"""The examples in the README run, and the docs' links lead somewhere."""

import re
import shlex
import subprocess

import pytest

from tests.support import ROOT, examples, run_command


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in examples(page, "python"):
        exec(example, {})
    assert [file for file in tmp_path.glob("hello.*") if file.stat().st_size > 5000]


def test_the_readmes_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    commands = re.findall(r"(?:^|\.venv/bin/)jaxaudio (.*)", "\n".join(examples("README.md", "sh")), re.MULTILINE)
    assert len(commands) > 3
    for command in commands:
        assert run_command(*shlex.split(command, comments=True)) == 0, command
    assert (tmp_path / "ferry.wav").stat().st_size > 48_000


def test_the_batch_examples_manifest_is_good(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write, check, _ = examples("docs/batch.md", "sh")[0].splitlines()
    subprocess.run(write, shell=True, check=True)
    assert "--dry-run" in check and run_command(*shlex.split(check)[1:]) == 0


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_every_relative_link_has_its_file(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
