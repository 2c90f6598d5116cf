"""The values of a user's own port against a reference's, layer by layer."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxaudio.errors import JaxAudioError, check_choice
from jaxaudio.files import PathLike, check_writable, write_bytes
from jaxaudio.nn.sizes import STORAGE_TYPES
from jaxaudio.nn.target import INSIDE_A_BLOCK
from jaxaudio.study.common import read_arrays
from jaxaudio.study.numerics.formatting import decibels, divergence
from jaxaudio.study.numerics.layers import LayerStudy, layer_figures, network_of
from jaxaudio.study.numerics.plots import layer_figure
from jaxaudio.study.numerics.report import port_page

Values = Mapping[str, Any] | PathLike
_ONLY_FLOAT32_DB = 90.0
_EXACT_IN_ANY_PORT = re.compile("input|embed|pitch|source")  # copied, or float32 under every storage type
_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Agreement:
    """What `compare` found. `str` of it is a table, and one sentence."""

    snr_db: dict[str, float]  # of each layer, in the order they run
    first_divergence: str | None  # the layer's name
    weights: str  # the storage type whose rounding was allowed for
    _study: LayerStudy = field(repr=False)

    def plot(self) -> Any:
        """The plot of `verify --report`, as a matplotlib figure."""
        return layer_figure({self.weights: self._study.layers}, {self.weights: self._study.first_divergence})

    def __str__(self) -> str:
        lines = [f"{name:24} {decibels(ratio):>9}" for name, ratio in self.snr_db.items()]
        return "\n".join([*lines, f"Judged as {self.weights}. {divergence(self._study.first_divergence)}"])


def _listed(names: Any) -> str:
    return ", ".join(map(str, list(names)[:_NAMES_SHOWN])) + ", ..." * (len(names) > _NAMES_SHOWN) or "nothing"


def _read(side: str, values: Values) -> Mapping[str, Any]:
    if isinstance(values, str | os.PathLike):
        return read_arrays(values)
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise JaxAudioError(f"{side} must map names to arrays, or be an .npz file, not {type(values).__name__}.")
    return values


def _calls(name: str, value: Any) -> list[np.ndarray]:
    """`np.savez` stacks a capture's list of calls, and keeps bfloat16 as plain bytes."""
    is_list = isinstance(value, list | tuple) and all(hasattr(each, "shape") and each.shape for each in value)
    try:
        arrays = [np.asarray(each) for each in (value if is_list else [value])]
        arrays = [(each.view(STORAGE_TYPES["bf16"]) if each.dtype == "V2" else each).astype(float) for each in arrays]
    except (TypeError, ValueError, RuntimeError) as error:
        raise JaxAudioError(f"{name} must be an array of numbers, or a list of arrays: {error}") from error
    if not (arrays and all(each.size for each in arrays)):
        raise JaxAudioError(f"{name} holds no values.")
    is_stacked = not is_list and arrays[0].ndim > 3 + name.endswith((".q", ".k", ".v"))
    return list(arrays[0]) if is_stacked else arrays


def _alike(name: str, mine: list[np.ndarray], reference: list[np.ndarray]) -> list[np.ndarray]:
    """`mine` in the reference's shapes. Axes of one may be left out, and heads may be joined."""

    def forms(calls: list[np.ndarray]) -> list[Any]:
        shapes = [call.shape for call in calls]
        shapes = [(len(calls), *shapes[0])] if len(set(shapes)) == 1 else shapes
        joined = [[*shape[:-2], np.prod(shape[-2:])] for shape in shapes]
        return [[[size for size in shape if size != 1] for shape in form] for form in (shapes, joined)]

    (own, own_joined), (wanted, wanted_joined) = forms(mine), forms(reference)
    if own not in (wanted, wanted_joined) and own_joined != wanted:
        expected, given = (_listed([list(call.shape) for call in calls]) for calls in (reference, mine))
        raise JaxAudioError(
            f"{name} must have the reference's shape, {expected}, not {given}. To capture a loaded model without "
            "padding, use per_request=True."
        )
    ends = np.cumsum([call.size for call in reference])
    parts = np.split(np.concatenate([call.ravel() for call in mine]), ends[:-1])
    return [part.reshape(call.shape) for part, call in zip(parts, reference, strict=True)]


def _in_running_order(names: list[str]) -> list[str]:
    """`jit` and some files sort names as text. Networks keep their order, and each one's layers are put in theirs."""
    networks = list(dict.fromkeys(map(network_of, names)))

    def place(name: str) -> tuple[int, int, int]:
        number, part = re.search(r"\d+", name), name.rpartition(".")[2]
        within = INSIDE_A_BLOCK.index(part) if part in INSIDE_A_BLOCK else len(INSIDE_A_BLOCK) + part.isdigit()
        return networks.index(network_of(name)), int(number[0]) if number else 0, within

    return sorted(names, key=place)


def compare(
    mine: Values, reference: Values, *, weights: str | None = None, report: PathLike | None = None
) -> Agreement:
    """Compare the layers of a port with a reference's, and find the first that diverges.

    Each side is an `.npz` file, or maps names to an array or to a list of arrays, as `capture` does. One side may hold
    only some of the other's names. `weights` is the port's storage type, which sets how much error is rounding. By
    default it is "f32" if some layer agrees to 90 dB, and otherwise "bf16". `report` names a page to write, like that
    of `verify --report`.
    """
    check_choice("weights", weights, STORAGE_TYPES)
    if report is not None:
        check_writable(report, [each for each in (mine, reference) if isinstance(each, str | os.PathLike)])
    given, known = _read("mine", mine), _read("reference", reference)
    names, unknown = [name for name in known if name in given], [name for name in given if name not in known]
    if not names or (unknown and len(names) < len(known)):
        raise JaxAudioError(f"The reference has {_listed(known)}, and mine has {_listed(unknown)} besides.")
    expected = {name: _calls(name, known[name]) for name in _in_running_order(names)}
    made = {name: _alike(name, _calls(name, given[name]), calls) for name, calls in expected.items()}
    ratios = layer_figures(expected, made)
    is_wide = any(ratio >= _ONLY_FLOAT32_DB and not _EXACT_IN_ANY_PORT.search(name) for name, ratio in ratios.items())
    study = LayerStudy()
    study.add_layers("", expected, made, weights := weights or ("f32" if is_wide else "bf16"))
    if report is not None:
        write_bytes(report, port_page(weights, study).encode(errors="replace"))
    return Agreement(ratios, (study.first_divergence or {}).get("layer"), weights, study)
