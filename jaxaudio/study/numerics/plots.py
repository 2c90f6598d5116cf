"""Pictures of a precision study."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxaudio.study.common import figures
from jaxaudio.study.numerics.metrics import magnitudes

_MOST_LABELS = 24
_RANGE_DB = 100


def draw_layers(axes: Any, lines: Mapping[str, list[dict[str, Any]]], marked: Mapping[str, Any]) -> None:
    """`lines` has each storage type's layers, and `marked` the first to diverge. Infinities lie on the edges."""
    places = list(dict.fromkeys((layer["stage"], layer["layer"]) for layers in lines.values() for layer in layers))
    ratios = [float(layer["snr_db"]) for layers in lines.values() for layer in layers]
    finite = list(filter(math.isfinite, ratios)) or [0, 120]
    low, high = min(0, min(finite) - 5), max(finite) + 15
    stages = list(dict.fromkeys(stage for stage, _ in places))
    for colour, (label, layers) in enumerate(lines.items()):
        points = {(layer["stage"], layer["layer"]): np.clip(float(layer["snr_db"]), low, high) for layer in layers}
        for stage in stages:
            heights = [points.get(place, np.nan) if place[0] == stage else np.nan for place in places]
            axes.plot(heights, ".-", color=f"C{colour}", label=label if stage == stages[0] else None, clip_on=False)
        if found := marked.get(label):
            place = found["stage"], found["layer"]
            axes.plot(places.index(place), points[place], "o", mfc="none", color="red", markersize=14, clip_on=False)
    for stage in stages:
        start = next(index for index, place in enumerate(places) if place[0] == stage) - 0.5
        axes.axvline(start, color="grey", linewidth=0.8)
        axes.annotate(stage, (start, low), (4, 5), textcoords="offset points", fontsize=9, color="dimgrey")
    ticks = range(0, len(places), -(-len(places) // _MOST_LABELS) or 1)
    axes.set_xticks(ticks, [places[tick][1] for tick in ticks], rotation=60, ha="right", fontsize=7)
    axes.set(ylabel="SNR against the reference, dB" + " (top: exact)" * (math.inf in ratios), ylim=(low, high))
    axes.set_xlim(-0.5, len(places))
    axes.grid(axis="y", alpha=0.25)
    axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))


def layer_figure(lines: Mapping[str, list[dict[str, Any]]], marked: Mapping[str, Any]) -> Any:
    figure = figures().Figure((9, 3.8), layout="constrained")
    draw_layers(figure.subplots(), lines, marked)
    return figure


def spectrogram_figure(reference: np.ndarray, result: np.ndarray, sample_rate: int) -> Any:
    """Both, and the difference of their waveforms, on one scale."""
    figure = figures().Figure((9, 2.6), layout="constrained")
    panels = {"float32": reference, "this storage": result, "difference": result - reference}
    levels = [20 * np.log10(magnitudes(np.nan_to_num(samples)) + 1e-12) for samples in panels.values()]
    top, extent = levels[0].max(), (0, len(reference) / sample_rate, 0, sample_rate / 2000)
    row = figure.subplots(1, 3, sharey=True)
    for axes, title, level in zip(row, panels, levels, strict=True):
        image = axes.imshow(level - top, "magma", origin="lower", aspect="auto", extent=extent, vmin=-_RANGE_DB, vmax=0)
        axes.set(title=title, xlabel="seconds")
    row[0].set_ylabel("kHz")
    figure.colorbar(image, label="dB")
    return figure
