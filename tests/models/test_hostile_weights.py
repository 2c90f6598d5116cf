"""On hostile weights, padded equals exact, streamed equals whole and values stay finite, in each device's forms."""

import jax
import numpy as np
import pytest

from jaxaudio import JaxAudioError, SpeechRequest
from jaxaudio.models.cosyvoice3.checks import mels_of
from jaxaudio.models.cosyvoice3.solver import FlowItem
from jaxaudio.models.registry import checks_of, open_model
from jaxaudio.nn.attention import KeyValues, attend_window
from jaxaudio.nn.target import Target, tracing_for
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.snr import snr_db
from tests.hostile import GAIN, VARIANTS, hostile_networks
from tests.models.cosyvoice3.support import random_voice
from tests.nn.test_kernels import _transformer
from tests.support import PACKS

pytestmark = pytest.mark.filterwarnings("ignore::jaxaudio.JaxAudioWarning")
ON_GPU = jax.default_backend() == "gpu"
RUNGS = {
    "pocket_tts": "batch=1 capacity=192 prefill=64 codec_frames=1,8",
    "cosyvoice3": "batch=1 capacity=256 prefill=128 frames=200 stream_frames=100 kept_frames=400 codec_frames=64",
    "yue2": "batch=1 capacity=256 prefill=256 frames=32 codec_frames=48",
}
# With logits of a million, rounding decides between two keys that nearly tie. A leak gives under 20 dB.
LEAST_DB = {"f32": 45, "narrow": 25}


def backend(form):
    """Off a GPU, its decode kernels are interpreted, and plain XLA stands in for the rest."""
    if form == "gpu" and not ON_GPU:
        return Backend(jax.devices()[0], "gpu", "interpreted")
    return Backend.of(jax.devices("gpu" if form == "gpu" else "cpu")[0], form)


def assert_sound(padded, exact, study):
    request = study.example(padded, "Rain.", 0, 0.4)
    if padded.loader.family == "cosyvoice3":
        request = SpeechRequest(request.text, voice=random_voice(30), seed=0, force_seconds=0.4)
    sample, ratios = study.sample(padded, request), {}
    for name, stage in study.stages.items():
        (made,) = stage.run(padded, [sample])
        assert all(np.isfinite(values).all() for values in made.values())
        if name not in ("vocoder", "vae"):  # which have no transformer
            (expected,) = stage.run(exact, [sample])
            ratios |= {f"padded {name}": snr_db(expected[key], made[key]) for key in made}
        sample |= made
    ratios |= {f"streamed {name}": snr_db(*pair) for name, pair in study.streamed(padded, sample).items()}
    print({name: round(ratio, 0) for name, ratio in ratios.items()})
    least = LEAST_DB["f32" if padded.weights == "f32" else "narrow"]
    assert {name: ratio for name, ratio in ratios.items() if not ratio >= least} == {}


@pytest.mark.full
@pytest.mark.parametrize("family", RUNGS)
@pytest.mark.parametrize("form", ["gpu", "cpu", "tpu"])
def test_in_default_storage(family, form):
    pack, device = PACKS / family / "tiny", backend(form)
    padded = open_model(pack, device=device, rungs=RUNGS[family]).load()
    every_length = {name: range(1, ladder.top + 1) for name, ladder in padded.ladders.items()}
    exact = open_model(pack, device=device, rungs=every_length).load()
    for variant in VARIANTS:
        networks = hostile_networks(pack, variant)
        padded.update(networks), exact.update(networks)
        assert_sound(padded, exact, checks_of(padded).STUDY)


@pytest.mark.full
def test_a_float16_flow_hides_later_chunks_and_refuses_what_it_cannot_hold():
    pack, voice, tokens = PACKS / "cosyvoice3" / "tiny", random_voice(10), np.arange(43) * 100
    model = open_model(pack, device=backend("gpu"), rungs=RUNGS["cosyvoice3"], weights="f16")
    model.load(networks := hostile_networks(pack, "logits"))
    (early,), (later,) = (mels_of(model, [FlowItem(voice, part, True)]) for part in (tokens[:18], tokens))
    assert snr_db(early, later[: len(early)]) > 60
    networks.flow.estimator.blocks[0].key.weight[...] *= 100  # keys beyond 65,504
    model.update(networks)
    with pytest.raises(JaxAudioError, match=r"not finite\. Use bf16 or f32"):
        model.generate("Rain.", voice=voice, seed=0, force_seconds=0.4)


@pytest.mark.parametrize("kernels", [False, True][: 1 + ON_GPU])
def test_a_float16_window_sees_nothing_outside_it(kernels):
    """The past of a stream that has just begun holds anything. So does what lies ahead of a query."""
    random, positions = np.random.default_rng(0), np.arange(16) + np.array([[0], [3]])
    queries, keys, values = random.standard_normal((3, 2, 16, 2, 64)).astype(np.float16) * np.float16(GAIN)
    with tracing_for(backend("gpu").target(kernels=kernels)):
        attend = jax.jit(lambda *arguments: attend_window(*arguments)[0])
        past = random.standard_normal((2, 2, 9, 128)).astype(np.float16) * np.float16(GAIN)
        expected = np.asarray(attend(queries, keys, values, KeyValues(*past.copy()), positions))
        past[:, 0], past[:, 1, :6], keys[:, 8:] = 9000, -9000, 9000
        result = np.asarray(attend(queries, keys, values, KeyValues(*past), positions))
    assert np.isfinite(expected).all() and np.array_equal(result[:, :8], expected[:, :8])
    assert snr_db(values[0, 0].ravel().astype(float), expected[0, 0].astype(float)) > 60


@pytest.mark.full
@pytest.mark.parametrize("lengths", [[37], [0, 70]], ids=["a whole layer", "attention alone"])
def test_the_decode_kernels_see_nothing_past_a_rows_length(lengths):
    (transformer, width), lengths, random = _transformer("qwen3", "f16"), np.int32(lengths), np.random.default_rng(0)
    block = transformer.blocks[0]
    block.query_norm.weight, block.key_norm.weight = (GAIN * norm.weight for norm in (block.query_norm, block.key_norm))
    x = random.standard_normal((len(lengths), 1, width), np.float32)
    cache = (GAIN * random.standard_normal((2, 2, 2 * len(lengths), 128, 32))).astype(np.float16)
    is_real = np.arange(128)[:, None] < np.repeat(lengths, 2)[:, None, None]
    with tracing_for(Target("gpu", kernels="compiled" if ON_GPU else "interpreted")):
        step = jax.jit(lambda cache: transformer(x, [KeyValues(*layer) for layer in cache], lengths)[0])
        results = [np.asarray(step(np.where(is_real, cache, np.float16(rest)))) for rest in (0, 60000, -60000)]
    assert np.isfinite(results[0]).all() and all(np.array_equal(results[0], other) for other in results[1:])
