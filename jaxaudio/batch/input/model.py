"""What a job's rows need to know of a model, in a form that a process without JAX can use.

Fingerprints are stored in results files, so what goes into them must stay the same from release to release.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxaudio.files import reading, sha256_of

if TYPE_CHECKING:  # the functions that take a model import the rest, since they run where JAX is loaded already
    from jaxaudio.models.base import Model

# Options that only trade time and memory are left out, so that a job can go on with others, or on other devices.
_OPTIONS_THAT_CHANGE_THE_SOUND = ("weights", "codec_weights", "vae", "lora")
_JSON = json.JSONEncoder(sort_keys=True, default=str)


@dataclass(frozen=True)
class ModelFacts:
    name: str
    fingerprint: str
    is_noise: bool
    is_speech: bool
    request_type: type
    text_field: str
    other_keys: tuple[str, ...]  # that a manifest may have besides the request's fields
    lacks: frozenset[str]  # the fields of the request that this family refuses
    voice_names: frozenset[str]
    characters_per_second: float


def describe_model(model: "Model", fingerprint: bool = True) -> ModelFacts:
    """The fingerprint reads every file of a local checkpoint, so a dry run goes without it."""
    from jaxaudio.models.speech import SpeechModel

    speaker = model if isinstance(model, SpeechModel) else None
    return ModelFacts(
        name=model.name,
        fingerprint=model_fingerprint(model) if fingerprint else "",
        is_noise=model.is_noise,
        is_speech=speaker is not None,
        request_type=model.traits.request_type,
        text_field=model.traits.text_field,
        other_keys=model.traits.other_keys,
        lacks=frozenset(speaker.traits.lacks if speaker else ()),
        voice_names=frozenset(speaker.voice_names() if speaker else ()),
        characters_per_second=model.traits.characters_per_second,
    )


def check_shared_voice(model: "Model", request: Any) -> None:
    """Refuse the voice of a `RowMaker`'s `shared_request` if it does not exist. The model needs no default voice."""
    from jaxaudio.models.speech import SpeechModel

    if isinstance(model, SpeechModel):
        SpeechModel.check(model, replace(request, voice=request.voice if isinstance(request.voice, str) else b""))


def digest_of(value: Any) -> str:
    return hashlib.sha256(_JSON.encode(value).encode()).hexdigest()[:32]


def model_fingerprint(model: "Model") -> str:
    given = {name: value for name in _OPTIONS_THAT_CHANGE_THE_SOUND if (value := getattr(model.options, name, None))}
    options = {name: value if name.endswith("weights") else _by_content(value) for name, value in given.items()}
    if model.overridden:  # by its effect, since the order of the rules matters and their spelling does not
        options["override"] = model.overridden
    if changes := model.loader.changes():  # such as the weights that `update` or `networks=` gave
        options["changes"] = changes
    return digest_of([model.family, _checkpoint_identity(model), options])


def _file_digest(path: Path) -> str:
    """By content, since a copy to another machine changes paths and times."""
    with reading(path):
        return sha256_of(path)


def _by_content(value: Any) -> Any:
    """An option, with the files and folders that it names replaced by their digests."""
    from jaxaudio.models.local_files import files_at

    if isinstance(value, Mapping | list | tuple):
        return [_by_content(part) for part in (value.items() if isinstance(value, Mapping) else value)]
    if isinstance(value, str | os.PathLike) and os.path.exists(value):
        return [_file_digest(path) for path in files_at(value)]
    return value


def _checkpoint_identity(model: "Model") -> Any:
    from jaxaudio.models.local_files import checkpoint_files
    from jaxaudio.weights.checkpoint import Folder, Pack, RecordedPack
    from jaxaudio.weights.converted import Converted

    checkpoint = model.checkpoint
    if isinstance(checkpoint, RecordedPack):
        return _checkpoint_identity(type(model)(checkpoint.origin, model.options))
    digests = [_file_digest(path) for path in checkpoint_files(model)]
    if not isinstance(checkpoint, Folder):
        return digests if isinstance(checkpoint, Converted) else checkpoint.label
    return [[checkpoint.spec["seed"], checkpoint.spec["weights"]] if isinstance(checkpoint, Pack) else None, digests]
