"""Strict loading: a network's constructor asks for each tensor by its published name and shape.

The constructor runs twice. A survey, on placeholders, learns what it asks for and how large the result is. The file is
checked against that before any tensor is read, and then the constructor runs on the real values.
"""

import math
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaudio.errors import JaxAudioError
from jaxaudio.weights.tensors import Shape, TensorFile

Network = TypeVar("Network")
# NumPy when read from a file, JAX when synthetic or surveyed. Constructors use only what the two share.
Tensor = Any
Fetch = Callable[[str, Shape, float, float], Tensor]


def namespace(*tensors: Tensor) -> Any:
    """`numpy` for tensors from a file, so that rearranging them at load time compiles nothing; else `jax.numpy`."""
    return jnp if any(isinstance(tensor, jax.Array) for tensor in tensors) else np


class Weights:
    """The tensors under one prefix: `weights["layers"][3].take("bias", 512)` is `layers.3.bias`."""

    def __init__(self, fetch: Fetch, prefix: str = "") -> None:
        self._fetch = fetch
        self._prefix = prefix

    def __getitem__(self, name: str | int) -> "Weights":
        return Weights(self._fetch, f"{self._prefix}{name}.")

    def take(self, name: str, *shape: int, mean: float = 0.0, std: float | None = None) -> Tensor:
        """One tensor, as float32. `mean` and `std` (by default 1/√fan-in) say what a synthetic model draws."""
        if std is None:
            std = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.02
        return self._fetch(self._prefix + name, shape, mean, std)


@dataclass(frozen=True)
class Survey(Generic[Network]):
    shapes: dict[str, Shape]  # every tensor that the constructor asks for
    network: Network  # its result, with shapes in place of arrays


def survey(construct: Callable[[Weights], Network]) -> Survey[Network]:
    shapes: dict[str, Shape] = {}

    def placeholder(name: str, shape: Shape, mean: float, std: float) -> Tensor:
        shapes[name] = shape
        tracer = jnp.zeros(shape, jnp.float32)
        nnx.register_data_type(type(tracer))  # or a module would hold it as a static attribute, not as a weight
        return tracer

    network = jax.eval_shape(lambda: construct(Weights(placeholder)))
    return Survey(shapes, network)


def check_tensors(wanted: Mapping[str, Shape], file: TensorFile, label: str, unread: Collection[str] = ()) -> None:
    """Refuse a file with missing, unused or misshapen tensors. It may hold those named in `unread`."""
    found = file.shapes
    faults = {
        "missing": [name for name in wanted if name not in found],
        "unused": [name for name in found if name not in wanted and name not in unread],
        "wrong shape": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in wanted.items()
            if name in found and tuple(found[name]) != shape
        ],
    }
    lines = [
        f"  {fault} ({len(names)}): {', '.join(names[:12])}{', ...' * (len(names) > 12)}"
        for fault, names in faults.items()
        if names
    ]
    if lines:
        raise JaxAudioError("\n".join([f"{label} does not fit its config. Are both from the same model?", *lines]))


def file_weights(file: TensorFile) -> Weights:
    return Weights(lambda name, shape, mean, std: np.asarray(file.read(name), np.float32))


def _uniform(xp: Any, salt: Tensor, mean: Tensor, std: Tensor, shape: Shape) -> Tensor:
    """An integer hash of each value's index: the same in NumPy and on every device, and quick to compile."""
    bits = xp.arange(math.prod(shape), dtype=np.uint32) * np.uint32(0x9E3779B1) + salt
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    centred = (bits >> 8).astype(np.float32) * np.float32(2.0**-23) - np.float32(1)
    return (centred * (std * np.float32(math.sqrt(3))) + mean).reshape(shape)


_uniform_on_device = jax.jit(_uniform, static_argnums=(0, 4))
_WORTH_COMPILING = 1 << 21


def synthetic_weights(label: str) -> Weights:
    """Seeded random tensors. The large ones are made on the default device."""

    def draw(name: str, shape: Shape, mean: float, std: float) -> Tensor:
        arguments = np.uint32(zlib.crc32(f"{label}:{name}".encode())), np.float32(mean), np.float32(std), shape
        return _uniform_on_device(jnp, *arguments) if math.prod(shape) > _WORTH_COMPILING else _uniform(np, *arguments)

    return Weights(draw)
