"""LoRA adapters in the native, PEFT and ComfyUI layouts, merged into the weights as they load."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxaudio.errors import JaxAudioError, check_number, warn
from jaxaudio.files import read_json, sha256_of
from jaxaudio.weights.loading import Tensor
from jaxaudio.weights.tensors import Shape, open_tensors

CONFIG = "adapter_config.json"
_PEFT, _ACOUSTIC = "base_model.model.", "diffusion_model."
_KEY = re.compile(
    r"(?P<origin>base_model\.model\.|text_encoders\.|diffusion_model\.|adapters\.)?(?:model\.)?"
    r"(?P<module>vae2llm|llm2vae|layers\.\d+\.\w+(?:\.\w+_(?:proj|norm))?)\."
    r"(?:(?P<factor>lora_A|lora_B|lora_down|lora_up|A|B|alpha)(?:\.default)?(?:\.weight)?|(?P<tensor>\w+))"
)
_FACTORS = {"lora_A": "down", "lora_down": "down", "A": "down", "lora_B": "up", "lora_up": "up", "B": "up"}
_DIFFERENCES = {"diff": "weight", "diff_b": "bias"}
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# ComfyUI gives the parts of an acoustic layer the names that they have in a token layer.
_ACOUSTIC_PARTS = {
    "self_attn": "nar_self_attn",
    "mlp": "nar_mlp",
    "input_layernorm": "nar_input_layernorm",
    "post_attention_layernorm": "nar_pre_mlp_layernorm",
}


class _Change(NamedTuple):
    """What an adapter adds to one tensor, already scaled: `values`, or `values @ down` for low-rank factors."""

    values: np.ndarray
    down: np.ndarray | None = None
    replaces: float = 0.0  # the share of the original tensor that it takes the place of


def _module(key: re.Match[str]) -> str:
    """The published name of the module that a key of an adapter belongs to."""
    parts = key["module"].split(".")
    if key["origin"] == _ACOUSTIC:
        parts = [_ACOUSTIC_PARTS.get(part, part) for part in parts]
    return ".".join(["model", *parts] if parts[0] == "layers" else parts)


def _read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict) or any(config.get(key) for key in ("use_dora", "alpha_pattern")):
        raise JaxAudioError(f"{path} does not describe plain LoRA: DoRA and alpha patterns are not supported.")
    if (base := config.get("base_model_name_or_path")) and "yue" not in str(base).lower():
        warn(f"{path} says that its adapter is for {base!r:.200}. If that is not YuE2, the songs will be wrong.")
    return config


class Adapter:
    """One adapter at one scale. `shapes` are those of the model's tensors, by name."""

    def __init__(self, name: Path, scale: float, shapes: Mapping[str, Shape]) -> None:
        self.path = name / "adapter_model.safetensors" if name.is_dir() else name
        self.scale, self._shapes, self._is_folder = scale, shapes, name.is_dir()
        self.changes: dict[str, list[_Change]] = defaultdict(list)
        self.unsettled_gains: set[float] = set()  # see `Adapters.fingerprint`
        file, self._config_path = open_tensors(self.path), self.path.with_name(CONFIG)
        self._config = _read_config(self._config_path) if self._config_path.exists() else None
        if not file.shapes:
            raise JaxAudioError(f"The adapter {self.path} holds no tensors.")
        factors: dict[tuple[str, bool], dict[str, np.ndarray]] = defaultdict(dict)
        for written in file.shapes:
            tensor, key = np.asarray(file.read(written), np.float32), _KEY.fullmatch(written.replace("-", "."))
            if key and key["factor"]:
                factors[_module(key), key["origin"] == _PEFT][_FACTORS.get(key["factor"], "alpha")] = tensor
            elif not (key and self._add_tensor(_module(key), key["tensor"], tensor)):
                raise JaxAudioError(f"The adapter {self.path} has {written}, which fits nothing in this model.")
        for (module, is_peft), roles in factors.items():
            self._add_factors(module, roles, is_peft)

    @cached_property
    def digest(self) -> str:
        return sha256_of(self.path)

    def _parts(self, module: str, kind: str = "weight") -> tuple[list[str], list[int], Shape | None]:
        """The tensors that a module stacks by rows, the rows at which they meet, and its shape if it exists."""
        parent, dot, last = module.rpartition(".")
        names = [f"{parent}{dot}{part}.{kind}" for part in _FUSED.get(last, (last,))]
        if not all(name in self._shapes for name in names):
            return [], [], None
        *starts, rows = np.cumsum([self._shapes[name][0] for name in names]).tolist()
        return names, starts, (rows, *self._shapes[names[0]][1:])

    def _add_tensor(self, module: str, kind: str, tensor: np.ndarray) -> bool:
        """Add a difference, or a new tensor for one of the two heads. False if it fits nothing."""
        is_whole = kind not in _DIFFERENCES
        names, starts, shape = self._parts(module, _DIFFERENCES.get(kind, kind))
        if tensor.shape != shape or (is_whole and "." in module):
            return False
        for name, part in zip(names, np.split(tensor * np.float32(self.scale), starts), strict=True):
            self.changes[name].append(_Change(part, replaces=self.scale * is_whole))
        return True

    def _add_factors(self, module: str, roles: Mapping[str, np.ndarray], is_peft: bool) -> None:
        names, starts, shape = self._parts(module)
        up, down, alpha = roles.get("up", np.zeros(0)), roles.get("down", np.zeros(0)), roles.get("alpha")
        rank = len(down) if down.ndim == up.ndim == 2 else 0
        fits = rank and up.shape[1] == rank and (len(up), down.shape[1]) == shape
        if not fits or (alpha is not None and alpha.size != 1):
            raise JaxAudioError(f"The adapter {self.path} does not fit {module}. Is it for this model?")
        if alpha is None and is_peft and self._config is None:
            raise JaxAudioError(
                f"{self.path} is a PEFT adapter, whose strength is in its {CONFIG}. Put that beside it."
            )
        gain = self._configured_gain(rank) if alpha is None else (alpha / rank).item()
        if (is_peft and alpha is not None) or (alpha is None and gain != 1 and not (is_peft and self._is_folder)):
            self.unsettled_gains.add(gain)
        for name, part in zip(names, np.split(up * np.float32(self.scale * gain), starts), strict=True):
            self.changes[name].append(_Change(part, down))

    def _configured_gain(self, rank: int) -> float:
        config = self._config or {}
        alpha, stated = config.get("lora_alpha", config.get("alpha")), config.get("r", config.get("rank", rank))
        check_number(f"The alpha in {self._config_path}", alpha, 0, 1e6)
        if alpha is None:
            return 1.0
        if stated != rank and not config.get("rank_pattern"):
            raise JaxAudioError(
                f"{self._config_path} is for rank {stated!r:.20}, and {self.path.name} has rank {rank}. "
                "If the config is another adapter's, give each adapter a folder of its own."
            )
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _with_scales(adapters: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(adapters, Mapping):
        return adapters.items()
    return [(path, 1.0) for path in (adapters if isinstance(adapters, list | tuple) else [adapters])]


class Adapters:
    def __init__(self, adapters: Any, shapes: Mapping[str, Shape]) -> None:
        """`adapters` is a path, several, or a mapping from path to scale. `shapes` are the model's tensors."""
        self.all: list[Adapter] = []
        for name, scale in _with_scales(adapters or ()):
            if not isinstance(name, str | os.PathLike) or scale is None:
                raise JaxAudioError("lora takes a path, a list of paths, or a mapping from path to scale.")
            check_number(f"The scale of {name}", scale, -100, 100)
            if scale:
                self.all.append(Adapter(Path(name), scale, shapes))

    def _changing(self, name: str) -> list[Adapter]:
        return [adapter for adapter in self.all if name in adapter.changes]

    def scales_in(self, name: str) -> tuple[tuple[str, float], ...]:
        """The digest and scale of each adapter that changes the tensor `name`."""
        return tuple((adapter.digest, adapter.scale) for adapter in self._changing(name))

    def merged(self, name: str, values: Tensor, held: Mapping[str, float]) -> Tensor:
        """The tensor `name` with the adapters merged in. `held` gives, by digest, the scales of those that it holds."""
        changes = []
        for adapter in self._changing(name):
            if not held or adapter.digest not in held:
                changes += adapter.changes[name]
            elif (scale := held[adapter.digest]) != adapter.scale:
                raise JaxAudioError(
                    f"The networks already hold {adapter.path} at scale {scale}, and the model has it at "
                    f"{adapter.scale}. Give both the same scale, or give `lora` to only one."
                )
        if replaced := sum(change.replaces for change in changes):
            values = values * np.float32(1 - replaced)
        for change in changes:
            values = values + (change.values if change.down is None else change.values @ change.down)
        return values

    def fingerprint(self) -> list[Any]:
        """For a batch job: the strengths that the digests of the named files, with the scales, do not settle.

        Those digests are stored. They stand for a gain from `alpha` tensors, or from the config in a PEFT adapter's
        folder, and for a head that one adapter replaces in full. So this is empty for all such adapters.
        """
        gains = [sorted(adapter.unsettled_gains) for adapter in self.all]
        names = sorted({name for adapter in self.all for name in adapter.changes})
        shares = {
            name: [change.replaces for adapter in self._changing(name) for change in adapter.changes[name]]
            for name in names
        }
        blended = [name for name, each in shares.items() if any(each) and each != [1]]
        return [gains, blended] if any(gains) or blended else []
