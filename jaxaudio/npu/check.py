"""Measuring each engine of a ladder on the board, beside the estimator in JAX."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.npu.ladder import OUTDATED, EngineLadder
from jaxaudio.npu.test_inputs import Estimator, StepInputs, probes
from jaxaudio.runtime.snr import snr_db

log = logging.getLogger(__name__)


@dataclass
class RungReport:
    frames: int
    snr_db: dict[str, float] = field(default_factory=dict)
    first_step_seconds: float | None = None  # includes loading the engine
    npu_step_seconds: float | None = None
    xla_step_seconds: float | None = None
    fault: str | None = None


def _seconds(step: Callable[..., np.ndarray], inputs: StepInputs) -> float:
    started = time.perf_counter()
    step(*inputs)
    return time.perf_counter() - started


def check_ladder(ladder: EngineLadder, estimator: Estimator, min_snr_db: float, repeats: int) -> Iterator[RungReport]:
    """Times are medians of `repeats` steps that fill the rung, with the NPU and XLA taking turns."""
    rungs = list(ladder.engines)
    for frames, below in zip(rungs, [0, *rungs], strict=False):
        log.info("Checking %s", ladder.engines[frames].path.name)
        report, cases = RungReport(frames), probes(frames, ladder.mel_channels, below)
        try:
            report.first_step_seconds = _seconds(ladder.step, cases["exact"])
            for case, inputs in cases.items():
                report.snr_db[case] = snr_db(estimator.step(*inputs), ladder.step(*inputs))
            turns = [[_seconds(step, cases["exact"]) for step in (ladder.step, estimator.step)] for _ in range(repeats)]
            report.npu_step_seconds, report.xla_step_seconds = map(statistics.median, zip(*turns, strict=True))
            if (record := ladder.engines[frames].record) and record.is_outdated:
                report.fault = OUTDATED
            elif min(report.snr_db.values()) < min_snr_db:
                report.fault = f"It falls short of {min_snr_db:g} dB."
        except JaxAudioError as error:
            report.fault = str(error)
        finally:
            ladder.close()
        yield report
