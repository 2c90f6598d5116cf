"""What the plain networks' calls accept."""

from typing import Any

from jaxaudio.nn.network_call import Arguments


def lm(network: Any, given: Arguments) -> None:
    given.ids("ids", 0, network.head.weight.shape[0] - 1)


def step(network: Any, given: Arguments) -> None:
    given.cached_ids("ids", 0, network.head.weight.shape[0] - 1, network.tokens.transformer)


def flow(network: Any, given: Arguments) -> None:
    given.shape("x", "batch", "frames", network.acoustic.latent_dim)
    given.shape("t", "batch")
    given.cache("keys", network.tokens.transformer)
    given.shape("lengths", "batch", 2)
    given.bounded("lengths", 0, [given.sizes["capacity"], given.sizes["frames"]])


def vae(network: Any, given: Arguments) -> None:
    given.shape("x", "batch", "time", network.channels)
    given.shape("lengths", "batch")
    given.bounded("lengths", 0, given.sizes["time"])
