"""The kernel that runs a whole step, against the plain XLA path: compiled on a GPU, and elsewhere emulated."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from jaxaudio.models.cosyvoice3 import decoding as cosy
from jaxaudio.models.cosyvoice3.config import LMConfig
from jaxaudio.models.cosyvoice3.networks import SpeechLM
from jaxaudio.models.pocket_tts import decoding as pocket
from jaxaudio.models.pocket_tts.config import BackboneConfig, HeadConfig, LanguageConfig, VocabularyConfig
from jaxaudio.models.pocket_tts.networks import LanguageModel
from jaxaudio.nn.chain import grid
from jaxaudio.nn.chain.emulator import emulate
from jaxaudio.nn.storage import Matrix
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.snr import snr_db
from jaxaudio.weights.loading import Weights
from tests.nn.support import both_ways, frozen, gpu_only, random_cache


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
    (plain, expected), (fused, frames) = both_ways(speak, language, state, np.stack(noise), multiprocessors=4)
    assert launched == ({"frames"} if steps == 1 else {"layers", "head"})
    for row, count in enumerate([2, 1]):
        drawn = np.stack(noise)[:count, row] * (kind != "drifting")
        assert snr_db(expected.latents[row, :count] - drawn, frames.latents[row, :count] - drawn) > 30
        np.testing.assert_allclose(frames.eos_logits[row, :count], expected.eos_logits[row, :count], atol=0.05)
    for result in (plain, fused):
        assert np.array_equal([result.length, result.frame, result.eos_frame], [[42, 10], [7, 4], [6, -1]])


@pytest.mark.parametrize("storage", ["int8", pytest.param("f16", marks=gpu_only)])
def test_cosyvoices_steps_equal_plain_xla(storage, launched):
    """The first row is given each of three speech tokens, so its next pick repeats one. The other row stops early."""
    config, random = LMConfig(64, 96, 2, 2, 1, text_tokens=8, speech_tokens=3, window=3), np.random.default_rng(0)
    with tracing_for(Target("gpu")):
        lm = frozen(SpeechLM(Weights.abstract(), config), storage)
    hidden, history = random.standard_normal((2, 64), np.float32), np.full((2, config.window), -1, np.int32)
    lengths, inputs = np.array([7, 50], np.int32), cosy.StepInputs.idle(5, 2)
    state = cosy.LMState(random_cache(lm.transformer, 2, 64), lengths, hidden, history, np.ones(2, bool))
    inputs.wanted[:], inputs.banned[:], inputs.forced[1, 1] = True, config.vocabulary, 202
    inputs.draws[..., 1], inputs.forced[:3, 0] = 0.5, range(3)

    (plain, expected), (fused, (picks, logp)) = both_ways(cosy._decode, lm, state, inputs, multiprocessors=4)
    assert launched == {"tokens"}
    assert np.array_equal(picks, expected[0])
    np.testing.assert_allclose(logp[picks >= 0], expected[1][picks >= 0], atol=0.05)
    assert snr_db(plain.hidden, fused.hidden) > 35
    assert (fused.lengths.tolist(), fused.running.tolist()) == ([12, 51], [True, False])


@pytest.mark.parametrize(("storage", "top_p"), [("bf16", 0.8), ("f16", 1)])
def test_the_kernels_sampler_picks_what_the_plain_one_does(storage, top_p, launched):
    """Rows are flat or peaked, with ties, bans, repeats that are drawn again, and greedy draws."""
    config, random, rows = LMConfig(4, speech_tokens=2101, top_p=top_p), np.random.default_rng(0), 32
    logits = random.standard_normal((rows, config.vocabulary)) * np.geomspace(0.5, 12, rows)[:, None]
    logits[::2], logits[::3] = logits[::2].round(), logits[::3] - 50
    logits[::5, config.speech_tokens] = 60
    draws, banned = random.random((rows, 2), np.float32), random.choice([0, 1, config.vocabulary], rows)
    draws[::7, 0] = -1
    history = np.argsort(-logits)[:, : config.window].astype(np.int32)
    history[random.random(history.shape) < 0.5] = -1
    table = Matrix(random.standard_normal((config.vocabulary, config.width), np.float32), storage)

    def picked(table, logits, history, inputs):
        head = SimpleNamespace(storage=storage)
        lm = SimpleNamespace(
            config=config, head=head, speech_embedding=table, logits=lambda _: logits.astype(np.float32)
        )
        return cosy._picked(lm, SimpleNamespace(hidden=None, history=history), inputs)

    inputs = cosy.StepInputs(None, draws, np.full(rows, -1, np.int32), banned.astype(np.int32))
    plain, fused = both_ways(picked, table, logits.astype(table.values.dtype), history, inputs)
    assert launched == {"sample"}
    assert np.array_equal(plain[0], fused[0])
    np.testing.assert_allclose(fused[1], plain[1], atol=1e-3)
    assert np.array_equal(plain[2], fused[2])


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
    code = grid.program([(_Faulty(fault, grid.Place(8, np.dtype(np.float32), 32, 32, grid.EXCHANGE)),)], 1)
    with pytest.raises(AssertionError, match=fault):
        emulate(code, [np.full(8, -1, np.int32)], 1, grid.THREADS, grid.SHARED_BYTES)
