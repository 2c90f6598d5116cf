"""Speak with a sampler of your own, compiled by your own `jit`: prefill, cached steps, the head, and the codec.

Change `sample_latent` to try another sampler. `python examples/sample.py` writes `sampled.wav`.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxaudio

TEXT, MAX_FRAMES, TEMPERATURE = "The ferry left the harbour at seven.", 48, 0.3


def sample_latent(lm: nnx.Module, hidden: jax.Array, key: jax.Array, temperature: float) -> jax.Array:
    """The head carries noise to a latent in one step, from time 0 to time 1."""
    noise = jnp.sqrt(temperature) * jax.random.normal(key, (len(hidden), *lm.first_latent.shape))
    return noise + lm.head(hidden, noise, [0, 1])


@partial(jax.jit, static_argnames="frames")
def speak(
    nets: nnx.Module, prompt: tuple[jax.Array, ...], key: jax.Array, temperature: float, frames: int
) -> tuple[jax.Array, jax.Array]:
    """Samples [batch, samples], and each frame's end-of-speech logit [batch, frames]."""
    lm = nets.lm
    cache, lengths = lm.prefill(*prompt, frames)

    def next_frame(state: tuple, key: jax.Array) -> tuple:
        latent, cache, lengths = state
        hidden, end_logit, cache = lm.step(latent, cache, lengths)
        latent = sample_latent(lm, hidden, key, temperature)
        return (latent, cache, lengths + 1), (latent, end_logit)

    first = jnp.tile(lm.first_latent[...], (len(lengths), 1))
    _, (latents, end_logits) = jax.lax.scan(next_frame, (first, cache, lengths), jax.random.split(key, frames))
    return nets.codec(latents.swapaxes(0, 1) * lm.latent_std[...] + lm.latent_mean[...]), end_logits.T


nets, tts = jaxaudio.load_networks("starter"), jaxaudio.load("starter")  # the model lends its voice and tokenizer
voice, chunk = tts.voice(), tts.chunker.chunks(TEXT)[0]
prompt = voice.cache[None], np.array([chunk.tokens]), np.array([[voice.length, len(chunk.tokens)]])
samples, end_logits = speak(nets, prompt, jax.random.key(0), TEMPERATURE, MAX_FRAMES)

has_ended = np.append(end_logits[0] > tts.config.default_eos_threshold, True)
frames = min(MAX_FRAMES, has_ended.argmax() + chunk.frames_after_eos)
jaxaudio.Audio(np.asarray(samples[0].reshape(MAX_FRAMES, -1)[:frames].ravel()), tts.sample_rate).save("sampled.wav")
print(f"Wrote sampled.wav, of {frames} frames.")
