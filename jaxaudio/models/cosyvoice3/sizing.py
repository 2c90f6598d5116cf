"""Default rungs, the memory they need, and the benchmark's request."""

from typing import TYPE_CHECKING

import numpy as np

from jaxaudio.models.cosyvoice3.config import FFT_HOP, FRAME_SAMPLES, MEL_BINS, SPEAKER_WIDTH, TOKEN_FRAMES, Config
from jaxaudio.models.cosyvoice3.dit import TILE_ROWS
from jaxaudio.models.cosyvoice3.tokenizer import Tokenizer
from jaxaudio.models.cosyvoice3.voices import CosyVoice
from jaxaudio.nn.attention import has_flash
from jaxaudio.nn.storage import compute_type, size_in_bytes
from jaxaudio.nn.target import tracing_for
from jaxaudio.runtime.memory import MemoryPlan

if TYPE_CHECKING:
    from jaxaudio.models.cosyvoice3.model import CosyVoice3

WORKLOAD_VOICE_TOKENS, WORKLOAD_TEXT_TOKENS = 150, 30
_PASSAGE = "A ferry leaves the harbour at seven and the gulls follow it past the old light and "


def default_rungs(on_cpu: bool) -> dict[str, tuple[int, ...]]:
    """The CPU pays in full for padding and gains nothing from batching the flow. An accelerator compiles slowly."""
    return {
        "batch": (1, 4, 8) if on_cpu else (1, 8, 32, 96, 256),
        "capacity": (512, 1024) if on_cpu else (512, 2048),
        "prefill": (16, 64) if on_cpu else (256,),
        "prefill_batch": (1,) if on_cpu else (1, 8),
        "frames": (128, 256, 400, 600, 800, 1200, 1600) if on_cpu else (400, 600, 800, 1200, 1600),
        "stream_frames": (200, 400, 600, 800, 1200) if on_cpu else (400, 800, 1600),
        "flow_batch": (1,) if on_cpu else (1, 4),
        "vocoder_frames": (64, 160, 288) if on_cpu else (256, 512),
        "vocoder_batch": (1,) if on_cpu else (1, 4),
    }


def memory_plan(model: "CosyVoice3", batch_size: int) -> MemoryPlan:
    """At the top rung of each ladder."""
    lm, flow, hift, ladders = model.config.lm, model.config.flow, model.config.hift, model.ladders
    value_bytes, codec_bytes = (
        np.dtype(compute_type(storage, model.device.platform)).itemsize
        for storage in (model.weights, model.codec_weights)
    )

    def rows(ladder: str) -> int:
        return ladders[ladder].up_to_fit(batch_size)[-1]

    cache_row = 2 * lm.layers * lm.key_value_heads * (lm.width // lm.heads) * value_bytes * ladders["capacity"].top
    with tracing_for(model.programs.plain_target()):
        flash = has_flash(compute_type(model.weights), flow.head_width)
    scores = 0 if flash else 2 * 4 * TILE_ROWS * (1 if model.on_cpu else flow.heads)
    flow_frame = 16 * flow.width * value_bytes + scores
    vocoder_frame = 12 * (FRAME_SAMPLES // FFT_HOP) * (hift.width >> len(hift.rates)) * codec_bytes
    resident = {
        "weights": size_in_bytes([survey.network for survey in model.surveys.values()]),
        "cache": batch_size * cache_row,
    }
    if model.npu is not None:
        resident["npu"] = model.npu.planned_bytes
    stages = {
        "decode": (batch_size + rows("prefill_batch")) * cache_row,  # a move between rungs
        "flow": 2 * rows("flow_batch") * max(ladders["frames"].top, ladders["stream_frames"].top) * flow_frame,
        "vocoder": rows("vocoder_batch") * ladders["vocoder_frames"].top * vocoder_frame,
    }
    return MemoryPlan(resident, stages)


def workload_voice(config: Config) -> CosyVoice:
    random = np.random.default_rng(0)
    return CosyVoice(
        random.integers(config.lm.speech_tokens, size=WORKLOAD_VOICE_TOKENS, dtype=np.int32),
        random.standard_normal((TOKEN_FRAMES * WORKLOAD_VOICE_TOKENS, MEL_BINS), np.float32),
        random.standard_normal(SPEAKER_WIDTH, np.float32),
        "Hello there.",
    )


def workload_text(tokenizer: Tokenizer) -> str:
    return tokenizer.decode(tokenizer.encode(3 * _PASSAGE)[: WORKLOAD_TEXT_TOKENS - 1]) + "."
