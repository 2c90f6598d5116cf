"""Running HiFT in batches, a window at a time, so that streams and long segments cost the same for every frame.

HiFT is causal and its reach is finite. All that passes from one window to the next is the source's phase and the last
second or so of the mel, which is heard again to fill the convolutions.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from jaxaudio.models.cosyvoice3.config import FRAME_SAMPLES, MEL_BINS, Config
from jaxaudio.models.cosyvoice3.hift import LOOKAHEAD_FRAMES, HiFT, Pitch, Source, history_frames
from jaxaudio.models.cosyvoice3.noise import SourceNoise
from jaxaudio.models.cosyvoice3.solver import in_batches
from jaxaudio.runtime.engine import Usage
from jaxaudio.runtime.ladder import Ladder, padded, stacked
from jaxaudio.runtime.program import CompileTask, Programs


@dataclass(eq=False)
class Track:
    """A mel [frames, mel], which may go on growing, and how far it has been turned into audio."""

    mel: np.ndarray = field(default_factory=lambda: np.zeros((0, MEL_BINS), np.float32))
    is_complete: bool = False
    heard: int = 0  # frames
    phase: int = 0  # of the source, after those
    noise: Callable[[int, int], np.ndarray] | None = None  # in place of `SourceNoise`

    def audible(self, end: int) -> int:
        """How many frames have their audio once the first `end` are read."""
        return end if self.is_complete and end == len(self.mel) else end - LOOKAHEAD_FRAMES


class _Window(NamedTuple):
    track: Track
    start: int
    end: int


def at_speed(mel: np.ndarray, speed: float) -> np.ndarray:
    """Resize along time by linear interpolation, which leaves the pitch alone."""
    count = max(1, int(len(mel) / speed))
    places = np.clip((np.arange(count) + 0.5) * len(mel) / count - 0.5, 0, len(mel) - 1)
    before = places.astype(int)
    share = (places - before).astype(np.float32)[:, None]
    return mel[before] * (1 - share) + mel[np.minimum(before + 1, len(mel) - 1)] * share


class Vocoder:
    def __init__(self, programs: Programs, hift: HiFT, config: Config, ladders: dict[str, Ladder]) -> None:
        self._rows, self.frames = ladders["vocoder_batch"], ladders["vocoder_frames"]
        self._history = history_frames(config.hift)
        self._widest = max(self.frames.top, self.frames.fit(self._history + 2 * LOOKAHEAD_FRAMES))
        self.noise = SourceNoise(config, np.asarray(hift.source.weight))
        self.pitch = programs.add("hift_pitch", Pitch.__call__, hift.pitch)
        self.source = programs.add("hift_source", Source.__call__, hift.source)
        self.decode = programs.add("hift", HiFT.decode, hift)

    def _start(self, windows: list[_Window], rows: int, frames: int) -> tuple[jax.Array, jax.Array]:
        def column(values: list[int], dtype: type) -> np.ndarray:
            return padded(np.array(values, dtype), rows)

        mel = stacked((track.mel[start:end] for track, start, end in windows), rows, frames)
        noise = stacked(((track.noise or self.noise)(start, end) for track, start, end in windows), rows, frames)
        phase = column([window.track.phase for window in windows], np.uint32)
        anchor = column([track.heard - start for track, start, _ in windows], np.int32)
        source, phases = self.source(self.pitch(mel), noise, phase, anchor)
        audio = self.decode(mel, source, column([end - start for _, start, end in windows], np.int32))
        for output in (audio, phases):
            output.copy_to_host_async()
        return audio, phases

    def _next_windows(self, tracks: list[Track]) -> dict[int, list[_Window]]:
        by_rung: dict[int, list[_Window]] = {}
        for track in tracks:
            start = max(0, track.heard - self._history)
            end = min(len(track.mel), start + self._widest)
            if track.audible(end) > track.heard:
                by_rung.setdefault(self.frames.fit(end - start), []).append(_Window(track, start, end))
        return by_rung

    def catch_up(self, tracks: list[Track], usage: Usage | None = None) -> list[np.ndarray]:
        """For each track, the samples that it can give and has not given yet."""
        parts: dict[Track, list[np.ndarray]] = {track: [np.zeros(0, np.float32)] for track in tracks}
        while by_rung := self._next_windows(tracks):
            calls = [
                (group, self._start(group, rows, frames))
                for frames, alike in by_rung.items()
                for group, rows in in_batches(alike, self._rows)
            ]
            for group, outputs in calls:
                audio, phases = map(np.asarray, outputs)
                useful = 0
                for row, (track, start, end) in enumerate(group):
                    first, last = track.heard - start, track.audible(end) - start
                    parts[track].append(audio[row, first * FRAME_SAMPLES : last * FRAME_SAMPLES])
                    track.heard, track.phase = start + last, int(phases[row, last - 1])
                    useful += last - first
                if usage:
                    usage.count("vocoder", useful, phases.size)
        return [np.concatenate(parts[track]) for track in tracks]

    def compile_tasks(self, batch_size: int) -> Iterator[CompileTask]:
        for rows in self._rows.up_to_fit(batch_size):
            counts = np.zeros(rows, np.int32)
            for frames in {*self.frames, self._widest}:
                mel = np.zeros((rows, frames, MEL_BINS), np.float32)
                noise = np.zeros((rows, frames, FRAME_SAMPLES), np.float32)
                yield self.decode.task(mel, noise.reshape(rows, -1), counts)
                yield self.pitch.task(mel)
                yield self.source.task(mel[..., 0], noise, counts.astype(np.uint32), counts)
