"""What jaxaudio raises and warns about."""

import importlib
import math
import numbers
import sys
import warnings
from collections.abc import Collection
from typing import Any

_INNER_PACKAGES = ("jaxaudio", "cachetools", "contextlib", "functools")  # the others wrap our functions
_FAILURES_SHOWN = 5


class JaxAudioError(Exception):
    """A mistake in the input or the settings. The message names the cause and the remedy."""


class NothingToSay(JaxAudioError):
    """A text holds no letters or digits."""


class BatchError(JaxAudioError):
    """Some requests of a batch failed. `results` has None for those, and `errors` maps their indices to exceptions."""

    def __init__(self, results: list[Any], errors: dict[int, BaseException]) -> None:
        super().__init__(results, errors)
        self.results, self.errors = results, errors

    def __str__(self) -> str:
        shown = [f"Request {index}: {error}" for index, error in list(self.errors.items())[:_FAILURES_SHOWN]]
        count = f"{len(self.errors)} of {len(self.results)} requests failed"
        return "\n".join([f"{count}; see this error's `results` and `errors`.", *shown])


class JaxAudioWarning(UserWarning):
    """The work was done, but not exactly as asked: a length limit cut the audio short, for example."""


def describe(error: BaseException) -> str:
    """For a record or a message. Only our own errors explain themselves without their type."""
    return str(error) if isinstance(error, JaxAudioError) else f"{type(error).__name__}: {error!s:.500}"


def warn(message: str) -> None:
    """At the line that called into jaxaudio, and each time: with no registry, Python does not drop repeats."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _INNER_PACKAGES:
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "<string>")
    warnings.warn_explicit(message, JaxAudioWarning, frame.f_code.co_filename, frame.f_lineno, module)


def import_extra(module: str, extra: str, advice: str = "") -> Any:
    """Import a module that one of jaxaudio's extras installs. `advice` ends the error's message if that fails."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        install = f'Install the `{extra}` extra: in a clone of jaxaudio, run pip install ".[{extra}]".'
        raise JaxAudioError(f"This needs {module} ({error}). {install} {advice}".rstrip()) from error


def check_number(name: str, value: object, low: float = -math.inf, high: float = math.inf, whole: bool = False) -> None:
    """Refuse a setting that is not a number from `low` to `high`. None means "the default" and passes."""
    if value is None:
        return
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        span = "" if (low, high) == (-math.inf, math.inf) else f" from {low} to {high}"
        raise JaxAudioError(f"{name} must be a {'whole ' * whole}number{span}, not {_shown(value)}.")
    if isinstance(value, numbers.Rational) and abs(value) > sys.float_info.max:  # type: ignore[operator]
        raise JaxAudioError(f"{name} is too large for a floating-point number.")


def _shown(value: object) -> str:
    is_huge = isinstance(value, int) and abs(value) > 10**60  # past 4,300 digits, `repr` raises
    return "one of over 60 digits" if is_huge else f"{value!r:.60}"


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse a setting that is not one of `choices`. None means "the default" and passes."""
    if value is not None and not (isinstance(value, str) and value in choices):
        raise JaxAudioError(f"{name} must be one of {', '.join(choices)}, not {value!r:.60}.")
