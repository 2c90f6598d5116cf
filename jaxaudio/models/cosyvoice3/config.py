"""CosyVoice3's sizes (by default the published model's), its files, its options and the defaults for each device."""

import math
import re
from dataclasses import dataclass, field, fields
from typing import Any

import yaml

from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.files import PathLike, read_json, read_text
from jaxaudio.models.options import Defaults, Options
from jaxaudio.weights.checkpoint import Checkpoint, Hub

CONFIG_FILE = "cosyvoice3.yaml"
QWEN_FOLDER = "CosyVoice-BlankEN"
QWEN_CONFIG_FILE = f"{QWEN_FOLDER}/config.json"

SAMPLE_RATE = 24000
MEL_BINS = 80
MEL_WINDOW = 1920
FRAME_SAMPLES = 480
TOKEN_FRAMES = 2
TOKEN_RATE = SAMPLE_RATE // (FRAME_SAMPLES * TOKEN_FRAMES)
SPEAKER_WIDTH = 192
LOOKAHEAD_TOKENS = 3
FFT_SIZE, FFT_HOP = 16, 4
MAX_FRAMES = 15000  # of one segment with its prompt: the length of the fixed noise

_DIT = "flow.decoder.estimator"
_FIXED = {
    "sample_rate": SAMPLE_RATE,
    "llm.mix_ratio": [5, 15],
    "flow.input_size": MEL_BINS,
    "flow.output_size": MEL_BINS,
    "flow.spk_embed_dim": SPEAKER_WIDTH,
    "flow.token_mel_ratio": TOKEN_FRAMES,
    "flow.pre_lookahead_len": LOOKAHEAD_TOKENS,
    "flow.decoder.cfm_params.content.t_scheduler": "cosine",
    "hift.istft_params.n_fft": FFT_SIZE,
    "hift.istft_params.hop_len": FFT_HOP,
    "hift.conv_pre_look_right": 4,
    "feat_extractor.n_fft": MEL_WINDOW,
    "feat_extractor.win_size": MEL_WINDOW,
    "feat_extractor.hop_size": FRAME_SAMPLES,
    "feat_extractor.fmin": 0,
    "feat_extractor.fmax": None,
}
NAMES = ["cosyvoice3", "cosyvoice3:rl"]
REPOSITORY = "FunAudioLLM/Fun-CosyVoice3-0.5B-2512"
REVISION = "29e01c4e8d000f4bcd70751be16fa94bf3d85a18"
LM_FILE, FLOW_FILE, HIFT_FILE = "llm.pt", "flow.pt", "hift.pt"
TOKENIZER_GRAPH, SPEAKER_GRAPH = "speech_tokenizer_v3.onnx", "campplus.onnx"
SPEAKERS_FILE = "spk2info.pt"
# How the names of each weight file's tensors begin, by which a trainer's file is told.
_TENSOR_PREFIXES = {LM_FILE: ("llm.",), FLOW_FILE: ("decoder.estimator.",), HIFT_FILE: ("generator.", "conv_pre.")}
# The CPU pays in full for padding and gains nothing from batching the flow. An accelerator compiles slowly.
_CPU_RUNGS = {
    "batch": (1, 4, 8),
    "capacity": (512, 1024),
    "prefill": (16, 64),
    "prefill_rows": (1,),
    "frames": (128, 256, 400, 600, 800, 1200, 1600),
    "stream_frames": (100, 150, 200, 400, 800),
    "kept_frames": (800, 1600, 3200),
    "flow_rows": (1,),
    "codec_frames": (64, 160, 288),
    "codec_rows": (1,),
}
_ACCELERATOR_RUNGS = {
    "batch": (1, 8, 32, 128, 256),
    "capacity": (512, 2048),
    "prefill": (256,),
    "prefill_rows": (1, 8),
    "frames": (400, 600, 800, 1200, 1600, 3200, 6400, 12800),
    "stream_frames": (200, 400, 800, 1600),
    "kept_frames": (800, 1600, 3200, 6400, 12800),
    "flow_rows": (32,),
    "codec_frames": (160, 256, 384, 512),
    "codec_rows": (1, 4),
}
# Its vocoder stops at each row's length. Calls are large, since few of them find a gap between those of the flow.
_HOPPER_RUNGS = _ACCELERATOR_RUNGS | {"codec_frames": (160, 512), "codec_rows": (1, 8)}
_TPU_RUNGS = _ACCELERATOR_RUNGS | {"frames": (400, 600, 800, 1200, 1600, 3200)}  # its mask grows with their square
# The vocoder's last layer is exponentiated, which bfloat16's 8 bits are too few for.
DEFAULTS = {
    "cpu": Defaults("f32", "f32", _CPU_RUNGS),
    "gpu": Defaults("bf16", "f16", _ACCELERATOR_RUNGS),
    "hopper": Defaults("bf16", "f16", _HOPPER_RUNGS),
    "tpu": Defaults("bf16", "f32", _TPU_RUNGS),
}


