"""The flow's Euler steps on rows that lie end to end, and the arrays that describe one call.

A row is one guidance branch of one request. It has three layouts:

- packed: the frames to solve, with nothing between rows. The blocks work on these.
- keys: all its frames. That is the packed layout, unless a KV cache holds the earlier chunks.
- spaced: the frames to solve, with the margins that the convolutions read on each side.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.models.cosyvoice3.config import LOOKAHEAD_TOKENS, MEL_BINS, SPEAKER_WIDTH, TOKEN_FRAMES, FlowConfig
from jaxaudio.models.cosyvoice3.fused_blocks import FusedBlocks, Vectors
from jaxaudio.models.cosyvoice3.networks import EULER_STEPS, POSITION_TAPS, STRIDES, Flow, token_room
from jaxaudio.models.cosyvoice3.voices import CosyVoice
from jaxaudio.nn.ranges import Even, KeyRanges, attend_ranges, from_pages
from jaxaudio.nn.storage import compute_type
from jaxaudio.nn.stored_linear import with_narrow_biases
from jaxaudio.nn.target import block_names, is_probed, probe, target

BRANCHES = 2
_BEFORE = 2 * (POSITION_TAPS - 1) + 2 * TOKEN_FRAMES  # the two position convolutions, and the token encoder's
_AFTER = LOOKAHEAD_TOKENS * TOKEN_FRAMES


class Schedule(NamedTuple):
    """Another count of steps than the default. It is padded, so that many counts share a program."""

    modulations: Any  # [rung, 6 · depth + 2, width]
    strides: Any  # [rung]
    steps: Any


class Shape(NamedTuple):
    """The room in one call, in frames of all its rows."""

    packed: int
    keys: int
    requests: int
    is_cached: bool
    even: Even = None  # each of so many `rows` has an equal share of the room
    rows: int = 0

    def span(self, frames: int, room: int) -> int:
        """How much of the `room`, which is `packed` or `keys`, a row of so many `frames` takes."""
        return room // self.rows if self.even else frames


class Part(NamedTuple):
    """One request's share of a call."""

    voice: CosyVoice
    tokens: np.ndarray  # with the voice's
    noise: np.ndarray
    guidance: float
    chunked: bool
    first: int  # the cache holds the frames before this one
    end: int
    pages: Sequence[Sequence[int]]  # for each branch, where the cache has its chunks; empty without one


class Layout(NamedTuple):
    speakers: Any  # [requests, speaker]
    # Spaced:
    tokens: Any
    cond: Any
    owners: Any  # the request, or −1 in the unconditioned branch
    sources: Any  # the place among the keys, or −1 outside a row
    # Packed:
    noise: Any
    positions: Any  # in its row, or −1 on padding
    places: Any  # in the spaced layout
    starts: Any  # of the keys that each frame sees
    ends: Any
    twins: Any  # [branches, packed]: the same frame in each branch
    guidance: Any
    # With a cache, the page of each chunk of the packed layout, and of the keys:
    written: Any
    read: Any


