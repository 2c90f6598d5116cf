"""A job run through the model's own engine, recipe and stages, with every call of a program left out.

So the padding is counted by the code that counts a real job's, and follows every rule of its scheduling.
"""

import copy
from collections import Counter, defaultdict
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxaudio.batch.input.rows import Row
from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.runtime.batching import BatchStage
from jaxaudio.runtime.calls import CallStage
from jaxaudio.runtime.decoding import DecodeStage
from jaxaudio.runtime.engine import Engine
from jaxaudio.runtime.job import Job
from jaxaudio.runtime.stages import Pending
from jaxaudio.study.planning.families import Family

_STATE = ()  # on the device, in a real job
_LATE_STEPS = 2  # on an accelerator, a later stage's call runs behind the decode calls that are queued


class _Outputs(np.ndarray):
    def copy_to_host_async(self) -> None:
        pass


class Rehearsal:
    """Afterwards `padding` is a job's, and `needs` has for each ladder the sizes asked of it, with their weights."""

    def __init__(self, family: Family, rows: list[Row]) -> None:
        self._family, model = family, family.model
        self.needs: defaultdict[str, Counter[int]] = defaultdict(Counter)
        engine = Engine(model.recipe, model.ladders["batch"].ending_at(model.batch_size))
        engine.usage.count = partial(self._count, engine.usage.count)  # type: ignore[method-assign]
        for stage in engine.stages:
            self._unplug(stage)
        jobs = self._jobs(rows)
        self._all_forced = all(row.request.force_seconds for row in rows)
        for job in jobs:
            engine.add(job)
        self._steps = 0
        while engine.jobs:
            self._steps += 1
            for job in engine.step():
                if job.error:
                    raise job.error
        self.padding = engine.usage.padding_shares()

    def _jobs(self, rows: list[Row]) -> list[Job]:
        jobs, self.problems = [], []
        for row in rows:
            try:
                jobs.append(self._family.model.prepare(self._family.request(row)))
            except JaxAudioError as error:
                self.problems.append(f"Line {row.line}: {error}")
        if not jobs:
            raise JaxAudioError(f"No row can be made. {self.problems[0]}")
        return jobs

    def warn_of_problems(self) -> None:
        if self.problems:
            warn(f"The model refuses {len(self.problems):,} of the rows that were tried. {self.problems[0]}")

    def _count(self, count: Any, stage: str, useful: int, total: int) -> None:
        count(stage, useful, total)
        if stage in self._family.spare_frames:
            self.needs["frames"][useful + self._family.spare_frames[stage]] += 1

    def _unplug(self, stage: Any) -> None:
        if isinstance(stage, DecodeStage):
            decoder = stage.decoder = copy.copy(stage.decoder)
            decoder.with_prompts = partial(self._prefill, decoder)  # type: ignore[method-assign]
            decoder.decode = partial(self._decode, decoder.steps_per_call)  # type: ignore[method-assign]
            stage._mover = SimpleNamespace(by_row=False, regroup=lambda *_, **__: _STATE)  # type: ignore[assignment]
            stage.open = partial(self._open, stage.open, decoder.steps_per_call)  # type: ignore[method-assign]
        elif isinstance(stage, CallStage):
            stage.step, stage.drains = partial(self._step, stage), stage._calls_per_step is None  # type: ignore[method-assign]
        else:
            stage.submit = _settled

    def _open(self, open_sequence: Any, steps: int, sequence: Any) -> Any:
        def begin() -> None:
            if not self._all_forced:  # the stage learns of a natural end only from the outputs
                sequence.steps_left += 2 * steps

        sequence.begin, sequence.receive = begin, lambda _: self._family.advance(sequence, steps)
        return open_sequence(sequence)

    def _prefill(self, decoder: Any, state: Any, prompts: list[Any], *_: Any) -> Any:
        for lengths, rows, rung in decoder.prefill_calls(prompts):
            self.needs["prefill"][max(lengths)] += rows
            self.needs["prefill_rows"][len(lengths)] += rung
        return _STATE

    def _decode(self, steps: int, state: Any, sequences: list[Any], rows: int) -> tuple[Any, np.ndarray]:
        self.needs["batch"][sum(len(sequence.slots) for sequence in sequences)] += 1
        self.needs["capacity"][max(each.length + min(steps, each.steps_left) for each in sequences)] += 1
        return _STATE, np.zeros(rows).view(_Outputs)

    def _step(self, stage: Any, more_coming: bool = False) -> bool:
        calls = stage._next_calls(more_coming)
        for call in calls if isinstance(stage, BatchStage) else ():
            self.needs["codec_frames"].update(self._family.codec_frames(entry.item) for entry in call.group)
            self.needs["codec_rows"][sum(stage.op.rows_of(entry.item) for entry in call.group)] += call.group[0].key
        is_late = stage._threads and self._family.model.backend.is_accelerator
        stage._calls.extend((self._steps + _LATE_STEPS * bool(is_late), call.group) for call in calls)
        while stage._calls and stage._calls[0][0] <= self._steps:
            for entry in stage._calls.popleft()[1]:
                entry.pending.settle(self._family.result(stage, entry.item))
        return bool(calls)


def _settled(work: Any, report: Any = None) -> Pending[np.ndarray]:
    (pending := Pending[np.ndarray]()).settle(np.zeros((1, 1), np.float32))
    return pending
