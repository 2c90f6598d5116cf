"""A decode step's layers on Hopper, for up to 64 rows: four products and two norms, around attention.

Reading the weights takes all the time, so every multiprocessor gets a share of them. A product with few outputs splits
its inputs too, and the next norm adds up the parts.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaudio.nn.attention import KeyValues
from jaxaudio.nn.block import Activation
from jaxaudio.nn.hopper.matrix import COLUMNS, SETTINGS, STRIP, WIDTH, read, spread, write_first_rows
from jaxaudio.nn.hopper.pipeline import HEIGHT, tiles
from jaxaudio.nn.norms import LayerNorm
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import target

_MOST_SPLITS, _MOST_COLUMNS = 8, 256
_START = 25_000  # the values that a multiprocessor could read in the time that a block takes to start
_DEPTH, _RING_BYTES = 256, 192 << 10  # inputs in a turn, and the room for turns in flight


def can_run(rows: int, blocks: Sequence[Any], dtype: Any) -> bool:
    def is_plain(layer: Any) -> bool:
        has_type = isinstance(layer, StoredLinear) and layer.weight.values.dtype == dtype
        return has_type and all(size % (2 * WIDTH) == 0 and size >= _DEPTH for size in layer.weight.values.shape)

    def fits(block: Any) -> bool:
        others = [block.out, *block.up, block.down]
        is_usual = len(block.qkv) == len(block.up) == 1 and all(map(is_plain, [*block.qkv, *others]))
        return is_usual and all(layer.bias is None for layer in others)

    return target().matrix_kernels and rows % STRIP == 0 and rows <= HEIGHT and all(map(fits, blocks))


def _turns(inputs: int, splits: int) -> int:
    """Of each split. Past the last input, the copy engine gives zeros."""
    return pl.cdiv(inputs, splits * _DEPTH)


def _share(rows: int, outputs: int, inputs: int, branches: int, most_splits: int) -> tuple[int, int]:
    """A block's columns, and the splits, with which the busiest multiprocessor and the next norm read least."""

    def cost(choice: tuple[int, int]) -> int:
        columns, splits = choice
        waves = pl.cdiv(outputs // columns * splits, target().likely_multiprocessors)
        return waves * (_START + (branches * columns + rows) * _turns(inputs, splits) * _DEPTH) + 2 * splits * outputs

    columns = (count for count in range(STRIP, _MOST_COLUMNS // branches + 1, STRIP) if outputs % count == 0)
    return min(itertools.product(columns, range(1, most_splits + 1)), key=cost)


def _multiply(activation: Activation | None, x: Any, weight: Any, bias: Any, out: Any, *scratch: Any) -> None:
    """The matrix units take 64 rows. Those past the real ones are whatever follows in the ring, and are not stored."""
    x_slots, weight_slots, has_arrived = scratch
    (stages, height, _), (splits, rows, outputs) = weight_slots.shape, out.shape
    split, columns = jax.lax.axis_index("split"), outputs * height // weight.shape[0]
    first, turns = jax.lax.axis_index("block") * columns, _turns(x.shape[1], splits)

    def fetch(turn: jax.Array) -> None:
        slot, inputs = jax.lax.rem(turn, stages), pl.ds((split * turns + turn) * _DEPTH, _DEPTH)
        for branch in range(height // columns):
            source, place = pl.ds(branch * outputs + first, columns), pl.ds(branch * columns, columns)
            plgpu.copy_gmem_to_smem(weight.at[source, inputs], weight_slots.at[slot, place], has_arrived.at[slot])
        plgpu.copy_gmem_to_smem(x.at[:, inputs], x_slots.at[pl.ds(slot * rows, rows)], has_arrived.at[slot])

    def multiply(product: Any) -> jax.Array:
        @pl.loop(0, turns)
        def _(turn: jax.Array) -> None:
            plgpu.barrier_wait(has_arrived.at[slot := jax.lax.rem(turn, stages)])
            plgpu.wgmma(product, x_slots.at[pl.ds(slot * rows, HEIGHT)], weight_slots.at[slot].transpose((1, 0)))
            plgpu.wgmma_wait(0)
            pl.when(turn + stages < turns)(lambda: fetch(turn + stages))

        return product[...]

    pl.loop(0, stages)(fetch)
    offset = None if bias is None else read(bias.at[pl.ds(first, columns)], COLUMNS).astype(jnp.float32)
    y = pl.run_scoped(multiply, plgpu.ACC((HEIGHT, height), jnp.float32))
    y = y if offset is None else y + spread(offset, 1, y)
    if activation:
        y = activation.function(y[:, :columns]) * y[:, columns:] if activation.gated else activation.function(y)
    write_first_rows(out.at[split, :, pl.ds(first, columns)], y.astype(out.dtype))


def _product(x: jax.Array, layer: Any, activation: Activation | None = None, in_parts: bool = False) -> jax.Array:
    """[parts, rows, out], in float32 unless it has an `activation`."""
    (rows, inputs), weight, branches = x.shape, layer.weight.values, 1 + bool(activation and activation.gated)
    outputs = len(weight) // branches
    columns, splits = _share(rows, outputs, inputs, branches, _MOST_SPLITS if in_parts else 1)
    height, room = branches * columns, _RING_BYTES // (_DEPTH * x.dtype.itemsize) - (HEIGHT - rows)
    stages = min(_turns(inputs, splits), room // (rows + height))

    def thin_product(*refs: Any) -> None:
        _multiply(activation, *refs)

    slots = tiles(((stages - 1) * rows + HEIGHT, _DEPTH), x.dtype), tiles((stages, height, _DEPTH), x.dtype)
    return plgpu.kernel(
        thin_product,
        out_type=jax.ShapeDtypeStruct((splits, rows, outputs), x.dtype if activation else jnp.float32),
        scratch_types=[*slots, plgpu.Barrier(num_arrivals=branches + 1, num_barriers=stages)],
        grid=(outputs // columns, splits),
        grid_names=("block", "split"),
        compiler_params=SETTINGS,
    )(x, weight, layer.bias)


def _norm_row(eps: float, terms: Any, gain: Any, offset: Any, total: Any, normed: Any) -> None:
    row, gain, offset = jax.lax.axis_index("row"), gain[...], None if offset is None else offset[...]
    total[row] = x = reduce(add, (term[part, row] for term in terms for part in range(term.shape[0])))
    x = x if offset is None else x - x.sum() * (1 / len(x))
    x = x * jax.lax.rsqrt((x * x).sum() * (1 / len(x)) + eps) * gain
    normed[row] = (x if offset is None else x + offset).astype(normed.dtype)


def _add_and_norm(x: jax.Array, parts: jax.Array | None, norm: Any, dtype: Any) -> list[jax.Array]:
    """`x` [rows, width] with the `parts` of a product added, and its norm."""

    def thin_norm(*refs: Any) -> None:
        _norm_row(norm.eps, *refs)

    return plgpu.kernel(
        thin_norm,
        out_type=[jax.ShapeDtypeStruct(x.shape, each) for each in (jnp.float32, dtype)],
        grid=(len(x),),
        grid_names=("row",),
        compiler_params=SETTINGS,
    )([x[None]] if parts is None else [x[None], parts], norm.weight, norm.bias if isinstance(norm, LayerNorm) else None)


def layers(
    attend: Any, blocks: Sequence[Any], x: jax.Array, positions: Any, caches: Sequence[KeyValues]
) -> Iterator[tuple[jax.Array, KeyValues]]:
    """The result and the cache of each block in turn. XLA drops the sums that nothing reads."""

    @partial(jax.jit, inline=True)  # the layers share one trace
    def layer(block: Any, x: jax.Array, parts: jax.Array | None, positions: Any, cache: KeyValues) -> Any:
        x, normed = _add_and_norm(x[:, 0], parts, block.attention_norm, cache.keys.dtype)
        mixed, cache = attend(block, _product(normed, block.qkv[0])[0], positions, cache)
        x, normed = _add_and_norm(x, _product(mixed, block.out, in_parts=True), block.mlp_norm, normed.dtype)
        hidden = _product(normed, block.up[0], block.activation)[0]
        return x[:, None], _product(hidden, block.down, in_parts=True), cache

    parts = None
    for block, cache in zip(blocks, caches, strict=True):
        x, parts, cache = layer(block, x, parts, positions, cache)
        yield x + parts.sum(0)[:, None], cache
