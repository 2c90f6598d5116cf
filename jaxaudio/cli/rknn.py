"""jaxaudio rknn setup | build | plan | check"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from jaxaudio.cli.common import Json, ModelName, err, numbers, out, print_json
from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.files import reachable
from jaxaudio.models.cosyvoice3.model import CosyVoice3
from jaxaudio.models.registry import open_model, resolve
from jaxaudio.npu import compiler, planning, settings
from jaxaudio.npu.board import Board
from jaxaudio.npu.build import build_ladder, check_request
from jaxaudio.npu.check import RungReport, check_ladder
from jaxaudio.npu.folder import priced_engines
from jaxaudio.npu.manifest import GRAPH, read_manifest
from jaxaudio.npu.test_inputs import MIN_SNR_DB

rknn = typer.Typer(no_args_is_help=True, help="Run CosyVoice3's flow estimator on a Rockchip NPU.")
Budget = Annotated[int | None, typer.Option("--rknn-budget", help="MiB of engines on the NPU; 0 has no limit.")]
MinSnr = Annotated[float, typer.Option(help="The lowest SNR against JAX that an engine may have, in dB.")]
SETS_SHOWN = 12


@rknn.command()
def setup(
    accept_licence: Annotated[
        bool, typer.Option("--accept-licence", "--accept-license", help="Accept Rockchip's licence without a question.")
    ] = False,
    python: Annotated[str | None, typer.Option(help="A Python 3.11 or 3.12, if this one is not.")] = None,
) -> None:
    """Install Rockchip's compiler in an environment of its own."""
    if not compiler.is_installed():
        err.print(compiler.LICENCE)
        try:
            accepted = accept_licence or typer.confirm("Do you accept it?", err=True)
        except typer.Abort:
            accepted = False
        if not accepted:
            raise JaxAudioError(
                "Nothing was installed. To accept the licence without a question, add --accept-licence."
            )
        compiler.install(python)
    out.print(f"The compiler is ready in {compiler.environment()}")


def _engines(folder: Path, budget_mib: int) -> dict[str, Any]:
    manifest = read_manifest(folder)
    files = priced_engines(folder, manifest, Board())
    costs = {file.frames: file.cost_mib for file in files}
    return {
        "chip": manifest and manifest.chip,
        "checkpoint": manifest and manifest.checkpoint,
        "budget_mib": budget_mib,
        "engines": [{**asdict(file), "path": str(file.path)} for file in files],
        "always_fitting": planning.always_fitting(costs, budget_mib),
        "fitting_sets": planning.fitting_sets(costs, budget_mib),
    }


def _show_engines(report: dict[str, Any]) -> None:
    budget, sets = report["budget_mib"], report["fitting_sets"] or []
    if report["chip"]:
        out.print(f"Built for {report['chip']} from {report['checkpoint']}")
    out.print("frames     MiB  priced by  simulated")
    for engine in report["engines"]:
        notes = []
        if record := engine["record"]:
            notes.append(f"{min(record['snr_db'].values()):.1f} dB")
            notes += [f"{count} {kind} on the CPU" for kind, count in record["cpu_operations"].items()]
            notes += ["from an earlier release, so build it again"] * (record["graph"] < GRAPH)
        if 0 < budget < engine["cost_mib"]:
            notes.append("over the budget, so unused")
        out.print(f"{engine['frames']:6} {engine['cost_mib']:7}  {engine['priced_by']:9}  {', '.join(notes)}".rstrip())
    if report["always_fitting"] == len(report["engines"]):
        out.print(f"All fit together in {budget} MiB." if budget else "Accounting is off: every rung stays loaded.")
        return
    if report["always_fitting"] > 1:
        out.print(f"Any {report['always_fitting']} fit together in {budget} MiB.")
    if sets:
        more = f", and {len(sets) - SETS_SHOWN} more (see --json)" if len(sets) > SETS_SHOWN else ""
        listed = ", ".join("+".join(map(str, rungs)) for rungs in sets[:SETS_SHOWN])
        out.print(f"The fullest sets within {budget} MiB: {listed}{more}")


def _open(model: str, **options: Any) -> CosyVoice3:
    kind, _ = resolve(model)
    if kind is not CosyVoice3:
        raise JaxAudioError(f"Only CosyVoice3 runs on the NPU, and {model} is a {kind.traits.loader_type.family} one.")
    return cast(CosyVoice3, open_model(model, weights="f32", **options))


