"""Each teacher-forced call on a padded batch of two unequal rows, beside what the production programs make of each."""

import itertools
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from flax import nnx

from jaxaudio.models.cosyvoice3 import checks as cosy_checks
from jaxaudio.models.cosyvoice3.config import FRAME_SAMPLES
from jaxaudio.models.cosyvoice3.networks import TIMES
from jaxaudio.models.cosyvoice3.solver import FlowItem, with_blank_branch
from jaxaudio.models.pocket_tts import checks as pocket_checks
from jaxaudio.models.pocket_tts.voices import PocketVoice
from jaxaudio.models.yue2 import checks as yue_checks
from jaxaudio.models.yue2.text import SEMANTIC
from tests.models.cosyvoice3.support import RUNGS as COSY_RUNGS
from tests.models.cosyvoice3.support import random_voice
from tests.models.yue2.support import RUNGS as YUE_RUNGS

OPTIONS = {
    "pocket_tts": {"rungs": "batch=1,2 capacity=96 prefill=12 prefill_rows=1 codec_rows=1 codec_frames=4"},
    "cosyvoice3": {"rungs": COSY_RUNGS},
    "yue2": {"rungs": YUE_RUNGS, "vae_tile_frames": 16},
}


class Call(NamedTuple):
    run: Callable  # (networks, *arguments) to [batch, time, ...]
    arguments: tuple
    real: list[slice]  # of each row's time
    decoded: Callable  # gives the production programs' rows
    trains: tuple[str, ...]  # the beginnings of the paths of the Params that it must give a gradient
    but: tuple[str, ...] = ()  # and of those among them that it must not


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def integers(count, below):
    return np.random.default_rng(count).integers(below, size=count, dtype=np.int32)


def batch(rows, axis=0):
    """Padded with threes, so that a call which reads its padding shows it."""
    size = max(row.shape[axis] for row in rows)
    edges = [[(0, (size - row.shape[axis]) * (index == axis)) for index in range(row.ndim)] for row in rows]
    return np.stack([np.pad(row, edge, constant_values=3) for row, edge in zip(rows, edges, strict=True)])


def lengths(rows):
    return np.array([len(row) for row in rows], np.int32)


def pocket_lm(model):
    backbone, width = model.config.flow_lm.transformer, model.config.mimi.quantizer.dimension
    heads = backbone.heads
    voices = [PocketVoice(normal(backbone.num_layers, 2, count, heads.key_values, heads.width)) for count in (4, 7)]
    tokens, latents = [integers(9, 500), integers(5, 500)], [normal(3, width), normal(6, width)]
    noises = [row[::-1] / 2 for row in latents]

    def run(nets, voice, tokens, latents, lengths, noise):
        hidden, ends = nets.lm(voice, tokens, latents, lengths)
        return jax.numpy.concatenate([noise + nets.lm.head(hidden, noise, np.array([0, 1])), ends[..., None]], axis=-1)

    def decoded():
        rows = zip(voices, tokens, noises, latents, strict=True)
        samples = [dict(zip(("voice", "tokens", "noise", "forced"), row, strict=True), steps=1) for row in rows]
        made = pocket_checks.STUDY.stages["language"].run(model, samples)
        return [np.column_stack([row["latents"], row["eos_logit"]]) for row in made]

    counts = np.column_stack([[voice.length for voice in voices], lengths(tokens)]).astype(np.int32)
    arguments = batch([voice.cache for voice in voices], axis=2), batch(tokens), batch(latents), counts, batch(noises)
    # The voice's opening is in its cache already.
    return Call(run, arguments, [slice(len(row)) for row in latents], decoded, ("lm",), ("lm.voice_opening",))


def pocket_codec(model):
    latents = [normal(count, model.config.mimi.quantizer.dimension) for count in (2, 5)]
    faded = model.sample_rate // 200  # `generate` fades these in

    def run(nets, latents):
        return nets.codec(latents * nets.lm.latent_std[...] + nets.lm.latent_mean[...])

    def decoded():
        made = pocket_checks.STUDY.stages["codec"].run(model, [{"latents": row} for row in latents])
        return [row["audio"][faded:] for row in made]

    real = [slice(faded, len(row) * model.config.mimi.frame_samples) for row in latents]
    return Call(run, (batch(latents),), real, decoded, ("codec",))


