"""Saved benchmark results: reading them, and setting two side by side."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, read_json

# Version 1 timed the engine, and had no host, start or workloads. Version 2 had no sentences, steps or quality.
VERSION = 3
Document = dict[str, Any]
Result = dict[str, Any]

# Programs that earlier results time apart, and the one that now does their work.
_FUSED_INTO = {"flow_encoder": "flow", "hift_pitch": "hift", "hift_source": "hift"}
_SOURCE_KEYS = ("jaxaudio", "commit", "jax", "xla_flags", "date")
_NUMBER = (int, float)
_OPTIONAL = (*_NUMBER, type(None))
_STAGE_FIGURES = "calls compile_s median_ms spread memory_bytes bytes operations bandwidth_share arithmetic_share"
_START = dict.fromkeys(("total_s", "import_s", "load_s", "warm_up_s?", "first_request_s"), _NUMBER)
_SNR = {"snr_db": _OPTIONAL, "snr_range": [_OPTIONAL]}
_WORDS = {"word_error_rate": _NUMBER, "word_error_interval": [_NUMBER], "word_errors": int, "words": int}
# What the tables and plots read. A key that ends in "?" may be absent, and "*" stands for every key.
_FORM = {
    "model": str,
    "device": str,
    "synthetic": bool,
    "host?": {"cpu": str, "cores": int},
    "gpu_kernels?": bool,
    **dict.fromkeys(("jax?", "jaxaudio?", "recogniser?", "date?", "xla_flags?"), str),
    "commit?": (str, type(None)),
    "seeds?": int,
    "start?": {"cold?": _START, "warm?": _START},
    "limits": {"bytes_per_s?": _NUMBER, "operations_per_s?": {"*": _NUMBER}},
    "results": [
        {
            "batch": int,
            **dict.fromkeys(("workload?", "override?", "texts?", "layout?"), str),
            "steps?": (int, type(None)),
            **dict.fromkeys(("sentences?", "job_rows?"), int),
            "job_padding?": {"*": _NUMBER},
            "runs_ms?": [_NUMBER],
            "weights": str,
            "codec_weights": str,
            "rungs": (str, type(None)),
            **dict.fromkeys(("seconds", "audio_s_per_s", "first_audio_ms"), _OPTIONAL),
            **dict.fromkeys(("median_ms?", "spread?", "peak_bytes?", "busy_share?", "first_row_s?"), _NUMBER),
            "first_audio_spread?": _NUMBER,
            "stages?": [{"stage": str, **dict.fromkeys(_STAGE_FIGURES.split(), _NUMBER)}],
            "padding?": [{"stage": str, "rung": int, "padding": _NUMBER}],
            "trace?": {
                "stages": {"*": {"count": _NUMBER, "total_ms": _NUMBER}},
                "kernels": [{"stage": str, "name": str, "scope": str, "count": int, "total_ms": _NUMBER}],
            },
        }
    ],
}


def _has_form(value: Any, form: Any) -> bool:
    if isinstance(form, list):
        return isinstance(value, list) and all(_has_form(entry, form[0]) for entry in value)
    if not isinstance(form, dict):
        return isinstance(value, form)
    if not isinstance(value, dict):
        return False
    if "*" in form:
        return _has_form(list(value.values()), [form["*"]])
    return all(
        _has_form(value[name], inner) if (name := key.rstrip("?")) in value else key.endswith("?")
        for key, inner in form.items()
    )


def _has_whole_quality(result: Result) -> bool:
    """The figures of each kind come together, and a range has two ends."""
    outputs = {"snr_outputs": [{"stage": str, "output": str, **_SNR}]}
    if any(form.keys() & result.keys() and not _has_form(result, form) for form in (_WORDS, _SNR | outputs)):
        return False
    parts = [result, *result.get("snr_outputs", [])]
    return all(len(part[key]) == 2 for part in parts for key in ("word_error_interval", "snr_range") if key in part)


def read_results(path: PathLike) -> Document:
    document = read_json(path)
    if _has_form(document, {"version": int}) and document["version"] > VERSION:
        raise JaxAudioError(f"{path} is of version {document['version']}, from a later jaxaudio. Upgrade to read it.")
    if not _has_form(document, {"version": int, **_FORM}) or not all(map(_has_whole_quality, document["results"])):
        raise JaxAudioError(f"{path} is not a result file of `jaxaudio bench`, or parts of it are missing.")
    return document


def workload_of(result: Result) -> str:
    return result.get("workload", "even")


def storage_label(result: Result) -> str:
    storage = result["weights"] + (f"/{result['codec_weights']}" * (result["codec_weights"] != result["weights"]))
    return f"{storage} ({result['override']})" if result.get("override") else storage


def _counted(count: int | None, noun: str) -> str | None:
    return f"{count} {noun}{'s' * (count != 1)}" if count else None


def quality_label(result: Result) -> str:
    """All that sets a point's arithmetic apart."""
    return ", ".join(filter(None, [storage_label(result), _counted(result.get("steps"), "step")]))


