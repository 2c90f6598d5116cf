"""Comparing a model with a reference pack: upstream's own outputs for the same weights and inputs."""

import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxaudio.errors import JaxAudioError, JaxAudioWarning
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model
from jaxaudio.models.registry import checks_of, open_model
from jaxaudio.runtime.snr import snr_db
from jaxaudio.study.common import read_arrays
from jaxaudio.weights.checkpoint import Pack

SAMPLING_STAGES = {"generate", "lm_generate", "tts", "plan", "semantic", "song"}  # the model picks what comes next


@dataclass(frozen=True)
class CaseResult:
    name: str
    stage: str
    min_snr_db: float
    snr_db: dict[str, float]  # for each float output
    faults: list[str]
    hard_faults: list[str] = field(default_factory=list)  # those of them that rounding cannot explain

    @property
    def passed(self) -> bool:
        return not self.faults


def open_pack(folder: PathLike, **options: Any) -> Model:
    """The pack's model, loaded in float32 unless `weights` says otherwise."""
    if not (Path(folder) / "pack.json").is_file():
        raise JaxAudioError(f"{folder} is not a reference pack: it has no pack.json.")
    return open_model(Path(folder), **{**options, "weights": options.get("weights") or "f32"}).load()


def tiny_pack_of(model: Model) -> Path:
    """The one that ships with the model's family."""
    return Path(str(checks_of(model).__file__)).with_name("tiny_pack")


def _pack_of(model: Model) -> Pack:
    assert isinstance(model.checkpoint, Pack)
    return model.checkpoint


def read_case(model: Model, name: str) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """A case's inputs and expected outputs."""
    arrays = read_arrays(_pack_of(model).cases_folder / f"{name}.npz")
    inputs = {key.removeprefix("in."): value for key, value in arrays.items() if key.startswith("in.")}
    return inputs, {key.removeprefix("out."): value for key, value in arrays.items() if key.startswith("out.")}


def check_case(model: Model, case: dict[str, Any]) -> CaseResult:
    inputs, expected = read_case(model, case["name"])
    stages, params = checks_of(model).PACK_STAGES, case.get("params", {})
    if case["stage"] not in stages:
        raise JaxAudioError(f"The case {case['name']} has the stage {case['stage']!r}, which {model.family} lacks.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", JaxAudioWarning)
        outputs = stages[case["stage"]](model, params, inputs)
    results = {name: np.asarray(outputs[name]) for name in expected if name in outputs}
    # Once rounding has changed a pick, the later picks and every length may differ too.
    took_another_way = case["stage"] in SAMPLING_STAGES and any(
        expected[name].dtype.kind != "f" and not np.array_equal(result, expected[name])
        for name, result in results.items()
    )
    ratios, faults = {}, {} if expected else {"the case has no outputs": True}  # whether each fault is hard
    for name, reference in expected.items():
        result = results.get(name)
        if result is None:
            faults[f"{name} was not produced"] = True
        elif result.shape != reference.shape:
            is_finite = result.dtype.kind != "f" or np.isfinite(result).all()
            is_hard = not (took_another_way and result.ndim == reference.ndim and is_finite)
            faults[f"{name} has shape {list(result.shape)}, not {list(reference.shape)}"] = is_hard
        elif reference.dtype.kind == "f":
            ratios[name] = snr_db(reference, result)
            bar = params.get(f"{name}_min_snr_db", case["min_snr_db"])
            if ratios[name] < bar:
                faults[f"{name} reaches {ratios[name]:.1f} dB, under {bar}"] = ratios[name] == -np.inf
        elif reference.size and not np.array_equal(result, reference):
            faults[f"{name} differs"] = not took_another_way
    hard_faults = [fault for fault, is_hard in faults.items() if is_hard]
    return CaseResult(case["name"], case["stage"], case["min_snr_db"], ratios, list(faults), hard_faults)


def chosen_cases(model: Model, only: Collection[str] = ()) -> list[dict[str, Any]]:
    """Every case of the model's pack, or those whose name or stage is in `only`."""
    cases = [case for case in _pack_of(model).spec["cases"] if not only or {case["name"], case["stage"]} & set(only)]
    if not cases:
        raise JaxAudioError(f"{model.name} has no cases{' named ' + ', '.join(only) if only else ''}.")
    return cases


def check_pack(model: Model, only: Collection[str] = ()) -> Iterator[CaseResult]:
    return (check_case(model, case) for case in chosen_cases(model, only))
