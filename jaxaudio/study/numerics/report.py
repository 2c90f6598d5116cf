"""A precision study as one page that needs no other file."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from jaxaudio.audio.encoders import encode
from jaxaudio.models.base import Model
from jaxaudio.study.numerics.formatting import decibels, details, divergence
from jaxaudio.study.numerics.layers import LayerStudy
from jaxaudio.study.numerics.plots import layer_figure, spectrogram_figure
from jaxaudio.study.numerics.precision import Comparison, Reference
from jaxaudio.study.numerics.verdict import Verdict

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #1c2024 }
h1, p, td { overflow-wrap: anywhere } h1 { font-size: 1.5rem } img { max-width: 100% }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccd }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .2rem 1.2rem .2rem 0; text-align: left; border-bottom: 1px solid #e4e6ea }
.good, .bad { padding: .5rem .8rem; border-left: 4px solid }
.good { background: #edf7ee; border-color: #2d7d3a } .bad { background: #fdeeee; border-color: #c0302b }
figure { display: inline-block; margin: .5rem 1.5rem .5rem 0 } summary { cursor: pointer }
"""
_METHOD = (
    "The reference samples one sequence. Every stage is then fed the reference's values, so its figure is its own "
    "error alone. “End to end” keeps the sampled sequence and lets each stage feed the next."
)


@dataclass(frozen=True)
class Findings:
    model: Model
    reference: Reference
    comparisons: list[Comparison]
    cases: list[list[str]]  # of a reference pack: name, agreement and faults


def _tag(name: str, text: object, kind: str = "") -> str:
    return f"<{name}{f' class={kind}' if kind else ''}>{escape(str(text))}</{name}>"


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [(_tag("th", cell) for cell in header), *([_tag("td", cell) for cell in row] for row in rows)]
    return f"<table>{''.join('<tr>' + ''.join(line) + '</tr>' for line in lines)}</table>"


def _embedded(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _image(figure: Any, description: str) -> str:
    figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return f'<img alt="{description}" src="{_embedded("image/png", image.getvalue())}">'


def _player(title: str, samples: np.ndarray, sample_rate: int) -> str:
    source = _embedded("audio/wav", encode(np.nan_to_num(samples).clip(-1, 1), sample_rate, "wav"))
    return f'<figure>{_tag("figcaption", title)}<audio controls src="{source}"></audio></figure>'


def _divergence(study: LayerStudy) -> str:
    return _tag("p", divergence(study.first_divergence), "bad" if study.first_divergence else "good")


def _storage(comparison: Comparison, reference: np.ndarray, sample_rate: int) -> Iterator[str]:
    yield _tag("h2", f"{comparison.label} on {comparison.device}")
    yield _divergence(comparison)
    yield from (_tag("p", f"Failed. {fault}", "bad") for fault in comparison.faults)
    rows = ([each["stage"], each["output"], decibels(each["snr_db"]), details(each)] for each in comparison.outputs)
    yield _table(["Stage", "Output", "SNR", "Also"], rows)
    if comparison.audio is not None and comparison.audio.shape == reference.shape:
        figure = spectrogram_figure(reference, comparison.audio, sample_rate)
        yield _image(figure, "Spectrograms of the reference, this storage type and their difference")
        yield _player("float32", reference, sample_rate) + _player(comparison.label, comparison.audio, sample_rate)


def _layers(studies: Mapping[str, LayerStudy]) -> Iterator[str]:
    lines = {label: study.layers for label, study in studies.items()}
    marked = {label: study.first_divergence for label, study in studies.items()}
    columns = [{(each["stage"], each["layer"]): decibels(each["snr_db"]) for each in line} for line in lines.values()]
    if places := list(dict.fromkeys(place for column in columns for place in column)):
        yield _tag("h2", "By layer")
        yield _image(layer_figure(lines, marked), "SNR of each layer; a red ring marks the first that diverges")
        rows = ([*place, *(column.get(place, "") for column in columns)] for place in places)
        yield f"<details><summary>Every layer's figure</summary>{_table(['Stage', 'Layer', *lines], rows)}</details>"


def _sections(findings: Findings) -> Iterator[str]:
    model, reference = findings.model, findings.reference
    yield _tag("h1", f"Numerics of {model.name}")
    yield _tag("p", f"The reference is {reference.label}. {_METHOD}")
    if model.is_noise:
        yield _tag("p", "The weights are random, so the audio is noise. Turn the volume down.")
    for comparison in findings.comparisons:
        yield from _storage(comparison, reference.sample["audio"], model.sample_rate)
    yield from _layers({comparison.label: comparison for comparison in findings.comparisons})
    if findings.cases:
        yield _tag("h2", "Against upstream's numbers")
        yield _table(["Case", "Storage", "Agreement", "Faults"], findings.cases)


def _page(*parts: str) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    body = "\n".join(parts)
    return f'<!doctype html>\n<html lang="en">{head}<title>jaxaudio numerics</title><style>{_STYLE}</style>\n{body}\n'


def page(studies: list[Findings], verdict: Verdict) -> str:
    sections = (part for findings in studies for part in _sections(findings))
    return _page(*sections, _tag("p", verdict, "good" if verdict.passed else "bad"))


def port_page(storage: str, study: LayerStudy) -> str:
    return _page(_tag("h1", f"Numerics of a port, judged as {storage}"), _divergence(study), *_layers({storage: study}))
