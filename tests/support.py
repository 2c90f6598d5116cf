"""What many tests share."""

import gc
import json
import re
import time
from contextlib import contextmanager
from pathlib import Path

import jax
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


@contextmanager
def optimising(is_on):
    """Without, compiling takes under half the time and loops run several times slower. A child process follows."""
    earlier = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not is_on)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(not is_on))
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", earlier)


@contextmanager
def frozen_heap():
    """`verify` and `bench` collect garbage before each model, which is slow among all that earlier tests have left."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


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
