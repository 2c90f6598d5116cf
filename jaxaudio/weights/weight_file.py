"""One weight file of a checkpoint, as a network sees it, and with a user's edits in place."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxaudio.errors import JaxAudioError
from jaxaudio.weights.checkpoint import Checkpoint, Synthetic
from jaxaudio.weights.loading import Published, Read, Tensor, check_tensors, synthetic_tensor
from jaxaudio.weights.tensors import TensorFile

Edits = Mapping[Published, Tensor]


@dataclass(frozen=True)
class WeightFile:
    checkpoint: Checkpoint
    name: str
    unread: tuple[str, ...] = ()  # prefixes of tensors that it may hold and no network needs
    rename: Callable[[str], str] = lambda stored: stored  # to the name that the network asks for

    def reader(self, wanted: Iterable[Published]) -> Read:
        """Refuses a file that does not hold exactly the `wanted` tensors."""
        if isinstance(self.checkpoint, Synthetic):
            return partial(synthetic_tensor, self.name)
        file = self.checkpoint.tensors(self.name)
        stored = {self.rename(name): name for name in file.shapes}
        found = {name: file.shapes[original] for name, original in stored.items()}
        label = f"{self.name} of {self.checkpoint.label}"
        check_tensors({tensor.name: tensor.shape for tensor in wanted}, found, label, self.unread)
        return lambda tensor: np.asarray(file.read(stored[tensor.name]), np.float32)

    def edited(self, values: Mapping[str, Tensor]) -> TensorFile:
        """Its tensors, with `values` in place of those that they name."""
        file = self.checkpoint.tensors(self.name)

        def read(name: str) -> np.ndarray:
            return np.asarray(values[own]) if (own := self.rename(name)) in values else file.read(name)

        return SimpleNamespace(shapes=file.shapes, read=read)


def variables_in(networks: Any, known: Iterable[Published], label: str) -> dict[Published, nnx.Variable]:
    """The variables that a module, or a part of one, holds for the `known` tensors of the model `label`."""
    by_name = {(tensor.file, tensor.name): tensor for tensor in known}
    variables = {}
    for path, leaf in jax.tree.leaves_with_path(networks, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        given = leaf.get_metadata().get("published") if isinstance(leaf, nnx.Variable) else None
        if given is None:
            raise JaxAudioError(
                f"networks{jax.tree_util.keystr(path)} is no published tensor, so it would be ignored. "
                "Start from `load_networks`, and edit in place: `param[...] = values`."
            )
        tensor, value = by_name.get((given.file, given.name)), leaf.get_value()
        if isinstance(value, jax.Array) and value.is_deleted():
            raise JaxAudioError(
                f"The networks' {given.name} was donated or deleted. Give those that the step returned."
            )
        if tensor is None or tensor.shape != value.shape:
            found = "no such tensor" if tensor is None else f"it as {list(tensor.shape)}"
            raise JaxAudioError(f"The networks have {given.name} of shape {list(value.shape)}; {label} has {found}.")
        variables[tensor] = leaf
    if not variables:
        raise JaxAudioError("networks holds no weights. Give what `load_networks` returned, or a part of it.")
    return variables


def with_edits(read: Read, edits: Edits) -> Read:
    return lambda tensor: edits[tensor] if tensor in edits else read(tensor)
