"""A request for speech in an engine: its segments, and their samples put in order, brought to speed and timed."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxaudio.audio.sound import Audio, Timing, check_finite
from jaxaudio.audio.tempo import Tempo
from jaxaudio.models.script import Script
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.runtime.job import Job
from jaxaudio.runtime.stages import Pending

_UNREAD_SECONDS = 30


class Segments:
    """What a request says, in parts that are spoken one by one. They are made as they begin."""

    is_whole = True  # or else `count` may still grow
    error: Exception | None = None

    def __init__(self, contents: Iterable[Any], count: int, script: Script | None = None) -> None:
        """Each is a chunk of `script`. Without one there are no pauses and no timings."""
        self.contents, self.count, self.script = iter(contents), count, script or Script()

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
    outputs: dict[str, dict[int, np.ndarray]] | None = None  # those that were asked for, by name and segment
    # Without it, the result has no samples. They stay in `parts`, uncopied, and hold their calls' outputs in memory.
    joins_parts = True

    def __init__(
        self, request: SpeechRequest, stream: bool, segments: Segments, sample_rate: int, is_noise: bool
    ) -> None:
        super().__init__(request, stream)
        self.segments, self.progress = segments, (0, segments.count)
        self.rows, self.truncated = 1 if stream else segments.count, False
        self.in_pieces = stream  # set it before the job is added to get a whole text's audio as its segments end
        self.speed = request.speed  # that the samples are brought to; 1 if the recipe has done that
        self.timings: list[Timing] = []  # so far; the last samples of one may still be on their way
        self._sample_rate, self._is_noise = sample_rate, is_noise
        self._tempo: Tempo | None = None
        self._segments_ended = self._pauses_made = 0
        # In samples: the result up to the end of the last pause, the speech since then before its change of speed, and
        # the start of the next timing.
        self._settled = self._spoken = self._start = 0
        self._open: deque[Segment] = deque()
        self.parts: list[np.ndarray] = []

    def ask_for(self, outputs: Collection[str]) -> None:
        self.outputs = {name: {} for name in outputs}

    def keep(self, segment: Segment, **values: Any) -> None:
        """A recipe calls it with all that the segment has made, if there are `outputs`."""
        for name, arrays in (self.outputs or {}).items():
            arrays[segment.index] = values[name]

    def start(self) -> None:
        self._tempo = self._new_tempo()
        self.segments.start(self)

    def _new_tempo(self) -> Tempo | None:
        return None if self.speed == 1 else Tempo(self.speed, self._sample_rate)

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
        if self._open and not (self.in_pieces or self._open[0].has_ended):
            return False  # nobody waits for its parts, and a large batch asks every job at every step
        while self._open:
            self._make_pauses()
            segment, ready = self._open[0], []
            while segment.parts and (isinstance(part := segment.parts[0], np.ndarray) or part.done):
                ready.append(part if isinstance(part, np.ndarray) else part.result())
                segment.parts.popleft()
            self._spoken += sum(map(len, ready))
            if is_over := segment.has_ended and not segment.parts:
                self._time(segment)  # first, so that a reader on another thread finds it with the last piece
            for samples in ready:
                self._emit(self._tempo.write(samples) if self._tempo and len(samples) else samples)
            if not is_over:
                return False
            self._segments_ended = self._open.popleft().index + 1
            self.report(self._segments_ended, self.segments.count)
        self._make_pauses()
        return True

    @property
    def _position(self) -> int:
        """Where the speech so far ends in the result. `Tempo` holds its output to this length."""
        return self._settled + round(self._spoken / self.speed)

    def _time(self, segment: Segment) -> None:
        if (text := self.segments.script.captions.get(segment.index)) is not None:
            self.timings.append(Timing(text, self._start / self._sample_rate, self._position / self._sample_rate))
            self._start = self._position

    def _make_pauses(self) -> None:
        """Those that are due. They go round the change of speed, so that they keep their length."""
        pauses = self.segments.script.pauses
        while self._pauses_made < len(pauses) and pauses[self._pauses_made][0] <= self._segments_ended:
            if self._tempo and self._spoken:
                self._emit(self._tempo.close())
                self._tempo = self._new_tempo()
            length = round(pauses[self._pauses_made][1] * self._sample_rate)
            self._emit(np.zeros(length, np.float32))
            self._settled = self._start = self._position + length
            self._spoken, self._pauses_made = 0, self._pauses_made + 1

    def _emit(self, samples: np.ndarray) -> None:
        if len(samples):
            (self.pieces if self.in_pieces else self.parts).append(samples)
            self.has_news = True

    def finish(self) -> Audio:
        self._make_pauses()  # streamed text may have ended in one since the last look
        if self._tempo:
            self._emit(self._tempo.close())
        if not self.joins_parts:
            return self.audio(np.zeros(0, np.float32), self.timings)
        parts, self.parts = self.parts, []
        samples = parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, np.float32), *parts])
        audio = self.audio(samples, self.timings)
        if self.outputs:
            audio.outputs.update({name: [kept[index] for index in sorted(kept)] for name, kept in self.outputs.items()})
        return audio

    def audio(self, samples: np.ndarray, timings: Iterable[Timing] = ()) -> Audio:
        return Audio(samples, self._sample_rate, self.truncated, self.request.seed, self._is_noise, tuple(timings))

    def timed(self, pieces: Iterable[np.ndarray]) -> Iterator[Audio]:
        """Its `pieces`, each with the timings that it completes. Their times count from the start of the first."""
        length = given = 0
        for samples in pieces:
            length, first = length + len(samples), given
            while given < len(self.timings) and self.timings[given].end <= length / self._sample_rate:
                given += 1
            yield self.audio(samples, self.timings[first:given])
        if given < len(self.timings):  # the model ended a chunk only after its last samples had gone
            yield self.audio(np.zeros(0, np.float32), self.timings[given:])
