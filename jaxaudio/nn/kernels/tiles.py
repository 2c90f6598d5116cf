"""How a block's 128 threads hold arrays in their registers."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector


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

    def row_products(self, rows: jax.Array, x: jax.Array) -> jax.Array:
        """float32 [tile rows]: each of `rows` times the vector `x`. Both are of one 16-bit type, in vectors of 8."""
        if not self.is_compiled:
            return (rows.astype(jnp.float32) * x.astype(jnp.float32)).sum(axis=1)
        result = plgpu.ShapeDtypeStruct(rows.shape[:1], jnp.float32, self._layout(0))

        @plgpu.inline_mgpu(arg_types=(self._layout(None), self._layout(1)), return_type=result)
        def multiply(_: Any, rows: Any, x: Any) -> Any:
            total, layout = _share_of_product(rows, x), result.layout.to_mgpu()
            for power in range((self.tile.columns // self.tile.vector).bit_length() - 1):
                total = arith.addf(total, utils.shfl_bfly(total, 1 << power))
            values = np.full(layout.registers_shape(result.shape), None, object)
            values.fill(vector.broadcast(ir.VectorType.get((1,), total.type), total))
            return mgpu.FragmentedArray(_registers=values, _layout=layout, _is_signed=None)

        return multiply(rows, x)


def _share_of_product(rows: Any, x: Any) -> Any:
    """A thread's share of its row's product, by the matrix units, which need an eighth of the instructions.

    They multiply 16 x 16 by 16 x 8 values, held four threads to a row of the first and to a column of the second. So
    the two diagonals of the result are the sums of what each four threads hold, and the rest is thrown away.
    """
    f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
    kind = str(x.mlir_dtype)
    code = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
    code += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"

    def pairs(values: Any) -> list[Any]:
        words = vector.bitcast(ir.VectorType.get((4,), i32), values)
        return [llvm.extractelement(words, utils.c(index, i32)) for index in range(4)]

    sums = [[utils.c(0, f32)] * 4 for _ in range(4)]  # two for each diagonal, so that no product waits for the last
    for index, (weights, inputs) in enumerate(zip(rows.registers.flat, x.registers.flat, strict=True)):
        a, b = pairs(weights), pairs(inputs)
        for half in range(2):
            place, kinds = 2 * (index % 2) + half, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
            operands = [a[0], a[2], a[1], a[3], *b[2 * half : 2 * half + 2], *sums[place]]
            made = llvm.inline_asm(llvm.StructType.get_literal([f32] * 4), operands, code, kinds, has_side_effects=True)
            sums[place] = [llvm.extractvalue(f32, made, [entry]) for entry in range(4)]  # type: ignore[arg-type]
    # Thread 4g + t has columns 2t and 2t + 1 of rows g and g + 8.
    lane = arith.remui(utils.thread_idx(), utils.c(32, i32))
    row, column = arith.divui(lane, utils.c(4, i32)), arith.muli(arith.remui(lane, utils.c(4, i32)), utils.c(2, i32))
    share = utils.c(0, f32)
    for odd in range(2):
        both = functools.reduce(arith.addf, (sums[place][2 * (place % 2) + odd] for place in range(4)))
        is_diagonal = arith.cmpi(arith.CmpIPredicate.eq, row, arith.addi(column, utils.c(odd, i32)))
        share = arith.select(is_diagonal, both, share)
    return share
