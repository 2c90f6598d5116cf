"""An object in a process of its own, whose methods this process calls.

The process starts from a fresh interpreter and never imports the user's script, which therefore needs no `__main__`
guard. It ends when its socket closes, so it cannot outlive even a job that is killed. Arrays cross the socket in one
system call, which does not hold the interpreter's lock, and no shared memory can be left behind.
"""

import gc
import logging
import os
import pickle
import socket
import struct
import subprocess
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, BinaryIO

from jaxaudio.errors import JaxAudioError, JaxAudioWarning, warn

CAN_START = os.name == "posix"
# For a process that handles one row after another. Pools of threads would only slow its start, and glibc would give
# each row's memory back to the system, which must then clear its pages again.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
ONE_THREAD |= {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
_SIZE = struct.Struct("<Q")
_MOST_BUFFERS = 512  # in one system call
_log = logging.getLogger("jaxaudio")


class ProcessLost(JaxAudioError):
    """It was killed, or it crashed."""


def _send(channel: socket.socket, message: Any) -> None:
    arrays: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(message, 5, buffer_callback=arrays.append)), *(array.raw() for array in arrays)]
    left = deque([memoryview(b"".join(map(_SIZE.pack, [len(parts), *map(len, parts)]))), *parts])
    while left:
        sent = channel.sendmsg(list(left)[:_MOST_BUFFERS])
        while left and sent >= len(left[0]):
            sent -= len(left.popleft())
        if left:
            left[0] = left[0][sent:]


def _read(stream: BinaryIO, size: int) -> bytearray:
    if stream.readinto(content := bytearray(size)) < size:  # type: ignore[attr-defined]
        raise EOFError
    return content


def _receive(stream: BinaryIO) -> Callable[[], Any]:
    """A function that unpickles the next message."""
    [count] = _SIZE.unpack(_read(stream, _SIZE.size))
    pickled, *arrays = [_read(stream, size) for (size,) in _SIZE.iter_unpack(_read(stream, count * _SIZE.size))]
    return lambda: pickle.loads(pickled, buffers=arrays)


class Process:
    """One thread at a time may call it. Its warnings and log lines are repeated here, as its calls return."""

    def __init__(self, environment: Mapping[str, str] = {}) -> None:
        self._channel, theirs = socket.socketpair()
        self._stream = self._channel.makefile("rb")
        self._calls = ThreadPoolExecutor(1, "process")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(_log.getEffectiveLevel())],
                stdin=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **environment},
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the job, which then ends its processes in order
            )

    def build(self, factory: Callable[..., Any], *arguments: Any) -> None:
        """Make the object that `call` reaches."""
        self.call(factory, *arguments)

    def call(self, method: str | Callable[..., Any], *arguments: Any) -> Any:
        try:
            if threading.current_thread() is threading.main_thread():  # Ctrl-C must not cut a message in two
                value, error, notices = self._calls.submit(self._ask, method, arguments).result()
            else:
                value, error, notices = self._ask(method, arguments)
        except (OSError, EOFError) as cause:
            self.kill()
            status = self._process.returncode
            raise ProcessLost(f"A process of the job ended with status {status}. Run the job again.") from cause
        for level, message in notices:
            warn(message) if level is None else _log.log(level, message)
        if error:
            raise error
        return value

    def _ask(self, *message: Any) -> Any:
        _send(self._channel, message)
        return _receive(self._stream)()

    def kill(self) -> None:
        """Any thread may call this. A call in progress raises `ProcessLost`."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._calls.shutdown()
        self._stream.close()
        self._channel.close()


class _Notices(logging.Handler):
    """Keeps jaxaudio's log lines and warnings for the job's own process to show."""

    def __init__(self, level: int) -> None:
        super().__init__()
        self._kept: deque[tuple[int | None, str]] = deque()
        self._show_other, warnings.showwarning = warnings.showwarning, self._show
        warnings.simplefilter("always", JaxAudioWarning)
        _log.handlers, _log.propagate = [self], False
        _log.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        self._kept.append((record.levelno, record.getMessage()))

    def _show(self, message: Any, category: Any, *place: Any, **more: Any) -> None:
        if issubclass(category, JaxAudioWarning):
            self._kept.append((None, str(message)))
        else:
            self._show_other(message, category, *place, **more)

    def take(self) -> list[tuple[int | None, str]]:
        return [self._kept.popleft() for _ in range(len(self._kept))]


def _portable(error: BaseException) -> BaseException:
    """A copy that is sure to unpickle, with the traceback of a fault that is not the user's."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, JaxAudioError):
        copy.add_note("".join(traceback.format_exception(error)))
    return copy


def _serve(descriptor: int, log_level: int) -> None:
    channel, calls, notices = socket.socket(fileno=descriptor), SimpleQueue[Callable[[], Any]](), _Notices(log_level)
    channel.set_inheritable(False)
    gc.set_threshold(10_000)  # as in the command: a device waits during each collection

    def listen() -> None:
        """On its own thread, so that the end of the job is noticed in the middle of a call."""
        try:
            with channel.makefile("rb") as stream:
                while True:
                    calls.put(_receive(stream))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    served = None
    while True:
        value = error = None
        try:
            method, arguments = calls.get()()
            if callable(method):
                served = method(*arguments)
            else:
                value = getattr(served, method)(*arguments)
        except Exception as raised:
            error = _portable(raised)
        try:
            _send(channel, (value, error, notices.take()))
        except OSError:
            os._exit(0)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
