"""Choosing rungs: which engines fit together, and which lengths waste the least on padding."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.files import PathLike, read_text
from jaxaudio.npu.contract import FRAME_MULTIPLE, MAX_FRAMES
from jaxaudio.npu.residency import fit_together
from jaxaudio.runtime.rungs import least_padded

FRAMES_PER_SECOND = 50
MAX_ENGINES_TO_COMBINE = 16


def always_fitting(costs_mib: Mapping[int, int], budget_mib: int) -> int:
    """How many engines fit together, whichever they are."""
    dearest = sorted(costs_mib.values(), reverse=True)
    return sum(fit_together(dearest[: count + 1], budget_mib) for count in range(len(dearest)))


def fitting_sets(costs_mib: Mapping[int, int], budget_mib: int) -> list[tuple[int, ...]] | None:
    """The sets of rungs that fit together and have no room for another; None if there are too many to try."""
    if len(costs_mib) > MAX_ENGINES_TO_COMBINE:
        return None

    def fits(*rungs: int) -> bool:
        return fit_together((costs_mib[rung] for rung in rungs), budget_mib)

    return [
        rungs
        for count in range(len(costs_mib), 0, -1)
        for rungs in itertools.combinations(sorted(costs_mib), count)
        if fits(*rungs) and not any(fits(*rungs, other) for other in costs_mib if other not in rungs)
    ]


@dataclass(frozen=True)
class Waste:
    rungs: list[int]
    real_frames: int  # of the utterances that some rung holds
    padded_frames: int
    too_long: int  # utterances left to XLA


def waste(lengths: np.ndarray, rungs: Sequence[int]) -> Waste:
    ladder = np.array(sorted(rungs))
    served = lengths[lengths <= ladder[-1]]
    padding = ladder[np.searchsorted(ladder, served)] - served
    return Waste(ladder.tolist(), int(served.sum()), int(padding.sum()), len(lengths) - len(served))


def best_rungs(lengths: np.ndarray, count: int) -> list[int]:
    """At most `count` rungs that hold every length up to MAX_FRAMES with the fewest padded frames."""
    if not (served := lengths[lengths <= MAX_FRAMES]).size:
        raise JaxAudioError(f"Every length is over {MAX_FRAMES} frames, the most that an engine can hold.")
    return least_padded(served, count, FRAME_MULTIPLE)


def _frames_in(cell: str, in_seconds: bool) -> int | None:
    if not re.fullmatch(r"(?i)\d{0,9}\.?\d{1,20}(e[-+]?\d\d?)?", cell) or not 0 < float(cell) < 1e9:
        return None
    if in_seconds:
        return math.ceil(round(float(cell) * FRAMES_PER_SECOND, 6)) or 1
    could_be_thousands = re.fullmatch(r"\d{1,3}\.\d{3}", cell)
    return int(float(cell)) if float(cell).is_integer() and not could_be_thousands else None


def read_lengths(path: PathLike, in_seconds: bool = False) -> np.ndarray:
    """Frames, from one length on each line. Above the first, lines that start with a letter are a heading."""
    lengths: list[int] = []
    heading: list[str] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        cell = re.sub(r"""[\s"',;|]+""", " ", line).strip()
        if cell.partition(" ")[0] in ("", "#"):
            continue
        if frames := _frames_in(cell, in_seconds):
            lengths.append(frames)
        elif cell[0].isalpha() and not lengths:
            heading.append(line.strip())
        else:
            unit = "seconds, such as 3.5" if in_seconds else "frames, such as 175 (for seconds, add --seconds)"
            raise JaxAudioError(f"Line {number} of {path} is {line.strip()!r:.60}. Write one length a line, in {unit}.")
    if not lengths:
        raise JaxAudioError(f"{path} holds no lengths. Write one number a line, with no other column.")
    if len(heading) > 1:
        warn(f"The {len(heading)} lines down to {heading[-1]!r:.60} in {path} were taken for a heading.")
    return np.array(lengths)
