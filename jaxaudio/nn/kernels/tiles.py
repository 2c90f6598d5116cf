"""How a block's 128 threads hold arrays in their registers."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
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

from jaxaudio.nn import int4
from jaxaudio.nn.kernels.barriers import collective_assembly

Pairs = list[Any]  # eight 16-bit values, in four registers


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
        return self._products(self._layout(None), lambda rows: map(_words, rows.registers.flat), rows, x)

    def packed_row_products(self, rows: Any, x: jax.Array) -> jax.Array:
        """The same for int4 `rows` in shared memory, before their scales. `x` is bfloat16."""
        if not self.is_compiled:
            return self.row_products(int4.unpack(rows[...]), x)
        return self._products(plgpu.RefType(), functools.partial(_unpacked, self.tile), rows, x)

    def _products(self, kind: Any, read: Callable[[Any], Iterable[Pairs]], rows: Any, x: jax.Array) -> jax.Array:
        result = plgpu.ShapeDtypeStruct(rows.shape[:1], jnp.float32, self._layout(0))

        @plgpu.inline_mgpu(arg_types=(kind, self._layout(1)), return_type=result)
        def multiply(_: Any, rows: Any, x: Any) -> Any:
            total, layout = _share_of_product(read(rows), x), result.layout.to_mgpu()
            for power in range((self.tile.columns // self.tile.vector).bit_length() - 1):
                total = arith.addf(total, utils.shfl_bfly(total, 1 << power))
            values = np.full(layout.registers_shape(result.shape), None, object)
            values.fill(vector.broadcast(ir.VectorType.get((1,), total.type), total))
            return mgpu.FragmentedArray(_registers=values, _layout=layout, _is_signed=None)

        return multiply(rows, x)


def _words(values: Any) -> Pairs:
    i32 = ir.IntegerType.get_signless(32)
    words = vector.bitcast(ir.VectorType.get((4,), i32), values)
    return [llvm.extractelement(words, utils.c(index, i32)) for index in range(4)]


def _unpacked(tile: Tile, rows: Any) -> Iterator[Pairs]:
    """A thread's eight weights from each tile of int4 `rows`, as bfloat16.

    A small number in the low bits of 128.0 adds itself to it, so nothing needs converting. Every step is exact.
    """
    i8, i32 = (ir.IntegerType.get_signless(bits) for bits in (8, 32))
    row_bytes, lanes, start = rows.type.shape[1], tile.columns // tile.vector, utils.memref_ptr(rows)
    width, number = int4.padded_width(row_bytes), functools.partial(utils.c, ty=i32)
    row, lane = (split(utils.thread_idx(), number(lanes)) for split in (arith.divui, arith.remui))
    row_start = arith.muli(row, number(row_bytes))
    word_at = arith.addi(row_start, arith.muli(lane, number(4)))
    multiplier_at = arith.addi(row_start, arith.divui(lane, number(int4.GROUP // tile.vector)))

    def load(kind: Any, at: Any, offset: int) -> Any:
        return llvm.load(kind, utils.getelementptr(start, [arith.addi(at, number(offset))], i8))

    def ptx(code: str, *operands: Any) -> Any:
        places = ", ".join(f"${index}" for index in range(len(operands) + 1))
        return llvm.inline_asm(i32, operands, code.format(places), "=r" + ",r" * len(operands))

    def twice(value: float) -> Any:
        return number(int(np.full(2, value, jnp.bfloat16).view(np.int32)[0]))

    fma = functools.partial(ptx, "fma.rn.bf16x2 {};")
    for column in range(0, width, tile.columns):
        byte = arith.extui(i32, load(i8, multiplier_at, width // 2 + column // int4.GROUP))
        biased = arith.addi(arith.muli(byte, number(0x10001)), twice(128))
        multiplier = fma(biased, twice(1), twice(-128 - int4.MULTIPLIER_BIAS))
        offset, word = fma(multiplier, twice(-128 - int4.LEVEL_BIAS), twice(0)), load(i32, word_at, column // 2)
        shifted = (arith.shrui(word, number(bits)) for bits in (0, 4, 8, 12))
        levels = (ptx("lop3.b32 {}, 0xEA;", each, number(0x000F000F), twice(128)) for each in shifted)  # a & b | c
        yield [fma(pair, multiplier, offset) for pair in levels]


def _share_of_product(rows: Iterable[Pairs], x: Any) -> Any:
    """A thread's share of its row's product, by the matrix units, which need an eighth of the instructions.

    They multiply 16 x 16 by 16 x 8 values, held four threads to a row of the first and to a column of the second. So
    the two diagonals of the result are the sums of what each four threads hold, and the rest is thrown away.
    """
    f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
    kind = str(x.mlir_dtype)
    code = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
    code += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"

    sums = [[utils.c(0, f32)] * 4 for _ in range(4)]  # two for each diagonal, so that no product waits for the last
    for index, (a, b) in enumerate(zip(rows, map(_words, x.registers.flat), strict=True)):
        for half in range(2):
            place, kinds = 2 * (index % 2) + half, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
            operands = [a[0], a[2], a[1], a[3], *b[2 * half : 2 * half + 2], *sums[place]]
            made = collective_assembly(llvm.StructType.get_literal([f32] * 4), operands, code, kinds)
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
