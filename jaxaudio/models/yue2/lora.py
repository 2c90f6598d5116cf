"""LoRA adapters in the native, PEFT and ComfyUI layouts, merged into the weights as they load."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.files import read_json
from jaxaudio.weights.loading import Published, Read, Tensor
from jaxaudio.weights.tensors import Shape, open_tensors

_FACTOR = re.compile(
    r"(?P<origin>base_model\.model\.|text_encoders\.|diffusion_model\.)?(?:model\.)?(?P<layer>layers\.\d+)\."
    r"(?P<module>(?:nar_)?(?:self_attn|mlp))\.(?P<projection>\w+_proj)\."
    r"(?P<role>lora_A|lora_B|lora_down|lora_up|alpha)(?:\.weight)?"
)
_REPLACEMENT = re.compile(r"(?:base_model\.model\.|diffusion_model\.)?((?:vae2llm|llm2vae)\.(?:weight|bias))")
_ROLES = {"lora_A": "down", "lora_down": "down", "lora_B": "up", "lora_up": "up", "alpha": "alpha"}
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class _Change(NamedTuple):
    up: np.ndarray  # [out, rank], already scaled
    down: np.ndarray  # [rank, in]


def _with_scales(adapters: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(adapters, Mapping):
        return adapters.items()
    return [(path, 1.0) for path in (adapters if isinstance(adapters, list | tuple) else [adapters])]


def _peft_gain(path: Path, rank: int) -> float:
    settings = read_json(path.with_name("adapter_config.json"))
    if not isinstance(settings, dict) or any(settings.get(key) for key in ("use_dora", "alpha_pattern")):
        raise JaxAudioError(f"{path} is not plain LoRA: DoRA and alpha patterns are not supported.")
    check_number("lora_alpha", alpha := settings.get("lora_alpha"), 0, 1e6)
    return 1.0 if alpha is None else alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


class Adapters:
    def __init__(self, adapters: Any, shapes: Mapping[str, Shape]) -> None:
        """`adapters` is a path, several, or a mapping from path to scale. `shapes` are the model's tensors."""
        self._shapes = shapes
        self._changes: dict[str, list[_Change]] = defaultdict(list)
        self._replacements: dict[str, np.ndarray] = {}
        for name, scale in _with_scales(adapters or ()):
            if not isinstance(name, str | os.PathLike) or scale is None:
                raise JaxAudioError("lora takes a path, a list of paths, or a mapping from path to scale.")
            check_number(f"The scale of {name}", scale, -100, 100)
            if scale:
                self._read(Path(name, "adapter_model.safetensors") if os.path.isdir(name) else Path(name), scale)

    def _read(self, path: Path, scale: float) -> None:
        file = open_tensors(path)
        factors: dict[tuple[str, ...], dict[str, np.ndarray]] = defaultdict(dict)
        if not file.shapes:
            raise JaxAudioError(f"The adapter {path} holds no tensors.")
        for key in file.shapes:
            tensor = np.asarray(file.read(key), np.float32)
            if (whole := _REPLACEMENT.fullmatch(key)) and tensor.shape == self._shapes[whole[1]]:
                self._replacements[whole[1]] = tensor
            elif found := _FACTOR.fullmatch(key):
                origin, module = found["origin"] or "", found["module"]
                module = f"nar_{module.removeprefix('nar_')}" if origin == "diffusion_model." else module
                factors[origin, f"model.{found['layer']}.{module}", found["projection"]][_ROLES[found["role"]]] = tensor
            else:
                raise JaxAudioError(f"The adapter {path} has {key}, which fits nothing in this model.")
        for (origin, module, projection), roles in factors.items():
            names = [f"{module}.{part}.weight" for part in _FUSED.get(projection, (projection,))]
            rows, columns = zip(*(self._shapes.get(name, (-1, -1)) for name in names), strict=True)
            up, down = (roles.get(role, np.zeros(0)) for role in ("up", "down"))
            rank = down.size // max(1, columns[0])
            gain = roles.get("alpha", np.float32(rank)) / max(1, rank)
            if not rank or gain.size != 1 or (up.shape, down.shape) != ((sum(rows), rank), (rank, columns[0])):
                raise JaxAudioError(f"The adapter {path} does not fit {module}.{projection}. Is it for this model?")
            gain = np.float32(scale * (_peft_gain(path, rank) if origin == "base_model.model." else gain.item()))
            for name, part in zip(names, np.split(up * gain, np.cumsum(rows)[:-1]), strict=True):
                self._changes[name].append(_Change(part, down))

    def applied_to(self, read: Read) -> Read:
        def merged(tensor: Published) -> Tensor:
            if tensor.name in self._replacements:
                return self._replacements[tensor.name]
            values = read(tensor)
            for change in self._changes.get(tensor.name, ()):
                values = values + change.up @ change.down
            return values

        return merged
