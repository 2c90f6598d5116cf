"""A phase that takes one vector through a norm, a matrix, an activation and a residual sum."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxaudio.nn.block import Activation
from jaxaudio.nn.kernels.launch import MOST_SHARED, RING_BYTES, Block, Phase, Refs, Slab, input_type
from jaxaudio.nn.kernels.tiles import Tile
from jaxaudio.nn.storage import Matrix, PackedMatrix

_VECTOR = 8
Part = tuple[str, int]  # an array, and where in it a vector starts


def fits(weight: Matrix | PackedMatrix, gated: bool = False) -> bool:
    rows, stored_width = weight.values.shape
    if weight.storage == "f32" or weight.width % 128 or weight.width > MOST_SHARED:
        return False
    tile = Tile.across(weight.width, _VECTOR)
    slab_bytes = tile.rows * stored_width * weight.values.dtype.itemsize
    return rows // (1 + gated) % tile.rows == 0 and (2 + gated) * slab_bytes <= RING_BYTES


@dataclass(frozen=True)
class Product(Phase):
    """Every string names an array. The weight is [out, in], or [2 * out, in] with a gated activation."""

    x: str
    weight: str
    out: str
    scale: str | None = None  # of int8 rows
    bias: str | None = None
    eps: float | None = None
    gain: Part | None = None  # of the norm
    offset: Part | None = None  # of a layer norm; without one it is an RMS norm
    activation: Activation | None = None
    gate: Part | None = None
    residual: str | None = None
    is_packed: bool = False  # int4

    def _tile(self, refs: Refs) -> Tile:
        return Tile.across(refs[self.x].shape[0], _VECTOR)

    def blocks_wanted(self, refs: Refs) -> int:
        return refs[self.out].shape[0] // self._tile(refs).rows

    def slabs(self, refs: Refs, blocks: int) -> list[list[Slab]]:
        (rows, width), (outputs,), count = refs[self.weight].shape, refs[self.out].shape, self._tile(refs).rows
        sizes = count, width, refs[self.x].shape[0]
        return [
            [
                Slab(self.weight, half + start, *sizes, min(blocks, (outputs - start) // count))
                for half in range(0, rows, outputs)
            ]
            for start in range(0, outputs, blocks * count)
        ]

    def _own(self, block: Block, refs: Refs, name: str | None, slab: Slab, origin: int = 0) -> Any:
        """A vector's entries for the block's rows. A block with no rows reads the last block's."""
        first = origin + slab.start + jnp.minimum(block.number, slab.blocks - 1) * slab.rows
        return name and block.registers(self._tile(refs)).load(refs[name].at[pl.ds(first, slab.rows)], 0)

    def prepare(self, block: Block, refs: Refs) -> Any:
        width = refs[self.x].shape[0]
        norm = [refs[name][pl.ds(at, width)] for name, at in filter(None, (self.gain, self.offset))]
        slabs = [slab for turn in self.slabs(refs, block.count) for slab in turn]
        gate, at = self.gate or (None, 0)
        vectors = ((self.scale, 0), (self.bias, 0), (gate, at))
        return norm, {slab: [self._own(block, refs, name, slab, origin) for name, origin in vectors] for slab in slabs}

    def run(self, block: Block, refs: Refs, prepared: Any) -> None:
        registers, (norm, vectors), turns = block.registers(self._tile(refs)), prepared, self.slabs(refs, block.count)
        x, residuals = refs[self.x][...], [self._own(block, refs, self.residual, slabs[0]) for slabs in turns]
        if norm:
            x = x - x.sum() * (1 / len(x)) if self.offset else x
            x = x * jax.lax.rsqrt((x * x).sum() * (1 / len(x)) + self.eps) * norm[0]
            x = x + norm[1] if self.offset else x
        x = block.shared(registers, x.astype(input_type(refs[self.weight].dtype)))

        def result(slab: Slab) -> jax.Array:
            if self.is_packed:
                y = registers.packed_row_products(block.fetched(slab), x)
            else:
                y = registers.row_products(registers.load(block.fetched(slab)).astype(x.dtype), x)
            scale, bias, _ = vectors[slab]
            y = y if scale is None else y * scale
            return y if bias is None else y + bias

        def turn(slabs: list[Slab], residual: jax.Array | None) -> None:
            (y, *others), gate = [result(slab) for slab in slabs], vectors[slabs[0]][2]
            y = self.activation.function(y) if self.activation else y
            y = y * others[0] if others else y
            y = y if gate is None else y * gate
            y = y if residual is None else y + residual
            registers.store(refs[self.out].at[pl.ds(slabs[0].start + block.number * len(y), len(y))], y, 0)

        for slabs, residual in zip(turns, residuals, strict=True):
            block.if_among(slabs[0].blocks, partial(turn, slabs, residual))
            block.release(slabs)
