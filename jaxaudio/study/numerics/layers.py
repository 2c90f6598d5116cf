"""Layer by layer: how well two captures of one stage agree, and where they first part."""

import itertools
import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxaudio.models.checks import EQUAL_DB
from jaxaudio.study.capture import Captured
from jaxaudio.study.numerics.metrics import FLOOR_DB, agreement_db, pooled_db

# A layer diverges if it falls under what its storage type's rounding explains, or falls this far within one layer.
SUDDEN_DROP_DB = 25.0  # cancellation in a sound, trained layer was seen to cost 19 dB
_USUAL_FALL_DB = 10.0  # from one value of a sound block to the next
_ROUNDING_OVER_FLOOR_DB = 35.0  # about what one rounding leaves
_VALUES_KEPT = 1 << 17


def thinned(value: np.ndarray) -> np.ndarray:
    """Evenly spaced positions of one call's output, each whole, since a few channels can hold most of the energy."""
    positions = value.reshape(-1, value.shape[-1])
    kept = positions[:: -(-value.size // _VALUES_KEPT)].copy()
    return kept if np.isfinite(value).all() else np.full_like(kept, np.nan)


def _shared_calls(reference: Captured, result: Captured) -> dict[str, list[tuple[np.ndarray, np.ndarray]]]:
    """A stage that fails makes fewer calls, and one on another backend may show no layers."""
    calls = {name: list(zip(reference[name], result.get(name, []), strict=False)) for name in reference}
    return {name: pairs for name, pairs in calls.items() if pairs and all(a.shape == b.shape for a, b in pairs)}


def layer_figures(reference: Captured, result: Captured) -> dict[str, float]:
    return {name: pooled_db(*zip(*pairs, strict=True)) for name, pairs in _shared_calls(reference, result).items()}


def network_of(name: str) -> str:
    """All before the layer's number."""
    return re.split(r"\d", name)[0]


def _origin(figures: list[dict[str, Any]], storage: str) -> dict[str, Any]:
    """The last of `figures` diverges. If it only crept under the floor, the fault began at the sharpest fall."""
    ceiling = FLOOR_DB[storage] + _ROUNDING_OVER_FLOOR_DB
    falls = -np.diff([ceiling, *(min(each["snr_db"], ceiling) for each in figures)])
    return figures[int(falls.argmax())] if falls[-1] < _USUAL_FALL_DB < falls.max() else figures[-1]


def first_divergence(reference: Captured, result: Captured, storage: str) -> dict[str, Any] | None:
    """Calls are taken in the order they ran: a solver feeds a late layer's fault back to the early ones."""
    calls = _shared_calls(reference, result)
    for number, pairs in enumerate(itertools.zip_longest(*calls.values())):
        before: dict[str, float] = {}  # of the last layer of each network
        figures = []
        for name, pair in zip(calls, pairs, strict=True):
            if pair is None:
                continue
            network, ratio = network_of(name), agreement_db(*pair)
            figures.append({"layer": name, "call": number, "snr_db": ratio, "snr_db_before": before.get(network)})
            if ratio < max(FLOOR_DB[storage], min(before.get(network, -math.inf), EQUAL_DB) - SUDDEN_DROP_DB):
                return _origin(figures, storage)
            if name[-1:].isdigit():
                before[network] = ratio
    return None


@dataclass(kw_only=True)
class LayerStudy:
    layers: list[dict[str, Any]] = field(default_factory=list)
    first_divergence: dict[str, Any] | None = None

    def add_layers(self, stage: str, expected: Captured, made: Captured, storage: str) -> None:
        figures = layer_figures(expected, made)
        self.layers += [{"stage": stage, "layer": name, "snr_db": ratio} for name, ratio in figures.items()]
        if self.first_divergence is None and (found := first_divergence(expected, made, storage)):
            self.first_divergence = {"stage": stage, **found}
