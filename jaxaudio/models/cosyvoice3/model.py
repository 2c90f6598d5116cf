"""CosyVoice3, put together."""

import functools
import importlib.util
import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxaudio.audio.clips import Recording, label_of
from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError, import_extra, warn
from jaxaudio.files import read_bytes
from jaxaudio.models.cosyvoice3 import config, voices
from jaxaudio.models.cosyvoice3.config import (
    FFT_HOP,
    FRAME_SAMPLES,
    MAX_FRAMES,
    MEL_BINS,
    SAMPLE_RATE,
    TOKEN_FRAMES,
    CosyOptions,
)
from jaxaudio.models.cosyvoice3.decoding import Draws, StreamedSequence, TokenSequence
from jaxaudio.models.cosyvoice3.flow_stage import LONG_REQUEST
from jaxaudio.models.cosyvoice3.loader import CosyLoader
from jaxaudio.models.cosyvoice3.networks import EULER_STEPS
from jaxaudio.models.cosyvoice3.npu import EstimatorTensors, XlaEstimator
from jaxaudio.models.cosyvoice3.packing import BRANCHES
from jaxaudio.models.cosyvoice3.recipe import CosyJob, CosyRecipe
from jaxaudio.models.cosyvoice3.solver import ModulationTables
from jaxaudio.models.cosyvoice3.streamed_text import StreamedSegments
from jaxaudio.models.cosyvoice3.text import (
    MARKER,
    TextSegment,
    Tokenizer,
    check_prompt,
    check_request,
    prompt_text,
    read_script,
    text_segments,
)
from jaxaudio.models.cosyvoice3.workloads import CosyWorkloads
from jaxaudio.models.options import Options
from jaxaudio.models.script import FrontEnd, Script
from jaxaudio.models.speech import TEXT_SETTINGS, SpeechModel
from jaxaudio.models.speech_job import Segments
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.models.stage_arrays import as_array, checked_frames, checked_ids, mono_clip, mono_samples, one_or_many
from jaxaudio.models.traits import Traits
from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.ranges import KEY_BLOCK
from jaxaudio.nn.storage import size_in_bytes
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.memory import MemoryPlan
from jaxaudio.runtime.program import Programs
from jaxaudio.runtime.weight_store import WeightStore
from jaxaudio.weights.checkpoint import Checkpoint, Synthetic
from jaxaudio.weights.loading import Read
from jaxaudio.weights.torch_zip import TorchFile
from jaxaudio.weights.weight_file import Edits

_USUAL_PER_TEXT_TOKEN = 7  # speech tokens
_KEPT_SHARE = 0.25


