"""Linear layers and embeddings, as published."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.storage import Matrix, einsum
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.weights.loading import Tensor, Weights, namespace


class Linear(nnx.Module):
    storage = "f32"

    def __init__(self, weights: Weights, inputs: int, outputs: int, bias: bool = False, name: str = "weight") -> None:
        self.weight = weights.param(name, outputs, inputs)
        self.bias = weights.param("bias", outputs) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., in] to float32 [..., out]. The product runs in the weight's type."""
        weight = self.weight[...]
        y = einsum("...i,oi->...o", x.astype(weight.dtype), weight)
        return y if self.bias is None else y + self.bias[...]

    def frozen(self, storage: Storage) -> StoredLinear:
        return frozen_together([self], storage)


def frozen_together(layers: Sequence[Linear], storage: Storage) -> StoredLinear:
    """Layers that read the same input, as one product."""

    def joined(tensors: list[Tensor]) -> Tensor:
        return tensors[0] if len(tensors) == 1 or tensors[0] is None else namespace(*tensors).concatenate(tensors)

    weight = joined([storage.read(layer.weight) for layer in layers])
    return StoredLinear(weight, joined([storage.read(layer.bias) for layer in layers]), storage.kind)


class Embedding(nnx.Module):
    def __init__(self, table: nnx.Variable) -> None:
        self.table = table

    def rows(self, ids: jax.Array) -> jax.Array:
        """[...] to [..., width]."""
        return jnp.take(self.table[...], ids, axis=0, mode="clip")

    def frozen(self, storage: Storage) -> Matrix:
        return Matrix(storage.read(self.table), storage.kind)
