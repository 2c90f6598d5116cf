"""Strict loading: a network's constructor asks for each tensor by its published name and shape.

Built on `Weights.abstract()`, a network holds no values and lists what it needs. A file is checked against that list
before any tensor is read.
"""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaudio.errors import JaxAudioError
from jaxaudio.weights.tensors import Shape

# NumPy when read from a file, JAX when synthetic or traced. What rearranges weights uses only what the two share.
Tensor = Any


@dataclass(frozen=True)
class Published:
    """Which tensor of a checkpoint a variable holds. Every variable has one, as its `published` metadata."""

    file: str
    name: str
    shape: Shape
    mean: float  # of the values that a synthetic model draws
    std: float


Read = Callable[[Published], Tensor]  # as float32


class Buffer(nnx.Variable):
    """A published table that is not trained."""


def namespace(*tensors: Tensor) -> Any:
    """`numpy` for tensors from a file, so that rearranging them at load time compiles nothing; else `jax.numpy`."""
    return jnp if any(isinstance(tensor, jax.Array) for tensor in tensors) else np


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix: `weights["layers"][3].param("bias", 512)` is `layers.3.bias`."""

    read: Read | None
    file: str = ""
    prefix: str = ""

    @classmethod
    def abstract(cls) -> "Weights":
        """Shapes in place of values."""
        return cls(None)

    @classmethod
    def random(cls, rngs: nnx.Rngs) -> "Weights":
        """Fresh values, to train from scratch."""
        generator = np.random.default_rng(np.asarray(jax.random.bits(rngs.params(), [4])))
        return cls(lambda tensor: tensor.mean + tensor.std * generator.standard_normal(tensor.shape, np.float32))

    def of_file(self, file: str) -> "Weights":
        return Weights(self.read, file)

    def __getitem__(self, name: str | int) -> "Weights":
        return Weights(self.read, self.file, f"{self.prefix}{name}.")

    def param(self, name: str, *shape: int, mean: float = 0.0, std: float | None = None) -> nnx.Param:
        """`mean` and `std` (by default 1/√fan-in) say what a synthetic model draws."""
        return self._variable(nnx.Param, name, shape, mean, std)

    def buffer(self, name: str, *shape: int, mean: float = 0.0, std: float | None = None) -> Buffer:
        return self._variable(Buffer, name, shape, mean, std)

    def _variable(self, kind: Any, name: str, shape: Shape, mean: float, std: float | None) -> Any:
        if std is None:
            std = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.02
        tensor = Published(self.file, self.prefix + name, shape, mean, std)
        value = jax.device_put(self.read(tensor)) if self.read else jax.ShapeDtypeStruct(shape, jnp.float32)
        return kind(value, published=tensor)


def variables_of(tree: Any) -> list[nnx.Variable]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return [leaf for leaf in leaves if isinstance(leaf, nnx.Variable)]


def check_tensors(
    wanted: Mapping[str, Shape], found: Mapping[str, Shape], label: str, unread: tuple[str, ...] = ()
) -> None:
    """Refuse a file with missing, unused or misshapen tensors. Names with a prefix in `unread` may go unused."""
    faults = {
        "missing": [name for name in wanted if name not in found],
        "unused": [name for name in found if name not in wanted and not name.startswith(unread)],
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


def _uniform(xp: Any, salt: Tensor, mean: Tensor, std: Tensor, shape: Shape) -> Tensor:
    """An integer hash of each value's index: the same in NumPy and on every device, and quick to compile."""
    bits = xp.arange(math.prod(shape), dtype=np.uint32) * np.uint32(0x9E3779B1) + salt
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    centred = (bits >> 8).astype(np.float32) * np.float32(2.0**-23) - np.float32(1)
    return (centred * (std * np.float32(math.sqrt(3))) + mean).reshape(shape)


_uniform_on_device = jax.jit(_uniform, static_argnums=(0, 4))
_WORTH_COMPILING = 1 << 19


def synthetic_tensor(label: str, tensor: Published) -> Tensor:
    """Seeded random values. Large matrices are made on the default device."""
    salt = np.uint32(zlib.crc32(f"{label}:{tensor.name}".encode()))
    arguments = salt, np.float32(tensor.mean), np.float32(tensor.std), tensor.shape
    # Each new shape compiles. Matrices come in a few shapes and kernels in many, and take more steps to freeze.
    is_large = len(tensor.shape) == 2 and math.prod(tensor.shape) > _WORTH_COMPILING
    return _uniform_on_device(jnp, *arguments) if is_large else _uniform(np, *arguments)
