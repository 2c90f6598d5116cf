"""Checks of the arrays and recordings that a user feeds to a single stage."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from jaxaudio.audio.clips import MIN_SECONDS, label_of, read_clip
from jaxaudio.audio.sinc import resample
from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError

Item = TypeVar("Item")
MAX_ENCODED_SECONDS = 3600


def one_or_many(given: Any, check: Callable[[Any], Item], work: Callable[[list[Item]], Iterable[Any]]) -> Any:
    """A list of results for a list, and one result for one item. Every item is checked before any work is done."""
    if hasattr(given, "shape") or isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        [result] = work([check(given)])
        return result
    items = []
    for index, item in enumerate(given):
        try:
            items.append(check(item))
        except JaxAudioError as error:
            raise JaxAudioError(f"Item {index} of the list: {error}") from error
    return list(work(items))


def as_array(value: Any) -> np.ndarray:
    """What is no array of numbers becomes an array of one object, which every check refuses."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return np.array(None)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _refusal(expected: str, value: Any) -> JaxAudioError:
    array = as_array(value)
    found = f"{array.dtype} of shape {list(array.shape)}" if array.dtype.kind in "biufc" else f"{value!r:.60}"
    return JaxAudioError(f"{expected}, not {found}.")


def checked_frames(name: str, value: Any, width: int) -> np.ndarray:
    array = as_array(value)
    if array.shape[1:] != (width,) or array.dtype.kind != "f" or not len(array):
        raise _refusal(f"{name} must be a float array of shape [frames, {width}], with a frame or more", value)
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=False)
    if not np.isfinite(array).all():
        raise JaxAudioError(f"{name} must be finite in float32. Remove the NaNs and infinities.")
    return array


def checked_ids(name: str, value: Any, count: int) -> np.ndarray:
    array, expected = as_array(value), f"{name} must be a one-axis array of whole numbers from 0 to {count - 1}"
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise _refusal(expected, value)
    if (outside := array[(array < 0) | (array >= count)]).size:
        raise JaxAudioError(f"{expected}, but one is {outside[0]}.")
    return array.astype(np.int32)


def mono_clip(source: Any, rate: int) -> Audio:
    """A recording at its own rate, with its silences. Bare samples are taken to be at `rate`."""
    if not isinstance(source, Audio | str | bytes | os.PathLike):
        if (samples := as_array(source)).ndim != 1 or samples.dtype.kind != "f":
            raise _refusal(f"Give an Audio, a recording's path, or float samples of shape [time] at {rate} Hz", source)
        source = Audio(samples, rate)
    clip = read_clip(source, MAX_ENCODED_SECONDS)
    if clip.truncated or clip.seconds < MIN_SECONDS:
        raise JaxAudioError(f"{label_of(source)} must last from {MIN_SECONDS} to {MAX_ENCODED_SECONDS} s.")
    return clip


def mono_samples(source: Any, rate: int) -> np.ndarray:
    clip = mono_clip(source, rate)
    return resample(clip.samples, clip.sample_rate, rate)
