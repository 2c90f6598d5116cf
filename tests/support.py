"""What many tests share."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from jaxaudio.cli import main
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


def run_command(*arguments):
    """Run `jaxaudio` in this process and return its exit code; read its output with `capsys`."""
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def assert_lowers_for_tpu(model):
    """Every program that `model` has compiled so far."""
    variants = [(program, variant) for program in model.programs for variant in program.variants.values()]
    assert variants
    for program, variant in variants:
        assert program.export(variant, "tpu").platforms == ("tpu",)
