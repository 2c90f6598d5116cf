"""jaxaudio verify"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from jaxaudio.cli.common import Json, LoadOptions, out, print_json, with_load_flags
from jaxaudio.study.packs import CaseResult, check_pack, open_pack


def _line(result: CaseResult) -> str:
    agreement = f"{min(result.snr_db.values()):6.1f} dB" if result.snr_db else "    exact"
    return f"  {'ok  ' if result.passed else 'FAIL'} {result.name:32} {'; '.join(result.faults) or agreement}"


@with_load_flags
def verify(
    options: LoadOptions,
    packs: Annotated[list[Path], typer.Argument(help="Folders of reference packs.")],
    only: Annotated[list[str] | None, typer.Option(help="Run only this case or stage; may be repeated.")] = None,
    as_json: Json = False,
) -> None:
    """Compare with upstream's numbers. Exits with 1 if a case falls short."""
    results = []
    for pack in packs:
        model = open_pack(pack, **options)
        if not as_json:
            out.print(f"{pack} ({model.weights} on {model.device.platform})")
        for result in check_pack(model, only or ()):
            results.append({"pack": str(pack), "passed": result.passed, **asdict(result)})
            if not as_json:
                out.print(_line(result))
    failed = sum(not result["passed"] for result in results)
    if as_json:
        print_json({"passed": not failed, "results": results})
    else:
        out.print(f"{len(results) - failed} of {len(results)} cases match.")
    raise typer.Exit(1 if failed else 0)
