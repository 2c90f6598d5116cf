"""Pocket TTS, put together."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from jaxaudio.audio.clips import Recording, label_of
from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.files import read_bytes
from jaxaudio.models.options import Options
from jaxaudio.models.pocket_tts import config, voices
from jaxaudio.models.pocket_tts.decoding import Rules, Utterance
from jaxaudio.models.pocket_tts.loader import PocketLoader
from jaxaudio.models.pocket_tts.noise import Noise, noise_of, read_with_noise, temperature_of
from jaxaudio.models.pocket_tts.recipe import Codec, PocketRecipe
from jaxaudio.models.pocket_tts.text import Chunk, Chunker, read_tokenizer, stand_in_tokenizer
from jaxaudio.models.pocket_tts.workloads import PocketWorkloads
from jaxaudio.models.script import Script
from jaxaudio.models.speech import TEXT_SETTINGS, SpeechModel
from jaxaudio.models.speech_job import Segments, SpeechJob
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.models.stage_arrays import checked_frames, mono_samples, one_or_many
from jaxaudio.models.traits import Traits
from jaxaudio.nn.storage import size_in_bytes
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.memory import MemoryPlan
from jaxaudio.runtime.program import CompileTask
from jaxaudio.weights.checkpoint import Checkpoint, Synthetic

_Read = tuple[Script, list[Chunk]]


class PocketTTS(SpeechModel):
    traits = Traits(
        PocketLoader,
        config.DEFAULTS,
        settings=TEXT_SETTINGS
        | {"temperature", "steps", "noise_clamp", "eos_threshold", "frames_after_eos", "max_tokens"},
        output_names=("latents",),
        encoded_names=("latents",),
    )
    loader: PocketLoader

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        super().__init__(checkpoint, options)
        self.config, self.workloads = self.loader.config, PocketWorkloads(self)
        self.sample_rate = self.config.mimi.sample_rate

    @cached_property
    def languages(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(filter(None, [config.language_of(self.checkpoint, self.config)]))

    @cached_property
    def chunker(self) -> Chunker:
        table = self.config.flow_lm.lookup_table
        if isinstance(self.checkpoint, Synthetic):
            tokenizer = stand_in_tokenizer(table.n_bins)
        else:
            tokenizer = read_tokenizer(self.checkpoint.file(table.tokenizer_path), table)
        return Chunker(self.config, tokenizer, config.language_of(self.checkpoint, self.config))

    def _plan_for(self, batch_size: int) -> MemoryPlan:
        mimi, backbone = self.config.mimi, self.config.flow_lm.transformer
        seanet, window = mimi.decoder_seanet or mimi.seanet, mimi.decoder_transformer or mimi.transformer
        language_bytes, window_bytes, codec_bytes = map(
            self.backend.value_bytes, (self.weights, self.codec_weights, self.loader.widest_storage("codec"))
        )
        position = 2 * backbone.num_layers * backbone.heads.key_values * backbone.heads.width * language_bytes
        row = position * self.ladders["capacity"].top
        codec_rows = self.ladders["codec_rows"].up_to_fit(max(batch_size, Codec.most_rows))[-1]
        codec_frames = codec_rows * self.ladders["codec_frames"].top
        resident = {
            "weights": size_in_bytes(self.loader.part_shapes),
            "cache": batch_size * row,
            "codec state": batch_size * 2 * window.num_layers * window.context * window.d_model * window_bytes,
        }
        moved = batch_size + self.ladders["prefill_rows"].up_to_fit(batch_size)[-1]
        signals = 4 if self.backend.is_accelerator else 8  # the CPU also holds each one joined to its earlier inputs
        stages = {
            "decode": moved * row,  # a move between rungs
            "codec": signals * codec_frames * mimi.frame_samples * seanet.n_filters * codec_bytes,
        }
        return MemoryPlan(resident, stages)

    def _new_recipe(self) -> PocketRecipe:
        return PocketRecipe(self.programs, self.config.mimi, self.ladders)

    @cached_property
    def cloner(self) -> voices.Cloner:
        return voices.Cloner(self.programs, self.config.mimi)

    @cached_property
    def _voice_fit(self) -> voices.VoiceFit:
        return voices.VoiceFit(self.name, self.config.flow_lm.transformer, self.loader.fingerprint)

    def load(self, networks: Any = None) -> Self:
        self.chunker, self.cloner  # noqa: B018  (a missing tokenizer should fail before the weights are fetched)
        return super().load(networks)

    def update(self, networks: Any) -> None:
        before = self.loader.fingerprint.value
        super().update(networks)
        if self.loader.fingerprint.value != before:
            warn("The backbone has changed. Each voice file is a KV cache of the old weights, so clone voices again.")

    def can_clone(self) -> bool:
        """With the weights that are at hand. The open ones have zeros in place of the encoder."""
        return self.loader.has_encoder(self.loader.reader())

    def voice_names(self) -> list[str]:
        return list(self.loader.layout.voices)

    def _named_voice(self, name: str | None) -> voices.PocketVoice:
        if isinstance(self.checkpoint, Synthetic):
            return self.workloads.voice(0, 1)
        file = self.checkpoint.file(self.loader.layout.voices[name or self.voice_names()[0]])
        return self.read_voice(file).made_with(self.loader.fingerprint_of_voices())

    def read_voice(self, source: Recording, text: str | None = None) -> voices.PocketVoice:
        if text is not None:
            raise JaxAudioError(f"{self.name} clones from the recording alone. Leave the transcript out.")
        label = label_of(source)
        if isinstance(source, Audio) or not voices.is_voice_file(read_bytes(source, 9)):
            audio = voices.prompt_audio(self._prompt(source), self.sample_rate)
            return self.cloner.voice_from_rows(self.cloner.encode(audio)[1]).made_with(self.loader.fingerprint.value)
        return self._voice_fit.checked(voices.read_voice_file(source, label), label)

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

    def text_reader(self) -> Callable[[str, SpeechRequest], _Read]:
        return partial(read_with_noise, self.chunker, self.config)

    def _chunks(self, request: SpeechRequest, read: _Read | None = None) -> _Read:
        super().check(request)
        return read or self.chunker.read(self._whole_text(request), request)

    def check(self, request: SpeechRequest) -> None:
        self._chunks(request)

    def prepare(
        self,
        request: SpeechRequest,
        stream: bool = False,
        noise: Callable[[int, float], Noise] | None = None,
        read: _Read | None = None,
    ) -> SpeechJob:
        """`noise`, given a chunk's index and the temperature, replaces the seed's draws."""
        request, (script, chunks) = request.seeded(), self._chunks(request, read)
        voice = self._voice_fit.checked(self.voice(request.voice), "The voice")
        threshold = (
            math.inf if request.force_seconds else _given(request.eos_threshold, self.config.default_eos_threshold)
        )

        def utterance(index: int, chunk: Chunk) -> Utterance:
            tail = int(_given(request.frames_after_eos, chunk.frames_after_eos))
            rules = Rules(chunk.max_frames, tail, threshold, request.steps or 1)
            if chunk.noise:
                return Utterance(voice, chunk.tokens, rules, chunk.noise)
            if noise:
                return Utterance(voice, chunk.tokens, rules, noise(index, temperature_of(request, self.config)))
            return Utterance(voice, chunk.tokens, rules, noise_of(request, index, self.config))

        utterances = itertools.starmap(utterance, enumerate(chunks))
        segments = Segments(list(utterances) if len(chunks) == 1 else utterances, len(chunks), script)
        job = SpeechJob(request, stream, segments, self.sample_rate, self.is_noise)
        job.input_tokens = sum(len(chunk.tokens) for chunk in chunks)
        job.longest = voice.length + max((len(chunk.tokens) + chunk.max_frames for chunk in chunks), default=0)
        return job

    def _decoding_job(self, value: Any, request: SpeechRequest) -> SpeechJob:
        latents = checked_frames("latents", value, self.config.mimi.quantizer.dimension)
        return SpeechJob(request, False, Segments([latents], 1), self.sample_rate, self.is_noise)

    def _encoded(self, audio: Any, output: str | None) -> Any:
        mimi = self.config.mimi
        if (mimi.inner_dim or mimi.seanet.dimension) != mimi.quantizer.dimension:
            raise JaxAudioError(f"The encoder of {self.name} only reads voices, and makes no latents. Use a later one.")
        try:
            self.programs.weights.get("encoder")
        except JaxAudioError as error:
            raise JaxAudioError(f"encode_audio needs the codec's encoder. {error}") from error

        def normalised(clips: list[np.ndarray]) -> Iterator[np.ndarray]:
            mean, deviation = self.recipe.codec.statistics
            rows = Ladder(self.ladders["codec_rows"].up_to_fit(self.batch_size))
            return ((latents - mean) / deviation for latents in self.cloner.latents(clips, rows))

        return one_or_many(audio, lambda each: mono_samples(each, self.sample_rate), normalised)

    def _more_compile_tasks(self) -> Iterator[CompileTask]:
        if isinstance(self.checkpoint, Synthetic) or self.can_clone():
            yield from self.cloner.compile_tasks()


def _given(value: float | None, default: float) -> float:
    return default if value is None else value


MODEL = PocketTTS