def setting_label(result: Result) -> str:
    """All that sets a point apart, except its batch size."""
    length = "ragged" if workload_of(result) == "ragged" else result["seconds"] and f"{result['seconds']:g} s"
    sentences = _counted(result.get("sentences"), "sentence")
    job = result.get("job_rows") and f"a job of {result['job_rows']:,} rows as {result.get('layout')}"
    return ", ".join(filter(None, [quality_label(result), length, sentences, job, result["rungs"]]))


def source_label(document: Document) -> str:
    return f"{document['model']} on {document['device']}" + " (random weights)" * document["synthetic"]


def _speed_up(before: float | None, after: float | None) -> float | None:
    return before / after if before and after else None


def _is_within(speed_up: float | None, spreads: Iterable[float]) -> bool:
    return speed_up is not None and max(speed_up, 1 / speed_up) - 1 <= max(spreads, default=0)


def _stages_within_spread(old: Result, new: Result, speed_ups: dict[str, float | None]) -> list[str]:
    """A stage that was timed once has no spread of its own, so the whole run's counts too."""
    stages, runs = [*old.get("stages", []), *new.get("stages", [])], [old.get("spread", 0), new.get("spread", 0)]
    return [
        name
        for name, speed_up in speed_ups.items()
        if _is_within(speed_up, [*runs, *(stage["spread"] for stage in stages if stage["stage"] == name)])
    ]


def _stage_times(result: Result, other: Result) -> dict[str, float]:
    """Milliseconds by stage, added up where `other` runs several as one."""
    times, theirs = defaultdict[str, float](float), {stage["stage"] for stage in other.get("stages", [])}
    for stage in result.get("stages", []):
        name = stage["stage"]
        times[name if name in theirs else _FUSED_INTO.get(name, name)] += stage["median_ms"]
    return times


def _pairs(before: list[Result], after: list[Result]) -> list[tuple[Result, Result]]:
    """Points pair up by batch, workload, length and sentences. Where several share those, the rest must match too."""

    def work(result: Result) -> tuple[Any, ...]:
        return result["batch"], workload_of(result), result["seconds"], result.get("texts"), result.get("job_rows")

    def peers(result: Result, among: list[Result]) -> list[Result]:
        return [other for other in among if work(other) == work(result)]

    return [
        (old, new)
        for old in before
        for new in peers(old, after)
        if setting_label(old) == setting_label(new) or len(peers(old, before)) == len(peers(old, after)) == 1
    ]


def _both(old: Result, new: Result, keys: Iterable[str]) -> dict[str, list[Any]]:
    return {key: [old[key], new[key]] for key in keys if key in old and key in new}


def compare(before: Document, after: Document) -> Document:
    """Every speed-up is above 1 where `after` is faster."""
    measured = ([result for result in document["results"] if result["audio_s_per_s"]] for document in (before, after))
    # Two recognisers make different mistakes of their own.
    quality = [*_SNR, *(_WORDS if before.get("recogniser") == after.get("recogniser") else ())]
    points = []
    for old, new in _pairs(*measured):
        times = _stage_times(old, new)
        speed_up = new["audio_s_per_s"] / old["audio_s_per_s"]
        first_audio = _speed_up(old["first_audio_ms"], new["first_audio_ms"])
        stages = {name: _speed_up(times.get(name), ms) for name, ms in _stage_times(new, old).items()}
        points.append(
            {
                "batch": old["batch"],
                "settings": [setting_label(old), setting_label(new)],
                "audio_s_per_s": [old["audio_s_per_s"], new["audio_s_per_s"]],
                "speed_up": speed_up,
                "within_spread": _is_within(speed_up, (each.get("spread", 0) for each in (old, new))),
                "is_spread_known": all(len(each.get("runs_ms", ())) > 1 for each in (old, new)),
                "first_audio_speed_up": first_audio,
                "first_audio_within_spread": _is_within(
                    first_audio, (each.get("first_audio_spread") or each.get("spread", 0) for each in (old, new))
                ),
                "stages": stages,
                "stages_within_spread": _stages_within_spread(old, new, stages),
                **_both(old, new, quality),
            }
        )
    first, second = before.get("start", {}), after.get("start", {})
    starts = {
        name: [first[name]["total_s"], second[name]["total_s"]]
        for name in ("cold", "warm")
        if name in first and name in second and first.get("seconds") == second.get("seconds")
    }
    if not (points or starts):
        raise JaxAudioError("The two files have no measured point in common. Run both with the same sweep.")
    labels: Document = {"before": source_label(before), "after": source_label(after)}
    labels["sources"] = [{key: document.get(key) for key in _SOURCE_KEYS} for document in (before, after)]
    return {"version": VERSION, **labels, "start_s": starts, "results": points}
