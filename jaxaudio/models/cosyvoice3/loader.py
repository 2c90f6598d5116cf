"""CosyVoice3's weights: their files, their networks and their frozen form."""

from functools import cached_property
from typing import Any

from flax import nnx

from jaxaudio.models.cosyvoice3 import config
from jaxaudio.models.cosyvoice3.codec import HiFT
from jaxaudio.models.cosyvoice3.config import CONFIG_FILE, QWEN_CONFIG_FILE, Config, read_config
from jaxaudio.models.cosyvoice3.networks import Flow, SpeechLM
from jaxaudio.models.cosyvoice3.text import TOKENIZER_FILES
from jaxaudio.models.loader import Loader
from jaxaudio.models.options import Defaults, Options
from jaxaudio.nn.override import numbered
from jaxaudio.runtime.backend import Backend
from jaxaudio.weights.checkpoint import Checkpoint, Synthetic
from jaxaudio.weights.loading import Read, Weights
from jaxaudio.weights.torch_zip import TorchFile
from jaxaudio.weights.weight_file import WeightFile


class CosyNetworks(nnx.Module):
    def __init__(self, weights: Weights, sizes: Config) -> None:
        self.lm = SpeechLM(weights.of_file(config.LM_FILE), sizes.lm)
        self.flow = Flow(weights.of_file(config.FLOW_FILE), sizes.flow)
        self.codec = HiFT(weights.of_file(config.HIFT_FILE), sizes.hift)


class CosyLoader(Loader):
    family = "cosyvoice3"
    parts = ("lm", "flow", "codec")

    def __init__(self, checkpoint: Checkpoint, options: Options, backend: Backend, defaults: Defaults) -> None:
        super().__init__(checkpoint, options, backend, defaults)
        self._files = config.weight_file_names(checkpoint)
        self.config = Config() if isinstance(checkpoint, Synthetic) else read_config(checkpoint)

    @classmethod
    def published(cls, name: str) -> Checkpoint | None:
        return config.published(name)

    @classmethod
    def names(cls) -> list[str]:
        return config.NAMES

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.find(CONFIG_FILE))

    def define(self, weights: Weights) -> CosyNetworks:
        return CosyNetworks(weights, self.config)

    def layers(self) -> dict[str, Any]:
        flow, codec = self.abstract.flow, self.abstract.codec
        vocoder = {"hift.pitch": codec.pitch} | numbered("hift", codec.blocks)
        return super().layers() | numbered("dit", flow.estimator.blocks) | vocoder

    def weight_files(self) -> dict[str, WeightFile]:
        lm, flow, hift = self._files.values()
        return {
            config.LM_FILE: WeightFile(self.checkpoint, lm, ("llm.model.lm_head.weight",)),
            config.FLOW_FILE: WeightFile(self.checkpoint, flow),
            config.HIFT_FILE: WeightFile(self.checkpoint, hift, ("discriminator.",), config.older_name),
        }

    def contents(self) -> tuple[list[str], list[str]]:
        files = [CONFIG_FILE, QWEN_CONFIG_FILE, *TOKENIZER_FILES, config.TOKENIZER_GRAPH, config.SPEAKER_GRAPH]
        files += [config.SPEAKERS_FILE] if self.speakers else []
        return files, list(self._files.values())

    def flow_reader(self) -> Read:
        return self.reader({config.FLOW_FILE: self.weight_files()[config.FLOW_FILE]})

    @cached_property
    def speakers(self) -> TorchFile | None:
        return TorchFile(self.checkpoint.file(config.SPEAKERS_FILE)) if config.has_speakers(self.checkpoint) else None
