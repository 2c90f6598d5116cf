"""What the kernels that use Hopper's matrix units share: tiles of 16-bit values in shared memory, 64 wide."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith, memref

WIDTH = 64  # one row of a tile is the 128 bytes over which addresses are swizzled
STRIP = 8  # the columns of which each thread holds two
MATRIX = plgpu.Layout.WGMMA
ROWS, COLUMNS = MATRIX.reduce(1), MATRIX.reduce(0)  # of a value for each row, and for each column
SETTINGS = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)
TILED = _TILING, _SWIZZLE = plgpu.TilingTransform((8, WIDTH)), plgpu.SwizzleTransform(128)
load: Any = plgpu.load  # JAX 0.10, whose types CI checks, has another signature and never runs these


class Views(NamedTuple):
    """Of the same bytes."""

    copied: Any  # the copy engine's. Unlike a tiled view, it can start at any row of an array.
    tiled: Any  # the matrix units' and the registers'
    plain: Any  # without the swizzle, so that single rows can be copied out
    eights: Any  # the same in tiles, [..., rows / 8, 1, 8, 64], for `from_row`


def shared_tiles(leading: tuple[int, ...], dtype: Any) -> Any:
    """Scratch memory [*leading, 64], which a kernel reads as `Views(*memory)`."""
    views = [plgpu.SMEM((*leading, WIDTH), dtype, transforms=view) for view in ((_SWIZZLE,), TILED, ())]
    return plgpu.RefUnion(*views, plgpu.SMEM((*leading[:-1], leading[-1] // 8, 1, 8, WIDTH), dtype))


def from_row(views: Views, slot: jax.Array, first: jax.Array, rows: int) -> Any:
    """A tiled view from any row, where Pallas takes only every eighth. The swizzle is by address, so it holds."""
    shifted = views.eights.at[slot, : rows // 8, :, pl.ds(first, 8)]
    return replace(shifted, transforms=(*shifted.transforms, _SWIZZLE.undo(shifted), _TILING.undo(shifted)))


def spread(vector: jax.Array, axis: int, like: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(vector, like.shape, [axis])


def read(ref: Any, layout: Any = MATRIX) -> jax.Array:
    """From memory that is not tiled. A vector's layout is `ROWS` or `COLUMNS`."""
    return load(ref, layout=layout, optimized=False)


def write(ref: Any, values: jax.Array, layout: Any = MATRIX) -> None:
    """To memory that is not tiled. Unlike an assignment, it neither reads the old values nor waits for other warps."""
    store = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    store(lambda _, place, values: values.store_untiled(place, optimized=False))(ref, values)


def write_first_rows(ref: Any, values: jax.Array, layout: Any = MATRIX) -> None:
    """As many as `ref` has."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def store(_: Any, place: Any, values: Any) -> None:
        def store_one(value: Any, index: tuple[Any, ...]) -> None:
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, index[0], mgpu.c(ref.shape[0], index[0].type))):
                memref.store(value, place, index)

        values.foreach(store_one)

    store(ref, values)
