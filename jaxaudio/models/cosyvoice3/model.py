"""CosyVoice3, put together."""

import functools
import importlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxaudio.audio.clips import Recording, label_of
from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.files import PathLike, read_bytes
from jaxaudio.models.base import Options, PackStage
from jaxaudio.models.cosyvoice3 import layout, tokenizer, voices
from jaxaudio.models.cosyvoice3.config import CONFIG_FILE, QWEN_CONFIG_FILE, SAMPLE_RATE, Config, read_config
from jaxaudio.models.cosyvoice3.decoder import TokenDecoder
from jaxaudio.models.cosyvoice3.dit import time_modulations
from jaxaudio.models.cosyvoice3.engine import CosyEngine, CosyJob
from jaxaudio.models.cosyvoice3.flow import ESTIMATOR, Flow
from jaxaudio.models.cosyvoice3.hift import HiFT
from jaxaudio.models.cosyvoice3.jobs import check_request, make_job
from jaxaudio.models.cosyvoice3.listener import Listener, StandInListener
from jaxaudio.models.cosyvoice3.lm import UNREAD, SpeechLM
from jaxaudio.models.cosyvoice3.sequence import Choices
from jaxaudio.models.cosyvoice3.sizing import default_rungs, memory_plan, workload_text, workload_voice
from jaxaudio.models.cosyvoice3.solver import Solver, XlaEstimator
from jaxaudio.models.cosyvoice3.vocoder import Vocoder
from jaxaudio.models.speech import SpeechModel
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.memory import MemoryPlan
from jaxaudio.runtime.program import CompileTask
from jaxaudio.weights.checkpoint import Checkpoint, Synthetic
from jaxaudio.weights.loading import Survey, Weights, survey
from jaxaudio.weights.torch_zip import TorchFile

_WORKLOAD_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class CosyOptions(Options):
    rknn: PathLike | None = None  # a folder from `jaxaudio rknn build`
    rknn_budget: int | None = None  # MiB
    rknn_core_mask: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("rknn_budget", self.rknn_budget, 0, 1 << 30, whole=True)
        check_number("rknn_core_mask", self.rknn_core_mask, 0, 0xFFFF, whole=True)
        if self.rknn is None and (self.rknn_budget, self.rknn_core_mask) != (None, None):
            raise JaxAudioError("rknn_budget and rknn_core_mask need rknn, the folder of a compiled ladder.")


