"""The job's side that reads the manifest and writes the output. It needs no JAX, so it can run in another process."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxaudio.batch.input.manifest import Manifest
from jaxaudio.batch.input.rows import Row, RowMaker
from jaxaudio.batch.output.encode import Outcome
from jaxaudio.batch.output.layout import OutputSettings
from jaxaudio.batch.output.output import Output
from jaxaudio.batch.quality import TakeRules
from jaxaudio.batch.summary import Summary
from jaxaudio.errors import JaxAudioError
from jaxaudio.process import ONE_THREAD, Process

_READING_SECONDS = 0.1  # in one turn, while workers wait for rows


@dataclass(frozen=True)
class Order:
    manifest: Manifest
    maker: RowMaker
    output: OutputSettings
    rules: TakeRules
    inputs: list[tuple[str, str]]  # the paths that the job must not replace, with their roles


class Delivery(NamedTuple):
    rows: list[Row]
    to_come: float  # how many more rows may follow; infinite if that is not known yet
    summary: Summary


class Supply:
    def __init__(self, order: Order, check: Callable[[Row], object] | None = None) -> None:
        """`check` may refuse a row, as `Output.pending` says."""
        entries = order.manifest.read(order.maker.columns)
        settings = replace(order.output, manifest_rows=order.manifest.count)
        self._output = Output(settings, order.rules, order.manifest.kept_types, order.inputs).__enter__()
        self._unread: Iterator[list[Row]] | None = self._output.pending(entries, order.maker, check)
        self._windows: deque[deque[Row]] = deque()
        self._out: dict[int, Row] = {}  # those with the workers, by line

    def staging(self) -> Any:
        return self._output.staging

    def exchange(self, ended: list[Outcome], wanted: int) -> Delivery:
        """Record the rows that have ended, and take at most `wanted` more. It reads one window ahead."""
        self._output.record((self._out.pop(outcome.line), outcome) for outcome in ended)
        deadline = time.monotonic() + _READING_SECONDS
        while self._unread and len(self._windows) < 2:
            read = self._output.summary.rows
            if (window := next(self._unread, None)) is None:
                self._unread = None
            elif window:
                self._windows.append(deque(window))
            elif read == self._output.summary.rows or sum(map(len, self._windows)) > wanted:
                break  # it waits for rows that are out, or is ahead
            if time.monotonic() > deadline:
                break
        rows: list[Row] = []
        while self._windows and len(rows) < wanted:
            rows.append(self._windows[0].popleft())
            if not self._windows[0]:
                self._windows.popleft()
        self._out.update((row.line, row) for row in rows)
        return Delivery(rows, self._to_come(), self._output.summary)

    def _to_come(self) -> float:
        summary = self._output.summary
        waiting = sum(map(len, self._windows))
        if not self._unread:
            return waiting
        return math.inf if summary.total is None else max(waiting + 1, summary.total - summary.done)

    def close(self, has_failed: bool) -> Summary:
        error = JaxAudioError("The job stopped.") if has_failed else None
        self._output.__exit__(None, error, None)
        return self._output.summary


def _with_storage_options(order: Order, options: dict[str, Any]) -> Supply:
    if options:
        import fsspec.config

        fsspec.config.conf.update(options)
    return Supply(order)


class _RemoteSupply:
    def __init__(self, process: Process) -> None:
        self._process = process

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._process.call(method, *arguments)


@contextmanager
def in_own_process(order: Order) -> Iterator[Any]:
    """A stand-in for the `Supply`."""
    storage = sys.modules.get("fsspec.config")  # the user's program may have set options there
    process = Process(ONE_THREAD)
    try:
        process.build(_with_storage_options, order, storage.conf if storage else {})
        yield _RemoteSupply(process)
    finally:
        process.close()