class CosyVoice3(SpeechModel):
    traits = Traits(
        CosyLoader,
        config.DEFAULTS,
        CosyOptions,
        settings=TEXT_SETTINGS | {"voice_text", "instruct", "source", "steps", "guidance"},
        output_names=("tokens", "logprobs", "mel"),
        encoded_names=("mel", "tokens"),
        voices_need_weights=False,  # the two ONNX graphs make them
        takes_streamed_text=True,
    )
    languages = ("en", "zh")
    loader: CosyLoader
    options: CosyOptions
    workloads: CosyWorkloads
    sample_rate = SAMPLE_RATE

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        super().__init__(checkpoint, options)
        self._is_synthetic = isinstance(checkpoint, Synthetic)
        self.config, self.workloads = self.loader.config, CosyWorkloads(self)
        self.tokenizer = Tokenizer.stand_in() if self._is_synthetic else Tokenizer.read(checkpoint)
        self.unspoken = re.compile(rf"(?s)\A.*{re.escape(MARKER)}|{self.tokenizer.tags.pattern}")
        if self.tokenizer.size > self.config.lm.text_tokens:
            raise JaxAudioError(
                f"The tokenizer of {self.name} has more tokens than its config. Are both from one model?"
            )
        self.voice_encoder = (voices.StandInVoiceEncoder if self._is_synthetic else voices.VoiceEncoder)(checkpoint)
        self.backends_used: Counter[str] = Counter()  # how many flow solves each backend has run

    def _plan_for(self, batch_size: int) -> MemoryPlan:
        plan = self._plan_without_streams(batch_size)
        kept = self._kept_frames(batch_size) * self._kept_frame_bytes
        return MemoryPlan(plan.resident | {"stream cache": kept}, plan.stages)

    @property
    def _kept_frame_bytes(self) -> int:
        flow, value_bytes = self.config.flow, self.backend.value_bytes(self.loader.widest_storage("flow"))
        return EULER_STEPS * BRANCHES * (2 * flow.depth * flow.heads * flow.head_width * value_bytes + 4 * MEL_BINS)

    def _kept_frames(self, batch_size: int) -> int:
        """The size of the flow's KV cache. It takes a share of the memory that is left over, or none."""
        room = _KEPT_SHARE * (self.budget - self._plan_without_streams(batch_size).peak)
        useful = self.ladders["kept_frames"].up_to_fit(batch_size * LONG_REQUEST)
        return max((rung for rung in useful if rung * self._kept_frame_bytes <= room), default=0)

    def _plan_without_streams(self, batch_size: int) -> MemoryPlan:
        """At the top rung of each ladder."""
        lm, flow, hift, ladders = self.config.lm, self.config.flow, self.config.hift, self.ladders
        flow_storage = self.loader.widest_storage("flow")
        value_bytes, flow_bytes, codec_bytes = map(
            self.backend.value_bytes, (self.weights, flow_storage, self.loader.widest_storage("codec"))
        )

        def rows(ladder: str) -> int:
            return ladders[ladder].up_to_fit(batch_size)[-1]

        cache_row = 2 * lm.layers * lm.key_value_heads * (lm.width // lm.heads) * value_bytes * ladders["capacity"].top
        flow_frames = ladders["frames"].up_to_fit(batch_size * LONG_REQUEST)[-1]
        scores = 0 if self.backend.has_flash(flow_storage, flow.head_width) else 4 * 4 * KEY_BLOCK * flow.heads
        vocoder_frame = 12 * (FRAME_SAMPLES // FFT_HOP) * (hift.width >> len(hift.rates)) * codec_bytes
        resident = {"weights": size_in_bytes(self.loader.part_shapes), "cache": batch_size * cache_row}
        if self.npu is not None:
            resident["npu"] = self.npu.planned_bytes
        stages = {
            "decode": (batch_size + rows("prefill_rows")) * cache_row,  # a move between rungs
            "flow": BRANCHES * flow_frames * (16 * flow.width * flow_bytes + scores),
            "vocoder": rows("codec_rows") * ladders["codec_frames"].top * vocoder_frame,
        }
        return MemoryPlan(resident, stages)

    def _new_recipe(self) -> CosyRecipe:
        rest = self.backends_used, self.npu, self._modulations_at, self._kept_frames(self.batch_size)
        return CosyRecipe(self.programs, self.config, self.ladders, *rest)

    def load(self, networks: Any = None) -> Self:
        if self.npu is not None:
            self.npu.require_device()
        return super().load(networks)

    def _load(self, parts: Collection[str], edits: Edits, read: Read) -> None:
        if self.npu is not None:
            source = EstimatorTensors(self.loader.tensors, read, self._is_synthetic)
            built_from = [tensor for tensor in source.published.values() if tensor in edits]
            if not all(np.array_equal(edits[tensor], source.read(tensor.name)) for tensor in built_from):
                raise JaxAudioError(
                    "The NPU's engines hold the flow's old weights. Save the networks, and run `jaxaudio rknn build`."
                )
        super()._load(parts, edits, read)
        if "flow" in parts:
            # Synthetic weights cannot change, and a GPU rounds their products by their shape.
            at_start = (
                None if self._is_synthetic else np.asarray(self.programs.weights.get("flow").modulations)[0].copy()
            )
            self._tables = self._new_tables(edits, at_start)

    def _new_tables(self, edits: Edits | None = None, at_start: np.ndarray | None = None) -> ModulationTables:
        return ModulationTables(
            self.loader.abstract.flow.modulations, self.loader.flow_reader, self.device, edits, at_start
        )

    @cached_property
    def _tables(self) -> ModulationTables:
        return self._new_tables()

    def _modulations_at(self, times: np.ndarray) -> np.ndarray:
        return self._tables.at(times)

    def _estimator_tensors(self) -> EstimatorTensors:
        return EstimatorTensors(self.loader.tensors, self.loader.flow_reader(), self._is_synthetic)

    @cached_property
    def estimator(self) -> XlaEstimator:
        return XlaEstimator(self.programs, self.ladders["frames"], self._modulations_at)

    @cached_property
    def npu(self) -> Any:
        """The ladder of Rockchip models that runs the estimator, if `rknn` names one."""
        if (folder := self.options.rknn) is None:
            return None
        from jaxaudio.npu import board, ladder, settings

        device = board.Board(settings.core_mask(self.options.rknn_core_mask))
        return ladder.EngineLadder(
            folder, MEL_BINS, lambda: self._estimator_tensors().sha256(), device, self.options.rknn_budget
        )

    def npu_source(self) -> Any:
        """What building and checking NPU engines need. It reads the flow alone, when that is first used."""
        from jaxaudio.npu import contract, test_inputs

        tensors = self._estimator_tensors()

        def graph(frames: int) -> Any:
            import_extra("onnx", "rknn")
            from jaxaudio.models.cosyvoice3.npu_graph import estimator_graph

            return estimator_graph(tensors, frames, wide_blocks())

        @functools.cache
        def in_jax() -> XlaEstimator:
            with jax.default_device(self.device):
                flow = Storage("f32", self.loader.flow_reader()).freeze(self.loader.abstract.flow)
            store = WeightStore(self.device, {"flow": flow})
            store.replace({"flow": lambda: flow})
            every_length = Ladder(range(1, contract.MAX_FRAMES + 1))  # so that XLA is never timed on padding
            return XlaEstimator(Programs(self.backend, store), every_length, self._new_tables().at)

        @functools.cache
        def wide_blocks() -> list[int]:
            return in_jax().wide_blocks(*test_inputs.probe(128, MEL_BINS, 0)[:4])

        def step(*inputs: Any) -> np.ndarray:
            return in_jax().step(*inputs)

        return test_inputs.Estimator(self.name, MEL_BINS, tensors.sha256, graph, step, wide_blocks)

    def voice_names(self) -> list[str]:
        if self._is_synthetic:
            return ["default"]
        return voices.speaker_names(self.loader.speakers) if self.loader.speakers else []

    def _named_voice(self, name: str | None) -> voices.CosyVoice:
        self._check_voice(name)
        if self.loader.speakers is None:
            return self.workloads.even_voice
        return voices.read_speaker(
            self.loader.speakers, name or self.voice_names()[0], self.tokenizer, config.SPEAKERS_FILE
        )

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

    def can_clone(self) -> bool:
        return self._is_synthetic or importlib.util.find_spec("onnxruntime") is not None

    def read_voice(self, source: Recording, text: str | None = None) -> voices.CosyVoice:
        label, opening = label_of(source), b"" if isinstance(source, Audio) else read_bytes(source, 9)
        if isinstance(source, Audio) or not (voices.is_voice_file(opening) or voices.is_speakers_file(opening)):
            voice = self.voice_encoder.voice(source)
        elif voices.is_voice_file(opening):
            voice = voices.read_voice_file(read_bytes(source, voices.MAX_FILE_BYTES), label)
        else:
            file = TorchFile(source if isinstance(source, bytes) else Path(source))
            voice = voices.read_speaker(file, None, self.tokenizer, label)
        return self.voice(voices.checked(voice, self.config.lm.speech_tokens, label), text)

    def script(self, request: SpeechRequest) -> Script:
        check_request(request)
        if request.source is not None:
            return Script()
        return read_script(self._whole_text(request), request, self.tokenizer)

    def text_reader(self) -> Callable[[str, SpeechRequest], Script]:
        return functools.partial(read_script, tokenizer=self.tokenizer)

    def _checked_script(self, request: SpeechRequest, read: Script | None = None) -> Script:
        """Streamed text has none yet."""
        super().check(request)
        if isinstance(request.text, str) and read is None:
            return self.script(request)
        check_request(request)
        return read or Script()

    def check(self, request: SpeechRequest) -> None:
        self._checked_script(request)

    def prepare(
        self,
        request: SpeechRequest,
        stream: bool = False,
        draws: Callable[[int], Draws] | None = None,
        read: Script | None = None,
    ) -> CosyJob:
        """What the request gives decides the mode. `draws`, given a segment's index, replaces the seed's."""
        request, script = request.seeded(), self._checked_script(request, read)
        lm, tokenizer, text = self.config.lm, self.tokenizer, request.text
        whole_voice = self.voice(request.voice, request.voice_text)
        voice, instruction = whole_voice.trimmed(), (request.instruct or "").strip()
        check_prompt("The voice's transcript", voice.text)
        # The language model continues the recording only if it is given the recording's words too.
        transcript = voice.text.strip() if len(voice.tokens) and not instruction else ""
        prompt = prompt_text(transcript, instruction)
        if isinstance(text, str) and MARKER in text:  # the text brings its own system text
            head = text.rpartition(MARKER)[0]
            check_prompt(f"The text before {MARKER}", head)
            if request.split != "upstream":
                prompt, transcript = head + MARKER, ""
            elif not transcript and not instruction:
                prompt = ""
        room = MAX_FRAMES // TOKEN_FRAMES - len(voice.tokens)
        prompts = tokenizer.encode(prompt), voice.tokens.tolist() if transcript else []

        def new_sequence(index: int, segment: TextSegment) -> TokenSequence:
            own = draws(index) if draws else Draws((request.seed or 0, index))
            if isinstance(text, str):
                return TokenSequence(lm, *prompts, segment, own, room)
            return StreamedSequence(lm, *prompts, segment, own, room, marker=tokenizer.encode(MARKER)[0])

        contents: list[Any] = []
        if request.source is not None:
            contents, voice = list(self.voice_encoder.source_tokens(request.source)), whole_voice
        elif isinstance(text, str):
            contents = text_segments(script, request, tokenizer, room)
        segments = Segments(contents, len(contents), script)
        if request.source is None and not isinstance(text, str):
            front_end = None if request.split == "upstream" else FrontEnd(request, None, tokenizer.tags)
            segments = StreamedSegments(text, tokenizer, front_end)
        job = CosyJob(request, stream, segments, self.is_noise, voice, new_sequence)
        if texts := [segment for segment in contents if isinstance(segment, TextSegment)]:
            job.input_tokens = sum(len(segment.ids) for segment in texts)
            job.likely_tokens = [segment.forced_tokens or _USUAL_PER_TEXT_TOKEN * len(segment.ids) for segment in texts]
        if request.steps and self.npu is None and "flow" in self.programs.weights.on_device:
            self.recipe.solver.with_modulations(job.flow_item([], False))  # cached now, it holds up no engine later
        return job

    def _decoding_job(self, value: Any, request: SpeechRequest) -> CosyJob:
        """Tokens have one axis, and a mel two."""
        voice: Any = None
        if is_mel := as_array(value).ndim != 1:
            content = checked_frames("Unless it is tokens of one axis, a mel", value, MEL_BINS)
            if request.voice is not None:
                warn("A mel holds its voice already, so `voice` is not used. To change the voice, give tokens.")
        else:
            content = checked_ids("tokens", value, self.config.lm.speech_tokens)
            voice = self.voice(request.voice).trimmed()
            room = MAX_FRAMES // TOKEN_FRAMES - len(voice.tokens)
            if not 0 < len(content) <= room:
                raise JaxAudioError(f"With this voice, an array takes from 1 to {room:,} tokens, not {len(content):,}.")
        job = CosyJob(request, False, Segments([content], 1), self.is_noise, voice, None)  # type: ignore[arg-type]
        job.likely_tokens = [] if is_mel else [len(content)]
        return job

    def _encoded(self, audio: Any, output: str | None) -> Any:
        def tokens(clips: list[Audio]) -> list[np.ndarray]:
            return [np.concatenate(self.voice_encoder.source_tokens(clip)) for clip in clips]

        if output == "tokens":
            return one_or_many(audio, lambda each: mono_clip(each, SAMPLE_RATE), tokens)
        return one_or_many(audio, lambda each: mono_samples(each, SAMPLE_RATE), functools.partial(map, voices.long_mel))

    def release(self) -> None:
        super().release()
        self.voice_encoder.release()
        if self.npu is not None:
            self.npu.close()


MODEL = CosyVoice3