def laid_out(parts: Sequence[Part], shape: Shape, chunk: int) -> Layout:
    spaced = shape.packed + BRANCHES * shape.requests * (_BEFORE + _AFTER)
    layout = Layout(
        speakers=np.zeros((shape.requests, SPEAKER_WIDTH), np.float32),
        tokens=np.full(token_room(spaced), -1, np.int32),
        cond=np.zeros((spaced, MEL_BINS), np.float32),
        owners=np.full(spaced, -1, np.int32),
        sources=np.full(spaced, -1, np.int32),
        noise=np.zeros((shape.packed, MEL_BINS), np.float32),
        positions=np.full(shape.packed, -1, np.int32),
        places=np.full(shape.packed, -1, np.int32),
        starts=np.full(shape.packed, shape.keys, np.int32),
        ends=np.full(shape.packed, shape.keys, np.int32),
        twins=np.tile(np.arange(shape.packed, dtype=np.int32), (BRANCHES, 1)),
        guidance=np.zeros(shape.packed, np.float32),
        written=np.full(shape.packed // chunk * shape.is_cached, -1, np.int32),
        read=np.full(shape.keys // chunk * shape.is_cached, -1, np.int32),
    )
    if shape.even:  # padding sees its row's first key
        layout.starts[:] = np.repeat(np.arange(0, shape.keys, shape.keys // shape.rows), shape.packed // shape.rows)
        layout.ends[:] = layout.starts + 1
    packed = key = space = 0
    for request, part in enumerate(parts):
        positions, read = np.arange(part.first, part.end), np.arange(max(0, part.first - _BEFORE), part.end)
        reach = np.minimum((positions // chunk + 1) * chunk, part.end) if part.chunked else part.end
        span = shape.span(len(positions), shape.packed)
        twins = packed + span * np.array([[0], [len(part.pages) - 1]]) + np.arange(len(positions))
        for branch, own_pages in enumerate(part.pages):
            own, zero = slice(packed, packed + len(positions)), space + _BEFORE - part.first
            layout.noise[own], layout.guidance[own] = part.noise[part.first : part.end], part.guidance
            layout.positions[own], layout.places[own], layout.twins[:, own] = positions, zero + positions, twins
            layout.starts[own], layout.ends[own], layout.sources[zero + read] = key, key + reach, key + read
            if shape.is_cached:
                layout.written[own.start // chunk : own.stop // chunk] = own_pages[part.first // chunk :]
                layout.read[key // chunk : (key + part.end) // chunk] = own_pages
            if branch == 0:
                tokens, mel = part.tokens[read[0] // TOKEN_FRAMES :], part.voice.mel[read[0] : part.end]
                layout.tokens[(zero + read[0]) // TOKEN_FRAMES :][: len(tokens)] = tokens
                layout.cond[zero + read[0] :][: len(mel)] = mel
                layout.owners[zero + read], layout.speakers[request] = request, part.voice.embedding
            packed, key, space = packed + span, key + shape.span(part.end, shape.keys), zero + part.end + _AFTER
    return layout


class FlowCache(NamedTuple):
    """Pages of one chunk of one row, each [steps, pages, chunk, ...]."""

    x: jax.Array
    blocks: list[tuple[jax.Array, jax.Array]]  # keys and values


def blank_cache(flow: Flow, pages: int) -> FlowCache:
    config: FlowConfig = flow.config
    leading, inner = (EULER_STEPS, pages, config.chunk_frames), config.heads * config.head_width
    types = [compute_type(block.value.storage) for block in flow.estimator.blocks]
    blocks = [(jnp.zeros((*leading, inner), dtype), jnp.zeros((*leading, inner), dtype)) for dtype in types]
    return FlowCache(jnp.zeros((*leading, MEL_BINS), jnp.float32), blocks)


def _kept(new: jax.Array, pool: jax.Array, step: jax.Array, layout: Layout) -> jax.Array:
    """The `pool` with this step's packed frames in their pages."""
    # A GPU writes 16-bit values atomically, unless it knows that no two indices are equal.
    written = jnp.where(layout.written < 0, pool.shape[1] + jnp.arange(len(layout.written)), layout.written)
    chunks = new.reshape(-1, *pool.shape[2:]).astype(pool.dtype)
    return pool.at[step, written].set(chunks, mode="drop", unique_indices=True)


def solve(
    flow: Flow,
    cache: FlowCache | None,
    layout: Layout,
    schedule: Schedule | None,
    vectors: Vectors | None,
    *,
    even: Even,
    rows: int,
) -> tuple[Any, jax.Array]:
    """Of the frozen flow: the cache, and the mel [packed, mel].

    With no `schedule` the count of steps is a constant, which a GPU need not read back. Given
    `vectors`, Hopper runs `FusedBlocks`.
    """
    target().has_large_products = True
    estimator, guidance = with_narrow_biases(flow.estimator), layout.guidance[:, None]
    mu, spks = flow.encoder(layout.tokens[None], layout.speakers, len(layout.cond))
    mu, spks = (jnp.where(layout.owners[:, None] < 0, 0, each) for each in (mu, spks[None, layout.owners]))
    ranges = KeyRanges.of(layout.starts, layout.ends, rows or BRANCHES * len(layout.speakers) + 1, even)
    table, strides, steps = schedule or (flow.modulations, jnp.asarray(STRIDES), EULER_STEPS)
    fused = None
    if vectors and target().matrix_kernels and not is_probed(block_names("dit", len(vectors))):
        fused, ranges = FusedBlocks(estimator, table, vectors, layout.positions), ranges.without_padding()

    def euler_step(step: jax.Array, state: tuple[FlowCache, jax.Array]) -> tuple[FlowCache, jax.Array]:
        def attention(queries: jax.Array, keys: jax.Array, values: jax.Array, pools: Any) -> tuple[jax.Array, Any]:
            if not cache:
                return attend_ranges(queries[0], keys[0], values[0], ranges)[None], pools
            pools = _kept(keys, pools[0], step, layout), _kept(values, pools[1], step, layout)
            keys, values = (pool.reshape(-1, pool.shape[2], *queries.shape[2:]) for pool in pools)
            return attend_ranges(queries[0], keys, values, ranges, pages)[None], pools

        (x_pool, pools), x = state
        whole = x
        if cache:
            x_pool, count = _kept(x, x_pool, step, layout), x_pool.shape[1]
            pages = jnp.where(layout.read < 0, len(x_pool) * count, step * count + layout.read)
            whole = from_pages(x_pool.reshape(-1, *x_pool.shape[2:]), pages)
        h = estimator.embed(whole[None, layout.sources], mu, layout.cond[None], spks, layout.sources[:, None] >= 0)
        h = jnp.where(layout.positions[:, None] >= 0, h[:, layout.places], 0)
        if fused:
            velocity, pools = fused.velocity(h, step, attention, pools)
        else:
            velocity, pools = estimator.velocity(h, layout.positions[None], table[step], attention, pools)
        given, blank = velocity[0, layout.twins]
        x += strides[step] * ((1 + guidance) * given - guidance * blank)
        return FlowCache(x_pool, pools), probe("flow.step", x[None])[0]

    with jax.named_scope("flow.solve"):
        none: Any = FlowCache(None, [(None, None)] * len(estimator.blocks))  # type: ignore[arg-type, list-item]
        return jax.lax.fori_loop(0, steps, euler_step, (cache or none, layout.noise))
