"""A model's networks as a plain Flax module, to differentiate, train, shard and save."""

from typing import Any, NamedTuple

from flax import nnx

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike
from jaxaudio.models.registry import DEFAULT_MODEL, absolute_name, open_model
from jaxaudio.runtime.backend import Backend
from jaxaudio.weights.loading import Weights


class Origin(NamedTuple):
    """Where networks came from, which has their config, tokenizer and voices."""

    model: str
    vae: str | None


def load_networks(
    model: PathLike = DEFAULT_MODEL, *, rngs: nnx.Rngs | None = None, lora: Any = None, vae: PathLike | None = None
) -> Any:
    """Load an `nnx.Module` with each published tensor as a float32 `nnx.Param`, on JAX's default device.

    With `rngs`, the values are drawn afresh. `lora` and `vae` are YuE2's options of `load`.
    """
    source = open_model(model, lora=lora, vae=vae, device=Backend.of(None)).loader
    networks: Any = source.networks() if rngs is None else source.define(Weights.random(rngs))
    networks.origin = Origin(absolute_name(model), None if vae is None else str(vae))
    return networks


def save_networks(networks: Any, folder: PathLike, model: PathLike | None = None) -> None:
    """Save `networks`, or a part of them, as a checkpoint for `load` and `--model`, in a new or empty folder.

    The config, tokenizer, voices and missing tensors are copied from `model`, by default the networks' own source.
    """
    origin = getattr(networks, "origin", None) if model is None else Origin(absolute_name(model), None)
    if origin is None:
        raise JaxAudioError("These networks do not say where they came from. Name their source with model=.")
    open_model(origin.model, vae=origin.vae, device=Backend.of(None)).loader.save(folder, networks)
