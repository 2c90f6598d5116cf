"""Pocket TTS, put together."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from jaxaudio.audio.clips import Recording, label_of
from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import read_bytes
from jaxaudio.models.base import Options, PackStage
from jaxaudio.models.pocket_tts import layout, voices
from jaxaudio.models.pocket_tts.cloning import Cloner, prompt_audio, read_prompt
from jaxaudio.models.pocket_tts.codec import Codec
from jaxaudio.models.pocket_tts.decoder import PocketDecoder, Rules, Utterance
from jaxaudio.models.pocket_tts.engine import PocketEngine, PocketJob
from jaxaudio.models.pocket_tts.language import LanguageModel
from jaxaudio.models.pocket_tts.mimi import MimiDecoder, VoiceEncoder
from jaxaudio.models.pocket_tts.noise import Noise, seeded_noise
from jaxaudio.models.pocket_tts.text import Chunk, Chunker
from jaxaudio.models.pocket_tts.tokenizer import read_tokenizer, stand_in_tokenizer
from jaxaudio.models.speech import SpeechModel
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.nn.storage import compute_type, size_in_bytes
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.memory import MemoryPlan
from jaxaudio.runtime.program import CompileTask
from jaxaudio.weights.checkpoint import Checkpoint, Synthetic
from jaxaudio.weights.loading import Survey, Weights, survey

Networks = tuple[LanguageModel, MimiDecoder, VoiceEncoder]
# The benchmark's request: a voice of this many frames, and this much text and speech.
_WORKLOAD_VOICE_FRAMES, _WORKLOAD_TOKENS, _WORKLOAD_SECONDS = 125, 35, 10.0
_FIRST_ENCODER_WEIGHT = "mimi.encoder.model.0.conv.weight"


class PocketTTS(SpeechModel):
    family = "pocket_tts"
    settings = frozenset({"temperature", "steps", "noise_clamp", "eos_threshold", "frames_after_eos", "max_tokens"})

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        super().__init__(checkpoint, options)
        self.layout = layout.read_layout(checkpoint)
        self.config = self.layout.config
        self.sample_rate = self.config.mimi.sample_rate

    @classmethod
    def published(cls, name: str) -> Checkpoint | None:
        return layout.published(name)

    @classmethod
    def names(cls) -> list[str]:
        return layout.names()

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return layout.recognises(checkpoint)

    def default_storage(self) -> tuple[str, str]:
        # A trained decoder's layers cancel large values, which bfloat16's 8 bits are too few for.
        return {"cpu": ("int8", "f32"), "gpu": ("bf16", "f16")}.get(self.device.platform, ("bf16", "f32"))

    def default_rungs(self) -> dict[str, tuple[int, ...]]:
        # The CPU pays in full for padded prefill and codec work, and gains nothing from batching them.
        return {
            "batch": (1, 4, 8) if self.on_cpu else (1, 8, 32, 64, 128, 256),
            "capacity": (320, 704),
            "text": (24, 40, 56) if self.on_cpu else (56,),
            "prefill_rows": (1,) if self.on_cpu else (1, 32),
            "codec_rows": (1,) if self.on_cpu else (1, 8, 32),
            "codec_frames": (1, 4) if self.on_cpu else (16, 32),
        }

    @cached_property
    def chunker(self) -> Chunker:
        table = self.config.flow_lm.lookup_table
        if isinstance(self.checkpoint, Synthetic):
            return Chunker(self.config, stand_in_tokenizer(table.n_bins))
        return Chunker(self.config, read_tokenizer(self.checkpoint.file(table.tokenizer_path), table))

    def _speaking_networks(self, weights: Weights) -> tuple[LanguageModel, MimiDecoder]:
        head_storage = "f32" if self.on_cpu else "bf16" if self.weights == "int8" else self.weights
        language = LanguageModel(weights["flow_lm"], self.config, self.weights, head_storage)
        return language, MimiDecoder(weights["mimi"], self.config.mimi, self.codec_weights)

    @cached_property
    def survey(self) -> Survey[Networks]:
        return survey(lambda weights: (*self._speaking_networks(weights), VoiceEncoder(weights, self.config)))

    @cached_property
    def _weight_file(self) -> str:
        return layout.choose_weight_file(self.checkpoint, self.config)

    def contents(self) -> tuple[list[str], list[str]]:
        self.checkpoint.weights(self._weight_file, self.survey)
        default, *others = self.layout.voices.values()
        voice_files = [name for name in (default, *filter(self.checkpoint.is_local, others)) if ".safetensors" in name]
        tokenizer = self.config.flow_lm.lookup_table.tokenizer_path
        return [*self.layout.config_files, tokenizer, *filter(self.checkpoint.find, voice_files)], [self._weight_file]

    def plan_for(self, batch_size: int) -> MemoryPlan:
        mimi, backbone = self.config.mimi, self.config.flow_lm.transformer
        seanet, window = mimi.decoder_seanet or mimi.seanet, mimi.decoder_transformer or mimi.transformer
        language_bytes, codec_bytes = (
            np.dtype(compute_type(storage, self.device.platform)).itemsize
            for storage in (self.weights, self.codec_weights)
        )
        position = 2 * backbone.num_layers * backbone.heads.key_values * backbone.heads.width * language_bytes
        row = position * self.ladders["capacity"].top
        codec_frames = self.ladders["codec_frames"].top * self.ladders["codec_rows"].up_to_fit(batch_size)[-1]
        resident = {
            "weights": size_in_bytes(self.survey.network),
            "cache": batch_size * row,
            "codec state": batch_size * 2 * window.num_layers * window.context * window.d_model * codec_bytes,
        }
        stages = {
            "decode": (batch_size + self.ladders["prefill_rows"].up_to_fit(batch_size)[-1])
            * row,  # a move between rungs
            "codec": 8 * codec_frames * mimi.frame_samples * seanet.n_filters * codec_bytes,
        }
        return MemoryPlan(resident, stages)

    def _load(self) -> None:
        self.chunker  # noqa: B018  (a missing tokenizer should fail before the weights are fetched)
        self.language, mimi = self._speaking_networks(self.checkpoint.weights(self._weight_file, self.survey))
        self.latent_mean, self.latent_std = np.asarray(self.language.latent_mean), np.asarray(self.language.latent_std)
        self.decoder = PocketDecoder(self.programs, self.language, self.ladders)
        self.codec = Codec(self.programs, mimi, self.config.mimi.quantizer.dimension, self.ladders)
        self.cloner = Cloner(self.programs, self.config.mimi, self.language, self.survey.network[2], self._load_encoder)

    def _has_encoder(self, file: str) -> bool:
        if isinstance(self.checkpoint, Synthetic):
            return True
        return bool(self.checkpoint.tensors(file).read(_FIRST_ENCODER_WEIGHT).any())

    def _load_encoder(self) -> VoiceEncoder:
        """Only the gated file has it, and the user may have been given access since the open one was downloaded."""
        refusal = (
            f"{self.name} has no voice encoder, so it cannot clone a recording; use a predefined voice or voice file."
        )
        try:
            if self._has_encoder(self.config.weights_path):
                return VoiceEncoder(self.checkpoint.weights(self.config.weights_path, self.survey), self.config)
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
            backbone = self.config.flow_lm.transformer
            length = _WORKLOAD_VOICE_FRAMES + self.config.flow_lm.insert_bos_before_voice
            shape = (backbone.num_layers, 2, length, backbone.heads.key_values, backbone.heads.width)
            return voices.PocketVoice(np.random.default_rng(0).standard_normal(shape, np.float32))
        return self.read_voice(self.checkpoint.file(self.layout.voices[name or self.voice_names()[0]]))

    def read_voice(self, source: Recording, text: str | None = None) -> voices.PocketVoice:
        if text is not None:
            raise JaxAudioError(f"{self.name} clones from the recording alone. Leave the transcript out.")
        label = label_of(source)
        if isinstance(source, Audio) or not voices.is_voice_file(read_bytes(source, 9)):
            audio = prompt_audio(read_prompt(source), self.sample_rate)
            return self.cloner.voice_from_rows(self.cloner.encode(audio)[1])
        tensors = voices.read_tensors(read_bytes(source, voices.MAX_FILE_BYTES + 1), label)
        return voices.check_fits(voices.voice_from_tensors(tensors, label), self.config.flow_lm.transformer, label)

    def _chunks(self, request: SpeechRequest) -> list[Chunk]:
        super().check(request)
        if not isinstance(request.text, str):
            raise JaxAudioError(f"{self.name} needs its text whole, as one string.")
        chunks = self.chunker.chunks(request.text, request.max_tokens, request.split)
        if request.force_seconds is None:
            return chunks
        frames = round(request.force_seconds * request.speed * self.config.mimi.frame_rate)
        spare, share = max(0, frames - len(chunks)), np.cumsum([0, *(len(chunk.tokens) for chunk in chunks)])
        counts = 1 + np.diff(spare * share // share[-1])
        return [replace(chunk, max_frames=int(count)) for chunk, count in zip(chunks, counts, strict=True)]

    def check(self, request: SpeechRequest) -> None:
        self._chunks(request)

    def prepare(
        self, request: SpeechRequest, stream: bool = False, noise: Callable[[int, float], Noise] | None = None
    ) -> PocketJob:
        """`noise`, given a chunk's index and the temperature, replaces the seed's draws."""
        request, chunks = request.seeded(), self._chunks(request)
        voice = voices.check_fits(self.voice(request.voice), self.config.flow_lm.transformer, "The voice")
        temperature = _given(request.temperature, self.config.default_temperature)
        threshold = (
            math.inf if request.force_seconds else _given(request.eos_threshold, self.config.default_eos_threshold)
        )

        def utterance(index: int, chunk: Chunk) -> Utterance:
            tail = int(_given(request.frames_after_eos, chunk.frames_after_eos))
            rules = Rules(chunk.max_frames, tail, threshold, request.steps or 1)
            if noise:
                return Utterance(voice, chunk.tokens, rules, noise(index, temperature))
            draws = seeded_noise(request.seed or 0, index, len(self.latent_mean), temperature, request.noise_clamp)
            return Utterance(voice, chunk.tokens, rules, draws)

        job = PocketJob(request, stream, itertools.starmap(utterance, enumerate(chunks)), len(chunks))
        job.input_tokens = sum(len(chunk.tokens) for chunk in chunks)
        return job

    def _new_engine(self, batches: Ladder) -> PocketEngine:
        return PocketEngine(self, batches)

    def compile_tasks(self, batches: Ladder) -> Iterator[CompileTask]:
        yield from self.codec.compile_tasks(batches.top)
        yield from self.decoder.compile_tasks(batches)
        if self._has_encoder(self._weight_file):
            yield from self.cloner.compile_tasks()

    def release(self) -> None:
        super().release()
        self.decoder.placed_voices.clear()

    @cached_property
    def _workload_text(self) -> str:
        words = ["So", "we", "go", "on", "to", "it", "as", "we", "do"] * _WORKLOAD_TOKENS
        texts = (" ".join(words[:count]) + "." for count in range(1, len(words)))
        return next(text for text in texts if len(self.chunker.chunks(text)[0].tokens) >= _WORKLOAD_TOKENS)

    def workload(self, seed: int, seconds: float | None = None) -> SpeechRequest:
        return SpeechRequest(self._workload_text, seed=seed, force_seconds=seconds or _WORKLOAD_SECONDS)

    def pack_stages(self) -> Mapping[str, PackStage]:
        from jaxaudio.models.pocket_tts.pack_stages import STAGES

        return STAGES


def _given(value: float | None, default: float) -> float:
    return default if value is None else value
