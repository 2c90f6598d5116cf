"""Digests that tell whether a row's request, or the model, is the same as in an earlier run.

They are stored in results files, so what goes into them must stay the same from release to release.
"""

import functools
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.models.local_files import checkpoint_files, files_at
from jaxaudio.weights.checkpoint import Folder, Pack, RecordedPack
from jaxaudio.weights.converted import Converted

# Options that only trade time and memory are left out, so that a job can go on with others, or on other devices.
_OPTIONS_THAT_CHANGE_THE_SOUND = ("weights", "codec_weights", "vae", "lora")


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def digest_of_file(path: str | Path) -> str:
    """By content, since a copy to another machine changes paths and times."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise JaxAudioError(f"Cannot read {path}: {error.strerror}.") from error


def _by_content(value: Any) -> Any:
    """An option, with the files and folders that it names replaced by their digests."""
    if isinstance(value, Mapping | list | tuple):
        return [_by_content(part) for part in (value.items() if isinstance(value, Mapping) else value)]
    if isinstance(value, str | os.PathLike) and os.path.exists(value):
        return [digest_of_file(path) for path in files_at(value)]
    return value


def _checkpoint_identity(model: Model) -> Any:
    checkpoint = model.checkpoint
    if isinstance(checkpoint, RecordedPack):
        return _checkpoint_identity(type(model)(checkpoint.origin, model.options))
    digests = [digest_of_file(path) for path in checkpoint_files(model)]
    if not isinstance(checkpoint, Folder):
        return digests if isinstance(checkpoint, Converted) else checkpoint.label
    return [[checkpoint.spec["seed"], checkpoint.spec["weights"]] if isinstance(checkpoint, Pack) else None, digests]


def model_fingerprint(model: Model) -> str:
    given = {name: value for name in _OPTIONS_THAT_CHANGE_THE_SOUND if (value := getattr(model.options, name, None))}
    options = {name: value if name.endswith("weights") else _by_content(value) for name, value in given.items()}
    if model.overridden:  # by its effect, since the order of the rules matters and their spelling does not
        options["override"] = model.overridden
    return digest_of([model.family, _checkpoint_identity(model), options])


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    return {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(kind)
    }


def settings_made(request: Any) -> dict[str, Any]:
    """Only the fields that differ from their defaults, so that a field added later changes no fingerprint."""
    kind: type = type(request)
    changed = (
        (name, value) for name, default in _defaults(kind).items() if (value := getattr(request, name)) != default
    )
    return {name: int(value) if isinstance(value, float) and value.is_integer() else value for name, value in changed}
