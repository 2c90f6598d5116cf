"""What the plain networks' calls accept."""

from typing import Any

from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.nn.network_call import Arguments


def _prompt(network: Any, given: Arguments) -> None:
    heads, layers = network.backbone.heads, len(network.backbone.blocks)
    if given.array("voice").ndim > 3:
        given.shape("voice", "batch", layers, 2, "positions", heads.key_values, heads.width)
    else:
        given.shape("voice", "batch", "positions", network.norm.weight.shape[0])
    given.shape("tokens", "batch", "tokens")
    given.shape("lengths", "batch", 2)
    given.bounded("lengths", 0, [given.sizes["positions"], given.sizes["tokens"]])
    given.bounded("tokens", 0, network.embeddings.table.shape[0] - 1, given.array("lengths")[:, 1])


def lm(network: Any, given: Arguments) -> None:
    _prompt(network, given)
    given.shape("latents", "batch", "frames", *network.first_latent.shape)


def prefill(network: Any, given: Arguments) -> None:
    _prompt(network, given)
    check_number("frames", given.values["frames"], 1, whole=True)
    given.values["frames"] = int(given.values["frames"])


def step(network: Any, given: Arguments) -> None:
    given.shape("latent", "batch", *network.first_latent.shape)
    given.cache("cache", network.backbone)
    given.shape("lengths", "batch")
    given.bounded("lengths", 0, given.sizes["capacity"] - 1)


def head(network: Any, given: Arguments) -> None:
    given.shape("hidden", ..., network.condition.weight.shape[1])
    given.shape("x", ..., network.entry.weight.shape[1])
    if len(network.times) > 1:  # a head that reads fewer takes the same times, and ignores the rest
        given.shape("times", ..., len(network.times))
    given.array("times")


def codec(network: Any, given: Arguments) -> None:
    given.shape("latents", "batch", "frames", network.latent_width)


def encoder(network: Any, given: Arguments) -> None:
    given.shape("audio", "batch", "samples")
    given.shape("frames_done", "batch")
    if (samples := given.sizes["samples"]) % network.frame_samples:
        raise JaxAudioError(f"audio must be whole frames of {network.frame_samples} samples, not {samples} samples.")