def _at(key: str, default: Any, most: float = 1 << 20) -> Any:
    """A setting, its place in the files (`qwen` stands for the second file) and its largest allowed value."""
    return field(default=default, metadata={"key": key, "most": most})


@dataclass(frozen=True)
class LMConfig:
    width: int = _at("qwen.hidden_size", 896)
    hidden: int = _at("qwen.intermediate_size", 4864)
    layers: int = _at("qwen.num_hidden_layers", 24, 256)
    heads: int = _at("qwen.num_attention_heads", 14)
    key_value_heads: int = _at("qwen.num_key_value_heads", 2)
    eps: float = _at("qwen.rms_norm_eps", 1e-6)
    rope_base: float = _at("qwen.rope_theta", 1e6, 1e12)
    text_tokens: int = _at("qwen.vocab_size", 151936)
    speech_tokens: int = _at("llm.speech_token_size", 6561)
    top_p: float = _at("llm.sampling.top_p", 0.8, 1)
    top_k: int = _at("llm.sampling.top_k", 25, 1024)
    window: int = _at("llm.sampling.win_size", 10, 1024)
    repeat_share: float = _at("llm.sampling.tau_r", 0.1)

    @property
    def start(self) -> int:
        """The first id that is not speech."""
        return self.speech_tokens

    @property
    def task(self) -> int:
        """Between the text and the speech."""
        return self.speech_tokens + 2

    @property
    def fill(self) -> int:
        """Asks for more text."""
        return self.speech_tokens + 3

    @property
    def vocabulary(self) -> int:
        return self.speech_tokens + 200


@dataclass(frozen=True)
class FlowConfig:
    speech_tokens: int = _at("flow.vocab_size", 6561)
    lookahead_width: int = _at("flow.pre_lookahead_layer.channels", 1024)
    guidance: float = _at("flow.decoder.cfm_params.content.inference_cfg_rate", 0.7)
    width: int = _at(f"{_DIT}.dim", 1024)
    depth: int = _at(f"{_DIT}.depth", 22, 256)
    heads: int = _at(f"{_DIT}.heads", 16)
    head_width: int = _at(f"{_DIT}.dim_head", 64)
    hidden_ratio: int = _at(f"{_DIT}.ff_mult", 2)
    chunk_frames: int = _at(f"{_DIT}.static_chunk_size", 50)


@dataclass(frozen=True)
class HiFTConfig:
    width: int = _at("hift.base_channels", 512)
    pitch_width: int = _at("hift.f0_predictor.cond_channels", 512)
    overtones: int = _at("hift.nb_harmonics", 8, 64)
    sine_level: float = _at("hift.nsf_alpha", 0.1)
    noise_level: float = _at("hift.nsf_sigma", 0.003)
    voiced_above: float = _at("hift.nsf_voiced_threshold", 10.0)
    rates: tuple[int, ...] = _at("hift.upsample_rates", (8, 5, 3))
    upsample_taps: tuple[int, ...] = _at("hift.upsample_kernel_sizes", (16, 11, 7))
    block_taps: tuple[int, ...] = _at("hift.resblock_kernel_sizes", (3, 7, 11))
    block_dilations: tuple[tuple[int, ...], ...] = _at("hift.resblock_dilation_sizes", ((1, 3, 5),) * 3, 64)
    source_taps: tuple[int, ...] = _at("hift.source_resblock_kernel_sizes", (7, 7, 11))
    source_dilations: tuple[tuple[int, ...], ...] = _at("hift.source_resblock_dilation_sizes", ((1, 3, 5),) * 3, 64)
    slope: float = _at("hift.lrelu_slope", 0.1)
    limit: float = _at("hift.audio_limit", 0.99)


@dataclass(frozen=True)
class Config:
    lm: LMConfig = LMConfig()
    flow: FlowConfig = FlowConfig()
    hift: HiFTConfig = HiFTConfig()


class _DataLoader(yaml.SafeLoader):
    """Upstream's loader imports and calls what a tag names. This one ignores the tag and keeps the value."""

    def untagged(self, _: str, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node)
        return self.construct_sequence(node) if isinstance(node, yaml.SequenceNode) else self.construct_scalar(node)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Merge keys stay unexpanded, and so are refused: nested ones grow exponentially."""


_DataLoader.add_multi_constructor("!", _DataLoader.untagged)


def _look_up(document: dict[str, Any], key: str) -> Any:
    value: Any = document
    for part in key.split("."):
        if not isinstance(value, dict) or part not in value:
            raise JaxAudioError(f"it has no {key.removeprefix('qwen.')}")
        value = value[part]
    if isinstance(value, str) and re.fullmatch(r"<\w+>( *\* *<\w+>)?", value):
        factors = [document.get(name) for name in re.findall(r"\w+", value)]
        if all(isinstance(factor, int | float) for factor in factors):
            return math.prod(factors)  # type: ignore[arg-type]
    return value


def _like(default: Any, value: Any, key: str, most: float) -> Any:
    """`value`, checked to be of the default's kind."""
    if isinstance(default, tuple):
        if not isinstance(value, list) or len(value) != len(default):
            raise JaxAudioError(f"{key} must be a list of {len(default)}")
        return tuple(_like(model, entry, key, most) for model, entry in zip(default, value, strict=True))
    whole = isinstance(default, int)
    if isinstance(value, str) and re.fullmatch(r"\d+e[-+]?\d+", value):  # YAML 1.1 takes 1e-06 for a string
        value = float(value)
    if not isinstance(value, int | float):
        raise JaxAudioError(f"{key} must be a number")
    check_number(key, value, int(whole), most, whole)
    return value if whole else float(value)


