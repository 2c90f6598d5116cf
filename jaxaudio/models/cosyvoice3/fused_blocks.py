"""The estimator's blocks on Hopper, as five launches each: four products, and attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxaudio.models.cosyvoice3.networks import EPS, Attention, DiT, Flow
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import target

Vectors = list[list[jax.Array]]  # for each product of each block, what every step's modulation makes of it


def can_fuse(estimator: DiT) -> bool:
    """The products read the residual stream before it is normalised, which needs the range of bfloat16."""
    config = estimator.config
    layers = [layer for b in estimator.blocks for layer in (b.query, b.key, b.value, b.out, b.up, b.down)]
    is_bfloat16 = all(isinstance(layer, StoredLinear) and layer.storage == "bf16" for layer in layers)
    return is_bfloat16 and config.head_width == 64 and config.width % 256 == config.heads % 4 == 0


def vectors_of(flow: Flow, table: jax.Array | None) -> Vectors:
    """For the modulations in `table`, or else those of the default steps."""
    from jaxaudio.nn.hopper.products import normed_vectors, residual_vectors

    @partial(jax.jit, inline=True)  # the blocks share one trace
    def of_block(block: Any, own: jax.Array, next_scale: jax.Array) -> list[jax.Array]:
        def through(layers: Sequence[Any], shift: jax.Array, scale: jax.Array) -> jax.Array:
            return jnp.concatenate([normed_vectors(1 + scale, shift, x.weight.values, x.bias) for x in layers], 2)

        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = own.swapaxes(0, 1)
        return [
            through([block.query, block.key, block.value], shift, scale),
            residual_vectors(gate, block.out.bias, 1 + mlp_scale),
            through([block.up], mlp_shift, mlp_scale),
            residual_vectors(mlp_gate, block.down.bias, 1 + next_scale),
        ]

    steps = flow.modulations if table is None else table
    # No product reads what the last block scales, so any gain serves it.
    return [of_block(b, steps[:, 6 * i : 6 * i + 6], steps[:, 6 * i + 7]) for i, b in enumerate(flow.estimator.blocks)]


class FusedBlocks:
    """`DiT.velocity` for one packed row. Frames at negative `positions` come last, and cost nothing."""

    def __init__(self, estimator: Any, table: jax.Array, vectors: Vectors, positions: jax.Array) -> None:
        from jaxaudio.nn.hopper.products import in_whole_tiles

        self._estimator, self._table, self._vectors, self._count = estimator, table, vectors, (positions >= 0).sum()
        rates = jnp.stack([-estimator.frequencies, estimator.frequencies], 1).ravel()
        self._rotation = in_whole_tiles(positions.astype(jnp.float32)), rates

    def velocity(
        self, h: jax.Array, step: jax.Array, attention: Attention, memories: Sequence[Any]
    ) -> tuple[jax.Array, list[Any]]:
        from jaxaudio.nn.hopper import products

        work, kept = jnp.stack([self._count, step]), []
        launch = {"work": work, "multiprocessors": target().likely_multiprocessors}
        normed = partial(products.normed_products, eps=EPS, **launch)
        added = partial(products.residual_product, **launch)
        stream = products.Residual.of(h[0], 1 + self._table[step, 1])
        for block, vectors, memory in zip(self._estimator.blocks, self._vectors, memories, strict=True):
            weights = [layer.weight.values for layer in (block.query, block.key, block.value)]
            heads = normed(stream, weights, vectors[0], rotation=self._rotation)
            queries, keys, values = (x.reshape(*h.shape[:2], -1, 64) for x in heads)
            mixed, memory = attention(queries, keys, values, memory)
            stream = added(stream, mixed[0], block.out.weight.values, vectors[1])
            (hidden,) = normed(stream, [block.up.weight.values], vectors[2], rotation=None)
            stream = added(stream, hidden, block.down.weight.values, vectors[3])
            kept.append(memory)
        return self._estimator.project(stream.values[None], self._table[step]), kept
