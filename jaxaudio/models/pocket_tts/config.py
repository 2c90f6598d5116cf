"""Pocket TTS's sizes, from `config.yaml`; where a checkpoint keeps its files; and the defaults for each device."""

import filecmp
import functools
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import yaml

from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.files import read_bytes, read_json, read_text
from jaxaudio.models.options import Defaults
from jaxaudio.nn.sizes import Heads
from jaxaudio.weights.checkpoint import Checkpoint, Folder, Hub, Synthetic
from jaxaudio.weights.converted import Converted
from jaxaudio.weights.hub import HubError
from jaxaudio.weights.schema import parse

_MAX_LAYERS = 256
# The CPU pays in full for padded prefill and codec work, and gains nothing from batching them.
_CPU_RUNGS = {
    "batch": (1, 4, 8),
    "capacity": (320, 704),
    "prefill": (24, 40, 56),
    "prefill_rows": (1,),
    "codec_rows": (1,),
    "codec_frames": (1, 4),
}
_ACCELERATOR_RUNGS = {
    "batch": (1, 8, 32, 64, 128, 256),
    "capacity": (320, 704),
    "prefill": (56,),
    "prefill_rows": (1, 32),
    "codec_rows": (1, 16, 64, 128),
    "codec_frames": (16,),
}
# A trained codec's layers cancel large values, which bfloat16's 8 bits are too few for.
DEFAULTS = {
    "cpu": Defaults("int8", "f32", _CPU_RUNGS),
    "gpu": Defaults("bf16", "f16", _ACCELERATOR_RUNGS),
    # Its attention kernels skip the padded positions, so a second capacity would only double the programs.
    "hopper": Defaults("bf16", "f16", _ACCELERATOR_RUNGS | {"capacity": (704,)}),
    "tpu": Defaults("bf16", "f32", _ACCELERATOR_RUNGS),
}
_HERE = Path(__file__).parent
_CATALOGUE = "published.json"
_CONFIG = "config.yaml"
_CONFIG_ENDINGS = (".yaml", ".yml")
_LONE_VOICE = "voice.safetensors"
_DEFAULT_VARIANT = "english"
_HUB_IDS = ("kyutai/pocket-tts", "kyutai/pocket-tts-without-voice-cloning")
_LANGUAGES = {
    "english": "en",
    "french": "fr",
    "german": "de",
    "dutch": "nl",
    "italian": "it",
    "portuguese": "pt",
    "spanish": "es",
}
# Upstream clones this for a model that brings no voice.
_DEFAULT_RECORDING = "hf://kyutai/tts-voices/alba-mackenna/casual.wav"


@dataclass(frozen=True)
class HeadConfig:
    dim: int
    depth: int
    type: Literal["lsd", "flow_matching", "drifting", "pointwise"] = "lsd"


@dataclass(frozen=True)
class BackboneConfig:
    d_model: int
    num_heads: int
    num_layers: int
    hidden_scale: int
    max_period: float
    attn_dim: int | None = None
    num_kv_heads: int | None = None
    dim_feedforward: int | None = None

    @property
    def heads(self) -> Heads:
        width = (self.attn_dim or self.d_model) // self.num_heads
        return Heads(self.num_heads, self.num_kv_heads or self.num_heads, width, self.max_period, rope_adjacent=True)


@dataclass(frozen=True)
class VocabularyConfig:
    dim: int
    n_bins: int
    tokenizer: str
    tokenizer_path: str
    rank: int | None = None


@dataclass(frozen=True)
class LanguageConfig:
    flow: HeadConfig
    transformer: BackboneConfig
    lookup_table: VocabularyConfig
    z_dim: int | None = None
    insert_bos_before_voice: bool = False
    dtype: str = "float32"
    weights_path: str | None = None


@dataclass(frozen=True)
class SEANetConfig:
    dimension: int
    channels: Literal[1]
    n_filters: int
    n_residual_layers: int
    ratios: tuple[int, ...]
    kernel_size: int
    residual_kernel_size: int
    last_kernel_size: int
    dilation_base: int
    pad_mode: Literal["constant", "replicate"]
    compress: int


