"""What `load`, the commands and the server see."""

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Defaults
from jaxaudio.models.speech import SpeechModel
from jaxaudio.models.speech_job import Segments, SpeechJob
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.nn.storage import size_in_bytes
from jaxaudio.runtime.memory import MemoryPlan
from jaxaudio.text.splitting import check_has_speech
from jaxaudio.weights.checkpoint import Checkpoint, Synthetic
from jaxaudio.weights.loading import Weights
from jaxaudio.weights.weight_file import WeightFile

from .networks import FRAME_SAMPLES, SAMPLE_RATE, ToyNetworks
from .recipe import ToyRecipe

FILE = "toy.safetensors"
RUNGS = {"batch": (1, 4), "capacity": (256,), "codec_rows": (1, 4), "codec_frames": (8,)}


class Toy(SpeechModel):
    family, sample_rate = "toy", SAMPLE_RATE
    defaults = dict.fromkeys(("cpu", "gpu", "tpu"), Defaults("f32", "f32", RUNGS))

    @classmethod
    def published(cls, name: str) -> Checkpoint | None:
        return Synthetic(name) if name == "toy" else None  # a real model names its `Hub` repository

    @classmethod
    def names(cls) -> list[str]:
        return ["toy"]

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.find(FILE))

    def define(self, weights: Weights) -> ToyNetworks:
        return ToyNetworks(weights.of_file(FILE))

    def weight_files(self) -> dict[str, WeightFile]:
        return {FILE: WeightFile(self.checkpoint, FILE)}

    def contents(self) -> tuple[list[str], list[str]]:
        return [], [FILE]

    def plan_for(self, batch_size: int) -> MemoryPlan:
        samples = batch_size * self.ladders["codec_frames"].top * FRAME_SAMPLES
        return MemoryPlan({"weights": size_in_bytes(self.part_shapes)}, {"codec": 4 * samples})

    def new_recipe(self) -> ToyRecipe:
        return ToyRecipe(self.programs, self.ladders)

    def check(self, request: SpeechRequest) -> None:
        super().check(request)
        if not isinstance(request.text, str):
            raise JaxAudioError("toy needs its text whole, as one string.")
        check_has_speech(request.text)

    def prepare(self, request: SpeechRequest, stream: bool = False) -> SpeechJob:
        self.check(request)
        self.voice(request.voice)
        text, most = np.frombuffer(request.text.encode(), np.uint8), self.ladders["capacity"].top
        if request.force_seconds:
            text = np.resize(text, max(1, round(request.force_seconds * request.speed * SAMPLE_RATE / FRAME_SAMPLES)))
        parts = np.split(text, range(most, len(text), most))
        return SpeechJob(request.seeded(), stream, Segments(parts, len(parts)), SAMPLE_RATE, self.is_noise)

    def workload(self, seed: int, seconds: float | None = None) -> SpeechRequest:
        return SpeechRequest("So we go on.", seed=seed, force_seconds=seconds or 2.0)
