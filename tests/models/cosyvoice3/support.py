import numpy as np
import pytest

from jaxaudio import Audio
from jaxaudio.models.cosyvoice3.decoding import Draws
from jaxaudio.models.cosyvoice3.voices import CosyVoice
from tests.support import PACKS

TINY, FULL = (PACKS / "cosyvoice3" / name for name in ("tiny", "full"))
RUNGS = (
    "batch=1,4 capacity=128,512 prefill=16 prefill_rows=1,4 frames=128,640 stream_frames=150 kept_frames=800 "
    "flow_rows=4 codec_frames=64 codec_rows=1,4"
)
END = 6562


def need_onnxruntime():
    """It runs the two graphs that read a recording."""
    return pytest.importorskip("onnxruntime", reason="onnxruntime has no wheel for this Python")


def forcing(*picks):
    return lambda index: Draws([0], None, np.array(picks, np.int32))


def clip(seconds=0.5, rate=16000, seed=0):
    time = np.arange(round(seconds * rate)) / rate
    noise = np.random.default_rng(seed).standard_normal(len(time))
    return Audio((0.3 * np.sin(2 * np.pi * 220 * time) + 0.05 * noise).astype(np.float32), rate)


def random_voice(tokens=8, text="Hello there.", seed=0):
    random = np.random.default_rng(seed)
    mel, embedding = random.standard_normal((2 * tokens, 80), np.float32), random.standard_normal(192, np.float32)
    return CosyVoice(random.integers(6561, size=tokens, dtype=np.int32), mel, embedding, text)


def recorded(model, request, stream=False, **more):
    """A job that keeps each segment's tokens and mel."""
    job = model.prepare(request, stream, **more)
    job.record = []
    return job
