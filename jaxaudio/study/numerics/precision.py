"""A storage type, backend or checkpoint against a float32 reference, teacher-forced."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.models.checks import Outputs, Sample, Study
from jaxaudio.runtime.program import Program, Variant
from jaxaudio.study.capture import Captured, capture, probed
from jaxaudio.study.common import device_label, observed
from jaxaudio.study.numerics.layers import LayerStudy, thinned
from jaxaudio.study.numerics.metrics import FLOOR_DB, output_figures
from jaxaudio.study.numerics.subject import Subject

END_TO_END = "end to end"


def _listening(model: Model, with_layers: bool) -> Any:
    return capture(model, reduce=thinned) if with_layers else nullcontext({})


def _discarding(model: Model, with_layers: bool) -> Any:
    """Keeps nothing, but runs the programs that `_listening` compiles."""
    return probed(model, frozenset(), None) if with_layers else nullcontext()


def _note_part(parts: set[str], program: Program, variant: Variant, call: Callable[[], Any]) -> Any:
    if program.part:
        parts.add(program.part)
    return call()


@dataclass
class Reference:
    """What the float32 model made of one request. It outlives the model, so only one is in memory at a time."""

    label: str
    sample: Sample
    with_layers: bool
    outputs: dict[str, Outputs] = field(default_factory=dict)
    layers: dict[str, Captured] = field(default_factory=dict)
    parts: dict[str, set[str]] = field(default_factory=dict)  # of the weights, which each stage ran

    @classmethod
    def record(cls, model: Model, study: Study, request: Any, with_layers: bool = False) -> "Reference":
        with _discarding(model, with_layers):
            sample = study.sample(model, request)
        reference = cls(f"{model.name} in f32 on {device_label(model)}", sample, with_layers)
        for name, stage in study.stages.items():
            note = partial(_note_part, reference.parts.setdefault(name, set()))
            with _listening(model, with_layers) as reference.layers[name], observed(model, note):
                (reference.outputs[name],) = stage.run(model, [sample])
            sample |= reference.outputs[name]
        return reference


@dataclass
class Comparison(LayerStudy):
    weights: str
    codec_weights: str
    device: str
    is_reduced: bool
    outputs: list[dict[str, Any]] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    audio: np.ndarray | None = None  # end to end
    override: dict[str, str] = field(default_factory=dict)  # by layer

    @property
    def label(self) -> str:
        label = self.weights if self.weights == self.codec_weights else f"{self.weights}, codec {self.codec_weights}"
        for kind, count in Counter(self.override.values()).items():
            label += f", {count} layer{'s' * (count > 1)} in {kind}"
        return label

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "audio"}

    def add(self, stage: str, expected: Outputs, made: Outputs, least_db: float) -> None:
        for name, reference in expected.items():
            figures = output_figures(name, reference, made[name])
            self.outputs.append({"stage": stage, "output": name, "min_snr_db": least_db, **figures})
            if made[name].shape != reference.shape:
                self.faults.append(f"{stage}: {name} has shape {list(made[name].shape)}, not {list(reference.shape)}")
            elif not (np.isfinite(made[name]).all() and np.isfinite(reference).all()):
                self.faults.append(f"{stage}: {name} is not finite")
            elif figures["snr_db"] < least_db:
                self.faults.append(f"{stage}: {name} reaches {figures['snr_db']:.1f} dB, under {least_db:g}")


def _end_to_end(model: Model, study: Study, reference: Reference, forced: dict[str, Outputs]) -> np.ndarray:
    """The audio of the reference's sampled sequence, when each of this model's stages feeds the next."""
    sample = dict(reference.sample)
    with _discarding(model, reference.with_layers):
        for name, stage in study.stages.items():
            sample |= stage.run(model, [sample])[0] if stage.follows else forced[name]
    return sample["audio"]


def compare(
    model: Model, study: Study, reference: Reference, min_snr: float | None = None, has_backend: bool = False
) -> Comparison:
    """Without `min_snr`, each stage is held to the floor of its narrowest storage type."""
    is_reduced = has_backend or {model.weights, model.codec_weights, *model.overridden.values()} != {"f32"}
    comparison = Comparison(
        model.weights, model.codec_weights, device_label(model), is_reduced, override=model.overridden
    )
    forced: dict[str, Outputs] = {}
    for name, stage in study.stages.items():
        own = (kind for part in reference.parts[name] for kind in model.loader.own_storages(part))
        storage = min([model.codec_weights if stage.is_codec else model.weights, *own], key=FLOOR_DB.__getitem__)
        as_computed = "f16" if has_backend and storage == "f32" else storage  # an NPU has no float32
        least_db = min(FLOOR_DB[as_computed], stage.equal_db) if min_snr is None else min_snr
        with _listening(model, reference.with_layers) as layers:
            try:
                (forced[name],) = stage.run(model, [reference.sample])
                comparison.add(name, reference.outputs[name], forced[name], least_db)
            except JaxAudioError as error:  # a stage may itself refuse values that are not finite
                comparison.faults.append(f"{name}: {error}")
        comparison.add_layers(name, reference.layers[name], layers, as_computed)
    if forced.keys() == study.stages.keys():
        try:
            comparison.audio = _end_to_end(model, study, reference, forced)
            comparison.add(END_TO_END, {"audio": reference.sample["audio"]}, {"audio": comparison.audio}, -math.inf)
        except JaxAudioError as error:
            comparison.faults.append(f"{END_TO_END}: {error}")
    return comparison


def compare_storages(
    subject: Subject, reference: Reference, min_snr: float | None, **changes: Any
) -> Iterator[Comparison]:
    for weights, codec_weights in subject.storages:
        model = subject.load(weights=weights, codec_weights=codec_weights, **changes)
        comparison = compare(model, subject.study, reference, min_snr, subject.has_backend)
        del model
        yield comparison


def study_layers(subject: Subject, min_snr: float | None = None) -> tuple[Reference, list[Comparison]]:
    """Unless the user has chosen rungs, nothing is padded, so that every captured value is a real one."""
    chosen = {name: ladder.rungs for name, ladder in subject.unloaded.ladders.items()}
    # A cache's spare room is never captured, and sampling would compile again for each position that it gains.
    rungs = chosen if subject.options.get("rungs") else subject.exact_rungs(apart_from="capacity")
    reference = Reference.record(subject.load_reference(rungs=rungs), subject.study, subject.request(), True)
    return reference, list(compare_storages(subject, reference, min_snr, rungs=rungs))
