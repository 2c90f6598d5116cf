"""What the instruments share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import import_extra
from jaxaudio.models.base import Model
from jaxaudio.runtime.program import Program, Variant

Observer = Callable[[Program, Variant, Callable[[], Any]], Any]


def audio_of(result: Any) -> Audio:
    """A job's result is audio, or holds it as `audio`."""
    return getattr(result, "audio", result)


@contextmanager
def observed(model: Model, observer: Observer) -> Iterator[None]:
    earlier, model.programs.observer = model.programs.observer, observer
    try:
        yield
    finally:
        model.programs.observer = earlier


def figures() -> ModuleType:
    """`matplotlib.figure`, which draws without a display or global state."""
    return import_extra("matplotlib.figure", "plot")
