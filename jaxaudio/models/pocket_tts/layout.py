"""Where a Pocket TTS checkpoint keeps its config, weights and voices: published by name, or in a folder."""

import functools
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.files import read_json
from jaxaudio.models.pocket_tts.config import PocketConfig, parse_config, read_config
from jaxaudio.weights.checkpoint import Checkpoint, Folder, Hub, Synthetic
from jaxaudio.weights.hub import HubError

_HERE = Path(__file__).parent
_CATALOGUE = "published.json"
_CONFIG = "config.yaml"
_LONE_VOICE = "voice.safetensors"
_DEFAULT_VARIANT = "english"
_HUB_IDS = ("kyutai/pocket-tts", "kyutai/pocket-tts-without-voice-cloning")
# Upstream clones this for a model that brings no voice.
_DEFAULT_RECORDING = "hf://kyutai/tts-voices/alba-mackenna/casual.wav"


@functools.cache
def _catalogue() -> dict[str, Any]:
    return read_json(_HERE / _CATALOGUE)


class _Published(Hub):
    """Its one file of its own is the catalogue, so that a conversion keeps the pins it was made from."""

    def _locate(self, name: str) -> Path | None:
        return _HERE / name if name == _CATALOGUE else None


def names() -> list[str]:
    return ["starter", "pocket-tts", *(f"pocket-tts:{variant}" for variant in _catalogue()["configs"])]


def published(name: str) -> Checkpoint | None:
    if name == "starter":
        return Folder(_HERE / "starter", name, _CONFIG)
    base, _, variant = name.partition(":")
    if base != "pocket-tts" and base not in _HUB_IDS:
        return None
    if variant and variant not in _catalogue()["configs"]:
        raise JaxAudioError(f"Pocket TTS has no config {variant!r}. It has {', '.join(_catalogue()['configs'])}.")
    return _Published(name, None, variant=variant or _DEFAULT_VARIANT)


def _config_name(checkpoint: Checkpoint) -> str | None:
    name = checkpoint.variant or _CONFIG
    return name if name.lower().endswith((".yaml", ".yml")) and checkpoint.find(name) else None


def recognises(checkpoint: Checkpoint) -> bool:
    if name := _config_name(checkpoint):
        return name != "cosyvoice3.yaml"
    variant = checkpoint.variant or _DEFAULT_VARIANT
    return variant in _catalogue()["configs"] and bool(checkpoint.find(f"languages/{variant}/model.safetensors"))


@dataclass(frozen=True)
class Layout:
    config: PocketConfig
    config_files: list[str]
    voices: dict[str, str]  # file by name, the default first


def read_layout(checkpoint: Checkpoint) -> Layout:
    if isinstance(checkpoint, Synthetic):
        if checkpoint.variant == _CONFIG:
            return Layout(read_config(_HERE / "starter" / _CONFIG), [], {"default": ""})
        return Layout(_published_layout(checkpoint).config, [], {"default": ""})
    name = _config_name(checkpoint)
    if name is None:
        return _published_layout(checkpoint)
    voices = {"default": _LONE_VOICE} if checkpoint.find(_LONE_VOICE) else {}
    voices |= {PurePosixPath(file).stem: file for file in checkpoint.listing("embeddings/*.safetensors")}
    return Layout(read_config(checkpoint.file(name)), [name], voices or {"default": _DEFAULT_RECORDING})


def _published_layout(checkpoint: Checkpoint) -> Layout:
    pinned = checkpoint.find(_CATALOGUE)
    catalogue = read_json(pinned) if pinned else _catalogue()
    variant = checkpoint.variant or _DEFAULT_VARIANT
    entry = catalogue["configs"][variant]
    # A copy of the repositories has the same paths, without owner and revision.
    files = {key: name if pinned else name.split("/", 4)[4].partition("@")[0] for key, name in entry["files"].items()}
    networks = catalogue["architectures"][entry["architecture"]]
    kind = "tokenizers" if ".json" in files["tokenizer"] else "sentencepiece"
    table = {**networks["flow_lm"]["lookup_table"], "tokenizer": kind, "tokenizer_path": files["tokenizer"]}
    data = {
        **entry["settings"],
        "flow_lm": {**networks["flow_lm"], "lookup_table": table},
        "mimi": networks["mimi"],
        "weights_path": files["weights"],
        "weights_path_without_voice_cloning": files["weights_without_voice_cloning"] if pinned else None,
    }
    voices = {name: files["voices"].format(voice=name) for name in [entry["default_voice"], *catalogue["voices"]]}
    return Layout(parse_config(data, variant), [_CATALOGUE] if pinned else [], voices)


def choose_weight_file(checkpoint: Checkpoint, config: PocketConfig) -> str:
    """The gated file if it can be had, else the open one, which differs only in lacking the voice encoder."""
    gated, ungated = config.weights_path, config.weights_path_without_voice_cloning
    if ungated is None:
        return gated
    if checkpoint.label.partition(":")[0] == _HUB_IDS[1]:
        return ungated
    for name in (gated, ungated):
        if checkpoint.is_local(name):
            return name
    try:
        checkpoint.file(gated)
    except HubError as refusal:
        try:
            checkpoint.file(ungated)
        except JaxAudioError:
            raise refusal from None
        warn(f"Using the open weights, which speak the predefined voices but cannot clone one. {refusal}")
        return ungated
    return gated
