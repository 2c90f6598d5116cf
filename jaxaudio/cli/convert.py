"""jaxaudio convert"""

from pathlib import Path
from typing import Annotated

import typer

from jaxaudio.cli.common import Json, err, print_json
from jaxaudio.models.registry import open_model
from jaxaudio.weights import converted


def convert(
    model: Annotated[str, typer.Argument(help="A name, a hub id or a folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    as_json: Json = False,
) -> None:
    """Write an Orbax checkpoint that loads without its source, at any storage type."""
    source = open_model(model, device="cpu")
    source.loader.save(output)
    err.print(f"Wrote {output}. Use it with --model.")
    if as_json:
        print_json({"path": str(output), "family": source.family, "version": converted.VERSION})
