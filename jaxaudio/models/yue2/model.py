"""What `jaxaudio.load("yue2")` returns."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.models.base import Model
from jaxaudio.models.stage_arrays import as_array, checked_frames, one_or_many
from jaxaudio.models.traits import Traits
from jaxaudio.models.yue2.config import (
    DEFAULTS,
    TILE_FRAMES,
    TOKENIZER,
    SongOptions,
)
from jaxaudio.models.yue2.loader import SongLoader
from jaxaudio.models.yue2.recipe.memory import MemoryEstimate, SongSize
from jaxaudio.models.yue2.recipe.prompts import Prompts
from jaxaudio.models.yue2.recipe.stages import SongJob, SongRecipe
from jaxaudio.models.yue2.recipe.tiles import Codec
from jaxaudio.models.yue2.request import OTHER_KEYS, SongRequest
from jaxaudio.models.yue2.solver import Attention
from jaxaudio.models.yue2.song import SongResult
from jaxaudio.models.yue2.text import Tokenizer
from jaxaudio.nn.storage import size_in_bytes
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.memory import MemoryPlan
from jaxaudio.runtime.stages import completed
from jaxaudio.weights.checkpoint import Checkpoint, Synthetic

Start = SongRequest | SongResult | Mapping[str, Any] | None
TRUNCATED = "The score or the song reached max_tokens before the model ended it, so it may be cut short."
_MINUTE = SongSize(rows=1, prefix=1500, frames=1500)  # the benchmark's song
FULL_SONG = SongSize(rows=2, prefix=5000, frames=9000)  # six minutes, with guidance


class YuE2(Model):
    """The song model. A song starts from a request, its JSON form or an earlier result. `settings` replace fields."""

    traits = Traits(
        SongLoader,
        DEFAULTS,
        SongOptions,
        SongRequest,
        text_field="lyrics",
        other_keys=OTHER_KEYS,
        characters_per_second=6,
    )
    options: SongOptions
    loader: SongLoader

    def __init__(self, checkpoint: Checkpoint, options: SongOptions) -> None:
        super().__init__(checkpoint, options)
        self.lm_config, self.vae_config = self.loader.lm_config, self.loader.vae_config
        self.sample_rate = self.vae_config.sample_rate
        tile = self.backend.choose(TILE_FRAMES)
        self.tile_frames = options.vae_tile_frames or min(tile, self.vae_config.decode_core_frames)
        self.ladders["codec_frames"] = self.ladders["codec_frames"].ending_at(
            self.tile_frames + 2 * self.vae_config.halo
        )
        self.ladders["capacity"] = Ladder(rung + -rung % options.cache_alignment for rung in self.ladders["capacity"])
        flash, heads = self._uses_flash(), self.lm_config.num_attention_heads
        self.attention = Attention(flash, options.attention_tile_rows, heads, flash and self.backend.matrix_kernels)

    def _uses_flash(self) -> bool:
        possible = self.backend.has_flash(self.weights, self.lm_config.head_dim)
        if self.options.attention == "flash" and not possible:
            raise JaxAudioError("Flash attention needs an NVIDIA GPU from Ampere on, and not f32. Use attention=auto.")
        return possible and self.options.attention != "eager"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self.checkpoint, Synthetic):
            return Tokenizer.of_bytes()
        return Tokenizer.read(self.checkpoint.file(self.loader.sources.lm.name(TOKENIZER)), may_be_short=self.is_noise)

    @cached_property
    def prompts(self) -> Prompts:
        frame_rate = self.sample_rate / self.vae_config.frame_samples
        return Prompts(self.tokenizer, self.loader.generation_config, frame_rate, self.lm_config.latent_dim)

    @cached_property
    def _estimate(self) -> MemoryEstimate:
        weight_bytes = {name: size_in_bytes(part) for name, part in self.loader.part_shapes.items()}
        value_bytes = self.backend.value_bytes(self.weights)
        configs = self.lm_config, self.vae_config
        return MemoryEstimate(*configs, self.ladders, self.attention, weight_bytes, value_bytes, self.backend)

    @cached_property
    def _saves_memory(self) -> bool:  # type: ignore[override]
        if self.options.memory_saver is not None:
            return self.options.memory_saver
        return self.backend.is_accelerator and self._estimate.plan(FULL_SONG, saver=False).peak > self.budget

    def plan_for_size(self, size: SongSize) -> MemoryPlan:
        return self._estimate.plan(size, self._saves_memory)

    def _plan_for(self, batch_size: int) -> MemoryPlan:
        """For songs of a minute. Longer ones are checked as they come, and fewer of them run together."""
        return self.plan_for_size(_MINUTE._replace(rows=batch_size, songs=batch_size))

    def _new_recipe(self) -> SongRecipe:
        def fits(size: SongSize) -> bool:
            return self.plan_for_size(size).peak <= self.budget

        codec = Codec(self.programs, self.vae_config, self.ladders["codec_frames"], self.tile_frames)
        return SongRecipe(self.programs, self.ladders, self.attention, codec, fits, self._saves_memory)

    def load(self, networks: Any = None) -> Self:
        self.loader.adapters  # noqa: B018  (a bad adapter should fail before the weights are fetched)
        return super().load(networks)

    def check(self, request: SongRequest) -> None:
        self.prepare(request)

    def prepare(
        self, request: SongRequest, stream: bool = False, earlier: SongResult | None = None, codes: Any = None
    ) -> SongJob:
        """`earlier` holds stages that are finished already, and `codes` are as in `generate_semantic`."""
        if stream:
            raise JaxAudioError("A song cannot be streamed: its audio is made last, from all its codes.")
        if not isinstance(request, SongRequest):
            raise JaxAudioError(f"{self.name} makes songs, so it takes a SongRequest, not {type(request).__name__}.")
        request = self.prompts.with_defaults(request)
        song = self.prompts.song(request, earlier, codes)
        size, input_tokens = self.prompts.size(song)
        self.plan_for_size(size).require(
            self.budget,
            f"A song of up to {size.frames:,} codes after {size.prefix:,} tokens",
            "Lower semantic_sampling.max_tokens, use narrower weights, or raise the budget.",
        )
        return SongJob(
            replace(song, model=self.name, is_noise=song.is_noise or self.is_noise), size, input_tokens, self.prompts
        )

    def workload(self, seed: int, seconds: float | None = None) -> SongRequest:
        request = SongRequest("folk, warm vocal", "[Verse]\nRain on the road", seed=seed, force_seconds=seconds or 60.0)
        # Each digit is one token, in any vocabulary.
        spare = _MINUTE.prefix - len(self.tokenizer.prefix(request, np.zeros(0, np.int32)))
        return replace(request, abc=("1234567890" * spare)[:spare])

    def run(self, start: Start = None, **settings: Any) -> SongResult:
        """Run every stage that is not finished yet, as far as the request's `stop_after`."""
        return _warned(self.engine.run([self._job(start, settings)]))[0]

    def run_batch(self, starts: Iterable[Start], **settings: Any) -> list[SongResult]:
        """Make many songs together, with `settings` applied to each. Results come in the same order.

        If some fail, the rest still finish, and the `BatchError` holds their results.
        """
        return _warned(self.engine.run_each(starts, lambda start: self._job(start, settings)))

    def plan(self, start: Start = None, **settings: Any) -> SongResult:
        """Run the first stage only. The result's `abc` is the score."""
        return self.run(start, **settings | {"stop_after": "plan"})

    def generate_semantic(self, plan: Start = None, *, codes: Any = None, **settings: Any) -> SongResult:
        """Run as far as the second stage. The result's `codes` are the semantic codes.

        With `codes`, whole numbers from 0 to 32767, the song begins with those and the model continues it. They count
        towards `force_seconds`, `min_tokens` and `max_tokens`. Only the plan of an earlier result is then kept, and
        another `seed` gives another continuation. `run` and `run_batch` take `codes` too.
        """
        return self.run(plan, **settings | {"codes": codes, "stop_after": "semantic"})

    def synthesize_latents(self, semantic: Start = None, **settings: Any) -> np.ndarray:
        """Run as far as the third stage, and return its latents: float32 [frames, 64]."""
        latents = self.run(semantic, **settings | {"stop_after": "latents"}).latents
        assert latents is not None
        return latents

    def decode_audio(self, latents: Any) -> Any:
        """Turn latents [frames, 64] into 48 kHz stereo `Audio` with the VAE. A list of them gives a list."""
        check = partial(checked_frames, "latents", width=self.vae_config.latent_dim)
        return one_or_many(latents, check, partial(map, self._decoded))

    def _decoded(self, latents: np.ndarray) -> Audio:
        return Audio(completed(self.recipe.codec.decode(latents, peak=1)), self.sample_rate, is_noise=self.is_noise)

    def encode_audio(self, audio: Any) -> Any:
        """Encode audio as the latents' mean and standard deviation, each [frames, 64]. Decode the mean to hear it.

        `audio` is a stereo `Audio` or samples [time, 2], at 48 kHz. A list gives a list of pairs.
        """
        return one_or_many(audio, self._stereo_samples, partial(map, self._encoded))

    def _stereo_samples(self, audio: Any) -> np.ndarray:
        rate, samples = (audio.sample_rate, audio.samples) if isinstance(audio, Audio) else (self.sample_rate, audio)
        samples, config = as_array(samples), self.vae_config
        fits = samples.shape[1:] == (config.audio_channels,) and len(samples) >= config.frame_samples
        if rate != self.sample_rate or not fits or samples.dtype.kind != "f" or not np.isfinite(samples).all():
            raise JaxAudioError(
                f"The encoder takes finite float samples at {self.sample_rate} Hz, "
                f"of shape [{config.frame_samples} or more, {config.audio_channels}]."
            )
        return samples

    def _encoded(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, spread = np.split(completed(self.recipe.codec.encode(samples)), 2, axis=1)
        return mean, np.logaddexp(spread, np.float32(0)) + np.float32(1e-4)

    def _job(self, start: Start, settings: dict[str, Any]) -> SongJob:
        earlier = start if isinstance(start, SongResult) else None
        given = replace(earlier.request, stop_after=None) if earlier else start or {}
        if not isinstance(given, SongRequest | Mapping):
            raise JaxAudioError('Give a SongRequest, an earlier result, or settings: run(style="...", lyrics="...").')
        fields = given.to_json() if isinstance(given, SongRequest) else given
        fields = {**fields, **settings}
        codes = fields.pop("codes", None)
        return self.prepare(SongRequest.from_json(fields, None), earlier=earlier, codes=codes)


def _warned(songs: list[SongResult]) -> list[SongResult]:
    if any(song.truncated for song in songs):
        warn(TRUNCATED)
    return songs


MODEL = YuE2
