"""How a block's 128 threads hold arrays in their registers."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import vector


class Tile(NamedTuple):
    """Each thread loads `vector` neighbours at once. A row lies within one warp, so summing it needs no barrier."""

    rows: int
    columns: int
    vector: int

    @classmethod
    def across(cls, width: int, vector: int) -> "Tile":
        """The widest tile that divides rows of `width`."""
        lanes = math.gcd(width // vector, 32)
        return cls(128 // lanes, lanes * vector, vector)


@dataclass(frozen=True)
class Registers:
    """Arrays that are laid out by one tile. An `axis` says that the array is a vector along that axis of the tile."""

    tile: Tile
    is_compiled: bool

    def _layout(self, axis: int | None) -> Any:
        rows, columns, width = self.tile
        tiling = plgpu.Tiling(((rows, columns), (rows // 4, columns), (width,)))
        whole = mgpu.TiledLayout(tiling, (-5,), (-3, -2), -1, _check_canonical=False).canonicalize()
        layout = plgpu.Layout.TILED(whole.tiling, whole.warp_dims, whole.lane_dims, whole.vector_dim)
        return layout if axis is None else layout.reduce(1 - axis)

    def cast(self, x: jax.Array, axis: int | None = None) -> jax.Array:
        return plgpu.layout_cast(x, self._layout(axis)) if self.is_compiled else x

    def load(self, ref: Any, axis: int | None = None) -> jax.Array:
        # Only JAX 0.10, which never compiles the kernels, also wants an index.
        return plgpu.load(ref, layout=self._layout(axis), optimized=False) if self.is_compiled else ref[...]  # type: ignore[call-arg]

    def store(self, ref: Any, x: jax.Array, axis: int) -> None:
        """A short vector. Pallas's own store refuses one that does not fill its 32-byte sectors."""
        if not self.is_compiled:
            ref[...] = x.astype(ref.dtype)
            return
        store = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), self._layout(axis)))
        store(lambda _, place, values: values.store_untiled(place, optimized=False))(ref, x.astype(ref.dtype))

    def spread(self, x: jax.Array, axis: int, shape: tuple[int, ...]) -> jax.Array:
        """A vector along `axis`, repeated along the other."""
        return self.cast(jax.lax.broadcast_in_dim(x, shape, (axis,)))

    def row_numbers(self) -> jax.Array:
        if not self.is_compiled:
            return jnp.arange(self.tile.rows)
        return plgpu.broadcasted_iota(jnp.int32, (self.tile.rows,), 0, layout=self._layout(0))

    def swap_neighbours(self, x: jax.Array) -> jax.Array:
        """In a vector along the columns, entries 2j and 2j + 1 change places."""
        if not self.is_compiled:
            return x.reshape(-1, 2)[:, ::-1].reshape(-1)
        layout, order = self._layout(1), [index ^ 1 for index in range(self.tile.vector)]

        @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout))
        def swap(_: Any, x: Any) -> Any:
            return x._pointwise(lambda values: vector.shuffle(values, values, order))

        return swap(x)
