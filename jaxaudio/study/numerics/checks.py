"""Checks that need no reference pack: in float32, the way a result is computed must not change it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxaudio.models.base import Model
from jaxaudio.models.checks import EQUAL_DB, ForcedStage, Outputs, Sample
from jaxaudio.runtime.program import Program, Variant
from jaxaudio.study.common import observed
from jaxaudio.study.numerics.metrics import agreement_db, pooled_db
from jaxaudio.study.numerics.precision import Comparison, Reference, compare_storages
from jaxaudio.study.numerics.subject import TEXTS, Subject

SELF_CHECKS = ("batched", "streamed", "padded", "precision")
Shapes = set[tuple[str, str]]  # each program that ran, with its arguments' shapes


@dataclass(frozen=True)
class Check:
    check: str  # as `--only` names it
    what: str
    snr_db: float | None = None
    min_snr_db: float = EQUAL_DB
    skipped: str | None = None  # the reason
    stage: str = ""
    faults: Sequence[str] = ()
    differs: bool = False  # from a source that is itself untried, so it counts neither way
    note: str = ""
    details: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of_ratio(cls, check: str, what: str, stage: str, ratio: float, least_db: float) -> "Check":
        faults = [] if ratio >= least_db else [f"{ratio:.1f} dB, under {least_db:g}"]
        return cls(check, what, ratio, least_db, stage=stage, faults=faults)

    @property
    def passed(self) -> bool:
        return not self.faults

    @property
    def counts(self) -> bool:
        return not (self.skipped or self.differs)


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
        yield Check(check, name, skipped=if_same, stage=name)
        return
    for key in expected[0]:
        ratio = pooled_db((outputs[key] for outputs in expected), (outputs[key] for outputs in made))
        yield Check.of_ratio(check, f"{name} {key}", name, ratio, stage.equal_db)


def _streamed(model: Model, subject: Subject, sample: Sample) -> Iterator[Check]:
    for name, pair in subject.study.streamed(model, sample).items():
        yield Check.of_ratio("streamed", name, name, agreement_db(*pair), subject.study.stages[name].equal_db)


def _batched(model: Model, subject: Subject, first: Sample) -> Iterator[Check]:
    rest = [Reference.record(model, subject.study, subject.request(row)).sample for row in range(1, len(TEXTS))]
    samples = [first, *rest]
    for name, stage in subject.study.stages.items():
        runs = [_run(model, stage, [[sample] for sample in samples]), _run(model, stage, [samples])]
        yield from _equal("batched", name, stage, runs, "it takes one request at a time here")


def check_against_itself(
    subject: Subject, wanted: Collection[str], min_snr: float | None = None
) -> Iterator[Check | Comparison]:
    """Run the checks of SELF_CHECKS that are in `wanted`."""
    study, model = subject.study, subject.load_reference(rungs=subject.batching_rungs())
    reference = Reference.record(model, study, subject.request())
    alone = [[reference.sample]]
    if "batched" in wanted:
        yield from _batched(model, subject, reference.sample)
    if "streamed" in wanted:
        yield from _streamed(model, subject, reference.sample)
    if "padded" in wanted:
        padded = {name: _run(model, stage, alone) for name, stage in study.stages.items()}
        del model
        model = subject.load_reference(rungs=subject.exact_rungs())
        for name, stage in study.stages.items():
            runs = [_run(model, stage, alone), padded[name]]
            yield from _equal("padded", name, stage, runs, "this length fills its rungs; try other --seconds")
    del model
    if "precision" in wanted:
        yield from compare_storages(subject.with_default_storage(), reference, min_snr)
