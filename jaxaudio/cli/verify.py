"""jaxaudio verify"""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import Progress

from jaxaudio.cli.common import AsPlatform, Json, LoadOptions, Seed, err, out, print_json, with_load_flags
from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.files import check_writable, write_bytes
from jaxaudio.models.local_files import local_files_of
from jaxaudio.models.registry import DEFAULT_MODEL
from jaxaudio.study.common import as_platform, device_label, figures
from jaxaudio.study.numerics.checks import Check
from jaxaudio.study.numerics.evidence import Outside, as_check
from jaxaudio.study.numerics.formatting import decibels, details, divergence
from jaxaudio.study.numerics.metrics import FLOOR_DB
from jaxaudio.study.numerics.precision import Comparison, study_layers
from jaxaudio.study.numerics.report import Findings, page
from jaxaudio.study.numerics.sensitivity import harm_by_layer, ranked
from jaxaudio.study.numerics.subject import SECONDS, Storage, Subject
from jaxaudio.study.numerics.verdict import GIVEN_PACKS, Verdict
from jaxaudio.study.packs import SAMPLING_STAGES, CaseResult, check_pack, open_pack
from jaxaudio.study.verification import check_model, commands_for


def _study_option(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="With --model or --report")


def _outside_option(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Comparing with upstream and Whisper, with --model")


def _faults_when_reduced(result: CaseResult, storages: set[str], min_snr: float | None) -> list[str]:
    """Rounding may send a sampled sequence another way, so such a case has no floor unless the user sets one."""
    floor = (
        -math.inf if result.stage in SAMPLING_STAGES else min(result.min_snr_db, *map(FLOOR_DB.__getitem__, storages))
    )
    least_db = floor if min_snr is None else min_snr
    low = [
        f"{name} reaches {ratio:.1f} dB, under {least_db:g}"
        for name, ratio in result.snr_db.items()
        if ratio < least_db
    ]
    return result.hard_faults or low


class _Log:
    """Prints each result as it comes, and keeps it for the verdict and the JSON."""

    def __init__(self, as_json: bool) -> None:
        self.console = err if as_json else out
        self.verdict = Verdict()
        self.document: dict[str, Any] = {"results": [], "checks": [], "precision": []}

    def _add(self, section: str, entry: dict[str, Any], passed: bool, line: str) -> None:
        self.document[section].append({"passed": passed, **entry})
        mark = "skip" if entry.get("skipped") else "miss" if entry.get("differs") else "ok" if passed else "FAIL"
        self.console.print(f"  {mark:4} {line}".rstrip())

    def pack(
        self, pack: Path, subject: Subject, storage: Storage, only: list[str], in_report: bool, min_snr: float | None
    ) -> Iterator[list[str]]:
        """In a report, reduced precision is held to its floor and not to the pack's own thresholds."""
        model = open_pack(pack, **subject.options, weights=storage[0], codec_weights=storage[1])
        self.console.print(f"{pack} ({model.weights} on {device_label(model)})")
        for result in check_pack(model, only):
            check, faults = as_check(GIVEN_PACKS, result), "; ".join(result.faults)
            if in_report and (stored := {model.weights, model.codec_weights, *model.overridden.values()}) != {"f32"}:
                check = replace(check, faults=_faults_when_reduced(result, stored, min_snr))
            self.verdict.add(check)
            worst = decibels(min(result.snr_db.values(), default=math.inf))
            entry = {"pack": str(pack), "weights": model.weights, **asdict(result)}
            self._add("results", entry, check.passed, f"{result.name:32} {faults or f'{worst:>9}'}")
            yield [result.name, model.weights, worst if result.snr_db or not faults else "", faults]

    def check(self, check: Check) -> None:
        self.verdict.add(check)
        figure = check.note if check.snr_db is None else f"{decibels(check.snr_db):>9}"
        outcome = check.skipped or "; ".join(check.faults) or figure
        self._add("checks", asdict(check), check.passed, f"{check.check:10}{check.what:32} {outcome}")

    def comparison(self, comparison: Comparison, subject: Subject) -> None:
        self.verdict.add(comparison)
        source = {"model": subject.name, "synthetic": subject.unloaded.is_noise, "seconds": subject.seconds}
        line = f"precision {comparison.label} against f32"
        self._add("precision", source | comparison.to_json(), not comparison.faults, line)
        lines = [
            f"{each['stage'] + ' ' + each['output']:32} {decibels(each['snr_db']):>9}  {details(each)}".rstrip()
            for each in comparison.outputs
        ]
        for line in lines + comparison.faults + [divergence(comparison.first_divergence)] * bool(comparison.layers):
            self.console.print(f"{'':17}{line}")


def _rank_layers(subject: Subject, patterns: list[str], min_snr: float | None, as_json: bool) -> int:
    """Print the ranking, and return the exit code."""
    console, harms = err if as_json else out, []
    with Progress(console=err, transient=True, disable=not err.is_terminal) as progress:
        bar = progress.add_task("Running the float32 reference", total=None)
        for harm in harm_by_layer(subject, patterns, min_snr):
            harms.append(harm)
            progress.update(bar, description=f"Lowered {harm.layer}: {decibels(harm.snr_db)}")
    if not harms:
        raise JaxAudioError("Nothing was lowered: the chosen layers' storage is f32. Name a narrower type for them.")
    entries, device = [], device_label(subject.unloaded)
    console.print(f"{subject.name} on {device}: one layer at a time against f32, the most harmful first")
    for (stage, storage), group in ranked(harms).items():
        console.print(f"{stage}, {storage}")
        for rank, harm in enumerate(group, 1):
            worst = min(harm.outputs, key=lambda output: output["snr_db"], default={"output": ""})
            note = f"FAIL {'; '.join(harm.faults)}" if harm.faults else f"{worst['output']}  {details(worst)}"
            console.print(f"  {rank:3} {harm.layer:16} {decibels(harm.snr_db):>9}  {note}".rstrip())
            entries.append({"rank": rank, **asdict(harm)})
    passed = not any(harm.faults for harm in harms)
    if as_json:
        source = {"model": subject.name, "synthetic": subject.unloaded.is_noise, "seconds": subject.seconds}
        print_json({"version": 1, "passed": passed, **source, "device": device, "sensitivity": entries})
    return 0 if passed else 1


def _inputs(models: list[str], voice: str | None, options: LoadOptions) -> Iterator[Path]:
    if voice and os.path.isfile(voice):
        yield Path(voice)
    for name in models:
        yield from local_files_of(name, options)


@with_load_flags
def verify(
    options: LoadOptions,
    packs: Annotated[list[Path] | None, typer.Argument(help="Folders of reference packs.")] = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="Run every check that is available for this model.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page of errors by stage and layer.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Run only this case, stage or check; may be repeated.")] = None,
    min_snr: Annotated[float | None, _study_option("Fail a stage that falls under this many dB.")] = None,
    reference: Annotated[str | None, _study_option("Report against this checkpoint of the same model.")] = None,
    reference_device: Annotated[str | None, _study_option("Run the report's float32 reference here.")] = None,
    seconds: Annotated[float, _study_option("The length of the audio, in seconds.")] = SECONDS,
    text: Annotated[str | None, _study_option("The text to speak, or the lyrics to sing.")] = None,
    voice: Annotated[str | None, _study_option("A name, a recording or a voice file.")] = None,
    voice_text: Annotated[str | None, _study_option("The recording's transcript.")] = None,
    upstream: Annotated[Path | None, _outside_option("A checkout of the model's own code.", "DIR")] = None,
    upstream_python: Annotated[str | None, _outside_option("The Python of upstream's environment.", "EXE")] = None,
    save_pack: Annotated[
        Path | None, _outside_option("Save upstream's outputs as a pack in this new folder.", "DIR")
    ] = None,
    listen: Annotated[str | None, _outside_option("Transcribe with this Whisper: a hub id or folder.", "MODEL")] = None,
    sensitivity: Annotated[
        bool, typer.Option("--sensitivity", help="Quantise one layer at a time to --weights (int4), and rank them.")
    ] = False,
    layers: Annotated[
        list[str] | None, typer.Option(help="With --sensitivity: only the layers that match, as in 'lm.*'.")
    ] = None,
    platform: AsPlatform = None,
    seed: Seed = None,
    as_json: Json = False,
) -> None:
    """Check a model against upstream and itself. Exits with 1 if something falls short, and 2 if nothing ran."""
    outside = Outside(upstream, upstream_python, save_pack, listen)
    if layers and not sensitivity:
        raise JaxAudioError("--layers goes with --sensitivity.")
    if sensitivity and (packs or report or only or reference or reference_device or outside.asked_for):
        raise JaxAudioError("--sensitivity studies one --model by itself. Run packs, reports and checks without it.")
    if (packs and model) or not (packs or model or report or sensitivity):
        raise JaxAudioError("Give either folders of reference packs, or a model as in --model pocket-tts.")
    if (reference or reference_device) and not report:
        raise JaxAudioError("--reference and --reference-device need --report FILE.html.")
    if packs and not report and min_snr is not None:
        raise JaxAudioError("A pack has its own thresholds. --min-snr goes with --report or --model.")
    if report and only and not packs:
        raise JaxAudioError("--report studies precision alone. Run the checks of --only without it.")
    if packs and outside.asked_for:
        raise JaxAudioError("--upstream, --upstream-python, --save-pack and --listen go with --model, not with a pack.")
    check_number("--min-snr", min_snr)
    if report:
        models = [str(pack) for pack in packs or ()] or [model or DEFAULT_MODEL]
        check_writable(report, _inputs([*models, *filter(None, [reference])], voice, options))
        figures()
    log, studies = _Log(as_json), []
    common = Subject.of(
        model or DEFAULT_MODEL,
        as_platform(options, platform),
        {"text": text, "voice": voice, "voice_text": voice_text},
        seed=seed or 0,
        seconds=seconds,
        reference=reference,
        reference_device=reference_device,
    )
    if sensitivity:
        raise typer.Exit(_rank_layers(common, layers or [], min_snr, as_json))

    def write_up(subject: Subject, cases: list[list[str]]) -> None:
        recorded, comparisons = study_layers(subject, min_snr)
        for comparison in comparisons:
            log.comparison(comparison, subject)
        studies.append(Findings(subject.unloaded, recorded, comparisons, cases))

    for pack in packs or ():
        runs = (log.pack(pack, common, storage, only or [], bool(report), min_snr) for storage in common.storages)
        cases = [case for run in runs for case in run]
        if report:
            named = tuple((weights or "f32", codec_weights) for weights, codec_weights in common.storages)
            write_up(replace(common, name=str(pack), storages=named), cases)
    if not packs:
        results = check_model(common, [] if report else only, outside, min_snr)
        log.verdict.commands = commands_for(common)
        log.console.print(f"{common.name} on {device_label(common.unloaded)}")
        for result in results:
            log.check(result) if isinstance(result, Check) else log.comparison(result, common)
        if report:
            write_up(common.with_default_storage(), [])
    verdict = log.verdict
    if report:
        write_bytes(report, page(studies, verdict).encode(errors="replace"))
        log.console.print(f"Wrote {report}")
    if as_json:
        print_json({"version": 1, "passed": verdict.passed, "verdict": verdict.to_json(), **log.document})
    if counted := verdict.counted:
        outcome = "cases match" if packs and not report else "checks pass"
        log.console.print(f"{sum(check.passed for check in counted)} of {len(counted)} {outcome}.")
    (log.console if counted else err).print(str(verdict))
    raise typer.Exit(verdict.exit_code)
