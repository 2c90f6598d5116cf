"""CosyVoice3's benchmark requests."""

from functools import cached_property
from types import MappingProxyType

import numpy as np

from jaxaudio.models.cosyvoice3 import voices
from jaxaudio.models.cosyvoice3.config import (
    MEL_BINS,
    SPEAKER_WIDTH,
    TOKEN_FRAMES,
)
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.models.workloads import WORKLOAD_SECONDS, Workloads

# The benchmark's request: a voice of this many tokens, and this much text.
_WORKLOAD_VOICE_TOKENS, _WORKLOAD_TEXT_TOKENS = 150, 30
_PASSAGE = "A ferry leaves the harbour at seven and the gulls follow it past the old light and "


class CosyWorkloads(Workloads):
    job_words_per_second = 1  # the synthetic model's tokenizer takes a token for each letter
    job_settings = MappingProxyType({"normalize": False})

    def text(self, share: float) -> str:
        tokens = round(share * _WORKLOAD_TEXT_TOKENS)
        return self.model.tokenizer.decode(self.model.tokenizer.encode(tokens * _PASSAGE)[: tokens - 1]) + "."

    def voice(self, seed: int, share: float) -> voices.CosyVoice:
        random, count = np.random.default_rng(seed), round(share * _WORKLOAD_VOICE_TOKENS)
        tokens = random.integers(self.model.config.lm.speech_tokens, size=count, dtype=np.int32)
        mel = random.standard_normal((TOKEN_FRAMES * count, MEL_BINS), np.float32)
        return voices.CosyVoice(tokens, mel, random.standard_normal(SPEAKER_WIDTH, np.float32), "Hello there.")

    @cached_property
    def even_voice(self) -> voices.CosyVoice:
        return self.voice(0, 1)

    def even(self, seed: int, seconds: float | None = None) -> SpeechRequest:
        text, length = self.text(1), seconds or WORKLOAD_SECONDS
        return SpeechRequest(text, voice=self.even_voice, seed=seed, force_seconds=length, normalize=False)
