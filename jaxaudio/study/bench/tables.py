"""Benchmark results as text."""

from collections.abc import Iterator

from jaxaudio.runtime.memory import in_units
from jaxaudio.study.bench.results import Document, Result, quality_label, setting_label, source_label

KERNELS_SHOWN = 20
_WITHIN_SPREAD, _NO_SPREAD = " (within the spread)", " (one run, so the spread is unknown)"


def _source_lines(source: Document) -> Iterator[str]:
    """Earlier files lack some of these facts."""
    names = {"jaxaudio": "jaxaudio ", "commit": "commit ", "jax": "JAX ", "xla_flags": "XLA_FLAGS=", "date": ""}
    if facts := [name + source[key] for key, name in names.items() if source.get(key)]:
        yield f"  {', '.join(facts)}"


def header_lines(document: Document) -> Iterator[str]:
    yield source_label(document)
    yield from _source_lines(document)
    if host := document.get("host"):
        kernels = "on" if document.get("gpu_kernels") else "off"
        yield f"Host: {host['cpu']}, {host['cores']} cores. GPU kernels: {kernels}."
    if recogniser := document.get("recogniser"):
        yield f"Heard by {recogniser}. Seeds for each sentence: {document.get('seeds')}."
    start = document.get("start", {})
    for name in ("cold", "warm"):
        if times := start.get(name):
            parts = (f"{key[:-2].replace('_', ' ')} {value:.1f}" for key, value in times.items() if key != "total_s")
            yield f"{name} start: {times['total_s']:.1f} s ({', '.join(parts)})"
    if "error" in start:
        yield f"start FAILED: {start['error']}"


def _headline(result: Result) -> str:
    parts = []
    if result["audio_s_per_s"]:
        timing = f"{result.get('median_ms', 0):,.1f} ms, spread {result.get('spread', 0):.0%}"
        parts.append(f"{result['audio_s_per_s']:,.1f}× real time ({timing})")
    if result["first_audio_ms"]:
        parts.append(f"first audio {result['first_audio_ms']:,.1f} ms")
    if "first_row_s" in result:
        parts.append(f"first row after {result['first_row_s']:.1f} s")
    if "peak_bytes" in result:
        parts.append(f"peak {in_units(result['peak_bytes'])}")
    if "error" in result:
        parts.append(f"FAILED: {result['error']}")
    return f"batch {result['batch']}, {setting_label(result)}: {', '.join(parts)}"


def _word_error(rate: float, interval: list[float]) -> str:
    return f"{rate:.1%} ({interval[0]:.1%} to {interval[1]:.1%})"


def _db(value: float | None) -> str:
    return "exact" if value is None else f"{value:.1f} dB"


def snr_lines(result: Result) -> Iterator[str]:
    if "snr_error" in result:
        yield f"SNR of {quality_label(result)} FAILED: {result['snr_error']}"
    if "snr_db" in result:
        seeds = f" ({' to '.join(map(_db, result['snr_range']))} over the seeds)" * (result["snr_range"][0] is not None)
        yield f"SNR of {quality_label(result)}: spectrogram {_db(result['snr_db'])}{seeds}"
        outputs = (f"{each['stage']} {each['output']} {_db(each['snr_db'])}" for each in result["snr_outputs"])
        yield f"  {', '.join(outputs)}"


def point_lines(result: Result) -> Iterator[str]:
    yield _headline(result)
    if "word_error_rate" in result:
        rate = _word_error(result["word_error_rate"], result["word_error_interval"])
        yield f"  word error {rate}: {result['word_errors']:,} in {result['words']:,} words"
    if stages := result.get("stages"):
        yield "  stage           calls  compile s  median ms  spread     memory        GB      GFLOP  bandw.  arith."
        for stage in stages:
            yield (
                f"  {stage['stage']:14}{stage['calls']:7.0f}{stage['compile_s']:11.1f}{stage['median_ms']:11.2f}"
                f"{stage['spread']:8.0%}{in_units(stage['memory_bytes']):>11}{stage['bytes'] / 1e9:10.2f}"
                f"{stage['operations'] / 1e9:11.1f}{stage['bandwidth_share']:8.0%}{stage['arithmetic_share']:8.0%}"
            )
    if rungs := result.get("padding"):
        yield "  padding: " + ", ".join(f"{each['stage']} at {each['rung']} {each['padding']:.0%}" for each in rungs)
    if shares := result.get("job_padding"):
        yield "  padding: " + ", ".join(f"{stage} {share:.0%}" for stage, share in shares.items())


def trace_lines(result: Result) -> Iterator[str]:
    label = f"Trace of batch {result['batch']}, {setting_label(result)}"
    if "trace_error" in result:
        yield f"{label} FAILED: {result['trace_error']}"
    elif "busy_share" in result or "trace" in result:
        yield label + (f": device busy {result['busy_share']:.0%}" if "busy_share" in result else "")
    if trace := result.get("trace"):
        yield "  kernels: " + ", ".join(
            f"{name or 'other'} {stage['count']:,} in {stage['total_ms']:.1f} ms"
            for name, stage in trace["stages"].items()
        )
        yield "    total ms    count  stage      kernel"
        for kernel in trace["kernels"][:KERNELS_SHOWN]:
            place = f"{kernel['stage']:10} {kernel['name'][:60]}  {kernel['scope'][-40:]}"
            yield f"  {kernel['total_ms']:10.2f} {kernel['count']:8}  {place}".rstrip()


def limit_lines(document: Document) -> Iterator[str]:
    limits = document["limits"]
    if "bytes_per_s" in limits:
        rates = [f"{rate / 1e9:,.0f} GFLOP/s in {dtype}" for dtype, rate in limits.get("operations_per_s", {}).items()]
        yield "Measured limits: " + ", ".join([f"{limits['bytes_per_s'] / 1e9:,.1f} GB/s", *rates])


def comparison_lines(comparison: Document) -> Iterator[str]:
    yield f"Before: {comparison['before']}"
    yield from _source_lines(comparison["sources"][0])
    yield f"After:  {comparison['after']}"
    yield from _source_lines(comparison["sources"][1])
    for name, (before, after) in comparison["start_s"].items():
        yield f"{name} start: {before:.1f} s to {after:.1f} s{_NO_SPREAD}"
    for point in comparison["results"]:
        before, after = point["audio_s_per_s"]
        verdict = f"{point['speed_up']:.2f} times the speed" + _WITHIN_SPREAD * point["within_spread"]
        verdict += _NO_SPREAD * (not point["is_spread_known"])
        settings = " to ".join(dict.fromkeys(point["settings"]))
        yield f"batch {point['batch']}, {settings}: {before:,.1f}× to {after:,.1f}×, {verdict}"
        parts = {"first audio": point["first_audio_speed_up"], **point["stages"]}
        noisy = point["stages_within_spread"] + ["first audio"] * point["first_audio_within_spread"]
        if details := [
            f"{name} {ratio:.2f}{_WITHIN_SPREAD * (name in noisy)}" for name, ratio in parts.items() if ratio
        ]:
            yield f"  {', '.join(details)}"
        if "word_error_rate" in point:
            lows, highs = zip(*point["word_error_interval"], strict=True)
            rates = " to ".join(map(_word_error, point["word_error_rate"], point["word_error_interval"]))
            yield f"  word error {rates}" + ", and the intervals overlap" * (max(lows) <= min(highs))
        if "snr_db" in point:
            yield f"  SNR {' to '.join(map(_db, point['snr_db']))}"
