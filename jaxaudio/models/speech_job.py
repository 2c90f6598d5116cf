"""A request for speech in an engine: its segments, and their samples put in order and brought to speed."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxaudio.audio.sound import Audio, check_finite
from jaxaudio.audio.tempo import Tempo
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.runtime.job import Job
from jaxaudio.runtime.stages import Pending

_UNREAD_SECONDS = 30


class Segments:
    """What a request says, in parts that are spoken one by one. They are made as they begin."""

    is_whole = True  # or else `count` may still grow
    error: Exception | None = None

    def __init__(self, contents: Iterable[Any], count: int) -> None:
        self.contents, self.count = iter(contents), count

    def start(self, job: Job) -> None:
        """The job has entered an engine."""


@dataclass(eq=False)
class Segment:
    index: int
    content: Any
    parts: deque[np.ndarray | Pending[np.ndarray]] = field(default_factory=deque)
    has_ended: bool = False

    def write(self, samples: np.ndarray | Pending[np.ndarray]) -> None:
        """Its next samples. Those still to come are not checked here: their `Op` can do that off this thread."""
        if isinstance(samples, np.ndarray):
            check_finite(samples)
        self.parts.append(samples)


class SpeechJob(Job):
    """Its result is an `Audio`, which has no samples if the reader takes them as pieces."""

    request: SpeechRequest

    def __init__(
        self, request: SpeechRequest, stream: bool, segments: Segments, sample_rate: int, is_noise: bool
    ) -> None:
        super().__init__(request, stream)
        self.segments, self.progress = segments, (0, segments.count)
        self.truncated = False
        self.in_pieces = stream  # set it before the job is added to get a whole text's audio as its segments end
        self.speed = request.speed  # that the samples are brought to; 1 if the recipe has done that
        self._sample_rate, self._is_noise = sample_rate, is_noise
        self._tempo: Tempo | None = None
        self._open: deque[Segment] = deque()
        self._parts: list[np.ndarray] = []

    def start(self) -> None:
        self._tempo = None if self.speed == 1 else Tempo(self.speed, self._sample_rate)
        self.segments.start(self)

    @property
    def has_segments(self) -> bool:
        # In this order: text that arrives on another thread raises the count until it is whole.
        return not self.segments.is_whole or self.segments_begun < self.segments.count

    def can_begin(self, running: int, batch_size: int) -> bool:
        """A whole text's segments go together. A stream's go one by one, so that the one being heard comes first."""
        has_room = running < (1 if self.stream else batch_size)
        return has_room and self.segments_begun < self.segments.count and not self.is_behind

    def begin_segment(self) -> Segment:
        self._open.append(Segment(self.segments_begun, next(self.segments.contents)))
        self.segments_begun += 1
        self.stage = "speaking"
        return self._open[-1]

    def end_segment(self, segment: Segment) -> None:
        segment.has_ended = True

    @property
    def is_behind(self) -> bool:
        return self.stream and sum(map(len, list(self.pieces))) >= _UNREAD_SECONDS * self._sample_rate

    @property
    def awaits_input(self) -> bool:
        return not self.segments.is_whole

    def collect(self) -> bool:
        if self.segments.error:
            raise self.segments.error
        while self._open:
            parts = self._open[0].parts
            while parts and (isinstance(parts[0], np.ndarray) or parts[0].done):
                part = parts.popleft()
                samples = part if isinstance(part, np.ndarray) else part.result()
                self._emit(self._tempo.write(samples) if self._tempo and len(samples) else samples)
            if parts or not self._open[0].has_ended:
                return False
            self.report(self._open.popleft().index + 1, self.segments.count)
        return True

    def _emit(self, samples: np.ndarray) -> None:
        if len(samples):
            (self.pieces if self.in_pieces else self._parts).append(samples)
            self.has_news = True

    def finish(self) -> Audio:
        if self._tempo:
            self._emit(self._tempo.close())
        parts, self._parts = self._parts, []
        return self.audio(parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, np.float32), *parts]))

    def audio(self, samples: np.ndarray) -> Audio:
        return Audio(samples, self._sample_rate, self.truncated, self.request.seed, self._is_noise)
