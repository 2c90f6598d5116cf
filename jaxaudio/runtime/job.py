"""One request on its way through an engine, and the count of the work done for it."""

from collections import Counter, deque
from typing import Any

import numpy as np

from jaxaudio.runtime.ladder import MAX_RUNG


class Usage:
    """For each stage, how much of the work done was real and how much was padding."""

    def __init__(self) -> None:
        self.useful: Counter[str] = Counter()
        self.total: Counter[str] = Counter()

    def count(self, stage: str, useful: int, total: int) -> None:
        self.useful[stage] += useful
        self.total[stage] += total

    def padding_shares(self) -> dict[str, float]:
        return {stage: 1 - self.useful[stage] / total for stage, total in self.total.items() if total}


class Job:
    """`Model.prepare` makes it, having done the host's share of the work.

    The engine takes it through the stages a segment at a time. Here the request is the one segment.
    """

    def __init__(self, request: Any, stream: bool = False) -> None:
        self.request = request
        self.stream = stream
        self.pieces: deque[np.ndarray] = deque()  # samples made and not yet taken; a stream's reader pops them
        self.input_tokens = self.output_tokens = 0
        self.rows, self.longest = 1, MAX_RUNG  # the most that it decodes at once, and the most positions in one of them
        self.stage = "waiting"
        self.progress = (0, 0)  # within the stage: units done, and the most there can be
        self.segments_begun = 0
        self.has_news = False  # new samples or progress, which the next step reports
        self.done = False
        self.is_abandoned = False  # nobody will read it, so the next step drops it
        self.result: Any = None
        self.error: BaseException | None = None

    def report(self, done: int, most: int) -> None:
        self.progress, self.has_news = (done, most), True

    def start(self) -> None:
        """It has entered an engine."""

    @property
    def has_segments(self) -> bool:
        """Whether any are still to begin, ready or not."""
        return not self.segments_begun

    def can_begin(self, running: int, batch_size: int) -> bool:
        """Whether another segment may begin beside the `running` ones."""
        return self.has_segments

    def begin_segment(self) -> Any:
        self.segments_begun += 1
        return self.request

    def end_segment(self, segment: Any) -> None:
        """The recipe has returned."""

    @property
    def is_behind(self) -> bool:
        """Whether its reader has left so much unread that it should rest."""
        return False

    @property
    def awaits_input(self) -> bool:
        return False

    def collect(self) -> bool:
        """Take in what the stages have finished. True if nothing is outstanding."""
        return True

    def finish(self) -> Any:
        """The result, once every segment has ended."""
        raise NotImplementedError
