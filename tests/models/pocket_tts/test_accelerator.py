"""An accelerator's path, run on the CPU: many steps in a call, calls queued ahead, and rows that share the codec."""

import jax
import numpy as np
import pytest

from jaxaudio import SpeechRequest
from jaxaudio.runtime.backend import Backend
from jaxaudio.study.packs import open_pack
from tests.models.pocket_tts.folders import TINY
from tests.support import assert_equal_to_80_db

# They end inside a call, on its edge and past it, past one call of the codec, and by the model's own signal.
REQUESTS = [
    *(SpeechRequest("The ferry left.", seed=frames, force_seconds=frames / 12.5) for frames in (3, 16, 37, 70)),
    SpeechRequest("Hello.", seed=1, eos_threshold=-1e9, frames_after_eos=4),
    SpeechRequest("The sun was up. Nobody said a word.", seed=2, max_tokens=12, force_seconds=1.6),
]


@pytest.fixture(scope="module", params=["gpu", "tpu"])
def accelerated(request):
    rungs = "batch=1,4 capacity=128 prefill=12 prefill_rows=1,4 codec_rows=1,4 codec_frames=16"
    model = open_pack(TINY, device=Backend.of(jax.devices("cpu")[0], request.param), rungs=rungs)
    assert model.weights == model.codec_weights == "f32" and model.recipe.decoder.steps_per_call > 1
    return model


@pytest.mark.parametrize("way", ["whole", "batched", "streamed"])
@pytest.mark.full
def test_it_equals_the_cpus_path(tiny, accelerated, way):
    if way == "streamed":
        results = [np.concatenate([piece.samples for piece in accelerated.stream(each)]) for each in REQUESTS]
    else:
        made = accelerated.generate_batch(REQUESTS) if way == "batched" else map(accelerated.generate, REQUESTS)
        results = [audio.samples for audio in made]
    for request, samples in zip(REQUESTS, results, strict=True):
        assert_equal_to_80_db(tiny.generate(request).samples, samples)
