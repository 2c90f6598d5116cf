"""jaxaudio bench"""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, get_args

import typer
from rich.console import Console

from jaxaudio.cli.common import AsPlatform, Json, LoadOptions, ModelName, err, numbers, out, print_json, with_load_flags
from jaxaudio.errors import JaxAudioError, check_choice
from jaxaudio.files import check_writable, reachable, write_json
from jaxaudio.models.local_files import local_files_of
from jaxaudio.study.bench import plots, results, tables
from jaxaudio.study.bench.hlo import write_lowered
from jaxaudio.study.bench.sweep import Benchmark, Sweep
from jaxaudio.study.bench.texts import Texts
from jaxaudio.study.bench.workload import Workload
from jaxaudio.study.common import figures

_SEPARATORS = {"weights": ",", "codec_weights": ",", "rungs": "|"}  # the loading flags that can be swept


def _show(console: Console, lines: Iterable[str]) -> None:
    for line in lines:
        console.print(line)


def _measure(sweep: Sweep, console: Console, output: Path | None, snr: bool | None) -> results.Document:
    """With `snr` None, it is measured if the model cannot be listened to."""
    benchmark = Benchmark(sweep)
    _show(console, tables.header_lines(benchmark.document))
    if output and sweep.start:
        write_json(output, benchmark.document)
    for result, step in benchmark:
        _show(console, tables.point_lines(result) if step == "timed" else tables.trace_lines(result))
        if output:
            write_json(output, benchmark.document)
    for result in benchmark.add_snr() if snr or (snr is None and not benchmark.makes_words) else ():
        _show(console, tables.snr_lines(result))
        if output:
            write_json(output, benchmark.document)
    _show(console, tables.limit_lines(benchmark.document))
    return benchmark.document


def _lower(sweep: Sweep, platform: str) -> list[Path]:
    if sweep.start or sweep.job_rows or sweep.texts or sweep.trace or not sweep.batches:
        raise JaxAudioError("--as measures nothing. Give it a --batch, and no --start, --job, --texts or --trace.")
    sweep.check()
    return [
        path
        for index, settings in enumerate(sweep.settings())
        for path in write_lowered(sweep.model, settings, platform, max(sweep.batches), sweep.hlo_folder(index))
    ]


def _recall(path: Path, console: Console) -> results.Document:
    document = results.read_results(path)
    _show(console, tables.header_lines(document))
    for result in document["results"]:
        _show(console, [*tables.point_lines(result), *tables.trace_lines(result)])
    for result in {results.quality_label(result): result for result in document["results"]}.values():
        _show(console, tables.snr_lines(result))
    _show(console, tables.limit_lines(document))
    return document


