"""The host's work on each row, before the device and after it, and the processes that do it."""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.output.encode import Outcome, stage
from jaxaudio.batch.quality import Passages, song_flags, speech_flags
from jaxaudio.batch.store import CannotWrite
from jaxaudio.errors import describe
from jaxaudio.models.script import Script
from jaxaudio.process import ONE_THREAD, Process, ProcessLost

_THREADS = 4  # at least; without processes they do the work themselves


class Take(NamedTuple):
    """What the device has made of a row."""

    line: int
    name: str  # for its file in the staging folder
    result: Any  # an `Audio`, or a song
    seed: int | None
    script: Script | None = None  # of speech
    speed: float = 1.0
    is_forced: bool = False
    parts: Sequence[np.ndarray] = ()  # the samples, if `result` has none


@dataclass(frozen=True)
class HostWork:
    """Each helper has a copy. Whatever one row raises fails that row alone."""

    shaping: Shaping
    read_text: Callable[[str, Any], Any] | None
    unspoken: re.Pattern[str] | None

    @classmethod
    def of(cls, model: Any, shaping: Shaping) -> "HostWork":
        is_speech = hasattr(model, "text_reader")
        return cls(shaping, model.text_reader(), model.unspoken) if is_speech else cls(shaping, None, None)

    def read(self, requests: Sequence[Any]) -> list[tuple[Any, str | None]]:
        """For each request, its text as the model's `prepare` takes it, or else an error."""
        return [self._read(request) for request in requests]

    def _read(self, request: Any) -> tuple[Any, str | None]:
        try:
            return self.read_text(request.text, request) if self.read_text and request.source is None else None, None
        except Exception as error:
            return None, describe(error)

    def finish(self, takes: Sequence[Take], staging: Path | None) -> list[Outcome]:
        return [self._finish(take, staging) for take in takes]

    def _finish(self, take: Take, staging: Path | None) -> Outcome:
        try:
            if take.parts:
                samples = take.parts[0] if len(take.parts) == 1 else np.concatenate(take.parts)
                take = take._replace(result=replace(take.result, samples=samples))
            if take.script is None:
                flags = song_flags(take.result.audio, take.result.truncated)
            else:
                flags = speech_flags(take.result, Passages.of(take.script, self.unspoken), take.speed, take.is_forced)
            outcome = stage(take.line, take.result, staging, take.name, self.shaping)
            return outcome._replace(seed=take.seed, flags=flags)
        except CannotWrite:
            raise
        except Exception as error:
            return Outcome(take.line, describe(error))


class Helpers:
    """Threads that each hand work to an idle process. While a process starts, or if it dies, they work themselves."""

    def __init__(self, work: HostWork, processes: int) -> None:
        self._work = work
        self._threads = ThreadPoolExecutor(max(processes, _THREADS), "helper")
        self._idle: SimpleQueue[Process | None] = SimpleQueue()
        self._processes = [Process(ONE_THREAD) for _ in range(processes)]
        self._ready: set[Process] = set()
        self._starters = [threading.Thread(target=self._start, args=[process]) for process in self._processes]
        for thread in self._starters:
            thread.start()
        for index in range(processes or _THREADS):
            self._idle.put(self._processes[index] if processes else None)

    def _start(self, process: Process) -> None:
        with suppress(Exception):  # a family that cannot be sent there still works here
            process.build(HostWork, *vars(self._work).values())
            self._ready.add(process)

    def submit(self, method: str, *arguments: Any) -> Future[list[Any]]:
        return self._threads.submit(self._run, method, *arguments)

    def _run(self, method: str, *arguments: Any) -> list[Any]:
        process = self._idle.get()
        try:
            if process in self._ready:
                try:
                    return process.call(method, *arguments)
                except ProcessLost:
                    self._ready.remove(process)
            return getattr(self._work, method)(*arguments)
        finally:
            self._idle.put(process)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for process, starter in zip(self._processes, self._starters, strict=True):
            process.kill()
            starter.join()
            process.close()
