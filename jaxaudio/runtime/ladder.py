"""Ladders: the few static sizes that a varying length is padded to."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxaudio.errors import JaxAudioError, check_choice, check_number

Rungs = str | Mapping[str, Iterable[int]]
MAX_RUNG = 1 << 20


@dataclass(frozen=True, init=False)
class Ladder:
    rungs: tuple[int, ...]

    def __init__(self, rungs: Iterable[int]) -> None:
        rungs = tuple(rungs)
        if not rungs:
            raise JaxAudioError("A ladder needs at least one rung.")
        for rung in rungs:
            check_number("A rung", rung, 1, MAX_RUNG, whole=True)
        object.__setattr__(self, "rungs", tuple(sorted({int(rung) for rung in rungs})))

    def __iter__(self) -> Iterator[int]:
        return iter(self.rungs)

    @property
    def top(self) -> int:
        return self.rungs[-1]

    def fit(self, length: int) -> int:
        """The smallest rung that holds `length`. Past the top, rungs go on doubling."""
        rung = next((rung for rung in self.rungs if rung >= length), self.top)
        while rung < length:
            rung *= 2
        return rung

    def toward(self, rung: int, goal: int) -> int:
        """The neighbour of `rung` in the direction of `goal`."""
        if goal > rung:
            return self.fit(rung + 1)
        return rung // 2 if rung > self.top else max(lower for lower in self.rungs if lower < rung)

    def pieces(self, length: int) -> Iterator[tuple[int, int, int]]:
        """Cover `length` with top rungs and one that fits the rest: (start, real count, rung) for each."""
        for start in range(0, length, self.top):
            count = min(self.top, length - start)
            yield start, count, self.fit(count)

    def up_to_fit(self, length: int) -> tuple[int, ...]:
        """The rungs that pieces of at most `length` can use."""
        return tuple(rung for rung in self.rungs if rung <= self.fit(length))

    def ending_at(self, top: int) -> "Ladder":
        return Ladder([*(rung for rung in self.rungs if rung < top), top])


def padded(array: np.ndarray, size: int, axis: int = 0) -> np.ndarray:
    """`array` with zeros after it, up to `size` along `axis`."""
    shape = list(array.shape)
    shape[axis] = size - shape[axis]
    return np.concatenate([array, np.zeros(shape, array.dtype)], axis)


def stacked(arrays: Iterable[np.ndarray], rows: int, size: int) -> np.ndarray:
    """Arrays of different lengths as one of shape [rows, size, ...], padded with zeros."""
    arrays = list(arrays)
    return packed(arrays, (rows, size, *arrays[0].shape[1:]), arrays[0].dtype)


def packed(arrays: Iterable[np.ndarray], shape: tuple[int, ...], dtype: Any = np.float32, fill: int = 0) -> np.ndarray:
    """The same where there may be no arrays, so that the `shape` and type have to be given."""
    result = np.full(shape, fill, dtype) if fill else np.zeros(shape, dtype)
    for row, array in zip(result, arrays, strict=False):
        copy_into(row[: len(array)], np.asarray(array))
    return result


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    """For many small copies. NumPy releases the interpreter's lock for each, and must then wait for other threads."""
    is_alike = (source.shape, source.dtype) == (target.shape, target.dtype) and source.dtype.kind in "fi"
    if is_alike and target.size and source.flags.c_contiguous:
        target.data.cast("B")[:] = source.data.cast("B")
    else:
        target[...] = source


def column(values: Iterable[int], rows: int, dtype: Any = np.int32) -> np.ndarray:
    """One number for each of the first rows, and zeros for the rest."""
    return padded(np.array(list(values), dtype), rows)


def choose_ladders(defaults: Mapping[str, Iterable[int]], chosen: Rungs | None) -> dict[str, Ladder]:
    """A model's ladders, with the user's rungs (a mapping, or text like "batch=1,8 capacity=512") in place."""
    try:
        if isinstance(chosen, str):
            settings = (setting.split("=") for setting in chosen.replace(";", " ").split())
            chosen = {name: [int(rung) for rung in rungs.split(",")] for name, rungs in settings}
        ladders = {name: Ladder(rungs) for name, rungs in {**defaults, **(chosen or {})}.items()}
    except (ValueError, TypeError) as error:
        raise JaxAudioError(f'Write rungs as "batch=1,8 capacity=512". The ladders: {", ".join(defaults)}.') from error
    for name in ladders:
        check_choice("A ladder's name", name, defaults)
    return ladders
