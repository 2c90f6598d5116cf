"""What the kernels that use Hopper's matrix units share: tiles of 16-bit values in shared memory, 64 wide."""

from typing import Any, NamedTuple

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

WIDTH = 64  # one row of a tile is the 128 bytes over which addresses are swizzled
MATRIX = plgpu.Layout.WGMMA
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
