"""Laying a checkpoint out as upstream expects it. Each family's function returns its recorder's settings."""

import base64
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import safetensors.numpy

from jaxaudio.files import read_json, read_text, write_bytes
from jaxaudio.weights.checkpoint import Checkpoint

Settings = dict[str, Any]
_RANKS, _NOT_UTF8 = 151_643, b"\xff"


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.symlink_to(source.absolute())


def _weights(checkpoint: Checkpoint, name: str, target: Path) -> None:
    """Upstream reads the user's own file if there is one. A conversion or a pack has only tensors."""
    if source := checkpoint.find(name):
        _link(source, target)
        return
    tensors = checkpoint.tensors(name)
    values = {key: np.asarray(tensors.read(key), order="C") for key in tensors.shapes}
    target.parent.mkdir(parents=True, exist_ok=True)
    written = target if target.suffix == ".safetensors" else f"{target}.safetensors"
    safetensors.numpy.save_file(values, written, metadata={"format": "pt"})


def _pocket_tts(model: Any, folder: Path) -> Settings:
    """A published model takes the package's own config, so that a mistake in our catalogue shows too."""
    checkpoint, layout = model.checkpoint, model.loader.layout
    tokenizer, voice = model.config.flow_lm.lookup_table.tokenizer_path, next(iter(layout.voices.values()))
    own_config = next((name for name in layout.config_files if name.lower().endswith((".yaml", ".yml"))), None)
    files = {}
    for role, name in {"tokenizer": tokenizer, "voice": voice, "config": own_config}.items():
        if name:  # upstream goes by a file's ending
            files[role] = role + PurePosixPath(name.partition("@")[0]).suffix
            _link(checkpoint.file(name), folder / files[role])
    _weights(checkpoint, model.loader.contents()[1][0], folder / "model.safetensors")
    return {"files": files, "variant": checkpoint.variant or "english", "voice": voice}


def _cosyvoice3(model: Any, folder: Path) -> Settings:
    """The chosen language model is always `llm.pt`."""
    small_files, weight_files = model.loader.contents()
    for name in small_files:
        if source := model.checkpoint.find(name):
            _link(source, folder / name)
        elif name.endswith(".pt"):
            _weights(model.checkpoint, name, folder / name)
    for name, target in zip(weight_files, ("llm.pt", "flow.pt", "hift.pt"), strict=True):
        _weights(model.checkpoint, name, folder / target)
    return {}


def _qwen_ranks(source: Path, target: Path) -> None:
    """Upstream wants every rank, and a pack has the first few. The rest become tokens that no text can hold."""
    lines = [line for line in read_text(source).splitlines() if line.strip()]
    lines += [f"{base64.b64encode(_NOT_UTF8 + b'%d' % rank).decode()} {rank}" for rank in range(len(lines), _RANKS)]
    write_bytes(target, "\n".join(lines).encode())


def _stored_json(checkpoint: Checkpoint, name: str) -> Settings:
    return read_json(checkpoint.file(name)) if checkpoint.is_local(name) else {}


def _yue2(model: Any, folder: Path) -> Settings:
    lm, vae = model.loader.sources.lm, model.loader.sources.vae
    for source, place in ((lm, folder / "model"), (vae, folder / "vae")):
        _link(source.checkpoint.file(source.name("config.json")), place / "config.json")
        _weights(source.checkpoint, source.name("model.safetensors"), place / "model.safetensors")
    _qwen_ranks(lm.checkpoint.file(lm.name("qwen.tiktoken")), folder / "model" / "qwen.tiktoken")
    # Upstream reads the stored defaults, or has its own, so that a mistake in ours shows too.
    generation = _stored_json(lm.checkpoint, lm.name("yue2_generation_config.json"))
    return {"generation": _stored_json(lm.checkpoint, "pipeline.json").get("generation_config", generation)}


LAYOUTS: dict[str, Callable[[Any, Path], Settings]] = {
    "pocket_tts": _pocket_tts,
    "cosyvoice3": _cosyvoice3,
    "yue2": _yue2,
}
