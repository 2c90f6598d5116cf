"""The three configs, under their published keys. Each default is the published value."""

import math
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.models.yue2.request import CONTEXT, Sampling
from jaxaudio.models.yue2.saved import PROTOCOL
from jaxaudio.nn.qwen import QwenShape
from jaxaudio.nn.transformer import Heads

Config = TypeVar("Config", "LMConfig", "VaeConfig")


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
