"""YuE2's three configs (each default is the published value), where its two models are kept, and its options."""

import logging
import math
import os
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from jaxaudio.errors import JaxAudioError, check_choice, check_number
from jaxaudio.files import PathLike, read_json, sha256_of
from jaxaudio.models.options import Defaults, Options
from jaxaudio.models.yue2.request import CONTEXT, Sampling
from jaxaudio.models.yue2.song import PROTOCOL
from jaxaudio.nn.sizes import Heads, QwenShape
from jaxaudio.weights.checkpoint import Checkpoint, Folder, Hub, Synthetic

Config = TypeVar("Config", "LMConfig", "VaeConfig")
log = logging.getLogger(__name__)
LM_REPO, LM_REVISION = "m-a-p/YuE2-3B", "8f24312f187763b9854adeec87e437e2b03bbff1"
VAE_REPO, VAE_REVISION = "m-a-p/YuE2-Vae", "152733a19ad43aa67e367f9b5503ef8075bb5126"
WEIGHTS, CONFIG, TOKENIZER = "model.safetensors", "config.json", "qwen.tiktoken"
_PIPELINE, _GENERATION, _MANIFEST = "pipeline.json", "yue2_generation_config.json", "weights_manifest.json"
_BESIDE = "../YuE2-Vae/"
_CPU_RUNGS = {
    "batch": (1, 2, 4),
    "capacity": (256, 1024, 2048, 3072, 6144, 12288, 16384),
    "prefill": (64, 256),
    "frames": (64, 128, 256, 512, 1024, 1536, 2304, 3072, 4608, 6144, 9216),
    "songs": (1,),
    "codec_frames": (16, 64),
    "top_k": (128,),
}
_ACCELERATOR_RUNGS = {
    "batch": (1, 2, 4, 8, 16),
    "capacity": (2048, 3072, 6144, 12288, 16384),
    "prefill": (512,),
    "frames": (768, 1536, 2304, 3072, 4096, 5120, 6144, 7680, 9216),
    "songs": (1, 4),
    "codec_frames": (544,),
    "top_k": (128,),
}
# A GPU's attention kernels skip the padded positions, so more capacities would only cost compile time.
# Its solver's products do not, so songs of two to four minutes have closer rungs.
_GPU_RUNGS = _ACCELERATOR_RUNGS | {
    "capacity": (3072, 12288, 16384),
    "frames": (768, 1536, 2304, 3072, 3584, 4096, 4608, 5120, 5632, 6144, 7680, 9216),
}
# The transformer is published in bfloat16. The VAE needs the three more bits of float16.
DEFAULTS = {
    "cpu": Defaults("bf16", "f32", _CPU_RUNGS),
    "gpu": Defaults("bf16", "f16", _GPU_RUNGS),
    "tpu": Defaults("bf16", "f32", _ACCELERATOR_RUNGS),
}
TILE_FRAMES = {"cpu": 128, "gpu": 512}


@dataclass(frozen=True)
class LMConfig:
    hidden_size: int = 2048
    num_hidden_layers: int = 28
    num_attention_heads: int = 16
    num_key_value_heads: int = 8
    head_dim: int = 128
    intermediate_size: int = 6144
    vocab_size: int = 184_704
    rms_norm_eps: float = 1e-6
    rope_theta: float = 1e6
    latent_dim: int = 64
    max_latent_frames: int = CONTEXT
    timestep_shift: float = 1.0

    @property
    def layer(self) -> QwenShape:
        heads = Heads(self.num_attention_heads, self.num_key_value_heads, self.head_dim, self.rope_theta)
        return QwenShape(self.hidden_size, self.intermediate_size, heads, self.rms_norm_eps, head_norms=True)

    @classmethod
    def parse(cls, values: Any, label: str) -> "LMConfig":
        _require(values, label, model_type="yue2", tie_word_embeddings=False, latent_type="vae", rope_scaling=None)
        check_number(f"vocab_size in {label}", values.get("vocab_size"), cls.vocab_size, 1 << 20, whole=True)
        return _from_numbers(cls, values, label)


