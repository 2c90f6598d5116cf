"""The files on this machine that a model is read from, which no output may replace."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model
from jaxaudio.models.registry import open_model
from jaxaudio.weights import hub
from jaxaudio.weights.checkpoint import Folder, Pack, Synthetic
from jaxaudio.weights.converted import MANIFEST, Converted


def files_at(path: PathLike) -> list[Path]:
    return [found for found in sorted([Path(path), *Path(path).rglob("*")]) if found.is_file()]


def _contents(model: Model) -> list[str] | None:
    """None if some of them come from an option, or are missing, which loading will report."""
    try:
        small, weights = model.loader.contents()
    except JaxAudioError:
        return None
    return [*small, *weights]


def checkpoint_files(model: Model) -> list[Path]:
    """Batch jobs store a digest of these, so they and their order must stay the same from release to release."""
    checkpoint = model.checkpoint
    if isinstance(checkpoint, Converted):
        return files_at(checkpoint.root)
    if not isinstance(checkpoint, Folder):
        return []
    if not (names := _contents(model)):
        names = [*checkpoint.listing("*.json"), *checkpoint.listing("*.safetensors"), *model.loader.nested_files()]
    return [path for name in names if not hub.is_address(name) and (path := checkpoint.find(name))]


def _files_named_by(option: Any) -> list[Path]:
    if isinstance(option, Mapping | list | tuple):
        return [path for part in option for path in _files_named_by(part)]
    return files_at(option) if isinstance(option, str | os.PathLike) and os.path.exists(option) else []


def model_files(model: Model) -> list[Path]:
    """Those of its checkpoint and its options. Outputs that the user keeps beside them are left out."""
    checkpoint = model.checkpoint
    of_options = _files_named_by([getattr(model.options, name, None) for name in ("vae", "lora", "rknn")])
    if isinstance(checkpoint, Converted):
        return _files_named_by([checkpoint.root / name for name in (MANIFEST, "files", "weights")]) + of_options
    return checkpoint_files(model) + of_options


def local_files(model: Model) -> Iterator[Path]:
    """For `files.Inputs`: `model_files`, and whole folders in which any file may be the model's."""
    checkpoint = model.checkpoint
    yield from model_files(model)
    if isinstance(checkpoint, Pack):
        yield from (checkpoint.root, checkpoint.cases_folder, checkpoint.root.parent / "pack.json")
    elif isinstance(checkpoint, Folder) and _contents(model) is None:
        yield checkpoint.root
    if not isinstance(checkpoint, Converted | Pack | Synthetic):
        from huggingface_hub import constants

        yield Path(constants.HF_HUB_CACHE)


def local_files_of(name: str, options: Mapping[str, Any]) -> Iterator[Path]:
    """The same for a model that is not open yet. It is opened only if the files are asked for."""
    yield from local_files(open_model(name, device="cpu", rknn=options.get("rknn")))
