"""What `jaxaudio.load("yue2")` returns."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.models.yue2.acoustic import completed
from jaxaudio.models.yue2.assembly import Assembly
from jaxaudio.models.yue2.engine import SongJob
from jaxaudio.models.yue2.preparation import check_latents
from jaxaudio.models.yue2.request import SongRequest
from jaxaudio.models.yue2.song import SongResult

Start = SongRequest | SongResult | Mapping[str, Any] | None
TRUNCATED = "The score or the song reached max_tokens before the model ended it, so it may be cut short."


class YuE2(Assembly):
    """Each method starts from a request, its JSON form, or an earlier result. `settings` are a request's fields."""

    def run(self, start: Start = None, **settings: Any) -> SongResult:
        """Every stage that is not finished yet, as far as the request's `stop_after`."""
        return _warned(self.engine.run([self._job(start, settings)]))[0]

    def run_batch(self, starts: Iterable[Start], **settings: Any) -> list[SongResult]:
        """Many songs together, with `settings` applied to each. Results come in the same order.

        If some fail, the rest still finish, and the `BatchError` holds their results.
        """
        return _warned(self.engine.run_each(starts, lambda start: self._job(start, settings)))

    def plan(self, start: Start = None, **settings: Any) -> SongResult:
        """The score: the result's `abc`."""
        return self.run(start, **settings | {"stop_after": "plan"})

    def generate_semantic(self, plan: Start = None, **settings: Any) -> SongResult:
        """The semantic codes: the result's `codes`."""
        return self.run(plan, **settings | {"stop_after": "semantic"})

    def synthesize_latents(self, semantic: Start = None, **settings: Any) -> np.ndarray:
        """The latents, float32 [frames, 64]."""
        latents = self.run(semantic, **settings | {"stop_after": "latents"}).latents
        assert latents is not None
        return latents

    def decode_audio(self, latents: np.ndarray) -> Audio:
        latents = np.asarray(latents)
        check_latents(latents, self.vae_config.latent_dim)
        samples = completed(self.stages.codec.decode(latents))
        return Audio(np.clip(samples, -1, 1, out=samples), self.sample_rate, is_noise=self.is_noise)

    def encode_audio(self, audio: Audio | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of the latents of stereo samples [time, 2]. The mean decodes as it is."""
        rate, samples = (audio.sample_rate, audio.samples) if isinstance(audio, Audio) else (self.sample_rate, audio)
        samples, config = np.asarray(samples), self.vae_config
        fits = samples.shape[1:] == (config.audio_channels,) and len(samples) >= config.frame_samples
        if rate != self.sample_rate or not fits or samples.dtype.kind != "f" or not np.isfinite(samples).all():
            raise JaxAudioError(
                f"The encoder takes finite float samples at {self.sample_rate} Hz, "
                f"of shape [{config.frame_samples} or more, {config.audio_channels}]."
            )
        mean, spread = np.split(completed(self.stages.codec.encode(samples)), 2, axis=1)
        return mean, np.logaddexp(spread, np.float32(0)) + np.float32(1e-4)

    def _job(self, start: Start, settings: dict[str, Any]) -> SongJob:
        earlier = start if isinstance(start, SongResult) else None
        given = replace(earlier.request, stop_after=None) if earlier else start or {}
        if not isinstance(given, SongRequest | Mapping):
            raise JaxAudioError('Give a SongRequest, an earlier result, or settings: run(style="...", lyrics="...").')
        fields = given.to_json() if isinstance(given, SongRequest) else given
        return self.prepare(SongRequest.from_json({**fields, **settings}, None), earlier=earlier)


def _warned(songs: list[SongResult]) -> list[SongResult]:
    if any(song.truncated for song in songs):
        warn(TRUNCATED)
    return songs