@dataclass(frozen=True)
class VaeConfig:
    channels: int = 64
    c_mults: tuple[int, ...] = (1, 2, 4, 8, 16, 32)
    strides: tuple[int, ...] = (2, 2, 4, 4, 5, 6)
    latent_dim: int = 64
    audio_channels: int = 2
    sample_rate: int = 48_000
    decode_core_frames: int = 1024
    decode_halo_frames: int = 16

    @property
    def widths(self) -> list[int]:
        return [self.channels * factor for factor in (1, *self.c_mults)]

    @property
    def frame_samples(self) -> int:
        return math.prod(self.strides)

    @property
    def halo(self) -> int:
        """Frames on each side of a tile: the config's, unless the decoder reaches further."""
        reach, rate = 3.0, 1
        for stride in reversed(self.strides):
            reach += (1 + 39 / stride) / rate  # the upsampling reads one neighbour, then the units 3 * (1 + 3 + 9)
            rate *= stride
        return max(self.decode_halo_frames, math.ceil(reach + 3 / rate))

    @classmethod
    def parse(cls, values: Any, label: str) -> "VaeConfig":
        _require(values, label, model_type="yue2_vae")
        decoder = values.get("decoder_config", {})
        _require(decoder, label, use_snake=True, snake_type="vanilla", final_tanh=False, use_filter=False)
        layout = {key: decoder[key] for key in ("channels", "c_mults", "strides") if key in decoder}
        _require(values.get("encoder_config", {}), label, use_snake=True, **layout)
        config = _from_numbers(cls, values | layout, label)
        if len(config.strides) != len(config.c_mults):
            raise JaxAudioError(f"{label} must have as many strides as c_mults.")
        return config


@dataclass(frozen=True)
class GenerationConfig:
    abc: Sampling = Sampling(0.7, 0.9, 30, 1.005, 100, 32, 4096)  # noqa: RUF009  (it is frozen)
    semantic: Sampling = Sampling(1.0, 0.95, 100, 1.2, 50, 200, 9000)  # noqa: RUF009
    ode_steps: int = 32

    @classmethod
    def parse(cls, values: Any, label: str) -> "GenerationConfig":
        _require(values, label, ode_method="midpoint", context=CONTEXT, version=PROTOCOL)
        check_number(f"ode_steps in {label}", values.get("ode_steps"), 1, 1024, whole=True)
        abc, semantic = (
            getattr(cls, name).overridden(f"{label}: {name}", values.get(name)) for name in ("abc", "semantic")
        )
        return cls(abc, semantic, values.get("ode_steps") or cls.ode_steps)


def _require(values: Any, label: str, **supported: Any) -> None:
    if not isinstance(values, dict):
        raise JaxAudioError(f"{label} is not a YuE2 config: it needs a JSON object where it has {values!r:.40}.")
    for key, wanted in supported.items():
        if values.get(key, wanted) != wanted:
            raise JaxAudioError(f"{label} has {key} = {values[key]!r:.60}, but only {wanted!r} is supported.")


def _from_numbers(kind: type[Config], values: dict[str, Any], label: str) -> Config:
    chosen: dict[str, Any] = {}
    for field in fields(kind):
        if (value := values.get(field.name)) is None:
            continue
        is_list, whole = isinstance(field.default, tuple), not isinstance(field.default, float)
        numbers = [number or 0 for number in value] if is_list and isinstance(value, list) and value else [value]
        for number in numbers:
            check_number(f"{field.name} in {label}", number, 1 if whole else 1e-30, 2**20 if whole else 1e30, whole)
        chosen[field.name] = tuple(numbers) if is_list else value
    return kind(**chosen)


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
        if sha256_of(path) != expected:
            raise JaxAudioError(f"{path} does not have the SHA-256 in {_MANIFEST}. Delete it and fetch it again.")


def is_yue2(checkpoint: Checkpoint) -> bool:
    if checkpoint.variant not in (None, _PIPELINE, CONFIG, WEIGHTS):
        return False  # the user named other weights, and must not get those beside them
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


@dataclass(frozen=True, kw_only=True)
class SongOptions(Options):
    """YuE2's own arguments of `load`. None of the memory controls changes the mathematics."""

    vae: PathLike | None = None  # a folder or hub id, in place of the checkpoint's own
    lora: Any = None  # an adapter's path, a list of them, or a mapping from path to scale
    attention: str = "auto"  # of the acoustic stage: "flash", or "eager" with explicit scores
    attention_tile_rows: int | None = None
    packed_projections: bool = True
    cache_alignment: int = 1
    vae_tile_frames: int | None = None
    memory_saver: bool | None = None  # by default, on if a full song needs it

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("attention", self.attention, ("auto", "flash", "eager"))
        for name in ("attention_tile_rows", "cache_alignment", "vae_tile_frames"):
            check_number(name, getattr(self, name), 1, 32_768, whole=True)
        for name in ("packed_projections", "memory_saver"):
            if not isinstance(getattr(self, name), bool | None):
                raise JaxAudioError(f"{name} must be True or False.")
        if not isinstance(self.vae, str | None) and not hasattr(self.vae, "__fspath__"):
            raise JaxAudioError("vae must be a folder or a hub id.")
