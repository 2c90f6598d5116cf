"""Pocket TTS's weights: their file, their networks and their frozen form."""

from functools import cached_property
from typing import Any

from flax import nnx

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.loader import Loader
from jaxaudio.models.options import Defaults, Options
from jaxaudio.models.pocket_tts import config
from jaxaudio.models.pocket_tts.codec import MimiDecoder, VoiceEncoder
from jaxaudio.models.pocket_tts.config import PocketConfig
from jaxaudio.models.pocket_tts.networks import LanguageModel
from jaxaudio.models.pocket_tts.voices import naming_weights
from jaxaudio.nn.override import numbered
from jaxaudio.runtime.backend import Backend
from jaxaudio.weights.checkpoint import Checkpoint
from jaxaudio.weights.loading import Read, Weights
from jaxaudio.weights.weight_file import Edits, WeightFile, with_edits

_FILE = "model.safetensors"


class PocketNetworks(nnx.Module):
    def __init__(self, weights: Weights, config: PocketConfig) -> None:
        self.lm = LanguageModel(weights["flow_lm"], config)
        self.codec = MimiDecoder(weights["mimi"], config.mimi)
        self.encoder = VoiceEncoder(weights, config)


class PocketLoader(Loader):
    family = "pocket_tts"
    fits_float16 = True
    lazy_parts = ("encoder",)  # most users never clone

    def __init__(self, checkpoint: Checkpoint, options: Options, backend: Backend, defaults: Defaults) -> None:
        super().__init__(checkpoint, options, backend, defaults)
        self.layout = config.read_layout(checkpoint)
        self.config = self.layout.config

    @classmethod
    def published(cls, name: str) -> Checkpoint | None:
        return config.published(name)

    @classmethod
    def names(cls) -> list[str]:
        return config.names()

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return config.recognises(checkpoint)

    def define(self, weights: Weights) -> PocketNetworks:
        return PocketNetworks(weights.of_file(_FILE), self.config)

    def layers(self) -> dict[str, Any]:
        halves = self.abstract.codec, self.abstract.encoder
        codec, encoder = (numbered(half.seanet.name, half.seanet.layers) for half in halves)
        return super().layers() | codec | encoder

    def fingerprinted(self) -> Any:
        return self.abstract.lm.backbone  # it alone reads a voice

    def freeze(self, part: str, read: Read) -> Any:
        storage = self.storage(self.weights, read)
        if part == "lm":
            around = self.backend.choose({"cpu": storage.of_kind("f32"), "gpu": storage.at_least_16_bits})
            return self.abstract.lm.frozen_with(storage, around)
        # The encoder runs once for each voice, so it is float32 whatever the codec is.
        return storage.of_kind("f32").freeze(self.abstract.encoder) if part == "encoder" else super().freeze(part, read)

    def weight_files(self) -> dict[str, WeightFile]:
        return {_FILE: WeightFile(self.checkpoint, self._weight_file)}

    @cached_property
    def _weight_file(self) -> str:
        return config.choose_weight_file(self.checkpoint, self.config)

    def contents(self) -> tuple[list[str], list[str]]:
        default, *others = self.layout.voices.values()
        voice_files = [name for name in (default, *filter(self.checkpoint.is_local, others)) if ".safetensors" in name]
        tokenizer = self.config.flow_lm.lookup_table.tokenizer_path
        return [*self.layout.config_files, tokenizer, *filter(self.checkpoint.find, voice_files)], [self._weight_file]

    @cached_property
    def _stored_fingerprint(self) -> str | None:
        return self.fingerprint.of(self.reader())

    def fingerprint_of_voices(self) -> str | None:
        """Of the weights that the checkpoint's own voices were made with, whatever has replaced them since."""
        return self._stored_fingerprint if self.edits.keys() & self.fingerprint.tensors else self.fingerprint.value

    def _rewritten(self, edits: Edits) -> dict[str, bytes]:
        """Voices that are saved beside a new backbone name the old one, so that using them gives a warning."""
        if not edits.keys() & self.fingerprint.tensors:
            return {}
        names = set(self.layout.voices.values()).intersection(self.contents()[0])
        return {name: naming_weights(self.checkpoint.file(name), self._stored_fingerprint) for name in names}

    def has_encoder(self, read: Read) -> bool:
        return bool(read(self.abstract.encoder.seanet.layers[0].weight.published).any())

    def _build(self, part: str, read: Read) -> Any:
        if part != "encoder" or self.has_encoder(with_edits(read, self.edits)):
            return super()._build(part, read)
        refusal = (
            f"{self.name} has no voice encoder, so it cannot clone a recording; use a predefined voice or voice file."
        )
        try:  # the user may have been given access to the gated file since the open one was downloaded
            gated = self.reader({_FILE: WeightFile(self.checkpoint, self.config.weights_path)})
            if self.has_encoder(gated):
                return self.freeze(part, gated)
        except JaxAudioError as error:
            raise JaxAudioError(f"{refusal} {error}") from error
        raise JaxAudioError(
            f"{refusal} For weights that clone, accept the terms at https://huggingface.co/kyutai/pocket-tts, "
            "run `hf auth login`, and use --model pocket-tts."
        )
