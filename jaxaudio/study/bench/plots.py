"""Plots of benchmark results."""

import io
import math
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import write_bytes
from jaxaudio.models.checks import EQUAL_DB
from jaxaudio.study.bench.results import Document, Result, setting_label, storage_label, workload_of
from jaxaudio.study.common import figures

Panel = Callable[[Any, Document], None]
_CAPTION_WIDTH = 78
_MARKERS = "osD^vP*X"
_MINOR_SHARE = 0.01  # of a run's time; a stage under it would only clutter the roofline


def _series(document: Document) -> dict[str, list[Result]]:
    series: dict[str, list[Result]] = {}
    for result in sorted(document["results"], key=lambda result: result["batch"]):
        if result["audio_s_per_s"]:
            series.setdefault(setting_label(result), []).append(result)
    return series


def _bar(value: float, ends: Any) -> list[list[float]]:
    """A range, as `errorbar` takes it."""
    return [[max(0, value - min(ends))], [max(0, max(ends) - value)]]


def _speed_bar(result: Result) -> list[list[float]]:
    """From the slowest run to the fastest."""
    speed, times = result["audio_s_per_s"], list(filter(None, result.get("runs_ms", [])))
    return _bar(speed, [speed * np.median(times) / each for each in times] or [speed])


def _speed_axis(axes: Any) -> None:
    low, high = axes.get_ylim()
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter("{x:,g}" if axes.get_yscale() == "log" and high < 10 * low else "")
    axes.set_ylabel("seconds of audio per second (bars: range of the runs)", fontsize=9)


def _throughput(axes: Any, document: Document) -> None:
    batches, series = set(), _series(document)
    for label, results in series.items():
        points = [(result["batch"], result["audio_s_per_s"]) for result in results]
        (line,) = axes.loglog(*zip(*points, strict=True), marker="o", markersize=4, label=label)
        for point, result in zip(points, results, strict=True):
            axes.errorbar(*point, _speed_bar(result), color=line.get_color(), capsize=4)
        for batch, speed in points:
            batches.add(batch)
            if speed == max(
                each["audio_s_per_s"] for line in series.values() for each in line if each["batch"] == batch
            ):
                text = f"{speed:,.{int(speed < 100)}f}×"
                axes.annotate(text, (batch, speed), (-5, 4), textcoords="offset points", ha="right", fontsize=8)
    axes.set_xticks(sorted(batches), map(str, sorted(batches)))
    axes.set_xticks([], minor=True)
    axes.margins(0.13, 0.15)
    _speed_axis(axes)
    axes.set(xlabel="requests at once")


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
                    colour = colours.setdefault(stage["stage"], f"C{len(colours)}")
                    axes.loglog(*place, marker, color=colour)
                    half = 1 + stage["spread"] / 2  # only the range's width is saved
                    axes.errorbar(*place, _bar(place[1], (place[1] / half, place[1] * half)), color=colour, capsize=4)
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
    axes.set(
        xlabel="operations per byte (points are labelled with their batch)", ylabel="GFLOP/s (bars: spread of the runs)"
    )


def _padding(axes: Any, document: Document) -> None:
    shares: dict[tuple[str, int], dict[tuple[int, str], list[float]]] = {}  # by rung, then batch and workload
    for result in document["results"]:
        for rung in result.get("padding", []):
            by_batch = shares.setdefault((rung["stage"], rung["rung"]), {})
            by_batch.setdefault((result["batch"], workload_of(result)), []).append(100 * rung["padding"])
    rungs = sorted(shares)
    for colour, batch in enumerate(sorted({batch for by_batch in shares.values() for batch in by_batch})):
        places, values = [], []
        for index, by_batch in enumerate(shares[rung] for rung in rungs):
            if batch in by_batch:
                places.append(index + 0.8 * ((sorted(by_batch).index(batch) + 0.5) / len(by_batch) - 0.5))
                values.append(by_batch[batch])
        width = 0.75 / max(map(len, shares.values()))
        label = f"batch {batch[0]}" + f", {batch[1]}" * (batch[1] != "even")
        heights = [float(np.mean(each)) for each in values]
        ranges = np.hstack(list(map(_bar, heights, values)))
        bars = axes.bar(places, heights, width, yerr=ranges, color=f"C{colour}", label=label)
        axes.bar_label(bars, [f"{height:.0f}" for height in heights], size=7)
    axes.set_xticks(range(len(rungs)), [f"{stage}\n{rung}" for stage, rung in rungs], fontsize=7)
    axes.set(xlabel="stage, and units of work in one call", ylim=(0, 100))
    axes.set_ylabel("padding, % of the work (bars: range of the settings)", fontsize=9)


