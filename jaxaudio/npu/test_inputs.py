"""Comparing an engine with the estimator in JAX, on inputs like those of a real utterance."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxaudio.npu.contract import BRANCHES

if TYPE_CHECKING:
    from jaxaudio.npu.graph import Graph

# Float16 rounding alone leaves 44 dB or more; the compiler's known faults give 34 dB or less.
MIN_SNR_DB = 40.0


class StepInputs(NamedTuple):
    x: np.ndarray
    mu: np.ndarray
    cond: np.ndarray
    spks: np.ndarray
    t: float
    mask: np.ndarray


@dataclass(frozen=True)
class Estimator:
    """What building and checking need of a model."""

    checkpoint: str
    mel_channels: int
    sha256: Callable[[], str]
    graph: Callable[[int], "Graph"]  # for a length in frames
    step: Callable[..., np.ndarray]  # in JAX, from `StepInputs`
    wide_blocks: Callable[[], list[int]] = list  # whose attention logits may pass the range of float16


def probe(frames: int, mel_channels: int, t: float) -> StepInputs:
    """Seeded noise at the scale of each input, with a prompt in the first third and an unconditioned second row."""
    x, mu, cond = np.random.default_rng(frames).standard_normal((3, 1, mel_channels, frames), np.float32)
    cond = np.where(np.arange(frames) < frames // 3, 2 * cond - 4, np.float32(0))
    mu, cond, spks = (np.concatenate([array, np.zeros_like(array)]) for array in (mu, cond, mu[..., -1]))
    return StepInputs(np.concatenate([x, x]), mu, cond, spks, t, np.ones((BRANCHES, frames), np.float32))


def probes(rung: int, mel_channels: int, rung_below: int = 0) -> dict[str, StepInputs]:
    """One that fills the rung and one that leaves up to half of it as padding, at two of the flow's timesteps."""
    return {
        "exact": probe(rung, mel_channels, 1 - math.cos(0.4 * math.pi)),
        "padded": probe(max(rung // 2, rung_below) + 1, mel_channels, 1 - math.cos(0.1 * math.pi)),
    }
