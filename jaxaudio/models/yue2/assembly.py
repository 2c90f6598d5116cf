"""YuE2 as a `Model`: its checkpoint, memory plan, programs and engine."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model, PackStage
from jaxaudio.models.yue2 import options as defaults
from jaxaudio.models.yue2.acoustic import Acoustic, Attention
from jaxaudio.models.yue2.codec import Codec
from jaxaudio.models.yue2.decoder import Prefiller, TokenDecoder
from jaxaudio.models.yue2.engine import SongEngine, SongJob, with_guidance_rows
from jaxaudio.models.yue2.lora import Adapters
from jaxaudio.models.yue2.memory import Needs, Size
from jaxaudio.models.yue2.networks import FlowNetwork, token_networks
from jaxaudio.models.yue2.options import SongOptions
from jaxaudio.models.yue2.packs import PACK_STAGES
from jaxaudio.models.yue2.preparation import Preparation
from jaxaudio.models.yue2.request import SongRequest
from jaxaudio.models.yue2.residency import Residency
from jaxaudio.models.yue2.song import SongResult
from jaxaudio.models.yue2.sources import LM_REPO, LM_REVISION, TOKENIZER, WEIGHTS, Source, Sources, is_yue2
from jaxaudio.models.yue2.tokenizer import PLAN, SEMANTIC, Tokenizer
from jaxaudio.models.yue2.vae import VaeHalf
from jaxaudio.nn.attention import has_flash
from jaxaudio.nn.storage import compute_type, size_in_bytes
from jaxaudio.nn.target import tracing_for
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.memory import MemoryPlan
from jaxaudio.runtime.program import CompileTask
from jaxaudio.weights.checkpoint import Checkpoint, Hub, Synthetic
from jaxaudio.weights.loading import Survey, Weights, survey

Constructors = dict[str, Callable[[Weights], Any]]
_MINUTE = Size(rows=1, prefix=1500, frames=1500)  # the benchmark's song
_FULL_SONG = Size(rows=2, prefix=5000, frames=9000)


class Stages(NamedTuple):
    residency: Residency
    prefiller: Prefiller
    decoders: dict[str, TokenDecoder]
    acoustic: Acoustic
    codec: Codec


class Assembly(Model):
    family = "yue2"
    request_type = SongRequest
    options_type = SongOptions
    options: SongOptions

    def __init__(self, checkpoint: Checkpoint, options: SongOptions) -> None:
        super().__init__(checkpoint, options)
        self.sources = Sources(checkpoint, options.vae)
        self.lm_config, self.vae_config, self.generation_config = self.sources.configs()
        if self.lm_config.latent_dim != self.vae_config.latent_dim:
            raise JaxAudioError(f"The two models of {self.name} differ in latent_dim. Are they a pair?")
        self.sample_rate = self.vae_config.sample_rate
        tile = defaults.CPU_TILE_FRAMES if self.on_cpu else defaults.ACCELERATOR_TILE_FRAMES
        self.tile_frames = options.vae_tile_frames or min(tile, self.vae_config.decode_core_frames)
        self.ladders["tile"] = self.ladders["tile"].ending_at(self.tile_frames + 2 * self.vae_config.halo)
        self.ladders["capacity"] = Ladder(rung + -rung % options.cache_alignment for rung in self.ladders["capacity"])
        self.attention = Attention(self._uses_flash(), options.attention_tile_rows, self.lm_config.num_attention_heads)

    def _uses_flash(self) -> bool:
        with tracing_for(self.programs.plain_target()):
            possible = has_flash(compute_type(self.weights), self.lm_config.head_dim)
        if self.options.attention == "flash" and not possible:
            raise JaxAudioError("Flash attention needs an NVIDIA GPU from Ampere on, and not f32. Use attention=auto.")
        return possible and self.options.attention != "eager"

    @classmethod
    def published(cls, name: str) -> Checkpoint | None:
        return Hub(name, LM_REPO, LM_REVISION) if name in ("yue2", LM_REPO) else None

    @classmethod
    def names(cls) -> list[str]:
        return ["yue2"]

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return is_yue2(checkpoint)

    def default_storage(self) -> tuple[str, str]:
        """The transformer is published in bfloat16. The VAE needs the three more bits of float16."""
        return "bf16", "f16" if self.device.platform == "gpu" else "f32"

    def default_rungs(self) -> dict[str, tuple[int, ...]]:
        return dict(defaults.RUNGS.get(self.device.platform, defaults.ACCELERATOR_RUNGS))

    def contents(self) -> tuple[list[str], list[str]]:
        self.sources.state_licence()
        return self.sources.contents()

    def pack_stages(self) -> Mapping[str, PackStage]:
        return PACK_STAGES

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self.checkpoint, Synthetic):
            return Tokenizer.of_bytes()
        return Tokenizer.read(self.checkpoint.file(self.sources.lm.name(TOKENIZER)), may_be_short=self.is_noise)

    @cached_property
    def requests(self) -> Preparation:
        frame_rate = self.sample_rate / self.vae_config.frame_samples
        return Preparation(self.tokenizer, self.generation_config, frame_rate, self.lm_config.latent_dim)

    @cached_property
    def weight_files(self) -> list[tuple[Source, Constructors, Survey]]:
        """The language model's and the VAE's: where it is, how each of its parts is built, and what they take."""
        lm: Any = {"config": self.lm_config, "storage": self.weights, "packed": self.options.packed_projections}
        half = partial(VaeHalf, config=self.vae_config, storage=self.codec_weights)
        files: list[tuple[Source, Constructors]] = [
            (self.sources.lm, {"tokens": partial(token_networks, **lm), "flow": partial(FlowNetwork, **lm)}),
            (self.sources.vae, {name: partial(half, name=name) for name in ("decoder", "encoder")}),
        ]
        return [(source, parts, survey(partial(_build_all, parts))) for source, parts in files]

    @cached_property
    def _part_shapes(self) -> dict[str, Any]:
        return {name: part for _, _, surveyed in self.weight_files for name, part in surveyed.network.items()}

    @cached_property
    def _needs(self) -> Needs:
        weight_bytes = {name: size_in_bytes(part) for name, part in self._part_shapes.items()}
        value_bytes = np.dtype(compute_type(self.weights, self.device.platform)).itemsize
        configs = self.lm_config, self.vae_config
        return Needs(*configs, self.ladders, self.attention, weight_bytes, value_bytes, self.on_cpu)

    @cached_property
    def memory_saver(self) -> bool:
        if self.options.memory_saver is not None:
            return self.options.memory_saver
        return not self.on_cpu and self._needs.plan(_FULL_SONG, saver=False).peak > self.budget

    def plan_for_size(self, size: Size) -> MemoryPlan:
        return self._needs.plan(size, self.memory_saver)

    def plan_for(self, batch_size: int) -> MemoryPlan:
        """For songs of a minute. Longer ones are checked as they come, and fewer of them run together."""
        return self.plan_for_size(_MINUTE._replace(rows=batch_size))

    @cached_property
    def stages(self) -> Stages:
        residency = Residency(self.programs, self._part_shapes, self.memory_saver)
        prefiller = Prefiller(residency, self.ladders["prompt"])
        decoders = {phase.name: TokenDecoder(phase, residency, prefiller, self.ladders) for phase in (PLAN, SEMANTIC)}
        acoustic = Acoustic(residency, prefiller, self.ladders, self.attention)
        codec = Codec(residency, self.vae_config, self.ladders["tile"], self.tile_frames)
        return Stages(residency, prefiller, decoders, acoustic, codec)

    def _load(self) -> None:
        adapters = Adapters(self.options.lora, self.weight_files[0][2].shapes)
        self.sources.state_licence()
        builders: dict[str, Callable[[], Any]] = {}
        with ThreadPoolExecutor() as pool:
            checks = []
            for source, parts, surveyed in self.weight_files:
                weights = adapters.applied_to(source.checkpoint.weights(source.name(WEIGHTS), surveyed))
                builders |= {name: partial(construct, weights) for name, construct in parts.items()}
                checks.append(pool.submit(source.check_digest))
            self.stages.residency.builders = builders
            for part in ("tokens", "flow", "decoder"):  # the encoder loads when it is first used
                with self.stages.residency.holding(part):
                    pass
            for check in checks:
                check.result()

    def check(self, request: SongRequest) -> None:
        self.prepare(request)

    def prepare(self, request: SongRequest, stream: bool = False, earlier: SongResult | None = None) -> SongJob:
        """`earlier` holds stages that are finished already."""
        if stream:
            raise JaxAudioError("A song cannot be streamed: its audio is made last, from all its codes.")
        if not isinstance(request, SongRequest):
            raise JaxAudioError(f"{self.name} makes songs, so it takes a SongRequest, not {type(request).__name__}.")
        request = self.requests.with_defaults(request)
        song = self.requests.begun(request) if earlier is None else self.requests.continued(earlier, request)
        size, input_tokens = self.requests.size(song)
        self.plan_for_size(size).require(
            self.budget,
            f"A song of up to {size.frames:,} codes after {size.prefix:,} tokens",
            "Lower semantic_sampling.max_tokens, use narrower weights, or raise the budget.",
        )
        return SongJob(replace(song, model=self.name, is_noise=song.is_noise or self.is_noise), size, input_tokens)

    def _new_engine(self, batches: Ladder) -> SongEngine:
        return SongEngine(self, batches)

    def compile_tasks(self, batches: Ladder) -> Iterator[CompileTask]:
        batches = with_guidance_rows(batches)
        yield from self.stages.codec.compile_tasks()
        yield from self.stages.acoustic.compile_tasks()
        yield from self.stages.prefiller.compile_tasks(self.ladders["capacity"])
        for decoder in self.stages.decoders.values():
            yield from decoder.compile_tasks(batches)
        for decoder in self.stages.decoders.values():
            yield from decoder.slot_tasks(batches)

    def workload(self, seed: int, seconds: float | None = None) -> SongRequest:
        request = SongRequest("folk, warm vocal", "[Verse]\nRain on the road", seed=seed, force_seconds=seconds or 60.0)
        # Each digit is one token, in any vocabulary.
        spare = _MINUTE.prefix - len(self.tokenizer.prefix(request, np.zeros(0, np.int32)))
        return replace(request, abc=("1234567890" * spare)[:spare])


def _build_all(parts: Constructors, weights: Weights) -> dict[str, Any]:
    return {name: construct(weights) for name, construct in parts.items()}
