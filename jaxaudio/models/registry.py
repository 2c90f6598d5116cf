"""From what a user calls a model to the family and checkpoint that it means."""

import importlib
import importlib.util
import os
import re
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, overload

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model, warn_if_noise
from jaxaudio.models.speech import SpeechModel
from jaxaudio.weights import hub
from jaxaudio.weights.checkpoint import Checkpoint, Folder, Hub, Pack, Synthetic, read_pack
from jaxaudio.weights.converted import MANIFEST, Converted

if TYPE_CHECKING:
    from jaxaudio.models.yue2.model import YuE2

# Each is a folder of this package whose `model.py` names its `Model` subclass MODEL.
FAMILIES = ("pocket_tts", "cosyvoice3", "yue2")
DEFAULT_MODEL = "pocket-tts"
_HUB_ID = re.compile(r"(?:hf://)?(\w[\w.-]*)/(\w[\w.-]*)(?:@([\w./-]+))?")


def family(name: str) -> type[Model]:
    if name not in FAMILIES:
        raise JaxAudioError(f"Unknown model family {name!r}. This release has {', '.join(FAMILIES)}.")
    return importlib.import_module(f"jaxaudio.models.{name}.model").MODEL


def checks_of(model: Model) -> ModuleType:
    """The family's `checks.py`, which `models/checks.py` describes."""
    module = f"jaxaudio.models.{model.family}.checks"
    if importlib.util.find_spec(module) is None:
        raise JaxAudioError(f"{model.family} has no checks.py, which says how to run its stages apart.")
    return importlib.import_module(module)


def _families() -> Iterator[type[Model]]:
    return map(family, FAMILIES)


def model_names() -> list[str]:
    return [name for kind in _families() for name in kind.traits.loader_type.names()]


def _published(name: str) -> tuple[type[Model], Checkpoint] | None:
    return next(((kind, found) for kind in _families() if (found := kind.traits.loader_type.published(name))), None)


def _recognised(checkpoint: Checkpoint) -> tuple[type[Model], Checkpoint]:
    for kind in _families():
        if kind.traits.loader_type.recognises(checkpoint):
            return kind, checkpoint
    raise JaxAudioError(f"{checkpoint.label} holds no model that jaxaudio knows: {_why_unknown(checkpoint)}")


def _why_unknown(checkpoint: Checkpoint) -> str:
    name = checkpoint.variant or ""
    if name.lower().endswith((".pt", ".safetensors")):
        checkpoint.tensors(name)  # a training state or a damaged file has a message of its own
        return (
            "it has only weights. For Pocket TTS, name the YAML config whose weights_path is this file. For "
            "CosyVoice3, copy it into the model's folder, beside cosyvoice3.yaml. YuE2 needs upstream's layout, with "
            "config.json and model.safetensors in a folder: ComfyUI's single file is not read."
        )
    if isinstance(checkpoint, Hub):
        return f"it has no config under a usual name. Name one as in hf://{checkpoint.repo}/NAME.yaml."
    return "it has no config file of any family."


def _file_on_hub(address: str) -> tuple[type[Model], Checkpoint]:
    repo, path, revision = hub.parse(address)
    hub.fetch(address)
    folder, _, name = path.rpartition("/")
    return _recognised(Hub(address, repo, revision, name, folder))


def _local(path: Path, label: str, variant: str | None = None) -> tuple[type[Model], Checkpoint]:
    if path.is_file():
        return _recognised(Folder(path.parent, label, path.name))
    if (path / MANIFEST).is_file():
        converted = Converted(path, label)
        return family(converted.family), converted
    if (path / "pack.json").is_file():
        pack = read_pack(path, label, lambda name: resolve(name)[1])
        return family(pack.spec["family"]), pack
    return _recognised(Folder(path, label, variant))


def resolve(model: PathLike) -> tuple[type[Model], Checkpoint]:
    """Names win over folders of the same name; write `./starter` for the folder."""
    name = os.fspath(model)
    if isinstance(model, str):
        if found := _published(name):
            return found
        if name.startswith("synthetic:") and (found := _published(name.removeprefix("synthetic:"))):
            return found[0], Synthetic(name, found[1].variant)
    if os.path.exists(name):
        return _local(Path(name), name)
    folder, _, variant = name.rpartition(":")
    if os.path.isdir(folder):
        return _local(Path(folder), name, variant)
    hub_id = _HUB_ID.fullmatch(name) if isinstance(model, str) else None
    if hub_id and (hub.is_address(name) or not os.path.isdir(hub_id[1])):
        return _recognised(Hub(name, f"{hub_id[1]}/{hub_id[2]}", hub_id[3]))
    if hub.is_address(name):
        return _file_on_hub(name)
    raise JaxAudioError(
        f"The model {name!r} is not a known name, a hub id or a folder. `jaxaudio info` lists the names."
    )


def absolute_name(model: PathLike) -> str:
    """A name that means the same from any working folder."""
    name = os.fspath(model)
    is_path = not (isinstance(model, str) and _published(name)) and not isinstance(resolve(model)[1], Hub | Synthetic)
    return os.path.abspath(name) if is_path else name


def open_model(model: PathLike = DEFAULT_MODEL, **options: Any) -> Model:
    """A model without its weights: enough to check requests and see the memory plan. Its `load()` does the rest."""
    kind, checkpoint = resolve(model)
    given = {name: value for name, value in options.items() if value is not None}
    given = checkpoint.options | given if isinstance(checkpoint, Pack) else given
    known = [field.name for field in fields(kind.traits.options_type)]
    if unknown := given.keys() - known:
        raise JaxAudioError(
            f"{checkpoint.label} has no option {', '.join(sorted(unknown))}. It has {', '.join(known)}."
        )
    return kind(checkpoint, kind.traits.options_type(**given))


@overload
def load(model: Literal["yue2"], *, networks: Any = None, **options: Any) -> "YuE2": ...
@overload
def load(
    model: Literal["pocket-tts", "starter", "cosyvoice3"] = ..., *, networks: Any = None, **options: Any
) -> SpeechModel: ...
@overload
def load(model: PathLike, *, networks: Any = None, **options: Any) -> "SpeechModel | YuE2": ...
def load(model: PathLike = DEFAULT_MODEL, *, networks: Any = None, **options: Any) -> Model:
    """Load a model by name, hub id, folder or config. Each option is the loading flag of the same name.

    The weights in `networks`, from `load_networks`, take the place of the checkpoint's. The result is a `SpeechModel`,
    or `YuE2` for songs. Leaving a `with` block calls its `release`.
    """
    loaded = open_model(model, **options).load(networks)
    warn_if_noise(loaded)
    return loaded
