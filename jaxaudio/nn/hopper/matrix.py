"""What the kernels that use Hopper's matrix units share: tiles of 16-bit values in shared memory, 64 wide."""

from typing import Any, NamedTuple

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

WIDTH = 64  # one row of a tile is the 128 bytes over which addresses are swizzled
STRIP = 8  # the columns of which each thread holds two
MATRIX = plgpu.Layout.WGMMA
ROWS, COLUMNS = MATRIX.reduce(1), MATRIX.reduce(0)  # of a value for each row, and for each column
SETTINGS = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)
load: Any = plgpu.load  # JAX 0.10, whose types CI checks, has another signature and never runs these


class Views(NamedTuple):
    """Of the same bytes."""

    copied: Any  # the copy engine's. Unlike a tiled view, it can start at any row of an array.
    tiled: Any  # the matrix units' and the registers'
    plain: Any  # without the swizzle, so that single rows can be copied out


def shared_tiles(leading: tuple[int, ...], dtype: Any) -> Any:
    """Scratch memory [*leading, 64], which a kernel reads as `Views(*memory)`."""
    swizzle = plgpu.SwizzleTransform(128)
    views = (swizzle,), (plgpu.TilingTransform((8, WIDTH)), swizzle), ()
    return plgpu.RefUnion(*(plgpu.SMEM((*leading, WIDTH), dtype, transforms=view) for view in views))


def spread(vector: jax.Array, axis: int, like: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(vector, like.shape, [axis])


def read(ref: Any, layout: Any = MATRIX) -> jax.Array:
    """From memory that is not tiled. A vector's layout is `ROWS` or `COLUMNS`."""
    return load(ref, layout=layout, optimized=False)


def write(ref: Any, values: jax.Array, layout: Any = MATRIX) -> None:
    """To memory that is not tiled. Unlike an assignment, it neither reads the old values nor waits for other warps."""
    store = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    store(lambda _, place, values: values.store_untiled(place, optimized=False))(ref, values)
