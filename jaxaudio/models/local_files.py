"""The files on this machine that a model is read from, which no output may replace."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.models.registry import open_model
from jaxaudio.weights import hub
from jaxaudio.weights.checkpoint import Folder, Pack, Synthetic
from jaxaudio.weights.converted import MANIFEST, Converted


def local_files(model: Model) -> Iterator[Path]:
    """Files and whole folders, for `files.Inputs`. Outputs that the user keeps beside them are left out."""
    checkpoint = model.checkpoint
    for option in ("rknn", "vae"):
        if isinstance(folder := getattr(model.options, option, None), str | Path):
            yield Path(folder)
    if isinstance(checkpoint, Converted):
        yield from (checkpoint.root / name for name in (MANIFEST, "files", "weights"))
    elif isinstance(checkpoint, Pack):
        yield from (checkpoint.root, checkpoint.cases_folder, checkpoint.root.parent / "pack.json")
    elif isinstance(checkpoint, Folder):
        try:
            small, weights = model.contents()
        except JaxAudioError:  # it cannot list them, so any file there may be one
            yield checkpoint.root
        else:
            yield from (checkpoint.root / name for name in (*small, *weights) if not hub.is_address(name))
    if not isinstance(checkpoint, Converted | Pack | Synthetic):
        from huggingface_hub import constants

        yield Path(constants.HF_HUB_CACHE)


def local_files_of(name: str, options: Mapping[str, Any]) -> Iterator[Path]:
    """The same for a model that is not open yet. It is opened only if the files are asked for."""
    yield from local_files(open_model(name, device="cpu", rknn=options.get("rknn")))
