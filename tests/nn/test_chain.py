"""The kernel that runs a whole step, against the plain XLA path: compiled on a GPU, and elsewhere emulated."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaudio.models.cosyvoice3 import decoding as cosy
from jaxaudio.models.cosyvoice3.config import LMConfig
from jaxaudio.models.cosyvoice3.networks import SpeechLM
from jaxaudio.models.cosyvoice3.sample_phase import Sample
from jaxaudio.models.pocket_tts import decoding as pocket
from jaxaudio.models.pocket_tts.config import BackboneConfig, HeadConfig, LanguageConfig, VocabularyConfig
from jaxaudio.models.pocket_tts.networks import LanguageModel
from jaxaudio.nn.chain import grid
from jaxaudio.nn.chain.emulator import emulate
from jaxaudio.nn.chain.recorder import Chain
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Weights
from tests.nn.support import both_ways, frozen, random_cache


@tracing_for(Target("gpu"))
def _pocket(kind, narrow):
    sizes = HeadConfig(64, 2, kind), BackboneConfig(64, 2, 2, 2, 1e4), VocabularyConfig(64, 8, "", "")
    mimi = SimpleNamespace(quantizer=SimpleNamespace(dimension=32))
    return frozen(
        LanguageModel(Weights.abstract(), SimpleNamespace(flow_lm=LanguageConfig(*sizes, narrow), mimi=mimi)), "bf16"
    )


@pytest.mark.parametrize(
    ("kind", "narrow", "steps"), [("lsd", None, 1), ("drifting", 32, 1), ("flow_matching", None, 2)]
)
def test_pockets_frames_equal_plain_xla(kind, narrow, steps, launched):
    """The first row ends at its second frame, and the other has one frame left."""
    language, random, pair = _pocket(kind, narrow), np.random.default_rng(0), partial(np.array, dtype=np.int32)
    rules = pocket.Rules(pair([20, 4]), pair([1, 1]), np.full(2, -1e9, np.float32), pair([steps, 1]))
    latent, *noise = random.standard_normal((4, 2, 32), np.float32)
    cache, hidden = random_cache(language.backbone, 2, 64), np.zeros((2, language.hidden_width), np.float32)
    counts = pair([5, 3]), pair([-1, -1])
    state = pocket.RowState(cache, pair([40, 9]), latent, hidden, *counts, rules, pair([[1, 0], [2, 0]]))

    speak = partial(pocket._speak, looped=steps > 1)
    (plain, expected), (fused, frames) = both_ways(speak, language, state, np.stack(noise))
    assert launched == ({"frame"} if steps == 1 else {"layers", "head"})
    for row, count in enumerate([2, 1]):
        drawn = np.stack(noise)[:count, row] * (kind != "drifting")
        assert snr_db(expected.latents[row, :count] - drawn, frames.latents[row, :count] - drawn) > 30
        np.testing.assert_allclose(frames.eos_logits[row, :count], expected.eos_logits[row, :count], atol=0.05)
    for result in (plain, fused):
        assert np.array_equal([result.length, result.frame, result.eos_frame], [[42, 10], [7, 4], [6, -1]])


@pytest.mark.parametrize("storage", ["f16", "int8"])
def test_cosyvoices_steps_equal_plain_xla(storage, launched):
    config, random = LMConfig(64, 96, 2, 2, 1, text_tokens=8, speech_tokens=101), np.random.default_rng(0)
    with tracing_for(Target("gpu")):
        lm = frozen(SpeechLM(Weights.abstract(), config), storage)
    hidden, history = random.standard_normal((2, 64), np.float32), np.full((2, config.window), -1, np.int32)
    state = cosy.LMState(
        random_cache(lm.transformer, 2, 64), np.array([7, 50], np.int32), hidden, history, np.ones(2, bool)
    )
    inputs = cosy.StepInputs.idle(2, 2)
    inputs.wanted[:], inputs.banned[:], inputs.forced[:] = True, config.vocabulary, [[-1, 100], [5, 300]]

    (plain, expected), (fused, outputs) = both_ways(cosy._decode, lm, state, inputs)
    assert launched == {"token"}
    assert np.array_equal(outputs[0], expected[0])
    np.testing.assert_allclose(outputs[1], expected[1], atol=0.05)
    assert snr_db(plain.hidden, fused.hidden) > 35
    assert (fused.lengths.tolist(), fused.running.tolist()) == ([9, 51], [True, False])


def _sampled(config, logits, history, draws, banned):
    rows = len(logits)
    if not cosy.target().kernels:
        picks = cosy.sample_token(
            config, cosy.without_banned(config, logits.astype(jnp.float32), banned), history, draws
        )
        return jnp.stack([picks, jax.nn.log_softmax(logits.astype(jnp.float32))[jnp.arange(rows), picks]], axis=1)
    chain, table = Chain(rows), jnp.zeros((config.vocabulary, 2), logits.dtype)
    given = map(chain.given, (logits, history, draws, jnp.full(rows, -1), banned, table, None))
    chain.add(Sample(rows, config, *given, picked := chain.fresh(2), chain.fresh(2)))
    chain.run("sample")
    return chain[picked]


@pytest.mark.parametrize(("dtype", "top_p"), [(jnp.bfloat16, 0.8), (jnp.float16, 1)])
def test_the_kernels_sampler_picks_what_the_plain_one_does(dtype, top_p):
    """Rows are flat or peaked, with ties, bans, repeats that are drawn again, and greedy draws."""
    config, random, rows = LMConfig(speech_tokens=2104, top_p=top_p), np.random.default_rng(0), 32
    logits = random.standard_normal((rows, config.vocabulary)) * np.geomspace(0.5, 12, rows)[:, None]
    logits[::2], logits[::3] = logits[::2].round(), logits[::3] - 50
    logits[::5, config.speech_tokens] = 60
    draws, banned = random.random((rows, 2), np.float32), random.choice([0, 1, config.vocabulary], rows)
    draws[::7, 0] = -1
    history = np.argsort(-logits)[:, : config.window].astype(np.int32)
    history[random.random(history.shape) < 0.5] = -1
    arguments = logits.astype(dtype), history, draws, banned.astype(np.int32)
    plain, fused = both_ways(partial(_sampled, config), *arguments, multiprocessors=rows)
    assert np.array_equal(plain[:, 0], fused[:, 0])
    np.testing.assert_allclose(fused[:, 1], plain[:, 1], atol=1e-3)


@dataclass(frozen=True)
class _Faulty(grid.Phase):
    fault: str
    place: grid.Place

    def shared_bytes(self, blocks):
        return {"area": 1024}

    def run(self, block, at):
        if self.fault == "race":
            block.code.store("shared", block.shared["area"] + block.thread * 4, [block.thread])
            block.code.load("shared", block.shared["area"])
        else:
            block.receive([at.place.read(0, {"misaligned": 1, "for ever": 0}[self.fault], 4, block.thread < 1)])


@pytest.mark.parametrize("fault", ["race", "misaligned", "for ever"])
def test_the_emulator_refuses_what_a_card_would_punish(fault):
    code = grid.program([(_Faulty(fault, grid.Place(8, np.dtype(np.float32), 32, grid.EXCHANGE)),)], 1)
    with pytest.raises(AssertionError, match=fault):
        emulate(code, [np.full(8, -1, np.int32)], 1, grid.THREADS, grid.SHARED_BYTES)
