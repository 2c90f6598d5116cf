"""What many tests share."""

import json
import re
import time
from pathlib import Path

import numpy as np
import pytest

from jaxaudio.cli import main
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.snr import snr_db

ROOT = Path(__file__).parent.parent
PACKS = ROOT / "tests" / "packs"
SENTENCES = (ROOT / "checkpoints" / "starter" / "sentences.txt").read_text().splitlines()


def cases_of(pack):
    return json.loads((PACKS / pack / "pack.json").read_text(encoding="utf-8"))["cases"]


def examples(page, language):
    """The code blocks of a page of the docs."""
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def assert_equal_to_80_db(reference, result):
    assert np.shape(result) == np.shape(reference)
    assert np.any(reference), "the reference is empty or silent"
    assert snr_db(reference, result) >= 80


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def run_command(*arguments):
    """Run `jaxaudio` in this process and return its exit code; read its output with `capsys`."""
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def assert_lowers_for_tpu(name, **options):
    """Every program that warming up would compile on a TPU, in a TPU's types and rungs. No weights are read."""
    tasks = open_model(name, device=Backend.of(None, "tpu"), **options).compile_tasks()
    assert tasks
    for task in tasks:
        assert "func.func public @main" in task.lower().as_text()
