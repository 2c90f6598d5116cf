"""What the instruments share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError, check_choice, import_extra
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.devices import device_name, find_device
from jaxaudio.runtime.program import Program, Variant

Observer = Callable[[Program, Variant, Callable[[], Any]], Any]


def audio_of(result: Any) -> Audio:
    """A job's result is audio, or holds it as `audio`."""
    return getattr(result, "audio", result)


def read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except Exception as error:  # NumPy passes on the errors of zip, zlib and its own parser
        raise JaxAudioError(f"Cannot read {path} as an .npz file of arrays: {error}") from error


def as_platform(options: Mapping[str, Any], platform: str | None) -> dict[str, Any]:
    """`load`'s options under `--as`: the programs of `platform`, run on the CPU unless they name another device."""
    check_choice("--as", platform, ("gpu", "tpu"))
    if platform is None:
        return dict(options)
    return {**options, "device": Backend.of(find_device(options.get("device") or "cpu"), platform)}


def device_label(model: Model) -> str:
    """The device's name in a report. It says so when the programs are another platform's."""
    platform = model.backend.platform
    return device_name(model.device) + f", as a {platform.upper()}" * (platform != model.device.platform)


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