def _section(kind: Any, document: dict[str, Any]) -> Any:
    return kind(*(_like(f.default, _look_up(document, f.metadata["key"]), **f.metadata) for f in fields(kind)))


def _check(config: Config, document: dict[str, Any]) -> None:
    for key, value in _FIXED.items():
        if _look_up(document, key) != value:
            raise JaxAudioError(f"only {value} is supported for {key}")
    lm, flow = config.lm, config.flow
    if math.prod(config.hift.rates) * FFT_HOP != FRAME_SAMPLES or flow.chunk_frames % TOKEN_FRAMES:
        raise JaxAudioError("its rates do not agree with one another")
    if lm.speech_tokens != flow.speech_tokens or lm.heads % lm.key_value_heads or flow.width % 16:
        raise JaxAudioError("its sizes do not agree with one another")


def read_config(checkpoint: Checkpoint) -> Config:
    text, qwen = read_text(checkpoint.file(CONFIG_FILE), 1 << 20), read_json(checkpoint.file(QWEN_CONFIG_FILE))
    try:
        document = {**yaml.load(text, _DataLoader), "qwen": qwen}
        config = Config(*(_section(kind, document) for kind in (LMConfig, FlowConfig, HiFTConfig)))
        _check(config, document)
    except (JaxAudioError, yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise JaxAudioError(f"The config of {checkpoint.label} cannot be used: {str(error).rstrip('.')}.") from error
    return config


@dataclass(frozen=True, kw_only=True)
class CosyOptions(Options):
    rknn: PathLike | None = None  # a folder from `jaxaudio rknn build`
    rknn_budget: int | None = None  # MiB
    rknn_core_mask: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("rknn_budget", self.rknn_budget, 0, 1 << 30, whole=True)
        check_number("rknn_core_mask", self.rknn_core_mask, 0, 0xFFFF, whole=True)
        if self.rknn is None and (self.rknn_budget, self.rknn_core_mask) != (None, None):
            raise JaxAudioError("rknn_budget and rknn_core_mask need rknn, the folder of a compiled ladder.")


def published(name: str) -> Checkpoint | None:
    base, _, variant = name.partition(":")
    if base not in (NAMES[0], REPOSITORY):
        return None
    if variant not in ("", "rl"):
        raise _no_variant(variant)
    return Hub(name, REPOSITORY, REVISION, variant or None)


def _no_variant(variant: str) -> JaxAudioError:
    return JaxAudioError(f"CosyVoice3 has no variant {variant!r}. Its only one is `rl`.")


def weight_file_names(checkpoint: Checkpoint) -> dict[str, str]:
    """By published name. A `.pt` file that is given as the model takes the place of the one that it matches."""
    names, variant = {name: name for name in _TENSOR_PREFIXES}, checkpoint.variant
    if not variant or variant in (CONFIG_FILE, *names):
        return names
    if variant in ("rl", "llm.rl.pt"):
        return names | {LM_FILE: "llm.rl.pt"}
    if not variant.lower().endswith(".pt"):
        raise _no_variant(variant)
    tensors = checkpoint.tensors(variant).shapes
    for name, prefixes in _TENSOR_PREFIXES.items():
        if any(tensor.startswith(prefixes) for tensor in tensors):
            return names | {name: variant}
    raise JaxAudioError(f"{checkpoint.label} holds none of CosyVoice3's networks. Give the model's folder.")


def has_speakers(checkpoint: Checkpoint) -> bool:
    """Fine-tuned checkpoints bring speakers. The published one is known not to, so the hub is not asked."""
    is_published = isinstance(checkpoint.origin, Hub) and checkpoint.origin.repo == REPOSITORY
    return not is_published and bool(checkpoint.find(SPEAKERS_FILE))


def older_name(name: str) -> str:
    """A vocoder's tensor without a trainer's prefix, and with weight norm's parts under their older names."""
    name = name.removeprefix("generator.").replace("parametrizations.weight.original0", "weight_g")
    return name.replace("parametrizations.weight.original1", "weight_v")
