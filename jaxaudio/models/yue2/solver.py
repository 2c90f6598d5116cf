"""`Stacks.flow` as the solver runs it: for songs side by side, whose keys stay in place between evaluations.

The solver's memory has the layout of a KV cache, with a row for each song. The token stack's keys come first. Each
evaluation writes the latents' keys straight after them, so that one length hides all the padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxaudio.models.yue2.decoding import LONGEST_USUAL_PREFIX
from jaxaudio.models.yue2.networks import BOUNDARY_ROWS, AcousticStack
from jaxaudio.nn.attention import KeyValues, attend_whole, heads_first
from jaxaudio.nn.norms import RMSNorm
from jaxaudio.nn.target import target
from jaxaudio.nn.transformer import Cache
from jaxaudio.runtime.ladder import Ladder

_SCORE_BYTES = 128 << 20
_PREFIXES = Ladder([LONGEST_USUAL_PREFIX])


@dataclass(frozen=True)
class Attention:
    flash: bool
    tile_rows: int | None  # of queries, without flash
    heads: int
    has_kernel: bool = False  # Hopper's, which reads the latents' keys where they are made, and needs no room for them

    def rows_for(self, keys: int) -> int:
        return self.tile_rows or 1 << (max(1, _SCORE_BYTES // (4 * self.heads * keys)).bit_length() - 1)

    def positions(self, rung: int, prefix: int, capacity: int) -> int:
        """Of the memory. Flash attention skips the padding, so there one size serves every usual prefix."""
        cached = _PREFIXES.fit(prefix) + rung if self.flash else capacity
        return cached if self.has_kernel else cached + rung


class Counts(NamedTuple):
    """For each song."""

    cached: Any  # positions of the token stack
    frames: Any


def layer_memory(caches: Sequence[KeyValues], cached: jax.Array, positions: int) -> KeyValues:
    """From one layer of each song's cache. Attention multiplies hidden values by zero, so they must be finite."""

    def joined(*halves: jax.Array) -> jax.Array:
        real = (jnp.where(jnp.arange(x.shape[1])[:, None] < cached[song], x, 0) for song, x in enumerate(halves))
        edges = [(0, 0, 0), (0, positions - halves[0].shape[1], 0), (0, 0, 0)]
        return jax.lax.pad(jnp.concatenate(list(real)), jnp.zeros((), halves[0].dtype), edges)

    return jax.tree.map(joined, *caches)


def velocity(
    networks: tuple[AcousticStack, RMSNorm],
    memory: Cache,
    counts: Counts,
    latents: jax.Array,
    time: jax.Array,
    attention: Attention,
) -> tuple[jax.Array, Cache]:
    """`latents` [songs, rung, latent] has each song's frames from row 1. Past them, the velocity may be anything."""
    (stack, norm), rows = networks, counts.frames + BOUNDARY_ROWS
    x = stack.embed(latents, time[None], counts.frames)
    if attention.has_kernel and target().matrix_kernels:
        from jaxaudio.nn.qwen_kernels.layers import can_run, layers_beside

        if can_run(stack.transformer, x.shape[1], memory):
            return stack.leave(norm(layers_beside(stack.transformer, x, memory, counts.cached, rows))), memory
    x, memory = stack.transformer(x, memory, counts.cached, partial(_attend_in_place, rows=rows, attention=attention))
    return stack.leave(norm(x)), memory


def _attend_in_place(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    memory: KeyValues,
    positions: jax.Array,
    *,
    rows: jax.Array,
    attention: Attention,
) -> tuple[jax.Array, KeyValues]:
    (songs, time, shared, width), cached = keys.shape, positions[:, 0]

    def written(old: jax.Array, new: jax.Array) -> jax.Array:
        if attention.has_kernel:  # which cannot serve this program, and has left no room
            old = jnp.pad(old, ((0, 0), (0, time), (0, 0)))
        for song in range(songs):
            own = heads_first(new[song : song + 1]).astype(old.dtype)
            old = jax.lax.dynamic_update_slice(old, own, (song * shared, cached[song], 0))
        return old

    both = KeyValues(written(memory.keys, keys), written(memory.values, values))
    # With each key head as a row of the batch, the memory needs no transposing.
    grouped = heads_first(queries.reshape(songs, time, shared, -1)).reshape(songs * shared, time, -1, width)
    seen, tile_rows = jnp.repeat(cached + rows, shared), attention.rows_for(songs * both.keys.shape[1])
    mixed = attend_whole(grouped, both.keys[:, :, None], both.values[:, :, None], seen, attention.flash, tile_rows)
    mixed = mixed.reshape(songs, shared, time, -1).swapaxes(1, 2).reshape(songs, time, -1)
    return mixed, memory if attention.has_kernel else both
