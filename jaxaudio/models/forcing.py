"""What a family gives the numerics instruments. Its folder's `study.py` exports a `Study` named STUDY.

Rounding can send a sampled sequence another way, after which nothing can be compared. So one model samples a take, and
every stage of every model is then fed that same take: it is teacher-forced.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Take = dict[str, Any]  # a request's sampled sequence, and then what each stage has made of it
Outputs = dict[str, np.ndarray]  # without padding; "logits" is [steps, choices], and "audio" is samples
Pairs = dict[str, tuple[np.ndarray, np.ndarray]]  # two results that should be equal, by stage
EQUAL_DB = 80.0


class Unavailable(Exception):
    """A comparison cannot be made here. The message says why."""


@dataclass(frozen=True)
class Stage:
    run: Callable[[Any, list[Take]], list[Outputs]]  # (model, takes), which it runs together where the model would
    follows: bool = False  # it reads an earlier stage's output, and not only what was sampled
    is_codec: bool = False  # its storage is `codec_weights`
    equal_db: float = EQUAL_DB


@dataclass(frozen=True, kw_only=True)
class Study:
    """Every function takes the model first."""

    example: Callable[[Any, str, int, float], Any]  # (text, seed, seconds) to a small request of that length
    sample: Callable[[Any, Any], Take]  # from a request
    stages: Mapping[str, Stage]  # in order; each one's outputs join the take for those after it
    streamed: Callable[[Any, Take], Pairs]  # whole, and in pieces
    peers: Mapping[str, Callable[[Any, str, int], Pairs]] = field(default_factory=dict)  # (text, seed): theirs, ours
