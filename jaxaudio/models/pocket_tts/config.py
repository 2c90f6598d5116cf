"""The schema of Pocket TTS's `config.yaml`."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import yaml

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import read_text
from jaxaudio.nn.transformer import Heads
from jaxaudio.weights.schema import parse

_MAX_LAYERS = 256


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
