"""The thread that drives one engine for many clients. It needs none of the HTTP packages."""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from jaxaudio.runtime.engine import Engine
from jaxaudio.runtime.job import Job
from jaxaudio.server.errors import log_fault


class Worker:
    """Only its own thread changes the engine, between steps, so no caller ever waits for a step to end."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._listeners: dict[Job, Callable[[], object]] = {}
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._running = True
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job, on_news: Callable[[], object]) -> None:
        """`on_news` runs on the worker's thread when the job has new samples, progresses or ends. Keep it short."""
        self._commands.put(partial(self._add, job, on_news))

    def cancel(self, job: Job) -> None:
        self._commands.put(partial(self._cancel, job))

    def wake(self) -> None:
        """Call it after taking pieces: the engine may have paused that stream for its reader."""
        self._commands.put(lambda: None)

    def stop(self) -> None:
        """Cancel every job and end the thread."""
        self._commands.put(self._stop)
        self._thread.join()

    def _run(self) -> None:
        while self._running:
            if self._commands.empty() and self.engine.busy:
                self._step()
            else:
                self._commands.get()()

    def _step(self) -> None:
        try:
            news = self.engine.step()
        except Exception as error:
            log_fault("A step failed, and the requests in it with it.", error)
            news = list(self._listeners)
        for job in news:
            on_news = self._listeners.pop(job) if job.done else self._listeners[job]
            on_news()

    def _add(self, job: Job, on_news: Callable[[], object]) -> None:
        try:
            self.engine.add(job)
        except Exception as error:
            job.error, job.done = error, True
            on_news()
        else:
            self._listeners[job] = on_news

    def _cancel(self, job: Job) -> None:
        self._listeners.pop(job, None)
        self.engine.cancel(job)

    def _stop(self) -> None:
        for job in list(self._listeners):
            self._cancel(job)
        self._running = False
