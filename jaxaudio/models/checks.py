"""What a family gives `verify`: its folder's `checks.py` exports PACK_STAGES, and a `Study` named STUDY.
Beside it, the folder `tiny_pack` holds a reference pack.

Rounding can send a sampled sequence another way, after which nothing can be compared. So one model draws a sample, and
every stage of every model is then fed that same sample: it is teacher-forced.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxaudio.runtime.decoder import Decoder, Seq
from jaxaudio.runtime.decoding import DecodeStage
from jaxaudio.runtime.job import Usage
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.stages import Out, Stage, Steps

Arrays = Mapping[str, np.ndarray]
Params = dict[str, Any]
# Runs one case of a reference pack: (model, params, inputs) to outputs.
PackStage = Callable[[Any, Params, Arrays], Mapping[str, Any]]
Sample = dict[str, Any]  # a request's sampled sequence, and then what each stage has made of it
Outputs = dict[str, np.ndarray]  # without padding; "logits" is [steps, choices], and "audio" is samples
Pairs = dict[str, tuple[np.ndarray, np.ndarray]]  # two results that should be equal, by stage
Span = tuple[int, int, int]  # a row, and where a stretch of its positions starts and ends
EQUAL_DB = 80.0


class Unavailable(Exception):
    """A comparison cannot be made here. The message says why."""


@dataclass(frozen=True)
class ForcedStage:
    run: Callable[[Any, list[Sample]], list[Outputs]]  # (model, samples), which it runs together where the model would
    follows: bool = False  # it reads an earlier stage's output, and not only what was sampled
    is_codec: bool = False  # its storage is `codec_weights`
    equal_db: float = EQUAL_DB


@dataclass(frozen=True, kw_only=True)
class PublicValue:
    """Numbers that another project made with the published weights. Both functions take the model and the request."""

    what: str
    stage: str
    source: str  # repository, file and commit
    fits: Callable[[Any, Any], bool]  # whether it holds for this checkpoint; the model is not loaded yet
    measure: Callable[[Any, Any], Any]  # ours, which may go on past `expected`
    expected: Sequence[float]
    tolerance: float = 0.0
    misses_allowed: int = 0


class ProbedCall(NamedTuple):
    """One call of a program, and one of the values [rows, positions, ...] that it gave `capture`."""

    model: Any
    items: list[Any]  # a prefill's prompts, a decode call's slots, or a stage's items; [None] in serial work
    arguments: tuple[Any, ...]
    results: Any
    name: str
    positions: int


class RealParts(NamedTuple):
    """Which parts of a program's values are not padding."""

    spans: Callable[[ProbedCall], Iterable[list[Span]]]  # for each item, one for each branch of its guidance
    are_apart: bool = False  # each value stands alone, as a solver's steps do, and does not continue the last


def first_positions(counts: Any, rows: Iterable[int] | None = None) -> list[list[Span]]:
    """The first `counts` [rows] positions of each row, or of the chosen `rows`."""
    counts = np.asarray(counts)
    return [[(row, 0, counts[row])] for row in (range(len(counts)) if rows is None else rows)]


def decoded_positions(counter: str) -> RealParts:
    """For a decode program, whose state has its rows' lengths in the field `counter`."""

    def spans(call: ProbedCall) -> list[list[Span]]:
        before, after = (np.asarray(getattr(state, counter)) for state in (call.arguments[0], call.results[0]))
        return first_positions(after - before, call.items)

    return RealParts(spans)


@dataclass(frozen=True, kw_only=True)
class Study:
    """Every function takes the model first."""

    example: Callable[[Any, str, int, float], Any]  # (text, seed, seconds) to a small request of that length
    sample: Callable[[Any, Any], Sample]  # from a request
    stages: Mapping[str, ForcedStage]  # in order; each one's outputs join the sample for those after it
    streamed: Callable[[Any, Sample], Pairs]  # whole, and in pieces
    public_values: Sequence[PublicValue] = ()
    real_parts: Mapping[str, RealParts] = field(default_factory=dict)  # by the program's name


def run_on(stage: Stage, parts: Iterable[Steps[Out]]) -> list[Out]:
    """Run parts of a recipe together, on one stage and with no engine."""
    parts = list(parts)
    waiting: dict[Steps[Out], Callable[[], object]] = dict.fromkeys(parts, lambda: True)
    results = {}
    while waiting:
        stage.step()
        for steps in list(waiting):
            try:
                while waiting[steps]():
                    waiting[steps] = next(steps)
            except StopIteration as stop:
                results[steps] = stop.value
                del waiting[steps]
    return [results[steps] for steps in parts]


def decoded(decoder: Decoder[Seq], sequence: Seq) -> Seq:
    stage = DecodeStage(decoder, Ladder([1]), Usage())
    with stage.open(sequence):
        while not sequence.ended:
            stage.step()
    return sequence


def prefilled(decoder: Decoder, prompts: list[Any], rows: int, length: int) -> Any:
    """A state with each prompt in its own row, and room for `length` positions."""
    return decoder.with_prompts(None, prompts, list(range(len(prompts))), rows, decoder.capacities.fit(length))