@with_load_flags
def bench(
    options: LoadOptions,
    model: ModelName = "synthetic:pocket-tts",
    batch: Annotated[str, typer.Option(help="How many requests run at once, as in 1,8,64; none for no sweep.")] = "1",
    seconds: Annotated[str | None, typer.Option(help="Seconds of audio in each request, as in 5,20.")] = None,
    even: Annotated[
        bool | None, typer.Option(help="Time requests that differ only in seed; on unless --texts or --job is given.")
    ] = None,
    ragged: Annotated[bool, typer.Option(help="Also time requests of 2 to 20 s in 50 voices.")] = False,
    job: Annotated[
        int | None, typer.Option(help="Time a whole batch job with this many rows: speech of 2 to 14 s, or songs.")
    ] = None,
    layout: Annotated[str, typer.Option(help="For --job: the layouts to time, as in files,parquet.")] = "files",
    steps: Annotated[str | None, typer.Option(help="Steps of the solver, as in 1,2,4.")] = None,
    texts: Annotated[Path | None, typer.Option(help="Speak the sentences of this file, one on each line.")] = None,
    voice: Annotated[str | None, typer.Option(help="For --texts: a voice's name, a recording or a voice file.")] = None,
    voice_text: Annotated[str | None, typer.Option(help="CosyVoice3: the recording's transcript.")] = None,
    listen: Annotated[
        str | None, typer.Option(help="Add the word error of --texts, by a Whisper model such as openai/whisper-base.")
    ] = None,
    language: Annotated[str | None, typer.Option(help="For --listen: Whisper's code, such as de.")] = None,
    snr: Annotated[
        bool | None, typer.Option(help="Add the SNR against f32; on with --plot, for songs and random weights.")
    ] = None,
    seeds: Annotated[int, typer.Option(help="How many seeds to use for each sentence, and for the SNR.")] = 3,
    start: Annotated[bool, typer.Option(help="Time a fresh process's first request, cold and warm.")] = False,
    warm_up: Annotated[bool, typer.Option(help="With --start, call warm_up before the request, and time it.")] = False,
    cache: Annotated[Path | None, typer.Option(help="A folder for compiled programs; empty with --start.")] = None,
    lock: Annotated[
        Path | None, typer.Option(help="Runs that share this lock file are timed in turn; by default all yours are.")
    ] = None,
    runs: Annotated[int, typer.Option(help="How many timed runs each median is taken from.")] = 3,
    stages: Annotated[bool, typer.Option(help="Time each stage, in runs of their own.")] = True,
    first_audio: Annotated[bool, typer.Option(help="Time the wait for a stream's first samples.")] = True,
    busy: Annotated[bool, typer.Option(help="Measure an accelerator's busy share, in a run of its own.")] = True,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the JSON after every point.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw plots of speed and quality in this folder.")] = None,
    trace: Annotated[
        Path | None, typer.Option(help="Put profiler traces in this folder; list the top kernels.")
    ] = None,
    hlo: Annotated[
        Path | None,
        typer.Option(help="Write the HLO of each program that ran here. With --as: all programs, lowered and not run."),
    ] = None,
    platform: AsPlatform = None,
    saved: Annotated[
        list[Path] | None, typer.Option("--from", help="Show or plot a result file, and run nothing; may be repeated.")
    ] = None,
    compare: Annotated[tuple[Path, Path] | None, typer.Option(help="Compare two result files: before, after.")] = None,
    as_json: Json = False,
) -> None:
    """Measure speed. --weights f32,int8 and --rungs "batch=8|batch=4,8" sweep too. Exits with 1 if a point fails."""
    console = err if as_json else out
    if (compare or saved) and (output or trace or hlo or (compare and saved)):
        raise JaxAudioError("--from and --compare read saved results. Use one, without --output, --hlo or --trace.")
    check_choice("--as", platform, ("gpu", "tpu"))
    if platform and (not hlo or output or plot):
        raise JaxAudioError("An absent device cannot be timed. Use --as with --hlo, and without --output or --plot.")
    if (compare or saved) and (texts or snr or (listen, steps) != (None, None)):
        raise JaxAudioError("--from and --compare measure nothing. Leave out --texts, --listen, --snr and --steps.")
    if not texts and (voice, voice_text) != (None, None):
        raise JaxAudioError("--voice and --voice-text go with --texts.")
    if language is not None and listen is None:
        raise JaxAudioError("--language goes with --listen.")
    even = not (texts or job is not None) if even is None else even
    if texts and seconds is not None and not (even or start):
        raise JaxAudioError("Sentences last as long as they take to say. Leave out --seconds, or add --even.")
    trace, hlo = trace and reachable(trace), hlo and reachable(hlo)
    places = (
        output,
        *(folder / "entry" for folder in (trace, cache, hlo) if folder),
        *(plots.paths(plot) if plot else ()),
    )
    for place in filter(None, places):
        inputs = [*(compare or ()), *(saved or ())] or local_files_of(model, options)
        check_writable(place, itertools.chain(inputs, (texts, voice)))
    if plot:
        figures()
    if compare:
        documents = list(map(results.read_results, compare))
        answer: object = (comparison := results.compare(*documents))
        _show(console, tables.comparison_lines(comparison))
    elif saved:
        documents = [_recall(path, console) for path in saved]
        answer = documents if len(documents) > 1 else documents[0]
    else:
        sweep = Sweep(
            model=model,
            batches=[] if batch in ("", "none") else numbers("--batch", batch),
            seconds=[None] if seconds is None else numbers("--seconds", seconds, float),
            options={
                name: [part.strip() for part in value.split(_SEPARATORS[name])] if name in _SEPARATORS else [value]
                for name, value in options.items()
            },
            runs=runs,
            stages=stages,
            first_audio=first_audio,
            busy=busy,
            trace=trace,
            hlo=hlo,
            workloads=list(itertools.compress(get_args(Workload), (even, ragged, texts))),
            start=start,
            warm_up=warm_up,
            cache=cache,
            lock=lock,
            steps=[None] if steps is None else numbers("--steps", steps),
            texts=Texts.read(texts, voice, voice_text) if texts else None,
            seeds=seeds,
            listen=listen,
            language=language,
            job_rows=job,
            layouts=[name.strip() for name in layout.split(",")],
        )
        if platform:
            files = list(map(str, _lower(sweep, platform)))
            console.print(f"Wrote {len(files)} programs for a {platform.upper()} to {hlo}")
            if as_json:
                print_json({"platform": platform, "files": files})
            return
        documents = [_measure(sweep, console, output, snr if plot else bool(snr))]
        answer = documents[0]
    if as_json:
        print_json(answer)
    if plot:
        _show(console, (f"Wrote {path}" for path in plots.draw(documents, plot)))
    parts = [documents[0].get("start", {}), *documents[0]["results"]]
    failures = {"error", "trace_error", *(["snr_error"] if snr else [])}
    if not (compare or saved) and any(failures & part.keys() for part in parts):
        raise typer.Exit(1)
