"""Freezing: from a plain module to the fast form that programs run, with its weights in one storage type.

The result is the same tree, with each layer swapped for a stored one that is called in the same way. It has no
Params, and is not meant to be differentiated. A layer that packs or folds its weights has a `frozen` method.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.nn.storage import stored
from jaxaudio.nn.switched import both_ways
from jaxaudio.weights.loading import Published, Read, Tensor


class Derived(nnx.Module):
    """An array that is a function of some Params, such as a weight-normalised kernel. Freezing works it out once."""

    def __init__(self, function: Callable[..., Tensor], **params: nnx.Param) -> None:
        self.function, self.params = function, nnx.Dict(params)

    def __getitem__(self, index: Any) -> jax.Array:
        return self.function(**{name: param[...] for name, param in self.params.items()})[index]


@dataclass(frozen=True)
class Storage:
    kind: str  # of matrices and kernels; vectors stay float32
    source: Read  # one tensor at a time, so the module may be abstract and no float32 model is ever built
    packs: bool = True  # layers that read the same input become one product
    by_layer: Mapping[int, str] = field(default_factory=dict)  # the `id` of a module, to its own kind
    switches: bool = False  # those modules keep float32 weights too, and are numbered in that order

    def of_kind(self, kind: str) -> "Storage":
        return replace(self, kind=kind)

    @property
    def at_least_16_bits(self) -> "Storage":
        """For the few weights that every value passes through."""
        return self.of_kind("bf16") if self.kind in ("int8", "int4") else self

    @property
    def at_least_8_bits(self) -> "Storage":
        """For the heads that give logits."""
        return self.of_kind("int8") if self.kind == "int4" else self

    def read(self, variable: nnx.Variable | Derived | None) -> Tensor:
        if isinstance(variable, Derived):
            return variable.function(**{name: self.read(param) for name, param in variable.params.items()})
        return None if variable is None else self.source(variable.published)

    def freeze(self, node: Any) -> Any:
        if isinstance(node, nnx.Variable | Derived):
            return stored(self.read(node))
        if self.switches and id(node) in self.by_layer:
            wide, narrow = (Storage(kind, self.source, self.packs) for kind in ("f32", self.by_layer[id(node)]))
            return both_ways(wide.freeze(node), narrow.freeze(node), list(self.by_layer).index(id(node)))
        own = self.of_kind(self.by_layer.get(id(node), self.kind))
        return node.frozen(own) if hasattr(node, "frozen") else own.copy(node)

    def copy(self, module: Any, **replaced: Any) -> Any:
        """`module` with each attribute frozen, or else `replaced`."""
        given = {id(getattr(module, name)): value for name, value in replaced.items()}
        apart = given.keys() | self.by_layer.keys()

        def is_frozen_whole(node: Any) -> bool:
            is_weight = isinstance(node, nnx.Variable | Derived) or hasattr(node, "frozen")
            return node is not module and node is not None and (is_weight or id(node) in apart)

        def convert(node: Any) -> Any:
            return given[id(node)] if id(node) in given else self.freeze(node)

        return jax.tree.map(convert, module, is_leaf=is_frozen_whole)


def frozen_shapes(freeze: Callable[[Read], Any]) -> tuple[Any, set[Published]]:
    """What `freeze` would return, with shapes in place of arrays, and the tensors that it would read."""
    wanted = set()

    def placeholder(tensor: Published) -> Tensor:
        wanted.add(tensor)
        tracer = jnp.zeros(tensor.shape, jnp.float32)
        nnx.register_data_type(type(tracer))  # or a module would hold it as a static attribute, not as a weight
        return tracer

    return jax.eval_shape(lambda: freeze(placeholder)), wanted
