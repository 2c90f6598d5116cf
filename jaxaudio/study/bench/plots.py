"""Plots of benchmark results."""

import io
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import write_bytes
from jaxaudio.study.bench.results import Document, Result, is_ragged, setting_label, source_label
from jaxaudio.study.common import figures

_MARKERS = "osD^vP*X"
_MINOR_SHARE = 0.01  # of a run's time; a stage under it would only clutter the roofline


def _series(document: Document) -> dict[str, list[Result]]:
    series: dict[str, list[Result]] = {}
    for result in sorted(document["results"], key=lambda result: result["batch"]):
        if result["audio_s_per_s"]:
            series.setdefault(setting_label(result), []).append(result)
    return series


def _throughput(axes: Any, document: Document) -> None:
    batches, series = set(), _series(document)
    for label, results in series.items():
        points = [(result["batch"], result["audio_s_per_s"]) for result in results]
        axes.loglog(*zip(*points, strict=True), marker="o", label=label)
        for batch, speed in points:
            batches.add(batch)
            if speed == max(
                each["audio_s_per_s"] for line in series.values() for each in line if each["batch"] == batch
            ):
                text = f"{speed:,.{int(speed < 100)}f}×"
                axes.annotate(text, (batch, speed), (0, 6), textcoords="offset points", ha="center", fontsize=8)
    axes.set_xticks(sorted(batches), map(str, sorted(batches)))
    axes.set_xticks([], minor=True)
    axes.margins(0.1, 0.15)
    low, high = axes.get_ylim()
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter("{x:,g}" if high < 10 * low else "")
    axes.set(xlabel="requests at once", ylabel="seconds of audio per second")


def _roofline(axes: Any, document: Document) -> None:
    colours: dict[str, str] = {}
    intensities = [1.0]
    labelled: list[tuple[float, float]] = []  # a point beside one of these goes without
    for index, (label, results) in enumerate(_series(document).items()):
        marker = _MARKERS[index % len(_MARKERS)]
        for result in results:
            total = sum(stage["median_ms"] for stage in result.get("stages", []))
            for stage in result.get("stages", []):
                if stage["operations"] and stage["bytes"] and stage["median_ms"] > _MINOR_SHARE * total:
                    place = (stage["operations"] / stage["bytes"], stage["operations"] / stage["median_ms"] / 1e6)
                    axes.loglog(*place, marker, color=colours.setdefault(stage["stage"], f"C{len(colours)}"))
                    if not any(np.allclose(place, other, rtol=0.4) for other in labelled):
                        axes.annotate(result["batch"], place, (5, -7), textcoords="offset points", fontsize=7)
                        labelled.append(place)
                    intensities.append(place[0])
        axes.plot([], [], marker, color="grey", label=label)
    for name, colour in colours.items():
        axes.plot([], [], color=colour, linewidth=6, label=name)
    bandwidth, rates = document["limits"].get("bytes_per_s"), document["limits"].get("operations_per_s", {})
    for dtype, rate in rates.items() if bandwidth else ():
        if dtype == "float16" and math.isclose(rate, rates.get("bfloat16", 0), rel_tol=0.2):
            continue
        ends = np.array([min(*intensities, rate / bandwidth) / 2, rate / bandwidth, 0])
        ends[2] = 3 * max(*intensities, max(rates.values()) / bandwidth)
        axes.loglog(ends, np.minimum(ends * bandwidth, rate) / 1e9, color="black", linewidth=1)
        axes.annotate(dtype, (ends[2], rate / 1e9), (0, 3), textcoords="offset points", ha="right", fontsize=8)
    axes.margins(y=0.1)
    axes.set(xlabel="operations per byte (points are labelled with their batch)", ylabel="GFLOP/s")


def _padding(axes: Any, document: Document) -> None:
    shares: dict[tuple[str, int], dict[tuple[int, bool], list[float]]] = {}  # by rung, then batch and workload
    for result in document["results"]:
        for rung in result.get("padding", []):
            by_batch = shares.setdefault((rung["stage"], rung["rung"]), {})
            by_batch.setdefault((result["batch"], is_ragged(result)), []).append(100 * rung["padding"])
    rungs = sorted(shares)
    for colour, batch in enumerate(sorted({batch for by_batch in shares.values() for batch in by_batch})):
        places, heights = [], []
        for index, by_batch in enumerate(shares[rung] for rung in rungs):
            if batch in by_batch:
                places.append(index + 0.8 * ((sorted(by_batch).index(batch) + 0.5) / len(by_batch) - 0.5))
                heights.append(np.mean(by_batch[batch]))
        width = 0.75 / max(map(len, shares.values()))
        label = f"batch {batch[0]}" + ", ragged" * batch[1]
        axes.bar_label(axes.bar(places, heights, width, color=f"C{colour}", label=label), fmt="%.0f", size=7)
    axes.set_xticks(range(len(rungs)), [f"{stage}\n{rung}" for stage, rung in rungs], fontsize=7)
    axes.set(xlabel="stage, and units of work in one call", ylabel="padding, % of the work", ylim=(0, 100))


_PLOTS: dict[str, Callable[[Any, Document], None]] = {
    "throughput": _throughput,
    "roofline": _roofline,
    "padding": _padding,
}


def paths(folder: Path) -> list[Path]:
    return [folder / f"{name}.png" for name in _PLOTS]


def draw(documents: list[Document], folder: Path) -> Iterator[Path]:
    """Write each plot, with a panel for each document."""
    if not all(map(_series, documents)):
        raise JaxAudioError("There is no measured point to plot.")
    for path, plot in zip(paths(folder), _PLOTS.values(), strict=True):
        figure = figures().Figure((5.4 * len(documents), 4.2), layout="constrained")
        for axes, document in zip(figure.subplots(1, len(documents), squeeze=False)[0], documents, strict=True):
            plot(axes, document)
            axes.set_title(source_label(document).replace(" on ", "\n", 1), fontsize=9, parse_math=False)
            axes.grid(alpha=0.25)
            axes.set_axisbelow(True)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(fontsize=8)
        figure.savefig(image := io.BytesIO(), format="png", dpi=110)
        write_bytes(path, image.getvalue())
        yield path
