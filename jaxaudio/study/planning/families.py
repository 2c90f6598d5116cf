"""What a rehearsal needs to know of each family: its ladders, and stand-ins for what its programs return."""

from abc import ABC, abstractmethod
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from jaxaudio.batch.input.rows import Row
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.models.cosyvoice3.config import MEL_BINS
from jaxaudio.models.cosyvoice3.voices import StandInVoiceEncoder
from jaxaudio.models.pocket_tts.voices import PocketVoice
from jaxaudio.models.yue2.networks import BOUNDARY_ROWS
from jaxaudio.models.yue2.text import PLAN

_DECODING = {"prefill": ("prefill", "prefill_rows"), "decode": ("batch",), "capacity": ("capacity",)}
_DECODE, _PREFILL = ("batch", "capacity"), ("prefill", "prefill_rows", "capacity")
_CODEC = ("codec_frames", "codec_rows")
_VOICES_READ = 64  # rows with further voices borrow these


class Family(ABC):
    stages: ClassVar[dict[str, tuple[str, ...]]]  # each figure of padding, and the ladders that decide it
    programs: ClassVar[tuple[tuple[str, ...], ...]]  # each program that runs a network, as the ladders of its shapes
    spare_frames: ClassVar[dict[str, int]] = {}  # for a stage whose one ladder is "frames": those needed beyond its own
    longest_seconds: ClassVar[float] = 300  # of a row; a longer one is rehearsed in part
    slot_seconds: ClassVar[float] = 400  # of audio that is rehearsed for each row of the batch

    def __init__(self, model: Any) -> None:
        self.model, self._voices = model, dict[Any, Any]()

    def request(self, row: Row) -> Any:
        """The row's request, forced to its expected length."""
        request, seconds = row.request, min(row.expected_seconds, self.longest_seconds)
        if (key := (row.voice, request.voice_text)) not in self._voices and len(self._voices) < _VOICES_READ:
            self._voices[key] = self.model.voice(row.local_request().voice, request.voice_text)
        voice = self._voices.get(key) or list(self._voices.values())[row.line % _VOICES_READ]
        if request.source is not None:
            return replace(row.local_request(), voice=voice, steps=None)
        text = request.text[: round(len(request.text) * seconds / row.expected_seconds)]
        return replace(request, text=text, voice=voice, steps=None, force_seconds=seconds)

    @abstractmethod
    def advance(self, sequence: Any, steps: int) -> bool:
        """In place of `Sequence.receive`."""

    def result(self, stage: Any, item: Any) -> np.ndarray:
        """Of an item in a later stage."""
        return np.zeros(0, np.float32)

    def codec_frames(self, item: Any) -> int:
        raise NotImplementedError


class _Pocket(Family):
    stages, programs = _DECODING | {"codec": _CODEC}, (_PREFILL, _DECODE, _CODEC)

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        model.cloner = SimpleNamespace(encode=lambda audio: (None, audio), voice_from_rows=self._voice_of)

    def _voice_of(self, audio: np.ndarray) -> PocketVoice:
        config, usual = self.model.config, self.model.workload_voice(0, 0.1).cache.shape
        length = -(-len(audio) // config.mimi.frame_samples) + config.flow_lm.insert_bos_before_voice
        return PocketVoice(np.broadcast_to(np.float32(0), (*usual[:2], length, *usual[3:])))

    def advance(self, sequence: Any, steps: int) -> bool:
        sequence.frames = min(sequence.frames + steps, sequence.rules.max_frames)
        return sequence.frames == sequence.rules.max_frames

    def codec_frames(self, item: Any) -> int:
        return min(len(item.latents), self.model.ladders["codec_frames"].top)


class _Cosy(Family):
    stages = _DECODING | {"flow": ("frames",), "vocoder": _CODEC}
    programs, spare_frames = (_PREFILL, _DECODE, ("frames",), _CODEC), {"flow": 0}

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        model.voice_encoder = StandInVoiceEncoder(model.checkpoint)

    def advance(self, sequence: Any, steps: int) -> bool:
        sequence.tokens += [0] * min(steps, sequence.segment.forced_tokens - len(sequence.tokens))
        sequence.picks = sequence.tokens
        return len(sequence.tokens) == sequence.segment.forced_tokens

    def result(self, stage: Any, item: Any) -> np.ndarray:
        if not hasattr(stage, "op"):
            return np.zeros((item.frames - item.first_wanted, MEL_BINS), np.float32)
        return stage.op.unpack(item, (np.zeros(0, np.float32), np.zeros(self.codec_frames(item), np.uint32)))

    def codec_frames(self, item: Any) -> int:
        return item.end - item.start


class _YuE2(Family):
    stages = _DECODING | {"prefill": ("prefill",), "latents": ("frames",)}
    programs = (("prefill", "capacity"), _DECODE, _DECODE, ("frames", "capacity"))
    spare_frames, slot_seconds, longest_seconds = {"latents": BOUNDARY_ROWS}, 1500, 1000

    def request(self, row: Row) -> Any:
        most = self.model.prompts.with_defaults(row.request).semantic_sampling["max_tokens"]
        seconds = row.request.force_seconds or min(row.expected_seconds, most / self.model.prompts.frame_rate)
        return replace(row.request, force_seconds=seconds)

    def advance(self, sequence: Any, steps: int) -> bool:
        """A score is taken to have as many tokens as its song has codes, within its own limits."""
        sampling, codes = sequence.sampling, round(sequence.request.force_seconds * self.model.prompts.frame_rate)
        wanted = min(max(codes, sampling.min_tokens), sampling.max_tokens) if sequence.phase is PLAN else codes
        sequence.choices += [0] * min(steps, wanted - len(sequence.choices))
        return sequence.phase is PLAN and len(sequence.choices) == wanted and wanted < sampling.max_tokens


def family_of(model: Model) -> Family:
    kind = {"pocket_tts": _Pocket, "cosyvoice3": _Cosy, "yue2": _YuE2}.get(model.family)
    if kind is None:
        raise JaxAudioError(f"{model.name} cannot be planned. Run a small job, whose summary gives the padding.")
    return kind(model)  # type: ignore[abstract]
