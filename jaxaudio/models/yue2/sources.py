"""Where a checkpoint keeps its two models: in upstream's two-folder layout, side by side, or on the hub."""

import hashlib
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, read_json
from jaxaudio.models.yue2.config import GenerationConfig, LMConfig, VaeConfig
from jaxaudio.weights.checkpoint import Checkpoint, Folder, Hub, Synthetic

log = logging.getLogger(__name__)
LM_REPO, LM_REVISION = "m-a-p/YuE2-3B", "8f24312f187763b9854adeec87e437e2b03bbff1"
VAE_REPO, VAE_REVISION = "m-a-p/YuE2-Vae", "152733a19ad43aa67e367f9b5503ef8075bb5126"
WEIGHTS, CONFIG, TOKENIZER = "model.safetensors", "config.json", "qwen.tiktoken"
_PIPELINE, _GENERATION, _MANIFEST = "pipeline.json", "yue2_generation_config.json", "weights_manifest.json"
_BESIDE = "../YuE2-Vae/"


@dataclass(frozen=True)
class Source:
    """One model's files: in `checkpoint`, with `before` and `after` around each published name."""

    checkpoint: Checkpoint
    before: str = ""
    after: str = ""

    def name(self, file: str) -> str:
        return f"{self.before}{file}{self.after}"

    def json(self, file: str) -> tuple[Any, str]:
        """The file's content, and what to call it in a message."""
        return read_json(self.checkpoint.file(self.name(file))), f"{self.name(file)} of {self.checkpoint.label}"

    def check_digest(self) -> None:
        """Against `weights_manifest.json`, where there is one."""
        manifest = None if isinstance(self.checkpoint, Synthetic) else self.checkpoint.find(self.name(_MANIFEST))
        if manifest is None:
            return
        path = self.checkpoint.file(self.name(WEIGHTS))
        try:
            expected = read_json(manifest)["files"][WEIGHTS]["sha256"]
        except (KeyError, TypeError) as error:
            raise JaxAudioError(f"{manifest} gives no SHA-256 for {WEIGHTS}. Copy it again.") from error
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                raise JaxAudioError(f"{path} does not have the SHA-256 in {_MANIFEST}. Delete it and fetch it again.")


def is_yue2(checkpoint: Checkpoint) -> bool:
    if path := checkpoint.find(_PIPELINE):
        return isinstance(layout := read_json(path), dict) and {"model", "vae"} <= layout.keys()
    path = checkpoint.find(CONFIG)
    return path is not None and isinstance(config := read_json(path), dict) and config.get("model_type") == "yue2"


def _named_vae(name: PathLike) -> Source:
    label = os.fspath(name)
    if os.path.isdir(label):
        return Source(Folder(Path(label), label))
    if hub_id := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", label):
        return Source(Hub(label, hub_id[1], hub_id[2]))
    raise JaxAudioError(f"The VAE {label!r} is neither a folder nor a hub id.")


class Sources:
    def __init__(self, checkpoint: Checkpoint, vae: PathLike | None) -> None:
        self.lm = Source(checkpoint)
        self.vae = self._published_vae = Source(checkpoint, f"hf://{VAE_REPO}/", f"@{VAE_REVISION}")
        # The pinned revision's configs are the defaults, so its memory plan needs no download.
        is_pinned = isinstance(checkpoint, Hub) and (checkpoint.repo, checkpoint.revision) == (LM_REPO, LM_REVISION)
        self._has_default_configs = is_pinned or isinstance(checkpoint, Synthetic)
        self._pipeline = None if self._has_default_configs else checkpoint.find(_PIPELINE)
        self._layout = read_json(self._pipeline) if self._pipeline else {}
        if self._layout:
            self.lm, self.vae = (Source(checkpoint, f"{self._layout[key]}/") for key in ("model", "vae"))
        elif not isinstance(checkpoint, Hub) and checkpoint.find(_BESIDE + CONFIG):
            self.vae = Source(checkpoint, _BESIDE)
        if vae is not None:
            self.vae = _named_vae(vae)

    def configs(self) -> tuple[LMConfig, VaeConfig, GenerationConfig]:
        vae = VaeConfig() if self.vae is self._published_vae else VaeConfig.parse(*self.vae.json(CONFIG))
        if self._has_default_configs:
            return LMConfig(), vae, GenerationConfig()
        generation = GenerationConfig()
        if "generation_config" in self._layout:
            generation = GenerationConfig.parse(self._layout["generation_config"], str(self._pipeline))
        elif self.lm.checkpoint.find(self.lm.name(_GENERATION)):
            generation = GenerationConfig.parse(*self.lm.json(_GENERATION))
        return LMConfig.parse(*self.lm.json(CONFIG)), vae, generation

    def contents(self) -> tuple[list[str], list[str]]:
        checkpoint = self.lm.checkpoint
        if self.vae.checkpoint is not checkpoint:
            raise JaxAudioError(f"To convert with another VAE, put both models in a folder with a {_PIPELINE}.")
        files = [self.lm.name(CONFIG), self.lm.name(TOKENIZER), self.vae.name(CONFIG)]
        optional = [name for name in (_PIPELINE, self.lm.name(_GENERATION)) if checkpoint.find(name)]
        return files + optional, [self.lm.name(WEIGHTS), self.vae.name(WEIGHTS)]

    def state_licence(self) -> None:
        stored = [source for source in (self.lm, self.vae) if not isinstance(source.checkpoint, Synthetic)]
        if not all(source.checkpoint.is_local(source.name(WEIGHTS)) for source in stored):
            log.warning(
                "YuE2's weights are licensed under CC BY-NC 4.0, for non-commercial use. "
                "The terms, and what they allow for your songs, are at https://huggingface.co/%s.",
                LM_REPO,
            )