@rknn.command()
def build(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the engines.")],
    frames: Annotated[str, typer.Option(help="The rungs, such as 112,200: 50 frames a second, prompt included.")],
    model: ModelName = "cosyvoice3",
    chip: Annotated[str, typer.Option(help=f"One of {', '.join(compiler.CHIPS)}.")] = "rk3588",
    min_snr: MinSnr = MIN_SNR_DB,
    as_json: Json = False,
) -> None:
    """Compile an engine for each rung and check it against JAX. Run it again to resume, or to add rungs."""
    rungs, budget = numbers("--frames", frames), settings.budget_mib()
    check_request(rungs, chip.lower(), min_snr)
    build_ladder(_open(model).npu_source(), output, rungs, chip.lower(), min_snr)
    (print_json if as_json else _show_engines)(_engines(reachable(output), budget))


def _waste_line(waste: dict[str, Any]) -> str:
    share = waste["padded_frames"] / max(waste["real_frames"], 1)
    left = f"; {waste['too_long']} too long, and left to XLA" if waste["too_long"] else ""
    return f"--frames {','.join(map(str, waste['rungs']))}  (padding adds {share:.1%} to the frames of each step{left})"


@rknn.command()
def plan(
    folder: Annotated[Path | None, typer.Argument(help="A folder of engines.")] = None,
    lengths: Annotated[Path | None, typer.Option(help="Utterance lengths in frames, one a line.")] = None,
    seconds: Annotated[bool, typer.Option("--seconds", help="The lengths are in seconds.")] = False,
    prompt_frames: Annotated[int, typer.Option(help="The voice prompt's frames, if the lengths leave it out.")] = 0,
    count: Annotated[int, typer.Option(help="The most rungs to propose.")] = 4,
    budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Show a ladder's rungs, costs and which fit together; or propose rungs for your utterances."""
    if folder is None and lengths is None:
        raise JaxAudioError("Give a folder of engines, --lengths FILE, or both.")
    check_number("--count", count, 1, 64, whole=True)
    check_number("--prompt-frames", prompt_frames, 0, 1 << 20, whole=True)
    report = _engines(folder, settings.budget_mib(budget)) if folder else {}
    if lengths:
        frames = planning.read_lengths(lengths, seconds) + prompt_frames
        if usable := [
            rung["frames"] for rung in report.get("engines", ()) if not 0 < report["budget_mib"] < rung["cost_mib"]
        ]:
            report["present"] = asdict(planning.waste(frames, usable))
        report["proposed"] = asdict(planning.waste(frames, planning.best_rungs(frames, count)))
    if as_json:
        print_json(report)
        return
    if folder:
        _show_engines(report)
    for name in ("present", "proposed"):
        if name in report:
            out.print(f"{name.capitalize() + ':':9} {_waste_line(report[name])}")


def _rung_line(rung: RungReport) -> str:
    line = f"{'FAIL' if rung.fault else 'ok':4} {rung.frames:5} frames"
    if rung.npu_step_seconds and rung.xla_step_seconds:
        line += (
            f"  {rung.snr_db['exact']:5.1f} dB exact, {rung.snr_db['padded']:5.1f} padded"
            f"  step: NPU {rung.npu_step_seconds:.3f} s, XLA {rung.xla_step_seconds:.3f} s"
            f" ({rung.xla_step_seconds / rung.npu_step_seconds:.2f}x)  first step {rung.first_step_seconds:.1f} s"
        )
    return f"{line}  {rung.fault or ''}".rstrip()


@rknn.command()
def check(
    folder: Annotated[Path, typer.Argument(help="A folder of engines.")],
    model: ModelName = "cosyvoice3",
    min_snr: MinSnr = MIN_SNR_DB,
    repeats: Annotated[int, typer.Option(help="Timed steps for each rung and backend.")] = 3,
    budget: Budget = None,
    core_mask: Annotated[int | None, typer.Option("--rknn-core-mask", help="The NPU's cores, as a bit mask.")] = None,
    as_json: Json = False,
) -> None:
    """On a board: measure each engine's accuracy and speed against XLA. Exits with 1 if one falls short."""
    check_number("--repeats", repeats, 1, 1000, whole=True)
    check_number("--min-snr", min_snr, 0, 200)
    opened = _open(model, rknn=folder, rknn_budget=budget, rknn_core_mask=core_mask)
    ladder = opened.npu
    ladder.require_device()
    rungs = []
    for rung in check_ladder(ladder, opened.npu_source(), min_snr, repeats):
        rungs.append(rung)
        if not as_json:
            out.print(_rung_line(rung))
    passed = not any(rung.fault for rung in rungs)
    if as_json:
        print_json({"passed": passed, "model": opened.name, "rungs": [asdict(rung) for rung in rungs]})
    raise typer.Exit(0 if passed else 1)