class CosyVoice3(SpeechModel):
    family = "cosyvoice3"
    settings = frozenset({"voice_text", "instruct", "source", "normalize"})
    voices_need_weights = False  # the two ONNX graphs make them
    options_type = CosyOptions
    options: CosyOptions
    sample_rate = SAMPLE_RATE

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        super().__init__(checkpoint, options)
        self.is_synthetic = isinstance(checkpoint, Synthetic)
        self._lm_file = layout.lm_file(checkpoint)
        self.config = Config() if self.is_synthetic else read_config(checkpoint)
        self.tokenizer = tokenizer.Tokenizer.stand_in() if self.is_synthetic else tokenizer.Tokenizer.read(checkpoint)
        if self.tokenizer.size > self.config.lm.text_tokens:
            raise JaxAudioError(
                f"The tokenizer of {self.name} has more tokens than its config. Are both from one model?"
            )
        self.listener = (StandInListener if self.is_synthetic else Listener)(checkpoint)
        self.backends_used: Counter[str] = Counter()  # how many flow solves each backend has run

    @classmethod
    def published(cls, name: str) -> Checkpoint | None:
        return layout.published(name)

    @classmethod
    def names(cls) -> list[str]:
        return layout.NAMES

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.find(CONFIG_FILE))

    def default_storage(self) -> tuple[str, str]:
        # The vocoder's last layer is exponentiated, which bfloat16's 8 bits are too few for.
        return {"cpu": ("f32", "f32"), "gpu": ("bf16", "f16")}.get(self.device.platform, ("bf16", "f32"))

    def default_rungs(self) -> dict[str, tuple[int, ...]]:
        return default_rungs(self.on_cpu)

    def _lm(self, weights: Weights) -> SpeechLM:
        return SpeechLM(weights, self.config.lm, self.weights)

    def _flow(self, weights: Weights) -> Flow:
        return Flow(weights, self.config.flow, self.weights)

    def _hift(self, weights: Weights) -> HiFT:
        return HiFT(weights, self.config.hift, self.codec_weights)

    @cached_property
    def surveys(self) -> dict[str, Survey]:
        return {"lm": survey(self._lm), "flow": survey(self._flow), "hift": survey(self._hift)}

    def flow_weights(self) -> Weights:
        return self.checkpoint.weights(layout.FLOW_FILE, self.surveys["flow"])

    def _all_weights(self) -> tuple[Weights, Weights, Weights]:
        """Every file is checked before any is read."""
        lm = self.checkpoint.weights(self._lm_file, self.surveys["lm"], UNREAD)
        return lm, self.flow_weights(), layout.hift_weights(self.checkpoint, self.surveys["hift"])

    def contents(self) -> tuple[list[str], list[str]]:
        self._all_weights()
        files = [CONFIG_FILE, QWEN_CONFIG_FILE, *tokenizer.FILES, layout.TOKENIZER_GRAPH, layout.SPEAKER_GRAPH]
        files += [layout.SPEAKERS_FILE] if self._speakers else []
        return files, [self._lm_file, layout.FLOW_FILE, layout.HIFT_FILE]

    @cached_property
    def npu(self) -> Any:
        """The ladder of Rockchip models that runs the estimator, if `rknn` names one."""
        if self.options.rknn is None:
            return None
        return importlib.import_module("jaxaudio.models.cosyvoice3.npu_backend").open_ladder(self)

    def plan_for(self, batch_size: int) -> MemoryPlan:
        return memory_plan(self, batch_size)

    def _load(self) -> None:
        if self.npu is not None:
            self.npu.require_device()
        lm, flow, hift = self._all_weights()
        self.lm, self.flow, self.hift = self._lm(lm), self._flow(flow), self._hift(hift)
        self.decoder = TokenDecoder(self.programs, self.lm, self.ladders)
        self.solver = Solver(self.programs, self.flow, self.ladders, self.backends_used, self.npu)
        self.vocoder = Vocoder(self.programs, self.hift, self.config, self.ladders)

        @functools.lru_cache(16)
        def modulations_at(time: float) -> np.ndarray:
            return np.asarray(time_modulations(self.flow_weights()[ESTIMATOR], self.config.flow, [time])[0])

        self.estimator = XlaEstimator(self.programs, self.flow, self.ladders["frames"], modulations_at)

    @cached_property
    def _speakers(self) -> TorchFile | None:
        return TorchFile(self.checkpoint.file(layout.SPEAKERS_FILE)) if layout.has_speakers(self.checkpoint) else None

    def voice_names(self) -> list[str]:
        if self.is_synthetic:
            return ["default"]
        return voices.speaker_names(self._speakers) if self._speakers else []

    def named_voice(self, name: str | None) -> voices.CosyVoice:
        self._check_voice(name)
        if self._speakers is None:
            return self._workload_voice
        return voices.read_speaker(self._speakers, name or self.voice_names()[0], self.tokenizer, layout.SPEAKERS_FILE)

    def _speaker_in_file(self, source: Any) -> tuple[Path, str] | None:
        """A speaker of upstream's file is written `spk2info.pt:NAME`."""
        if not isinstance(source, str | os.PathLike) or os.path.isfile(source) or self._is_named(source):
            return None
        file, found, name = os.fspath(source).partition(".pt:")
        return (Path(f"{file}.pt"), name) if found and os.path.isfile(f"{file}.pt") else None

    def _check_voice(self, source: Any) -> None:
        if source is None and not self.voice_names():
            raise JaxAudioError(
                f"{self.name} comes with no voice. Give a recording of 3 to 30 s and its words, as in --voice me.wav "
                f'--voice-text "What I say in it.", or save one first with `jaxaudio voice me.wav -o me.safetensors '
                f'--voice-text "What I say in it." --model {self.name}`.'
            )
        if not self._speaker_in_file(source):
            super()._check_voice(source)

    def voice(self, source: Any = None, text: str | None = None) -> voices.CosyVoice:
        if place := self._speaker_in_file(source):
            source = voices.read_speaker(TorchFile(place[0]), place[1], self.tokenizer, str(place[0]))
        voice = voices.checked(super().voice(source), self.config.lm.speech_tokens, "The voice")
        return voice if text is None else replace(voice, text=text)

    def read_voice(self, source: Recording, text: str | None = None) -> voices.CosyVoice:
        label, opening = label_of(source), b"" if isinstance(source, Audio) else read_bytes(source, 9)
        if isinstance(source, Audio) or not (voices.is_voice_file(opening) or voices.is_speakers_file(opening)):
            voice = self.listener.voice(source)
        elif voices.is_voice_file(opening):
            voice = voices.read_voice_file(read_bytes(source, voices.MAX_FILE_BYTES), label)
        else:
            file = TorchFile(source if isinstance(source, bytes) else Path(source))
            voice = voices.read_speaker(file, None, self.tokenizer, label)
        return self.voice(voices.checked(voice, self.config.lm.speech_tokens, label), text)

    def check(self, request: SpeechRequest) -> None:
        super().check(request)
        check_request(request)

    def prepare(
        self, request: SpeechRequest, stream: bool = False, choices: Callable[[int], Choices] | None = None
    ) -> CosyJob:
        """`choices`, given a segment's index, replaces the seed's draws."""
        self.check(request)
        return make_job(self, request.seeded(), stream, choices)

    def _new_engine(self, batches: Ladder) -> CosyEngine:
        return CosyEngine(self, batches)

    def compile_tasks(self, batches: Ladder) -> Iterator[CompileTask]:
        yield from self.vocoder.compile_tasks(batches.top)
        yield from self.solver.compile_tasks(batches.top)
        yield from self.decoder.compile_tasks(batches)

    def release(self) -> None:
        super().release()
        self.listener.release()
        if self.npu is not None:
            self.npu.close()

    @cached_property
    def _workload_voice(self) -> voices.CosyVoice:
        return workload_voice(self.config)

    def workload(self, seed: int, seconds: float | None = None) -> SpeechRequest:
        text, length = workload_text(self.tokenizer), seconds or _WORKLOAD_SECONDS
        return SpeechRequest(text, voice=self._workload_voice, seed=seed, force_seconds=length, normalize=False)

    def pack_stages(self) -> Mapping[str, PackStage]:
        from jaxaudio.models.cosyvoice3.pack_stages import STAGES

        return STAGES
