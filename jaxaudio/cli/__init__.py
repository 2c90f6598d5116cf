"""The `jaxaudio` command. Each subcommand is a file of this package."""

import gc
import importlib
import logging
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

import jaxaudio
from jaxaudio.cli.common import err, out
from jaxaudio.errors import JaxAudioError, JaxAudioWarning

# Each is a module here that holds a function, or a Typer of subcommands, of the same name.
COMMANDS = ("speak", "sing", "voice", "batch", "plan", "serve", "convert", "verify", "bench", "rknn", "info")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        out.print(f"jaxaudio {jaxaudio.__version__}")
        raise typer.Exit


def _program(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Run Pocket TTS, CosyVoice3 and YuE2 in JAX."""


def application(arguments: Sequence[str] = ()) -> typer.Typer:
    """Only the command that is asked for is imported, which keeps start-up short."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_program)
    for name in arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS:
        command = getattr(importlib.import_module(f"jaxaudio.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(self.format(record), style="dim")


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that temporary files are removed, and then end by that signal."""
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        raise KeyboardInterrupt

    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:  # not under nohup
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        for first in received[:1]:
            signal.raise_signal(first)


def run() -> None:
    """The entry point. Imports and tracing make many long-lived objects, which the garbage collector should skip."""
    gc.freeze()
    if sys.argv[1:2] == ["speak"]:  # in a command that serves many requests, garbage would pile up
        gc.set_threshold(50_000)
    elif sys.argv[1:2] in (["batch"], ["bench"]):  # above what an engine's step allocates, since the device would wait
        gc.set_threshold(10_000)
    try:
        with _cleaning_up_on_signals():
            main()
    finally:
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    log = logging.getLogger("jaxaudio")
    log.handlers, log.propagate = [_ToStandardError()], False
    log.setLevel(logging.INFO)
    with warnings.catch_warnings():
        warnings.simplefilter("always", JaxAudioWarning)
        warnings.showwarning = lambda message, *_, **__: err.print(f"Warning: {message}", style="yellow")
        try:
            application(arguments)(arguments, prog_name="jaxaudio")
        except JaxAudioError as error:
            err.print(f"Error: {error}", style="red")
            sys.exit(2)
