"""Run with four devices: a family's calls and gradients, with the batch and the Params sharded, and on one device."""

import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxaudio
from jaxaudio.models.registry import open_model
from tests.flax_api.calls import CALLS, differentiated
from tests.support import PACKS, assert_equal_to_80_db


def sharded(array):
    """Along the first axis, where that divides."""
    spec = PartitionSpec() if len(array) % 4 else PartitionSpec("devices")
    return jax.device_put(array, NamedSharding(Mesh(jax.devices(), "devices"), spec))


def joined(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(tree))])


def main(family):
    assert jax.device_count() == 4
    pack = PACKS / family / "tiny"
    model, nets = open_model(pack), jaxaudio.load_networks(pack)
    for make in CALLS[family]:
        call = make(model)
        function, params = differentiated(call, nets)
        arguments = params, *(np.concatenate([argument, argument]) for argument in call.arguments)
        on_one, on_four = function(*arguments), function(*jax.tree.map(sharded, arguments))
        assert len(on_four[0].sharding.device_set) == 4
        for one, four in zip(on_one, on_four, strict=True):
            assert_equal_to_80_db(joined(one), joined(four))
        print(make.__name__, "is equal")


if __name__ == "__main__":
    main(sys.argv[1])