@dataclass(frozen=True)
class WindowConfig:
    d_model: int
    input_dimension: int
    output_dimensions: tuple[int, ...]
    num_heads: int
    num_layers: int
    layer_scale: float  # only an initial value in training: the checkpoint holds the scales
    context: int
    dim_feedforward: int
    max_period: float = 10000.0

    @property
    def heads(self) -> Heads:
        return Heads(self.num_heads, self.num_heads, self.d_model // self.num_heads, self.max_period, True)


@dataclass(frozen=True)
class QuantizerConfig:
    dimension: int
    output_dimension: int


@dataclass(frozen=True)
class MimiConfig:
    sample_rate: int
    channels: Literal[1]
    frame_rate: float
    seanet: SEANetConfig
    transformer: WindowConfig
    quantizer: QuantizerConfig
    inner_dim: int | None = None
    outer_dim: int | None = None
    decoder_seanet: SEANetConfig | None = None
    decoder_transformer: WindowConfig | None = None
    dtype: str = "float32"
    weights_path: str | None = None

    @property
    def frame_samples(self) -> int:
        return round(self.sample_rate / self.frame_rate)

    def steps_per_frame(self, seanet: SEANetConfig) -> int:
        """How many transformer positions one latent spans."""
        return self.frame_samples // math.prod(seanet.ratios)


@dataclass(frozen=True)
class PocketConfig:
    flow_lm: LanguageConfig
    mimi: MimiConfig
    weights_path: str
    weights_path_without_voice_cloning: str | None = None
    default_temperature: float = 0.3
    default_eos_threshold: float = -4.0
    model_recommended_frames_after_eos: int | None = None
    replace_characters: dict[str, str] = field(default_factory=dict)
    remove_semicolons: bool = False
    capitalize_first_letter: bool = True
    append_terminal_punctuation: bool = True
    pad_with_spaces_for_short_inputs: bool = False


def _check_sizes(config: PocketConfig, place: str) -> None:
    mimi, backbone = config.mimi, config.flow_lm.transformer
    transformers: list[BackboneConfig | WindowConfig] = [
        backbone,
        mimi.transformer,
        mimi.decoder_transformer or mimi.transformer,
    ]
    seanets = [mimi.seanet, mimi.decoder_seanet or mimi.seanet]
    if not all(part.num_heads and 0 < part.num_layers <= _MAX_LAYERS for part in transformers):
        fault = f"each transformer needs a head, and from 1 to {_MAX_LAYERS} layers"
    elif not all(part.heads.width and part.heads.width % 2 == 0 for part in transformers):
        fault = "attention heads must have an even width"
    elif backbone.heads.queries % backbone.heads.key_values:
        fault = "num_kv_heads must divide num_heads"
    elif max(config.flow_lm.flow.depth, *(len(net.ratios) * net.n_residual_layers for net in seanets)) > _MAX_LAYERS:
        fault = f"a network has more than {_MAX_LAYERS} blocks"
    elif not (mimi.frame_rate > 0 and all(net.compress and all(net.ratios) for net in seanets)):
        fault = "frame_rate, compress and ratios must be positive"
    elif not mimi.frame_samples or any(mimi.frame_samples % math.prod(net.ratios) for net in seanets):
        fault = "the product of the ratios must divide sample_rate / frame_rate"
    elif any(len(character) != 1 for character in config.replace_characters):
        fault = "each key of replace_characters must be one character"
    elif config.flow_lm.weights_path or mimi.weights_path:
        fault = "separate training files for flow_lm and mimi are not read; give one weights_path"
    else:
        return
    raise JaxAudioError(f"{place}: {fault}.")


def parse_config(data: object, place: str) -> PocketConfig:
    config = parse(PocketConfig, data, place)
    _check_sizes(config, place)
    return config


def read_config(path: Path) -> PocketConfig:
    try:
        data = yaml.safe_load(read_text(path, 1 << 20))
    except (yaml.YAMLError, RecursionError) as error:
        raise JaxAudioError(f"{path} is not valid YAML: {error}") from error
    return parse_config(data, str(path))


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


def _is_copy_of_repositories(checkpoint: Checkpoint) -> bool:
    variant = checkpoint.variant or _DEFAULT_VARIANT
    return variant in _catalogue()["configs"] and bool(checkpoint.find(f"languages/{variant}/model.safetensors"))


def _config_name(checkpoint: Checkpoint) -> str | None:
    """The config that the user named, or `config.yaml`, or a folder's only one."""
    name = checkpoint.variant or _CONFIG
    if name.lower().endswith(_CONFIG_ENDINGS) and checkpoint.find(name):
        return name
    if checkpoint.variant:
        return None
    files = [file for file in checkpoint.listing("[!.]*") if file.lower().endswith(_CONFIG_ENDINGS)]
    paths = {file: path for file in files if (path := checkpoint.find(file))}
    configs = [file for file, path in paths.items() if b"flow_lm" in read_bytes(path, 1 << 20)]
    if not configs or _is_copy_of_repositories(checkpoint):
        return None
    if len(configs) > 1:
        raise JaxAudioError(f"{checkpoint.label} has several configs: {', '.join(configs)}. Give the path of one.")
    return configs[0]


def recognises(checkpoint: Checkpoint) -> bool:
    name = _config_name(checkpoint)
    return name != "cosyvoice3.yaml" if name else _is_copy_of_repositories(checkpoint)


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
        layout = _published_layout(checkpoint)
        # In a copy of the repositories, the voices at the top are those of another config.
        added = _own_voices(checkpoint) if isinstance(checkpoint.origin, Converted) else {}
        first = {"default": added["default"]} if "default" in added else {}
        return replace(layout, voices=first | layout.voices | added)
    config = read_config(checkpoint.file(name))
    if isinstance(checkpoint.origin, Folder):
        weights = filter(None, (config.weights_path, config.weights_path_without_voice_cloning))
        checkpoint.origin.add_config_paths([*weights, config.flow_lm.lookup_table.tokenizer_path])
    return Layout(config, [name], _own_voices(checkpoint) or {"default": _DEFAULT_RECORDING})


def _own_voices(checkpoint: Checkpoint) -> dict[str, str]:
    try:
        has_default = bool(checkpoint.find(_LONE_VOICE))
    except HubError:  # as when offline: this matters only to a request for the default voice, which asks again
        has_default = True
    voices = {"default": _LONE_VOICE} if has_default else {}
    return voices | {PurePosixPath(file).stem: file for file in checkpoint.listing("embeddings/*.safetensors")}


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


def language_of(checkpoint: Checkpoint, config: PocketConfig) -> str | None:
    """A config has no key for it, so it is told by the published name or paths, or by the starter's tokenizer."""
    tokenizer = config.flow_lm.lookup_table.tokenizer_path
    variant = checkpoint.origin.variant or _DEFAULT_VARIANT
    names = [variant] if variant in _catalogue()["configs"] and not _config_name(checkpoint) else []
    names += re.findall(r"\blanguages/([a-z]+)", f"{tokenizer} {config.weights_path}")
    if names:
        return _LANGUAGES.get(names[0].partition("_")[0])
    starters = _HERE / "starter" / "tokenizer.model"
    return "en" if isinstance(checkpoint, Synthetic) or filecmp.cmp(checkpoint.file(tokenizer), starters) else None


def choose_weight_file(checkpoint: Checkpoint, config: PocketConfig) -> str:
    """The gated file if it can be had, else the open one, which differs only in lacking the voice encoder."""
    gated, ungated = config.weights_path, config.weights_path_without_voice_cloning
    if ungated is None:
        return gated
    if checkpoint.origin.label.partition(":")[0] == _HUB_IDS[1]:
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
