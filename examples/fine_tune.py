"""Teach the starter's codec to speak half as loud, save the result, and speak with it.

Run `pip install optax`, then `python examples/fine_tune.py`. It writes the folder `quiet` and the file `quiet.wav`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxaudio

STEPS, BATCH, FRAMES = 40, 2, 3

nets = jaxaudio.load_networks("starter")
teacher = nnx.clone(nets.codec)
optimizer = nnx.Optimizer(nets.codec, optax.adam(1e-5), wrt=nnx.Param)
mean, deviation = nets.lm.latent_mean[...], nets.lm.latent_std[...]
random = np.random.default_rng(0)


def some_latents() -> jax.Array:
    """In place of a data set's, so that the example needs no download."""
    return mean + deviation * random.standard_normal((BATCH, FRAMES, len(mean)), np.float32)


@nnx.jit
def train_step(codec: nnx.Module, teacher: nnx.Module, optimizer: nnx.Optimizer, latents: jax.Array) -> jax.Array:
    wanted = teacher(latents) / 2
    loss, gradients = nnx.value_and_grad(lambda codec: jnp.sum((codec(latents) - wanted) ** 2) / jnp.sum(wanted**2))(
        codec
    )
    optimizer.update(codec, gradients)
    return loss


losses = [float(train_step(nets.codec, teacher, optimizer, some_latents())) for _ in range(STEPS)]
print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")

jaxaudio.save_networks(nets, "quiet")
speech = jaxaudio.load("quiet", weights="f32").generate("Hello there.", seed=1)
speech.save("quiet.wav")
