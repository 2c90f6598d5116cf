"""A job's padding on a model's ladders, and the rungs that would leave the least for a number of programs."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.rungs import least_padded
from jaxaudio.study.planning.families import Family, family_of
from jaxaudio.study.planning.rehearsal import Rehearsal
from jaxaudio.study.planning.sample import Sample

_MOST_RUNGS = 10  # that are tried for one ladder
_PROGRAM_WORTH = 0.0002  # the share of a stage's work that one more program has to save


def _usable(model: Model, name: str) -> Ladder:
    """The rungs that the batch size leaves."""
    ladder = model.ladders[name]
    if name == "batch":
        return ladder.ending_at(model.batch_size)
    return Ladder(ladder.up_to_fit(model.batch_size)) if name.endswith("_rows") else ladder


def _program_count(family: Family, sizes: Mapping[str, Any]) -> Any:
    return sum(math.prod(sizes[name] for name in ladders) for ladders in family.programs)


def _options(model: Model, name: str, needs: Counter[int]) -> list[Ladder]:
    """The present ladder, then the best of each size. Rungs are as round as the defaults, which suit the kernels."""
    present = _usable(model, name)
    if not needs:
        return [present, Ladder([present.top])]
    multiple = math.gcd(*model.backend.choose(model.traits.defaults).rungs[name], 128 if name == "capacity" else 8)
    sizes, weights = np.array(list(needs.items())).T
    best = (Ladder(least_padded(sizes, count + 1, multiple, weights)) for count in range(_MOST_RUNGS))
    return list(dict.fromkeys([present, *best]))


def _proposed(family: Family, rehearsal: Rehearsal, programs: int) -> dict[str, Ladder]:
    """Tries every combination of the ladders' options, each along an axis of its own.

    The least padding summed over the stages wins. Where the programs allow it, no stage gets more than it has.
    """
    names = list(dict.fromkeys(name for ladders in family.stages.values() for name in ladders))
    options = {name: _options(family.model, name, rehearsal.needs[name]) for name in names}
    sizes, savings = {}, {}
    for name, indices in zip(names, np.ix_(*(range(len(options[name])) for name in names)), strict=True):
        needs = rehearsal.needs[name].items()
        work = np.array([sum(ladder.fit(need) * weight for need, weight in needs) or 1 for ladder in options[name]])
        savings[name] = (work[0] / work).astype(np.float32)[indices]
        sizes[name] = np.array([len(ladder.rungs) for ladder in options[name]], np.int32)[indices]
    counts = _program_count(family, sizes)
    if programs < counts.min():
        raise JaxAudioError(f"{family.model.name} needs at least {counts.min()} programs. Raise --programs.")
    cost = np.where(counts <= programs, _PROGRAM_WORTH * counts, np.inf)
    for stage, padding in rehearsal.padding.items():
        saving = math.prod(savings[name] for name in family.stages[stage])
        cost += 1 - (1 - padding) * saving + (saving < 1) * (programs >= counts.flat[0])
    chosen = np.unravel_index(cost.argmin(), cost.shape)
    return {name: options[name][index] for name, index in zip(names, chosen, strict=True)}


def _report(family: Family, rehearsal: Rehearsal) -> dict[str, Any]:
    ladders = family.model.ladders
    return {
        "rungs": " ".join(f"{name}={','.join(map(str, ladder))}" for name, ladder in ladders.items()),
        "programs": _program_count(family, {name: len(_usable(family.model, name).rungs) for name in ladders}),
        "padding": rehearsal.padding,
    }


def plan_ladders(model: Model, sample: Sample, programs: int | None) -> dict[str, Any]:
    """`programs` is the most that the proposal may have; by default, as many as the present ladders have."""
    family = family_of(model)
    rows = sample.within(family.slot_seconds * model.batch_size, family.longest_seconds)
    rehearsal = Rehearsal(family, rows)
    rehearsal.warn_of_problems()
    current = _report(family, rehearsal)
    programs = programs or current["programs"]
    options = replace(model.options, rungs=model.ladders | _proposed(family, rehearsal, programs))
    family = family_of(type(model)(model.checkpoint, options))
    proposed = _report(family, Rehearsal(family, rows))
    if programs >= current["programs"] and sum(proposed["padding"].values()) > sum(current["padding"].values()):
        proposed = current  # rungs also change what shares a call, which only the second rehearsal shows
    facts = {"model": model.name, "platform": model.backend.platform, "batch_size": model.batch_size}
    counts = {"rows": sample.total, "rows_rehearsed": len(rows), "lengths_from": sample.sources}
    return facts | counts | {"current": current, "proposed": proposed}
