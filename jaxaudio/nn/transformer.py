"""The pre-norm transformer that all three families decode with."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaudio.nn.attention import KeyValues, attend_after, attend_cached
from jaxaudio.nn.block import Block, Heads
from jaxaudio.nn.chain.recorder import can_chain, chained_layers
from jaxaudio.nn.freeze import Storage
from jaxaudio.nn.rope import Rotation, rope_frequencies
from jaxaudio.nn.storage import compute_type
from jaxaudio.nn.target import block_names, is_probed_inside, probe_block, target

Cache = tuple[KeyValues, ...]  # one entry per layer
# (queries, keys, values, the layer's memory, positions) to (mixed values, the memory to keep)
Attention = Callable[[jax.Array, jax.Array, jax.Array, Any, jax.Array], tuple[jax.Array, Any]]


class Transformer(nnx.Module):
    """Layers are unrolled and hold separate arrays: scanning over stacked weights copies them on every step."""

    def __init__(self, name: str, heads: Heads, blocks: Sequence[Block], storage: str = "f32") -> None:
        self.name = name  # in profiles and captures
        self.heads = heads
        self.blocks = nnx.List(blocks)
        self.storage = storage  # which sets the type of the whole cache, even if some blocks have their own

    def frozen(self, storage: Storage) -> "Transformer":
        return Transformer(self.name, self.heads, [storage.freeze(block) for block in self.blocks], storage.kind)

    def layer_names(self) -> list[str]:
        return block_names(self.name, len(self.blocks))

    def blank_cache(self, batch: int, capacity: int, flat: bool = False) -> Cache:
        dtype, kv_heads, width = compute_type(self.storage), self.heads.key_values, self.heads.width
        sizes = (1, capacity, kv_heads * width) if flat else (kv_heads, capacity, width)
        return tuple(KeyValues.zeros(batch, *sizes, dtype) for _ in self.blocks)

    def __call__(
        self,
        x: jax.Array,
        memory: Sequence[Any],
        starts: jax.Array,
        attention: Attention = attend_cached,
        shared: jax.Array | None = None,
    ) -> tuple[jax.Array, tuple[Any, ...]]:
        """Run `x` [batch, time, width], from the positions `starts` [batch], or at [batch, time]. No final norm.

        `shared` [batch, 2] names a row whose cache begins as this row's does, and for how many positions.
        """
        positions = starts if starts.ndim == 2 else starts[:, None] + jnp.arange(x.shape[1])
        frequencies = rope_frequencies(self.heads.rope_base, self.heads.width)
        rotation = Rotation.at(positions, frequencies, self.heads.rope_adjacent)
        x = x.astype(jnp.float32)  # the residual stream gathers every layer's rounding, so it stays wide
        has_kernels, shows_inside = False, is_probed_inside(self.name, len(self.blocks))
        if target().kernels and attention is attend_cached and x.shape[1] == 1 and not shows_inside:
            from jaxaudio.nn.kernels.step import can_step, layer_steps

            has_kernels = can_step(self.heads, memory[0])

        def suits_kernels(pair: tuple[Block, Any]) -> bool:
            """They round activations to the cache's type, so a block that computes in another is left to XLA."""
            return has_kernels and compute_type(pair[0].out.storage) == pair[1].keys.dtype

        def layer(block: Block, x: jax.Array, memory: Any) -> tuple[Any, ...]:
            with jax.named_scope(f"{self.name}.attention"):
                mixed, memory = attention(*(heads := block.project(x, self.heads, rotation)), memory, positions)
                middle = x + (attended := block.out(mixed))
            with jax.named_scope(f"{self.name}.mlp"):
                output = middle + (fed := block.feed_forward(middle))
            return output, memory, *((x, *heads, attended, fed) if shows_inside else ())

        # Tracing is most of a short run's start-up. Layers of one storage type are alike, and share one trace.
        run_layer = jax.jit(layer, inline=True)

        def layers(x: jax.Array) -> Iterator[tuple[Any, ...]]:
            for on_kernels, pairs in groupby(zip(self.blocks, memory, strict=True), suits_kernels):
                if on_kernels:
                    blocks, caches = zip(*pairs, strict=True)
                    with jax.named_scope(f"{self.name}.step"):
                        if can_chain(len(x), blocks, self.heads, caches):
                            results = chained_layers(blocks, x, self.heads, caches, starts)
                        else:
                            results = list(layer_steps(blocks, x, self.heads, rotation, caches, starts, shared))
                    x = results[-1][0]
                    yield from results
                else:
                    for block, layer_memory in pairs:
                        yield (result := run_layer(block, x, layer_memory))
                        x = result[0]

        return self._gathered(layers(x))

    def _gathered(self, layers: Iterable[tuple[Any, ...]]) -> tuple[jax.Array, tuple[Any, ...]]:
        results = [(probe_block(f"{self.name}.{i}", x, inside), kept) for i, (x, kept, *inside) in enumerate(layers)]
        return results[-1][0], tuple(memory for _, memory in results)

    def teacher_forced(
        self, x: jax.Array, positions: jax.Array, visible: jax.Array, before: Cache | None = None
    ) -> tuple[jax.Array, Cache]:
        """With no cache. Returns each layer's keys and values too.

        `visible` [batch, time or 1, keys] covers the keys of `before`, then those of `x`.
        """
        memory = before or [None] * len(self.blocks)
        return self(x, memory, positions, partial(attend_after, visible=visible))
