"""jaxaudio verify"""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxaudio.cli.common import Json, LoadOptions, Seed, err, out, print_json, with_load_flags
from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.files import check_writable, write_bytes
from jaxaudio.models.local_files import local_files_of
from jaxaudio.models.registry import DEFAULT_MODEL
from jaxaudio.study.common import figures
from jaxaudio.study.numerics.checks import Check, check_model
from jaxaudio.study.numerics.formatting import decibels, details, divergence
from jaxaudio.study.numerics.precision import Comparison, study_layers
from jaxaudio.study.numerics.report import Findings, page
from jaxaudio.study.numerics.subject import SECONDS, Subject
from jaxaudio.study.packs import check_pack, open_pack

Storage = tuple[str | None, str | None]


def _study_option(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="With --model or --report")


def _storages(options: LoadOptions) -> tuple[Storage, ...]:
    """Takes the storage flags out of `options`. Their lists pair up, and a single value serves every pair."""
    lists = [
        [part.strip() for part in options.pop(name).split(",")] if name in options else [None]
        for name in ("weights", "codec_weights")
    ]
    count = max(map(len, lists))
    if any(len(values) not in (1, count) for values in lists):
        raise JaxAudioError("--weights and --codec-weights pair up. Give as many of each, or one of either.")
    return tuple(dict.fromkeys(zip(*(values * (count // len(values)) for values in lists), strict=True)))


class _Log:
    """Prints each result as it comes, and keeps it for the JSON."""

    def __init__(self, as_json: bool) -> None:
        self.console = err if as_json else out
        self.verdicts: list[bool] = []
        self.document: dict[str, Any] = {"results": [], "checks": [], "precision": []}

    def _add(self, section: str, entry: dict[str, Any], passed: bool, line: str) -> None:
        self.document[section].append({"passed": passed, **entry})
        self.verdicts += [] if entry.get("skipped") else [passed]
        self.console.print(f"  {'skip' if entry.get('skipped') else 'ok  ' if passed else 'FAIL'} {line}")

    def pack(
        self, pack: Path, options: LoadOptions, storage: Storage, only: list[str], reduced_least_db: float | None
    ) -> Iterator[list[str]]:
        """With `reduced_least_db`, reduced precision is held to that and not to the pack's own thresholds."""
        model = open_pack(pack, **options, weights=storage[0], codec_weights=storage[1])
        self.console.print(f"{pack} ({model.weights} on {model.device.platform})")
        for result in check_pack(model, only):
            worst = min(result.snr_db.values(), default=math.inf)
            faults, passed = "; ".join(result.faults), result.passed
            if reduced_least_db is not None and (model.weights, model.codec_weights) != ("f32", "f32"):
                passed = not result.hard_faults and worst >= reduced_least_db
            entry = {"pack": str(pack), "weights": model.weights, **asdict(result)}
            self._add("results", entry, passed, f"{result.name:32} {faults or f'{decibels(worst):>9}'}")
            yield [result.name, model.weights, decibels(worst) if result.snr_db or not faults else "", faults]

    def check(self, check: Check) -> None:
        outcome = check.skipped if check.snr_db is None else f"{decibels(check.snr_db):>9}"
        bar = "" if check.passed else f", under {check.min_snr_db:g}"
        self._add("checks", asdict(check), check.passed, f"{check.check:10}{check.what:22} {outcome}{bar}")

    def comparison(self, comparison: Comparison, subject: Subject) -> None:
        source = {"model": subject.name, "synthetic": subject.unloaded.is_noise, "seconds": subject.seconds}
        line = f"precision {comparison.label} against f32"
        self._add("precision", source | comparison.to_json(), not comparison.faults, line)
        lines = [
            f"{each['stage'] + ' ' + each['output']:22} {decibels(each['snr_db']):>9}  {details(each)}".rstrip()
            for each in comparison.outputs
        ]
        for line in lines + comparison.faults + [divergence(comparison)] * bool(comparison.layers):
            self.console.print(f"{'':17}{line}")


def _with_default_storage(subject: Subject) -> Subject:
    """With no storage named, study what the device runs by default, or bf16 where that would be float32 again."""
    if subject.storages != ((None, None),):
        return subject
    if subject.reference or subject.reference_device or subject.has_backend:
        return replace(subject, storages=(("f32", None),))
    return replace(subject, storages=(("bf16", None),)) if subject.unloaded.weights == "f32" else subject


def _inputs(models: list[str], voice: str | None, options: LoadOptions) -> Iterator[Path]:
    if voice and os.path.isfile(voice):
        yield Path(voice)
    for name in models:
        yield from local_files_of(name, options)


@with_load_flags
def verify(
    options: LoadOptions,
    packs: Annotated[list[Path] | None, typer.Argument(help="Folders of reference packs.")] = None,
    model: Annotated[str | None, typer.Option("--model", "-m", help="Check this model, with no pack.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write a page of errors by stage and layer.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Run only this case, stage or check; may be repeated.")] = None,
    min_snr: Annotated[float | None, _study_option("Fail a stage that falls under this many dB.")] = None,
    reference: Annotated[str | None, _study_option("Report against this checkpoint of the same model.")] = None,
    reference_device: Annotated[str | None, _study_option("Run the report's float32 reference here.")] = None,
    seconds: Annotated[float, _study_option("The length of the audio.")] = SECONDS,
    text: Annotated[str | None, _study_option("What is said or sung.")] = None,
    voice: Annotated[str | None, _study_option("A name, a recording or a voice file.")] = None,
    voice_text: Annotated[str | None, _study_option("The words of the recording.")] = None,
    seed: Seed = None,
    as_json: Json = False,
) -> None:
    """Compare with upstream's numbers, or check a model against itself. Exits with 1 if something falls short."""
    if (packs and model) or not (packs or model or report):
        raise JaxAudioError("Give either folders of reference packs, or a model as in --model pocket-tts.")
    if (reference or reference_device) and not report:
        raise JaxAudioError("--reference and --reference-device need --report FILE.html.")
    if packs and not report and min_snr is not None:
        raise JaxAudioError("A pack has its own thresholds. --min-snr goes with --report or --model.")
    if report and only and not packs:
        raise JaxAudioError("--report studies precision alone. Run the checks of --only without it.")
    check_number("--min-snr", min_snr)
    if report:
        models = [str(pack) for pack in packs or ()] or [model or DEFAULT_MODEL]
        check_writable(report, _inputs([*models, *filter(None, [reference])], voice, options))
        figures()
    log, storages, studies = _Log(as_json), _storages(options), []
    given = {"text": text, "voice": voice, "voice_text": voice_text}
    settings = {name: value for name, value in given.items() if value is not None}
    common = Subject(
        model or DEFAULT_MODEL, options, storages, settings, seed or 0, seconds, reference, reference_device
    )

    def write_up(subject: Subject, cases: list[list[str]]) -> None:
        recorded, comparisons = study_layers(subject, min_snr)
        for comparison in comparisons:
            log.comparison(comparison, subject)
        studies.append(Findings(subject.unloaded, recorded, comparisons, cases))

    for pack in packs or ():
        least_db = None if not report else -math.inf if min_snr is None else min_snr
        cases = [case for storage in storages for case in log.pack(pack, options, storage, only or [], least_db)]
        if report:
            named = tuple((weights or "f32", codec_weights) for weights, codec_weights in storages)
            write_up(replace(common, name=str(pack), storages=named), cases)
    if not packs:
        subject = _with_default_storage(common)
        subject.check()
        log.console.print(f"{subject.name} on {subject.unloaded.device.platform}")
        if report:
            write_up(subject, [])
        for result in () if report else check_model(subject, only or (), min_snr):
            log.check(result) if isinstance(result, Check) else log.comparison(result, subject)
    if report:
        write_bytes(report, page(studies).encode(errors="replace"))
        log.console.print(f"Wrote {report}")
    if as_json:
        print_json({"version": 1, "passed": bool(log.verdicts) and all(log.verdicts), **log.document})
    if not log.verdicts:
        reasons = dict.fromkeys(f"{check['check']}: {check['skipped'].rstrip('.')}" for check in log.document["checks"])
        raise JaxAudioError(f"Nothing was checked ({'; '.join(reasons) or 'no such check applies to this model'}).")
    outcome = "cases match" if packs and not report else "checks pass"
    log.console.print(f"{sum(log.verdicts)} of {len(log.verdicts)} {outcome}.")
    raise typer.Exit(0 if all(log.verdicts) else 1)
