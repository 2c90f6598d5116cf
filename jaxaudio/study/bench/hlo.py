"""The text of a model's programs, one file for each stage and rung."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxaudio.files import write_bytes
from jaxaudio.models.base import Model
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.backend import Backend
from jaxaudio.study.bench.stages import shape_label


def _written(folder: Path, ending: str, programs: Iterable[tuple[str, str, str]]) -> list[Path]:
    """`programs` gives each one's stage, shapes and text. Those that would share a name are numbered."""
    paths, uses = [], Counter[str]()
    for stage, shapes, text in programs:
        name = re.sub(r"[\[\]]", "", "_".join([stage, *shapes.replace("[]", "").split()])).replace(",", "x")
        uses[name] += 1
        paths.append(folder / (name + f".{uses[name]}" * (uses[name] > 1) + ending))
        write_bytes(paths[-1], text.encode())
    return paths


def write_compiled(model: Model, folder: Path) -> None:
    """XLA's optimised HLO of the programs that `model` has compiled."""
    variants = [(program.name, variant) for program in model.programs for variant in list(program.variants.values())]
    _written(folder, ".hlo", ((name, shape_label(each), each.compiled.as_text() or "") for name, each in variants))


def write_lowered(name: str, options: Mapping[str, Any], platform: str, batch: int, folder: Path) -> list[Path]:
    """The StableHLO of every program on the ladders, up to `batch` rows, for a device that need not be present."""
    tasks = open_model(name, **{**options, "device": Backend.of(None, platform)}).compile_tasks(batch)
    return _written(folder, ".mlir", ((task.program.name, shape_label(task), task.lower().as_text()) for task in tasks))
