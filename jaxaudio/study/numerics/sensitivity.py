"""Which layers a storage type harms most: each is lowered alone, in a model that is otherwise float32."""

import gc
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.models.checks import Study
from jaxaudio.nn.override import require_matching, split_at_commas
from jaxaudio.study.numerics.precision import Comparison, Reference
from jaxaudio.study.numerics.subject import Subject

DEFAULT_STORAGE = "int4"  # where keeping a few layers wide gains most


@dataclass(frozen=True)
class Harm:
    """What lowering one layer does to the stage that holds it."""

    layer: str
    stage: str
    storage: str
    snr_db: float  # of the stage's worst output
    outputs: list[dict[str, Any]] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def _chosen_layers(subject: Subject, patterns: Sequence[str]) -> dict[str, list[str]]:
    """By part. No stage runs the parts that are read on first use, which are the encoders."""
    model = subject.unloaded
    by_part = {part: model.loader.layers_in(part) for part in model.loader.parts}
    layers, owner = [name for names in by_part.values() for name in names], f"{model.name} that its stages run"
    chosen = {name for each in split_at_commas(patterns) or ["*"] for name in require_matching(each, layers, owner)}
    return {part: [name for name in names if name in chosen] for part, names in by_part.items()}


def _harm(model: Model, study: Study, reference: Reference, stage: str, layer: str, least_db: float) -> Harm:
    found = Comparison(model.weights, model.codec_weights, "", True)
    try:
        (made,) = study.stages[stage].run(model, [reference.sample])
        found.add(stage, reference.outputs[stage], made, least_db)
    except JaxAudioError as error:  # a stage may itself refuse values that are not finite
        found.faults.append(f"{stage}: {error}")
    worst = min((output["snr_db"] for output in found.outputs), default=-math.inf)
    return Harm(layer, stage, model.overridden[layer], worst, found.outputs, found.faults)


def harm_by_layer(subject: Subject, patterns: Sequence[str] = (), min_snr: float | None = None) -> Iterator[Harm]:
    """For each layer that matches one of `patterns`, or with none for all. Only its stage is loaded and run."""
    subject.check()
    if subject.has_backend or subject.unloaded.overridden:
        raise JaxAudioError("--sensitivity lowers each layer by itself, from float32. Leave out --override and --rknn.")
    if any(weights == "f32" and codec_weights in (None, "f32") for weights, codec_weights in subject.storages):
        raise JaxAudioError("--sensitivity lowers layers from f32. Name a narrower type, as in --weights int8.")
    layers, least_db = _chosen_layers(subject, patterns), -math.inf if min_snr is None else min_snr
    reference = Reference.record(subject.load_reference(), subject.study, subject.request())
    for part, names in layers.items():
        stage = next(stage for stage, parts in reference.parts.items() if part in parts)
        is_codec = subject.study.stages[stage].is_codec
        storages = ((codec if is_codec else None) or weights or DEFAULT_STORAGE for weights, codec in subject.storages)
        for storage in dict.fromkeys(storage for storage in storages if names and storage != "f32"):
            model = subject.open_reference(override=dict.fromkeys(names, storage))
            model.loader.switches = True  # before `programs` takes the weights' shapes
            gc.collect()  # the last model refers to itself, and this one needs its memory
            for layer in model.loader.overriding_in_turn(model.programs.weights, part):
                yield _harm(model, subject.study, reference, stage, layer, least_db)


def ranked(harms: Sequence[Harm]) -> dict[tuple[str, str], list[Harm]]:
    """The worst first, for each stage and storage type: decibels of logits and of audio cannot be compared."""
    groups: dict[tuple[str, str], list[Harm]] = {}
    for harm in harms:
        groups.setdefault((harm.stage, harm.storage), []).append(harm)
    return {key: sorted(group, key=lambda harm: harm.snr_db) for key, group in groups.items()}