def pocket_encoder(model):
    counts = (3, 2)
    clips = [normal(count * model.config.mimi.frame_samples) / 4 for count in counts]
    return Call(
        lambda nets, audio: nets.encoder(audio, None, jax.numpy.zeros(audio.shape[0], np.int32))[0][1],
        (batch(clips),),
        list(map(slice, counts)),
        lambda: [model.cloner.encode(clip)[1] for clip in clips],
        ("encoder",),
    )


def cosy_lm(model):
    config = model.config.lm
    rows = [[integers(count, 200) for count in counts] for counts in ((5, 2, 4), (3, 1, 2))]
    ids = [np.r_[~config.start, text, ~config.task, ~prompt, ~forced].astype(np.int32) for text, prompt, forced in rows]

    def decoded():
        cases = (dict(zip(("text_ids", "prompt_tokens", "forced"), row, strict=True)) for row in rows)
        return [cosy_checks.PACK_STAGES["lm"](model, {}, case)["logits"] for case in cases]

    real = [slice(len(own) - len(row[2]) - 1, len(own)) for own, row in zip(ids, rows, strict=True)]
    return Call(lambda nets, *given: nets.lm(*given), (batch(ids), lengths(ids)), real, decoded, ("lm",))


def cosy_flow(model):
    items = [FlowItem(random_voice(3, seed=1), integers(7, 6561)), FlowItem(random_voice(2), integers(4, 6561))]
    states, times = [normal(item.frames, 80) for item in items], np.array([TIMES[3], 0.77], np.float32)

    def velocity(item, x, time):
        mu, cond, spks = map(with_blank_branch, model.recipe.solver.conditions(item)[1:])
        both = model.estimator.step(np.stack([x.T, x.T]), mu, cond, spks, float(time), np.ones((2, len(x)), np.float32))
        return both[0].T[: len(x)]

    tokens = batch([np.r_[item.voice.tokens, item.tokens] for item in items])
    mels = np.stack([np.pad(item.voice.mel, ((0, 6 - len(item.voice.mel)), (0, 0))) for item in items])
    return Call(
        lambda nets, *given: nets.flow(*given),
        (batch(states), times, tokens, np.stack([item.voice.embedding for item in items]), mels, lengths(states)),
        [slice(len(x)) for x in states],
        lambda: list(map(velocity, items, states, times)),
        ("flow",),
    )


def cosy_codec(model):
    mels, harmonics = [normal(4, 80), normal(7, 80)], model.config.hift.overtones + 1
    noises = [np.random.default_rng(0).random((len(mel) * FRAME_SAMPLES, harmonics), np.float32) for mel in mels]

    def audio(mel, noise):
        return cosy_checks.PACK_STAGES["hift"](model, {}, {"mel": mel.T, "source_noise": noise})["audio"]

    return Call(
        lambda nets, *given: nets.codec(*given),
        (batch(mels), batch(noises), lengths(mels)),
        [slice(len(noise)) for noise in noises],
        lambda: list(map(audio, mels, noises)),
        ("codec",),
        ("codec.pitch",),
    )


def cosy_smooth_codec(model):
    """HiFT with its leaky ReLUs rounded off, for comparing gradients that were computed in different ways.

    At a kink the slope jumps. Rounding takes one value in thousands across, which leaves the gradient only 40 dB.
    """
    call = cosy_codec(model)

    def run(*arguments):
        with mock.patch("jax.nn.leaky_relu", lambda x, slope: slope * x + (1 - slope) * jax.nn.softplus(x)):
            return call.run(*arguments)

    return call._replace(run=run)


