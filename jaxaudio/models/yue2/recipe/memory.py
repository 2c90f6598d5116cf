"""An estimate of each stage's memory, from the configs and the ladders."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jaxaudio.models.yue2.config import LMConfig, VaeConfig
from jaxaudio.models.yue2.networks import BOUNDARY_ROWS
from jaxaudio.models.yue2.recipe.acoustic import chunk_frames, song_counts
from jaxaudio.models.yue2.solver import Attention
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.memory import MemoryPlan


class SongSize(NamedTuple):
    """The most that some songs can come to."""

    rows: int
    prefix: int
    frames: int
    songs: int = 1

    @classmethod
    def together(cls, sizes: Iterable["SongSize"]) -> "SongSize":
        rows, prefixes, frames, songs = zip(*sizes, strict=True)
        return cls(sum(rows), max(prefixes), max(frames), sum(songs))


def decodes_audio_beside(backend: Backend, saver: bool) -> bool:
    """The host takes longer over a tile of audio than an accelerator does, which meanwhile works on other songs."""
    return backend.is_accelerator and not saver


@dataclass(frozen=True)
class MemoryEstimate:
    lm: LMConfig
    vae: VaeConfig
    ladders: Mapping[str, Ladder]
    attention: Attention
    weight_bytes: Mapping[str, int]  # of "tokens", "flow" and "codec"
    value_bytes: int  # of one activation or cache entry
    backend: Backend

    def plan(self, size: SongSize, saver: bool) -> MemoryPlan:
        lm, capacities = self.lm, self.ladders["capacity"]
        capacity = capacities.fit(size.prefix + size.frames + 1)
        layer_position = 2 * lm.num_key_value_heads * lm.head_dim * self.value_bytes
        row = lm.num_hidden_layers * layer_position * capacity
        # Songs that wait their turn for the acoustic stage keep their caches.
        waiting = (size.rows - 1) * row

        piece = self.ladders["prefill"].top
        prefill = self._layer(piece) + self._scores(piece, capacities.fit(size.prefix))
        # Moving to another rung, or taking a finished song's cache, holds two copies.
        tokens = 2 * self.ladders["batch"].fit(size.rows) * row + prefill

        def solver(rung: int) -> int:
            """The songs' memory takes the place of their caches, a layer at a time."""
            songs = song_counts(self.ladders, rung, size.rows)[-1]
            keys = songs * self.attention.positions(rung, size.prefix, capacity)
            scores = 0 if self.attention.flash else self._scores(min(rung, self.attention.rows_for(keys)), keys)
            held = (size.rows - songs) * row + max(songs * row, lm.num_hidden_layers * layer_position * keys)
            return held + layer_position * (keys + songs * rung) + self._layer(songs * rung) + scores

        frames = self.ladders["frames"]
        longest = frames.fit(min(size.frames, max(1, chunk_frames(size.prefix))) + BOUNDARY_ROWS)
        latents = max(map(solver, (*frames.up_to_fit(longest), longest)))

        tiles = self.ladders["codec_frames"]
        activation = 4 * self.vae.channels * self.vae.frame_samples * tiles.fit(min(size.frames, tiles.top))
        tile = activation * self.backend.choose({"cpu": 11, "gpu": 4})  # the CPU unrolls seven taps
        is_beside = size.songs > 1 and decodes_audio_beside(self.backend, saver)
        audio = tile + (max(2 * waiting, latents) if is_beside else waiting)

        stages = {"plan and semantic": tokens, "latents": latents, "audio": audio}
        weights = dict(zip(stages, (self.weight_bytes[part] for part in ("tokens", "flow", "codec")), strict=True))
        if saver and self.backend.is_accelerator:
            return MemoryPlan({}, {stage: need + weights[stage] for stage, need in stages.items()})
        return MemoryPlan({f"weights for {stage}": need for stage, need in weights.items()}, stages)

    def _layer(self, rows: int) -> int:
        """What one layer holds at once. The CPU also widens narrow weights for a product of many rows."""
        width, hidden = self.lm.hidden_size, self.lm.intermediate_size
        widened = 0 if self.backend.is_accelerator else 16 * width * hidden
        return rows * (16 * width + 4 * hidden * self.value_bytes) + widened

    def _scores(self, rows: int, keys: int) -> int:
        return 3 * 4 * self.lm.num_attention_heads * rows * keys
