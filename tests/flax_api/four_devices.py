"""Run with four devices: saves a family's outputs and gradients, with each row twice, and rows and Params sharded."""

import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxaudio
from jaxaudio.models.registry import open_model
from tests.flax_api.calls import SHARDED_CALLS, differentiated, joined
from tests.support import PACKS


def sharded(array):
    """Along the first axis, where that divides."""
    spec = PartitionSpec() if len(array) % 4 else PartitionSpec("devices")
    return jax.device_put(array, NamedSharding(Mesh(jax.devices(), "devices"), spec))


def main(family, folder):
    assert jax.device_count() == 4
    pack = PACKS / family / "tiny"
    model, nets = open_model(pack), jaxaudio.load_networks(pack)
    for make in SHARDED_CALLS[family]:
        call = make(model)
        function, params = differentiated(call, nets)
        arguments = params, *(np.concatenate([argument, argument]) for argument in call.arguments)
        output, gradients = function(*jax.tree.map(sharded, arguments))
        assert len(output.sharding.device_set) == 4
        np.savez(f"{folder}/{make.__name__}.npz", output=output, gradient=joined(gradients))


if __name__ == "__main__":
    main(*sys.argv[1:])
