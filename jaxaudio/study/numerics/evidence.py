"""Evidence from outside jaxaudio: the tiny pack, upstream's own code, public values, and a listener."""

import math
import tempfile
import warnings
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxaudio.asr import Transcriber
from jaxaudio.errors import JaxAudioError, JaxAudioWarning
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model
from jaxaudio.models.checks import PublicValue, Unavailable
from jaxaudio.study.listening import listen
from jaxaudio.study.numerics.checks import Check
from jaxaudio.study.numerics.subject import Subject
from jaxaudio.study.packs import CaseResult, check_case, chosen_cases, open_pack, tiny_pack_of
from jaxaudio.study.upstream import record_pack


@dataclass(frozen=True)
class Outside:
    """What the user brings."""

    upstream: PathLike | None = None
    upstream_python: str | None = None
    save_pack: PathLike | None = None
    listen: Transcriber | str | None = None

    @property
    def asked_for(self) -> set[str]:
        given = {"official": (self.upstream, self.upstream_python, self.save_pack), "listen": (self.listen,)}
        return {name for name, values in given.items() if any(value is not None for value in values)}


def as_check(name: str, result: CaseResult) -> Check:
    worst = -math.inf if result.hard_faults else min(result.snr_db.values(), default=math.inf)
    details = {"snr_db": result.snr_db}
    return Check(name, result.name, worst, result.min_snr_db, stage=result.stage, faults=result.faults, details=details)


def _cases(name: str, model: Model, cases: list[dict[str, Any]]) -> Iterator[Check]:
    """Upstream took these inputs, so to refuse one is a fault, unless an extra is missing."""
    for case in cases:
        try:
            yield as_check(name, check_case(model, case))
        except JaxAudioError as error:
            if isinstance(error.__cause__, ImportError):
                yield Check(name, case["name"], stage=case["stage"], skipped=str(error))
            else:
                yield Check(name, case["name"], -math.inf, stage=case["stage"], faults=[str(error)])


def check_tiny_pack(subject: Subject, only: Collection[str] = ()) -> Iterator[Check]:
    """Run the family's tiny pack in float32, on the user's device and rungs."""
    if not (folder := tiny_pack_of(subject.unloaded)).is_dir():
        yield Check("pack", "cases", skipped=f"{subject.unloaded.family} ships with no pack")
        return
    model = open_pack(folder, **{name: subject.options.get(name) for name in ("device", "rungs", "batch_size")})
    yield from _cases("pack", model, cases := chosen_cases(model, only))
    if left := len(chosen_cases(model)) - len(cases):
        yield Check("pack", f"{left} other cases", skipped="left out by --only")


def check_upstream(subject: Subject, outside: Outside) -> Iterator[Check]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(outside.save_pack or Path(scratch, "pack")).absolute()
        checkout = None if outside.upstream is None else Path(outside.upstream)
        try:
            record_pack(subject.unloaded, folder, checkout, outside.upstream_python)
        except Unavailable as reason:
            if outside.save_pack is not None:
                raise JaxAudioError(f"There is no pack to save: {reason}") from reason
            yield Check("official", "package", skipped=str(reason))
            return
        model = replace(subject, name=str(folder), reference=None, reference_device=None).load_reference()
        yield from _cases("official", model, chosen_cases(model))


def against_public_value(value: PublicValue, model: Model, request: Any) -> Check:
    expected, check = np.array(value.expected), Check("public", value.what, stage=value.stage)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", JaxAudioWarning)  # of lengths that are cut short on purpose
            found = np.ravel(value.measure(model, request))[: len(expected)]
    except JaxAudioError as error:
        return replace(check, skipped=str(error))
    hits = np.count_nonzero(np.abs(found - expected[: len(found)]) <= value.tolerance)
    differs = bool(len(expected) - hits > value.misses_allowed)
    details = {"source": value.source, "expected": expected.tolist(), "found": found.tolist()}
    miss = "differs from {source}: {found}, not {expected}" + f" ± {value.tolerance:g}" * bool(value.tolerance)
    return replace(
        check, differs=differs, note=(miss if differs else "as in {source}").format(**details), details=details
    )


def fitting_values(subject: Subject) -> list[PublicValue]:
    model, request = subject.unloaded, subject.request()
    return [value for value in subject.study.public_values if not model.is_noise and value.fits(model, request)]


def check_public_values(subject: Subject) -> Iterator[Check]:
    if not (values := fitting_values(subject)):
        yield Check("public", "values", skipped="none is known for this checkpoint")
        return
    model = subject.load_reference()
    yield from (against_public_value(value, model, subject.request()) for value in values)


def check_by_listening(subject: Subject, transcriber: Transcriber | str) -> Iterator[Check]:
    """Measure the word error, with the storage types that the user would load."""
    settings = {name: value for name, value in subject.settings.items() if name != "text"}
    for weights, codec_weights in subject.storages:
        model = subject.load(weights=weights, codec_weights=codec_weights)
        hearing, what = listen(model, transcriber, **settings), f"{model.weights}, codec {model.codec_weights}"
        del model
        note = f"error rate {hearing.error_rate:.1%}"
        faults = [] if hearing.passed else [f"{note}, over {hearing.max_error_rate:.0%}"]
        yield Check("listen", what, stage="speech", faults=faults, note=note, details=asdict(hearing))
