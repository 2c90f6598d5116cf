"""Run a teacher-forced batch, and its gradient, with the rows spread over every device.

To try it on a CPU: `JAX_NUM_CPU_DEVICES=4 python examples/shard.py`.
"""

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxaudio

nets, tts = jaxaudio.load_networks("starter"), jaxaudio.load("starter")
voice, rows, random = tts.voice(), 2 * jax.device_count(), np.random.default_rng(0)
tokens = np.array(tts.chunker.chunks("Hello there.")[0].tokens, np.int32)
batch = {
    "voice": np.stack([voice.cache] * rows),
    "tokens": np.stack([tokens] * rows),
    "latents": random.standard_normal((rows, 8, nets.codec.latent_width), np.float32),  # in place of a data set's
    "lengths": np.array([[voice.length, len(tokens)]] * rows, np.int32),
}


@jax.jit
@nnx.value_and_grad(has_aux=True)
def end_loss(lm: nnx.Module, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Speech should end at the last frame, and at no other."""
    _, logits = lm(**batch)
    return optax.sigmoid_binary_cross_entropy(logits, np.arange(8) == 7).mean(), logits


mesh = Mesh(jax.devices(), "data")
lm = jax.device_put(nets.lm, NamedSharding(mesh, PartitionSpec()))  # a copy on each device
(loss, logits), gradients = end_loss(lm, jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data"))))
print(f"Loss {loss:.4f}, gradient norm {optax.tree.norm(gradients):.4f}.")
print("Rows on each device:", [len(shard.data) for shard in logits.addressable_shards])
