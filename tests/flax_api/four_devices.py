"""Run with four devices: saves a family's outputs and gradients, with each row twice, and rows and Params sharded."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, PartitionSpec

import jaxaudio
from jaxaudio.models.registry import open_model
from tests.flax_api.calls import SHARDED_CALLS, differentiated, joined, pocket_lm
from tests.support import PACKS


def sharded(array):
    """Along the first axis, where that divides."""
    return jax.device_put(array, PartitionSpec() if len(array) % 4 else PartitionSpec("devices"))


def main(family, folder):
    mesh = jax.make_mesh((4,), ("devices",), (AxisType.Explicit,))
    pack = PACKS / family / "tiny"
    model, nets = open_model(pack), jaxaudio.load_networks(pack)
    for make in SHARDED_CALLS[family]:
        call = make(model)
        function, params = differentiated(call, nets)
        arguments = params, *(np.concatenate([argument, argument]) for argument in call.arguments)
        with jax.set_mesh(mesh):
            output, gradients = function(*jax.tree.map(sharded, arguments))
        assert [len(shard.data) for shard in output.addressable_shards] == [1] * 4
        np.savez(f"{folder}/{make.__name__}.npz", output=output, gradient=joined(gradients))
    if family == "pocket_tts":
        without_jit(nets, pocket_lm(model), mesh)


def without_jit(nets, call, mesh):
    """With no mesh in the context either, and captured."""
    arguments = [np.concatenate([argument, argument]) for argument in call.arguments[:4]]
    with jaxaudio.capture(nets, "lm.1.mlp") as on_one:
        jax.jit(lambda lm: lm(*arguments))(nets.lm)
    with jaxaudio.capture(nets, "lm.1.mlp") as on_four:
        hidden, _ = nets.lm(*jax.device_put(arguments, jax.NamedSharding(mesh, PartitionSpec("devices"))))
    assert len(hidden.addressable_shards[0].data) == 1
    assert jaxaudio.compare(on_four, on_one, weights="f32").first_divergence is None


if __name__ == "__main__":
    main(*sys.argv[1:])
