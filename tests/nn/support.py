"""Layers in the form that programs run."""

from functools import partial

from jaxaudio.nn.freeze import Storage
from jaxaudio.weights.loading import synthetic_tensor


def frozen(module, storage, label="test"):
    """`module` is built on `Weights.abstract()`, and gets synthetic values."""
    return Storage(storage, partial(synthetic_tensor, label)).freeze(module)