def yue_lm(model):
    prompts, forced = [integers(6, 999), integers(3, 999)], [SEMANTIC.first + integers(n, 999) for n in (4, 2)]
    ids = list(map(np.append, prompts, forced))
    return Call(
        lambda nets, *given: nets.lm(*given)[0][..., SEMANTIC.ids],
        (batch(ids), lengths(ids)),
        [slice(len(prompt) - 1, len(own)) for prompt, own in zip(prompts, ids, strict=True)],
        lambda: [row[:, : len(SEMANTIC.ids)] for row in yue_checks.forced_logits(model, SEMANTIC, prompts, forced)],
        ("tokens", "norm", "head"),
    )


def yue_flow(model):
    prefixes, codes = [integers(6, 999), integers(9, 999)], [integers(8, 999), integers(3, 999)]
    ids = [np.r_[a, SEMANTIC.first + b, SEMANTIC.end].astype(np.int32) for a, b in zip(prefixes, codes, strict=True)]
    states, times = [normal(len(row), model.lm_config.latent_dim) for row in codes], np.array([0.9, 0.3], np.float32)
    return Call(
        lambda nets, x, t, ids, lengths: nets.flow(x, t, nets.lm(ids, lengths[:, 0])[1], lengths),
        (batch(states), times, batch(ids), np.column_stack([lengths(ids), lengths(codes)])),
        [slice(len(row)) for row in codes],
        lambda: list(map(model.recipe.acoustic.velocity, prefixes, codes, states, times.tolist())),
        ("acoustic", "norm", "tokens.embedding", "tokens.transformer.blocks.0"),
    )


def yue_codec(model):
    latents = [normal(count, model.lm_config.latent_dim) for count in (3, 2)]
    shortfall = 64  # of the upsampling by odd strides
    return Call(
        lambda nets, *given: nets.codec(*given),
        (batch(latents), lengths(latents)),
        [slice(len(row) * model.vae_config.frame_samples - shortfall) for row in latents],
        lambda: [
            yue_checks.PACK_STAGES["vae_decode"](model, {"core_frames": 0}, {"latents": row})["audio"]
            for row in latents
        ],
        ("codec",),
    )


def yue_encoder(model):
    counts = (2, 3)
    clips = [normal(count * model.vae_config.frame_samples, 2) / 4 for count in counts]
    return Call(
        lambda nets, *given: nets.encoder(*given)[..., : model.lm_config.latent_dim],
        (batch(clips), lengths(clips)),
        list(map(slice, counts)),
        lambda: [model.encode_audio(clip)[0] for clip in clips],
        ("encoder",),
    )


CALLS = {
    "pocket_tts": [pocket_lm, pocket_codec, pocket_encoder],
    "cosyvoice3": [cosy_lm, cosy_flow, cosy_codec],
    "yue2": [yue_lm, yue_flow, yue_codec, yue_encoder],
}
EVERY_CALL = {make.__name__: (family, make) for family, calls in CALLS.items() for make in calls}
SHARDED_CALLS = CALLS | {"cosyvoice3": [cosy_lm, cosy_flow, cosy_smooth_codec]}


def quickly_compiled(function):
    """For what runs only a few times."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def differentiated(call, nets):
    """A jitted function of (Params, *arguments): the output, and the gradient of `loss`. Then the Params."""
    graph, params, buffers = nnx.split(nets, nnx.Param, ...)

    def both(params, *arguments):
        output, pull_back = jax.vjp(lambda params: call.run(nnx.merge(graph, params, buffers), *arguments), params)
        # Without the barrier, XLA spends seconds folding this constant through a scatter over the vocabulary.
        weights = jax.lax.optimization_barrier(_weights(call, output.shape))
        return output, pull_back(jax.numpy.zeros_like(output) + weights)[0]  # sharded as the output is

    return quickly_compiled(both), params


def joined(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(tree))])


def _weights(call, shape):
    """Random on the real outputs, and zero on the padding. A longer batch repeats the rows."""
    weights = np.zeros(shape, np.float32)
    for row, real in zip(weights, itertools.cycle(call.real)):
        row[real] = normal(*row[real].shape)
    return weights


def loss(call, output):
    return np.sum(np.asarray(output, np.float64) * _weights(call, output.shape))
