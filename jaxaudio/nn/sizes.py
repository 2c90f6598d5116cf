"""The sizes and storage types that configs name. Reading a config needs no JAX."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

STORAGE_TYPES: dict[str, Any] = {
    "f32": np.float32,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "int8": np.int8,
    "int4": np.int8,  # two in each
}


@dataclass(frozen=True)
class Heads:
    queries: int
    key_values: int
    width: int
    rope_base: float
    rope_adjacent: bool = False


@dataclass(frozen=True)
class QwenShape:
    width: int
    hidden: int
    heads: Heads
    eps: float
    qkv_bias: bool = False  # Qwen2
    head_norms: bool = False  # Qwen3
