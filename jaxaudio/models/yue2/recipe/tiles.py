"""The VAE over a whole song, in overlapping tiles whose cores join without a seam."""

from collections.abc import Iterator
from functools import reduce

import jax
import numpy as np

from jaxaudio.audio.sound import check_finite
from jaxaudio.models.yue2.codec import VaeHalf, downsampled_length, upsampled_length
from jaxaudio.models.yue2.config import VaeConfig
from jaxaudio.runtime.ladder import Ladder, padded
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.runtime.stages import Work


class Codec:
    def __init__(self, programs: Programs, config: VaeConfig, tiles: Ladder, core: int) -> None:
        """A tile is `core` frames and a halo on each side."""
        self._config, self._tiles, self._core = config, tiles, core
        self.sample_rate = config.sample_rate
        self._programs = {
            "decoder": programs.add("audio", VaeHalf.__call__, "codec"),
            "encoder": programs.add("encode", VaeHalf.__call__, "encoder"),
        }

    def decode(self, latents: np.ndarray, core: int | None = None, peak: float = np.inf) -> Work:
        """[frames, latent] to samples [time, channels], clipped at `peak`."""
        config = self._config
        length = int(reduce(upsampled_length, reversed(config.strides), len(latents)))  # type: ignore[arg-type]
        samples = np.empty((length, config.audio_channels), np.float32)
        return self._tiled("decoder", latents, 1, samples, config.frame_samples, core or self._core, peak)

    def encode(self, samples: np.ndarray) -> Work:
        """[time, channels] to [frames, 2 * latent]: the mean, then the spread before its softplus."""
        config = self._config
        frames = int(reduce(downsampled_length, config.strides, len(samples)))  # type: ignore[arg-type]
        moments = np.empty((frames, 2 * config.latent_dim), np.float32)
        return self._tiled("encoder", samples, config.frame_samples, moments, 1, self._core, np.inf)

    def _tiled(
        self, half: str, source: np.ndarray, rate: int, result: np.ndarray, result_rate: int, core: int, peak: float
    ) -> Work:
        """A rate is an array's entries per frame."""
        halo, starts = self._config.halo, range(0, -(-len(result) // result_rate), core)

        def started(start: int) -> jax.Array:
            tile = source[max(0, start - halo) * rate : (start + core + halo) * rate].astype(np.float32)
            rung = self._tiles.fit(-(-len(tile) // rate))
            made = self._programs[half](padded(tile, rung * rate)[None], np.array([len(tile)], np.int32))
            made.copy_to_host_async()
            return made

        upcoming = started(0)
        yield 0, len(starts)  # other stages may queue their work before this one waits
        for done, start in enumerate(starts, 1):
            tile = upcoming
            if done < len(starts):  # an accelerator works on the next tile while the host copies this one
                upcoming = started(start + core)
            place = result[start * result_rate : (start + core) * result_rate]
            check_finite(own := np.asarray(tile)[0, min(start, halo) * result_rate :][: len(place)])
            np.clip(own, -peak, peak, out=place)
            yield done, len(starts)
        return result

    def compile_tasks(self) -> Iterator[CompileTask]:
        for rung in self._tiles:
            yield self._programs["decoder"].task(
                np.zeros((1, rung, self._config.latent_dim), np.float32), np.zeros(1, np.int32)
            )
