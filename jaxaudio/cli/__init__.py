"""The `jaxaudio` command. Each subcommand is a file of this package."""

import gc
import importlib
import logging
import sys
import warnings

import typer

from jaxaudio.cli.common import err
from jaxaudio.errors import JaxAudioError, JaxAudioWarning

# Each is a module here that holds a function, or a Typer of subcommands, of the same name.
COMMANDS = ("speak", "sing", "voice", "batch", "serve", "convert", "verify", "bench", "rknn", "info")


def _application(arguments: list[str]) -> typer.Typer:
    """Only the command that is asked for is imported, which keeps start-up short."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Run Pocket TTS, CosyVoice3 and YuE2 in JAX.")(lambda: None)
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


def run() -> None:
    """The program's entry point. Imports and traces make many objects that last, and are not worth searching."""
    gc.freeze()
    if sys.argv[1:2] == ["speak"]:  # in a command that serves many requests, garbage would pile up
        gc.set_threshold(50_000)
    try:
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
            _application(arguments)(arguments, prog_name="jaxaudio")
        except JaxAudioError as error:
            err.print(f"Error: {error}", style="red")
            sys.exit(2)
