"""Checks that need no reference pack: in float32, the way a result is computed must not change it."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxaudio.errors import check_choice
from jaxaudio.models.base import Model
from jaxaudio.models.checks import EQUAL_DB, ForcedStage, Outputs, Pairs, Sample, Unavailable
from jaxaudio.runtime.program import Program, Variant
from jaxaudio.study.common import observed
from jaxaudio.study.numerics.metrics import agreement_db, pooled_db
from jaxaudio.study.numerics.precision import Comparison, Reference, compare_storages
from jaxaudio.study.numerics.subject import TEXTS, Subject

Shapes = set[tuple[str, str]]  # each program that ran, with its arguments' shapes


@dataclass(frozen=True)
class Check:
    check: str
    what: str
    snr_db: float | None = None
    min_snr_db: float = EQUAL_DB
    skipped: str | None = None  # the reason

    @property
    def passed(self) -> bool:
        return self.snr_db is None or self.snr_db >= self.min_snr_db


def _run(model: Model, stage: ForcedStage, groups: list[list[Sample]]) -> tuple[list[Outputs], Shapes]:
    shapes: Shapes = set()

    def note(program: Program, variant: Variant, call: Callable[[], Any]) -> Any:
        shapes.add((program.name, str(variant.arguments)))
        return call()

    with observed(model, note):
        return [outputs for samples in groups for outputs in stage.run(model, samples)], shapes


def _equal(
    check: str, name: str, stage: ForcedStage, runs: list[tuple[list[Outputs], Shapes]], if_same: str
) -> Iterator[Check]:
    """Two runs through the very same programs would agree whatever was wrong, so they prove nothing."""
    (expected, usual_shapes), (made, shapes) = runs
    if shapes == usual_shapes:
        yield Check(check, name, skipped=if_same)
        return
    for key in expected[0]:
        ratio = pooled_db((outputs[key] for outputs in expected), (outputs[key] for outputs in made))
        yield Check(check, f"{name} {key}", ratio, stage.equal_db)


def _pairs(check: str, pairs: Pairs, subject: Subject) -> Iterator[Check]:
    for name, pair in pairs.items():
        stage = subject.study.stages.get(name)
        yield Check(check, name, agreement_db(*map(np.asarray, pair)), stage.equal_db if stage else EQUAL_DB)


def _batched(model: Model, subject: Subject, first: Sample) -> Iterator[Check]:
    rest = [Reference.record(model, subject.study, subject.request(row)).sample for row in range(1, len(TEXTS))]
    samples = [first, *rest]
    for name, stage in subject.study.stages.items():
        runs = [_run(model, stage, [[sample] for sample in samples]), _run(model, stage, [samples])]
        yield from _equal("batched", name, stage, runs, "it takes one request at a time here")


def _peer(model: Model, subject: Subject, name: str) -> Iterator[Check]:
    try:
        yield from _pairs(name, subject.study.peers[name](model, TEXTS[0], subject.seed), subject)
    except Unavailable as reason:
        yield Check(name, "package", skipped=str(reason))


def check_model(
    subject: Subject, only: Collection[str] = (), min_snr: float | None = None
) -> Iterator[Check | Comparison]:
    """Every check, or those named in `only`."""
    study = subject.study
    names = ["batched", "streamed", *study.peers, "padded", "precision"]
    for name in only:
        check_choice("--only", name, names)
    wanted = set(only or names)
    model = subject.load_reference()
    reference = Reference.record(model, study, subject.request())
    alone = [[reference.sample]]
    if "batched" in wanted:
        yield from _batched(model, subject, reference.sample)
    if "streamed" in wanted:
        yield from _pairs("streamed", study.streamed(model, reference.sample), subject)
    for name in study.peers.keys() & wanted:
        yield from _peer(model, subject, name)
    if "padded" in wanted:
        padded = {name: _run(model, stage, alone) for name, stage in study.stages.items()}
        del model
        model = subject.load_reference(rungs=subject.exact_rungs())
        for name, stage in study.stages.items():
            runs = [_run(model, stage, alone), padded[name]]
            yield from _equal("padded", name, stage, runs, "this length fills its rungs; try other --seconds")
    del model
    if "precision" in wanted:
        yield from compare_storages(subject, reference, min_snr)
