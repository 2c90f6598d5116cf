"""Handing rows to workers, here or on other machines, and taking back what they make."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple, Protocol

from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.quality import Takes
from jaxaudio.batch.store import CannotWrite
from jaxaudio.errors import describe
from jaxaudio.runtime.job import Usage

log = logging.getLogger(__name__)
MAX_LOSSES = 4  # of workers, while they held one row
_GATHER_SECONDS = 0.04  # where rows end many at a time, those within this are recorded together, which costs less


class Worker(Protocol):
    name: str
    depth: int  # how many rows it can hold; 0 until its model is loaded
    is_local: bool  # one in a cluster may never get a machine, so no rows are kept for it while it starts
    usages: list[Usage]

    def submit(self, rows: list[Row]) -> None: ...

    def stop(self) -> None: ...

    def join(self) -> None: ...


class Report(NamedTuple):
    """A worker's first report announces it. One with a `failure` is its last."""

    worker: Worker
    outcomes: Sequence[Outcome] = ()
    failure: BaseException | None = None


def gather(reports: "SimpleQueue[Report]", patience: float) -> list[Report]:
    """All the reports there are, having waited at most `patience` seconds for the first."""
    gathered = []
    with suppress(Empty):
        gathered.append(reports.get(timeout=patience))
        if len(gathered[0].outcomes) > 1:
            time.sleep(_GATHER_SECONDS)
        gathered += [reports.get() for _ in range(reports.qsize())]
    return gathered


class Dispatcher:
    """Each row is with one worker at a time, and only that worker's outcome counts, so none is delivered twice."""

    def __init__(self, takes: Takes) -> None:
        self.reports: SimpleQueue[Report] = SimpleQueue()
        self.made: Counter[str] = Counter()  # by worker
        self.unfinished = 0  # rows that it has been given
        self._takes = takes
        self._queued: deque[Row] = deque()
        self._returned: deque[Row] = deque()  # by a lost worker, or for another take
        self._losses: Counter[int] = Counter()  # by line
        self._workers: dict[Worker, None] = {}
        self._held: dict[Worker, dict[int, Row]] = {}  # by living worker and line
        self._failure: BaseException | None = None

    @property
    def room(self) -> int:
        """How many more rows the workers could take now."""
        free = sum(max(0, worker.depth - len(held)) for worker, held in self._held.items())
        return max(0, free - len(self._queued) - len(self._returned))

    def hand_out(self, rows: list[Row], to_come: float) -> None:
        """`to_come` more rows will follow. Near the end each worker holds only its share, so they finish together."""
        self._queued += rows
        self.unfinished += len(rows)
        sharing = {worker: held for worker, held in self._held.items() if worker.depth or worker.is_local}
        left = self.unfinished + to_come
        if self._failure and left and (isinstance(self._failure, CannotWrite) or not self._held):
            raise self._failure
        for worker, held in sharing.items():
            room = math.ceil(min(worker.depth, left / len(sharing))) - len(held)
            own = [self._returned.popleft() for _ in range(min(room, len(self._returned)))]
            own += [self._queued.popleft() for _ in range(min(room - len(own), len(self._queued)))]
            if own:
                held.update((row.line, row) for row in own)
                worker.submit(own)

    def collect(self, patience: float) -> list[tuple[Row, Outcome]]:
        """The rows that have ended. A failure that stops the job is raised by `hand_out`, once they are recorded."""
        ended: list[tuple[Row, Outcome]] = []
        for report in gather(self.reports, patience):
            ended += self._receive(report)
            if report.failure and not isinstance(self._failure, CannotWrite):
                self._failure = report.failure
        self.unfinished -= len(ended)
        return ended

    def close(self) -> None:
        while not self.reports.empty():
            self._workers[self.reports.get().worker] = None
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.join()

    def padding_shares(self) -> dict[str, float]:
        everyone = Usage()
        for usage in (usage for worker in self._workers for usage in worker.usages):
            for stage, total in usage.total.copy().items():  # its engine may be adding a stage
                everyone.count(stage, usage.useful[stage], total)
        return everyone.padding_shares()

    def _receive(self, report: Report) -> list[tuple[Row, Outcome]]:
        worker = report.worker
        if worker not in self._workers:
            self._workers[worker], self._held[worker] = None, {}
        if worker not in self._held:
            return []
        ended = [(self._held[worker].pop(outcome.line), outcome) for outcome in report.outcomes]
        ended = self._review(ended + self._lose(worker, report.failure) if report.failure else ended)
        self.made[worker.name] += sum(not (outcome.error or outcome.rejected) for _, outcome in ended)
        return ended

    def _review(self, takes: list[tuple[Row, Outcome]]) -> list[tuple[Row, Outcome]]:
        """The rows that need no other take. The rest go before any new row, so that few takes are held."""
        reviewed = [self._takes.review(row, take) for row, take in takes]
        self._returned += (row for row, outcome in reviewed if outcome is None)
        return [(row, outcome) for row, outcome in reviewed if outcome is not None]

    def _lose(self, worker: Worker, failure: BaseException) -> list[tuple[Row, Outcome]]:
        """Its rows go to the others, except any that seems to be what kills workers."""
        worker.stop()
        rows = self._held.pop(worker).values()
        if self._held and not isinstance(failure, CannotWrite):
            log.warning("%s has stopped; others take its %d rows. %s", worker.name, len(rows), describe(failure))
        self._losses.update(row.line for row in rows)
        self._returned += (row for row in rows if self._losses[row.line] < MAX_LOSSES)
        error = f"{MAX_LOSSES} workers stopped while they held this row. {describe(failure)}"
        return [(row, Outcome(row.line, error)) for row in rows if self._losses[row.line] >= MAX_LOSSES]
