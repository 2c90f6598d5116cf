"""What jaxaudio raises and warns about."""

import math
import numbers
import warnings
from collections.abc import Collection


class JaxAudioError(Exception):
    """A mistake the user can put right. The message names the cause and the remedy."""


class JaxAudioWarning(UserWarning):
    """The work went ahead, but not quite as asked."""


def warn(message: str) -> None:
    warnings.warn(message, JaxAudioWarning, stacklevel=3)


def check_number(name: str, value: object, low: float = -math.inf, high: float = math.inf, whole: bool = False) -> None:
    """Refuse a setting that is not a number from `low` to `high`. None means "the default" and passes."""
    if value is None:
        return
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        span = "" if (low, high) == (-math.inf, math.inf) else f" from {low} to {high}"
        raise JaxAudioError(f"{name} must be a {'whole ' * whole}number{span}, not {value!r:.60}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse a setting that is not one of `choices`. None means "the default" and passes."""
    if value is not None and not (isinstance(value, str) and value in choices):
        raise JaxAudioError(f"{name} must be one of {', '.join(choices)}, not {value!r:.60}.")
