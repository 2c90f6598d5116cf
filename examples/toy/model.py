"""What `load`, the commands and the server see."""

import numpy as np

from jaxaudio.models.loader import Loader
from jaxaudio.models.options import Defaults
from jaxaudio.models.script import FrontEnd, Script
from jaxaudio.models.speech import TEXT_SETTINGS, SpeechModel
from jaxaudio.models.speech_job import Segments, SpeechJob
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.models.traits import Traits
from jaxaudio.nn.storage import size_in_bytes
from jaxaudio.runtime.memory import MemoryPlan
from jaxaudio.text.splitting import split_text
from jaxaudio.weights.checkpoint import Checkpoint, Synthetic
from jaxaudio.weights.loading import Weights
from jaxaudio.weights.weight_file import WeightFile

from .networks import FRAME_SAMPLES, SAMPLE_RATE, ToyNetworks
from .recipe import ToyRecipe

FILE = "toy.safetensors"
RUNGS = {"batch": (1, 4), "capacity": (256,), "codec_rows": (1, 4), "codec_frames": (8,)}
DEFAULTS = dict.fromkeys(("cpu", "gpu", "tpu"), Defaults("f32", "f32", RUNGS))


class ToyLoader(Loader):
    family = "toy"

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


class Toy(SpeechModel):
    traits = Traits(ToyLoader, DEFAULTS, settings=TEXT_SETTINGS)
    sample_rate = SAMPLE_RATE

    def _plan_for(self, batch_size: int) -> MemoryPlan:
        samples = batch_size * self.ladders["codec_frames"].top * FRAME_SAMPLES
        return MemoryPlan({"weights": size_in_bytes(self.loader.part_shapes)}, {"codec": 4 * samples})

    def _new_recipe(self) -> ToyRecipe:
        return ToyRecipe(self.programs, self.ladders)

    def script(self, request: SpeechRequest) -> Script:
        def cut(passage: str) -> list[str]:
            return split_text(passage, lambda part: len(part.encode()), self.ladders["capacity"].top)

        return FrontEnd(request, "en").script(self._whole_text(request), cut)

    def check(self, request: SpeechRequest) -> None:
        super().check(request)
        self.script(request)

    def prepare(self, request: SpeechRequest, stream: bool = False) -> SpeechJob:
        super().check(request)
        self.voice(request.voice)
        script = self.script(request)
        parts = [np.frombuffer(chunk.encode(), np.uint8) for chunk in script.chunks]
        if request.force_seconds:
            frames = request.force_seconds * request.speed * SAMPLE_RATE / FRAME_SAMPLES
            parts = [np.resize(part, max(1, round(frames / len(parts)))) for part in parts]
        return SpeechJob(request.seeded(), stream, Segments(parts, len(parts), script), SAMPLE_RATE, self.is_noise)


MODEL = Toy