def _against_speed(axes: Any, document: Document, place: Callable[[Result], tuple[float, Any] | None]) -> None:
    """`place` gives a point's quality and its range. Colours tell settings apart, and markers batches."""
    series = _series(document)
    batches = sorted({result["batch"] for results in series.values() for result in results if place(result)})
    for index, (label, results) in enumerate(series.items()):
        placed = [(result, found) for result in results if (found := place(result))]
        colour = {"color": f"C{index}", "alpha": 0.45 ** (index // 10)}  # the colours repeat after ten
        for result, (value, ends) in placed:
            style = {"marker": _MARKERS[batches.index(result["batch"]) % len(_MARKERS)], **colour}
            bars = _speed_bar(result), _bar(value, ends)
            axes.errorbar(value, result["audio_s_per_s"], *bars, capsize=3, linewidth=1, clip_on=False, **style)
        if placed:
            axes.plot([], [], linewidth=6, label=label, **colour)
    for index, batch in enumerate(batches):
        axes.plot([], [], _MARKERS[index % len(_MARKERS)], color="grey", label=f"batch {batch}")
    speeds = [result["audio_s_per_s"] for results in series.values() for result in results]
    if max(speeds) > 10 * min(speeds):
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    _speed_axis(axes)


def _word_error(axes: Any, document: Document) -> None:
    def place(result: Result) -> tuple[float, Any] | None:
        return (result["word_error_rate"], result["word_error_interval"]) if "word_error_rate" in result else None

    _against_speed(axes, document, place)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(lambda rate, _: f"{100 * rate:g}%")
    label = f"word error, heard by {document.get('recogniser')}\n(bars: 95% interval over sentences and seeds)"
    axes.set_xlabel(label, fontsize=9, parse_math=False)


def _snr(axes: Any, document: Document, what: str, part_of: Callable[[Result], Result]) -> None:
    """What equals the reference has no place on the scale, so it stands at the right end."""
    ranges = [part_of(result).get("snr_range", []) for result in document["results"]]
    unequal = [db for ends in ranges for db in ends if db is not None and db < EQUAL_DB]
    edge = 10 * math.ceil(max(unequal, default=EQUAL_DB) / 10) + 10

    def place(result: Result) -> tuple[float, Any] | None:
        if "snr_db" not in (part := part_of(result)):
            return None
        value, *ends = (edge if db is None or db >= EQUAL_DB else db for db in (part["snr_db"], *part["snr_range"]))
        return value, ends

    _against_speed(axes, document, place)
    ticks = range(10 * math.floor(min(unequal, default=edge) / 10), edge, 10)
    axes.set_xticks([*ticks, edge], [*map(str, ticks), f"equal\n(≥ {EQUAL_DB:g})"])
    axes.set_xlim(min(ticks, default=edge) - 3, edge + 3)
    label = f"SNR of {what} against f32 at its default steps, dB\n(teacher-forced; bars: range of the seeds)"
    axes.set_xlabel(label, fontsize=9)


def _logits_of(result: Result) -> Result:
    return next((output for output in result.get("snr_outputs", []) if output["output"] == "logits"), {})


def _audio_snr(axes: Any, document: Document) -> None:
    _snr(axes, document, "the spectrogram", lambda result: result)


def _logits_snr(axes: Any, document: Document) -> None:
    """Forced tokens keep the language model's error out of the audio, so it has a plot of its own."""
    _snr(axes, document, "the logits", _logits_of)


# Each plot, and what a result needs to appear in it.
_PLOTS: dict[str, tuple[Panel, Callable[[Result], object]]] = {
    "throughput": (_throughput, bool),
    "roofline": (_roofline, bool),
    "padding": (_padding, bool),
    "word_error": (_word_error, lambda result: "word_error_rate" in result),
    "snr": (_audio_snr, lambda result: "snr_db" in result),
    "snr_logits": (_logits_snr, _logits_of),
}


def paths(folder: Path) -> list[Path]:
    return [folder / f"{name}.png" for name in _PLOTS]


def caption(document: Document) -> str:
    """The weights, the device and the versions, as far as the file records them."""
    storages = ", ".join(dict.fromkeys(map(storage_label, document["results"])))
    device, host = document["device"], document.get("host")
    if host and document.get("platform") == "cpu":
        device = f"{host['cpu']}, {host['cores']} cores"
    versions = [f"{name} {document[name.lower()]}" for name in ("JAX", "jaxaudio") if name.lower() in document]
    weights = f"{document['model']}, {'random' if document['synthetic'] else 'trained'} weights in {storages}"
    lines = weights, "; ".join([device, *versions])
    return "\n".join(textwrap.fill(line, _CAPTION_WIDTH) for line in lines)


def draw(documents: list[Document], folder: Path) -> Iterator[Path]:
    """Write each plot, with a panel for each document that has its figures."""
    if not all(map(_series, documents)):
        raise JaxAudioError("There is no measured point to plot.")
    for path, (plot, appears) in zip(paths(folder), _PLOTS.values(), strict=True):
        shown = [each for each in documents if any(appears(r) and r["audio_s_per_s"] for r in each["results"])]
        if not shown:
            continue
        figure = figures().Figure((6 * len(shown), 4.8), layout="constrained")
        for axes, document in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
            plot(axes, document)
            axes.set_title(caption(document), fontsize=8.5, parse_math=False)
            axes.grid(alpha=0.25)
            axes.set_axisbelow(True)
            if count := len(axes.get_legend_handles_labels()[0]):
                for text in axes.legend(fontsize=8, ncols=1 + (count > 6)).get_texts():
                    text.set_parse_math(False)
        figure.savefig(image := io.BytesIO(), format="png", dpi=110)
        write_bytes(path, image.getvalue())
        yield path
