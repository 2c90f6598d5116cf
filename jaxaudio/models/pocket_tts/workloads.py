"""Pocket TTS's benchmark requests."""

import bisect
from functools import cached_property

import numpy as np

from jaxaudio.models.pocket_tts import voices
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.models.workloads import WORKLOAD_SECONDS, Workloads

# The benchmark's request: a voice of this many frames, and this much text.
_WORKLOAD_VOICE_FRAMES, _WORKLOAD_TOKENS = 125, 35


class PocketWorkloads(Workloads):
    def text(self, share: float) -> str:
        tokens = round(share * _WORKLOAD_TOKENS)
        words = ["So", "we", "go", "on", "to", "it", "as", "we", "do"] * tokens

        def text(count: int) -> str:
            return " ".join(words[:count]) + "."

        def size(count: int) -> int:
            return sum(len(chunk.tokens) for chunk in self.model.chunker.chunks(text(count)))

        return text(bisect.bisect_left(range(tokens), tokens, lo=1, key=size))

    def voice(self, seed: int, share: float) -> voices.PocketVoice:
        backbone = self.model.config.flow_lm.transformer
        length = round(share * _WORKLOAD_VOICE_FRAMES) + self.model.config.flow_lm.insert_bos_before_voice
        shape = (backbone.num_layers, 2, length, backbone.heads.key_values, backbone.heads.width)
        return voices.PocketVoice(np.random.default_rng(seed).standard_normal(shape, np.float32))

    @cached_property
    def _even_text(self) -> str:
        return self.text(1)

    def even(self, seed: int, seconds: float | None = None) -> SpeechRequest:
        return SpeechRequest(self._even_text, seed=seed, force_seconds=seconds or WORKLOAD_SECONDS)
