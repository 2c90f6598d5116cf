"""Pocket TTS, put together."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from flax import nnx

from jaxaudio.audio.clips import Recording, label_of
from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.files import read_bytes
from jaxaudio.models.options import Options
from jaxaudio.models.pocket_tts import config, voices
from jaxaudio.models.pocket_tts.codec import MimiDecoder, VoiceEncoder
from jaxaudio.models.pocket_tts.config import PocketConfig
from jaxaudio.models.pocket_tts.decoding import Noise, Rules, Utterance, seeded_noise
from jaxaudio.models.pocket_tts.networks import LanguageModel
from jaxaudio.models.pocket_tts.recipe import PocketRecipe
from jaxaudio.models.pocket_tts.text import Chunk, Chunker, read_tokenizer, stand_in_tokenizer
from jaxaudio.models.script import Script
from jaxaudio.models.speech import TEXT_SETTINGS, WORKLOAD_SECONDS, SpeechModel
from jaxaudio.models.speech_job import Segments, SpeechJob
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.nn.override import numbered
from jaxaudio.nn.storage import size_in_bytes
from jaxaudio.runtime.memory import MemoryPlan
from jaxaudio.runtime.program import CompileTask
from jaxaudio.weights.checkpoint import Checkpoint, Synthetic
from jaxaudio.weights.loading import Read, Weights
from jaxaudio.weights.weight_file import Edits, WeightFile, with_edits

_FILE = "model.safetensors"
# The benchmark's request: a voice of this many frames, and this much text.
_WORKLOAD_VOICE_FRAMES, _WORKLOAD_TOKENS = 125, 35


class PocketNetworks(nnx.Module):
    def __init__(self, weights: Weights, config: PocketConfig) -> None:
        self.lm = LanguageModel(weights["flow_lm"], config)
        self.codec = MimiDecoder(weights["mimi"], config.mimi)
        self.encoder = VoiceEncoder(weights, config)


class PocketTTS(SpeechModel):
    family = "pocket_tts"
    defaults = config.DEFAULTS
    lazy_parts = ("encoder",)  # most users never clone
    settings = TEXT_SETTINGS | {
        "temperature",
        "steps",
        "noise_clamp",
        "eos_threshold",
        "frames_after_eos",
        "max_tokens",
    }

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        super().__init__(checkpoint, options)
        self.layout = config.read_layout(checkpoint)
        self.config = self.layout.config
        self.sample_rate = self.config.mimi.sample_rate

    @classmethod
    def published(cls, name: str) -> Checkpoint | None:
        return config.published(name)

    @classmethod
    def names(cls) -> list[str]:
        return config.names()

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return config.recognises(checkpoint)

    @cached_property
    def chunker(self) -> Chunker:
        table = self.config.flow_lm.lookup_table
        if isinstance(self.checkpoint, Synthetic):
            tokenizer = stand_in_tokenizer(table.n_bins)
        else:
            tokenizer = read_tokenizer(self.checkpoint.file(table.tokenizer_path), table)
        return Chunker(self.config, tokenizer, config.language_of(self.checkpoint, self.config))

    def define(self, weights: Weights) -> PocketNetworks:
        return PocketNetworks(weights.of_file(_FILE), self.config)

    def layers(self) -> dict[str, Any]:
        codec, encoder = (
            numbered(half.seanet.name, half.seanet.layers) for half in (self.abstract.codec, self.abstract.encoder)
        )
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

    def plan_for(self, batch_size: int) -> MemoryPlan:
        mimi, backbone = self.config.mimi, self.config.flow_lm.transformer
        seanet, window = mimi.decoder_seanet or mimi.seanet, mimi.decoder_transformer or mimi.transformer
        language_bytes, window_bytes, codec_bytes = map(
            self.value_bytes, (self.weights, self.codec_weights, self.widest_storage("codec"))
        )
        position = 2 * backbone.num_layers * backbone.heads.key_values * backbone.heads.width * language_bytes
        row = position * self.ladders["capacity"].top
        codec_frames = self.ladders["codec_frames"].top * self.ladders["codec_rows"].up_to_fit(batch_size)[-1]
        resident = {
            "weights": size_in_bytes(self.part_shapes),
            "cache": batch_size * row,
            "codec state": batch_size * 2 * window.num_layers * window.context * window.d_model * window_bytes,
        }
        moved = batch_size + self.ladders["prefill_rows"].up_to_fit(batch_size)[-1]
        stages = {
            "decode": moved * row,  # a move between rungs
            "codec": 8 * codec_frames * mimi.frame_samples * seanet.n_filters * codec_bytes,
        }
        return MemoryPlan(resident, stages)

    def new_recipe(self) -> PocketRecipe:
        return PocketRecipe(self.programs, self.config.mimi, self.ladders)

    @cached_property
    def cloner(self) -> voices.Cloner:
        return voices.Cloner(self.programs, self.config.mimi)

    @cached_property
    def voice_fit(self) -> voices.VoiceFit:
        return voices.VoiceFit(self.name, self.config.flow_lm.transformer, self.fingerprint)

    def load(self, networks: Any = None) -> Self:
        self.chunker, self.cloner  # noqa: B018  (a missing tokenizer should fail before the weights are fetched)
        return super().load(networks)

    def update(self, networks: Any) -> None:
        super().update(networks)
        warn("A Pocket TTS voice file, or a voice made earlier, holds the old weights' reading of its recording.")

    def _has_encoder(self, read: Read) -> bool:
        return bool(read(self.abstract.encoder.seanet.layers[0].weight.published).any())

    def can_clone(self) -> bool:
        """With the weights that are at hand. The open ones have zeros in place of the encoder."""
        return self._has_encoder(self.reader())

    def _build(self, part: str, read: Read, edits: Edits) -> Any:
        if part != "encoder" or self._has_encoder(with_edits(read, edits)):
            return super()._build(part, read, edits)
        refusal = (
            f"{self.name} has no voice encoder, so it cannot clone a recording; use a predefined voice or voice file."
        )
        try:  # the user may have been given access to the gated file since the open one was downloaded
            gated = self.reader({_FILE: WeightFile(self.checkpoint, self.config.weights_path)})
            if self._has_encoder(gated):
                return self.freeze(part, gated)
        except JaxAudioError as error:
            raise JaxAudioError(f"{refusal} {error}") from error
        raise JaxAudioError(
            f"{refusal} For weights that clone, accept the terms at https://huggingface.co/kyutai/pocket-tts, "
            "run `hf auth login`, and use --model pocket-tts."
        )

    def voice_names(self) -> list[str]:
        return list(self.layout.voices)

    def named_voice(self, name: str | None) -> voices.PocketVoice:
        if isinstance(self.checkpoint, Synthetic):
            return self.workload_voice(0, 1)
        file = self.checkpoint.file(self.layout.voices[name or self.voice_names()[0]])
        return self.voice_fit.own(self.read_voice(file))

    def read_voice(self, source: Recording, text: str | None = None) -> voices.PocketVoice:
        if text is not None:
            raise JaxAudioError(f"{self.name} clones from the recording alone. Leave the transcript out.")
        label = label_of(source)
        if isinstance(source, Audio) or not voices.is_voice_file(read_bytes(source, 9)):
            audio = voices.prompt_audio(self._prompt(source), self.sample_rate)
            return self.voice_fit.own(self.cloner.voice_from_rows(self.cloner.encode(audio)[1]))
        return self.voice_fit.checked(voices.read_voice_file(source, label), label)

    def _prompt(self, source: Recording) -> Audio:
        try:
            return voices.read_prompt(source)
        except JaxAudioError as error:
            if self.can_clone():
                raise
            raise JaxAudioError(  # a better recording would not help
                f"That is not a voice file, and {self.name} cannot clone a recording. Use one of its own voices, or "
                "a .safetensors voice file that was made for it."
            ) from error

    def script(self, request: SpeechRequest) -> Script:
        return self.chunker.read(self._whole_text(request), request)[0]

    def _chunks(self, request: SpeechRequest) -> tuple[Script, list[Chunk]]:
        super().check(request)
        script, chunks = self.chunker.read(self._whole_text(request), request)
        if request.force_seconds is None or not chunks:
            return script, chunks
        frames = round(request.force_seconds * request.speed * self.config.mimi.frame_rate)
        sizes = list(itertools.accumulate((len(chunk.tokens) for chunk in chunks), initial=0))
        ends = [max(0, frames - len(chunks)) * size // sizes[-1] for size in sizes]
        spans = zip(chunks, itertools.pairwise(ends), strict=True)
        return script, [replace(chunk, max_frames=1 + end - start) for chunk, (start, end) in spans]

    def check(self, request: SpeechRequest) -> None:
        self._chunks(request)

    def prepare(
        self, request: SpeechRequest, stream: bool = False, noise: Callable[[int, float], Noise] | None = None
    ) -> SpeechJob:
        """`noise`, given a chunk's index and the temperature, replaces the seed's draws."""
        request, (script, chunks) = request.seeded(), self._chunks(request)
        voice = self.voice_fit.checked(self.voice(request.voice), "The voice")
        temperature = _given(request.temperature, self.config.default_temperature)
        threshold = (
            math.inf if request.force_seconds else _given(request.eos_threshold, self.config.default_eos_threshold)
        )

        width = self.config.mimi.quantizer.dimension

        def utterance(index: int, chunk: Chunk) -> Utterance:
            tail = int(_given(request.frames_after_eos, chunk.frames_after_eos))
            rules = Rules(chunk.max_frames, tail, threshold, request.steps or 1)
            if noise:
                return Utterance(voice, chunk.tokens, rules, noise(index, temperature))
            draws = seeded_noise(request.seed or 0, index, width, temperature, request.noise_clamp)
            return Utterance(voice, chunk.tokens, rules, draws)

        segments = Segments(itertools.starmap(utterance, enumerate(chunks)), len(chunks), script)
        job = SpeechJob(request, stream, segments, self.sample_rate, self.is_noise)
        job.input_tokens = sum(len(chunk.tokens) for chunk in chunks)
        return job

    def _more_compile_tasks(self) -> Iterator[CompileTask]:
        if isinstance(self.checkpoint, Synthetic) or self.can_clone():
            yield from self.cloner.compile_tasks()

    def workload_text(self, share: float) -> str:
        tokens = round(share * _WORKLOAD_TOKENS)
        words = ["So", "we", "go", "on", "to", "it", "as", "we", "do"] * tokens

        def text(count: int) -> str:
            return " ".join(words[:count]) + "."

        def size(count: int) -> int:
            return sum(len(chunk.tokens) for chunk in self.chunker.chunks(text(count)))

        return text(bisect.bisect_left(range(tokens), tokens, lo=1, key=size))

    def workload_voice(self, seed: int, share: float) -> voices.PocketVoice:
        backbone = self.config.flow_lm.transformer
        length = round(share * _WORKLOAD_VOICE_FRAMES) + self.config.flow_lm.insert_bos_before_voice
        shape = (backbone.num_layers, 2, length, backbone.heads.key_values, backbone.heads.width)
        return voices.PocketVoice(np.random.default_rng(seed).standard_normal(shape, np.float32))

    @cached_property
    def _even_text(self) -> str:
        return self.workload_text(1)

    def workload(self, seed: int, seconds: float | None = None) -> SpeechRequest:
        return SpeechRequest(self._even_text, seed=seed, force_seconds=seconds or WORKLOAD_SECONDS)


def _given(value: float | None, default: float) -> float:
    return default if value is None else value


MODEL = PocketTTS
