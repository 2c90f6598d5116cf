"""Joining layers into one launch, for a few rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.nn.attention import SHORT_CACHE, KeyValues
from jaxaudio.nn.chain.attention import Attend, Join, Plan, Positions, Publish
from jaxaudio.nn.chain.emulator import emulate
from jaxaudio.nn.chain.grid import EXCHANGE, SHARED_BYTES, THREADS, Phase, Place, Unit, program
from jaxaudio.nn.chain.product import ACTIVATIONS, MOST_ROWS, TILE, Product, input_type
from jaxaudio.nn.norms import LayerNorm
from jaxaudio.nn.rope import rope_frequencies
from jaxaudio.nn.sizes import Heads
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import target

_MOST_BLOCKS, _WIDEST, _MOST_SPLITS = 128, 8192, 16
_LAST_STEP = -1  # as the `step` of a place in the exchange buffer, until its size is known


def _blocks() -> int:
    """All of them must be on the card at once."""
    return min(_MOST_BLOCKS, target().multiprocessors) if target().kernels else 0


def _together(heads: Heads) -> int:
    return 2 if heads.queries // heads.key_values == 2 else 1


def can_multiply(rows: int, layers: Sequence[Any]) -> bool:
    def fits(layer: Any) -> bool:
        is_narrow = isinstance(layer, StoredLinear) and layer.storage != "f32" and layer.column_scale is None
        return is_narrow and layer.weight.width % TILE == 0 and layer.weight.width <= _WIDEST

    return rows <= MOST_ROWS and _blocks() > 0 and all(map(fits, layers))


def can_chain(rows: int, blocks: Sequence[Any], heads: Heads, caches: Sequence[KeyValues]) -> bool:
    """Activations are rounded to the cache's type, so the weights must multiply in that."""

    def fits(block: Any, cache: KeyValues) -> bool:
        layers = [*block.qkv, block.out, *block.up, block.down]
        is_usual = len(layers) == 4 and block.activation.function in ACTIVATIONS and can_multiply(rows, layers)
        return is_usual and all(input_type(layer.storage) == cache.keys.dtype for layer in layers)

    has_room = rows * heads.queries <= _together(heads) * _blocks() and heads.width in (16, 32, 64, 128)
    return has_room and all(map(fits, blocks, caches))


class Chain:
    """It records the phases of a step, which `run` takes `steps` times. Afterwards their results can be read."""

    def __init__(self, rows: int, steps: int = 1, blocks: int | None = None) -> None:
        """Any number of `blocks` may run phases in which none waits for another."""
        self._rows, self._steps, self._blocks, self._size = rows, steps, blocks or _blocks(), 0
        self._arrays: list[Any] = [None]  # the exchange buffer, whose size is not yet known
        self._updated = [EXCHANGE]
        self._units: list[Unit] = []
        self._seeds: list[tuple[Place, jax.Array]] = []

    def given(self, array: Any, each_step: bool = False) -> Any:
        """A vector, or an array whose first axis is rows. With `each_step`, an axis of steps comes before."""
        if array is None or isinstance(array, Place):
            return array
        self._arrays.append(array)
        shape, dtype = array.shape[each_step:], np.dtype(array.dtype)
        size = math.prod(shape) * dtype.itemsize
        stride = size // shape[0] if len(shape) > 1 else 0
        return Place(shape[-1], dtype, stride, size, len(self._arrays) - 1, step=size * each_step)

    def fresh(self, width: int, dtype: Any = jnp.float32, parts: int = 1) -> Place:
        stride = -(-width * np.dtype(dtype).itemsize // 128) * 128
        place = Place(width, np.dtype(dtype), stride, parts * self._rows * stride, EXCHANGE, self._size)
        self._size += place.size
        return place

    def carried(self, first: jax.Array) -> tuple[Place, Place]:
        """Where a step finds the last one's result, or else `first` [rows, width]; and where it leaves its own."""
        place = self.fresh(first.shape[1], first.dtype)
        self._seeds.append((place, first))
        return replace(place, step=_LAST_STEP), place

    def product(self, x: Any, layer: Any, dtype: Any = jnp.float32, norm: Any = None, **form: Any) -> Place:
        """`form` has further fields of `Product`."""
        weight, is_gated = layer.weight, bool(form.get("activation") and form["activation"].gated)
        if norm is not None:
            form |= {"eps": norm.eps, "gain": norm.weight, "offset": norm.bias if isinstance(norm, LayerNorm) else None}
        form = {"x": x, "weight": weight.values, "scale": weight.scale, "bias": layer.bias} | form
        form |= {name: self.given(value) for name, value in form.items() if hasattr(value, "shape")}
        form["out"] = form.get("out") or self.fresh(len(weight.values) // (1 + is_gated), dtype)
        self.add(Product(self._rows, weight.storage, **form))
        return form["out"]

    def add(self, phase: Phase) -> None:
        self._units.append((phase,))

    def repeats(self, count: int) -> None:
        """The last `count` phases belong together. Where the next are like them, the kernel loops."""
        self._units[-count:] = [tuple(phase for unit in self._units[-count:] for phase in unit)]

    def layers(
        self,
        x: Any,
        blocks: Sequence[Any],
        heads: Heads,
        caches: Sequence[KeyValues],
        lengths: jax.Array,
        out: Any = None,
    ) -> list[Place]:
        """The result of each frozen `Block` in turn, at the positions `lengths` [steps, rows]. The last is `out`."""
        rows, together, capacity = self._rows, _together(heads), caches[0].keys.shape[1]
        splits = min(_MOST_SPLITS if capacity > SHORT_CACHE else 1, self._blocks * together // (rows * heads.queries))
        plan, frequencies = (
            Plan(rows, heads, capacity, together, splits),
            rope_frequencies(heads.rope_base, heads.width),
        )
        signed = np.stack([-frequencies, frequencies], axis=-1 if heads.rope_adjacent else 0).ravel()
        published, count = (
            self.carried(jnp.full((rows, 1), self._blocks, jnp.int32)) if self._steps > 1 else (None, None)
        )
        self.add(Positions(plan, self.given(lengths, each_step=True), self.given(signed), published))
        x, results = self.given(x), []
        for number, (block, cache) in enumerate(zip(blocks, caches, strict=True), 1):
            before = len(self._units)
            mixed = self._attend(plan, self.product(x, block.qkv[0], norm=block.attention_norm), block, cache)
            x = self.product(mixed, block.out, residual=x)
            hidden = self.product(x, block.up[0], mixed.dtype, block.mlp_norm, activation=block.activation)
            results.append(x := self.product(hidden, block.down, residual=x, out=number == len(blocks) and out))
            self.repeats(len(self._units) - before)
        if count:
            self.add(Publish(count))
        return results

    def _attend(self, plan: Plan, packed: Place, block: Any, cache: KeyValues) -> Place:
        (keys, values), width, norms = map(self.given, cache), plan.heads.queries * plan.heads.width, list[Any]()
        self._updated += [keys.operand, values.operand]
        if block.query_norm is not None:
            norms = [block.query_norm.eps, self.given(block.query_norm.weight), self.given(block.key_norm.weight)]
        mixed = self.fresh(width, keys.dtype, plan.splits)
        logarithms = self.fresh(plan.heads.queries, parts=plan.splits) if plan.splits > 1 else None
        self.add(Attend(plan, packed, keys, values, mixed, logarithms, *norms))
        if logarithms:
            self.add(Join(plan.rows, plan.splits, mixed, logarithms, mixed := self.fresh(width, keys.dtype)))
        return mixed

    def _settled(self, phase: Any) -> Phase:
        """Each step has its own part of the exchange buffer. With seeds, one more comes first."""
        return replace(
            phase,
            **{
                name: replace(
                    place, offset=place.offset + (bool(self._seeds) + place.step) * self._size, step=self._size
                )
                for name, place in vars(phase).items()
                if isinstance(place, Place) and place.operand == EXCHANGE
            },
        )

    def _blank(self) -> jax.Array:
        pieces, end = [], 0
        for place, first in self._seeds:
            bits = jax.lax.bitcast_convert_type(first, jnp.int32)
            bits = jnp.where(bits == -1, jnp.iinfo(jnp.int32).max, bits)  # another NaN
            pieces.append(jnp.full((place.offset - end) // 4, -1, jnp.int32))
            pieces.append(jnp.pad(bits, ((0, 0), (0, place.stride // 4 - place.width))).ravel())
            end = place.offset + place.size
        rest = ((self._steps + bool(self._seeds)) * self._size - end) // 4
        return jnp.concatenate([*pieces, jnp.full(rest, -1, jnp.int32)])

    def run(self, name: str) -> tuple[KeyValues, ...]:
        """Returns the caches of its layers."""
        self._arrays[EXCHANGE] = self._blank()
        code = program([tuple(map(self._settled, unit)) for unit in self._units], self._blocks, self._steps)
        launch = _emulated if target().kernels == "interpreted" else partial(_launched, name)
        self._exchange, *caches = launch(code, self._blocks, self._arrays, self._updated)
        return tuple(map(KeyValues, caches[::2], caches[1::2]))

    def __getitem__(self, place: Place) -> jax.Array:
        """A float32 result, [steps, rows, width]."""
        steps = self._exchange.reshape(-1, self._size // 4)[-self._steps :]
        rows = steps[:, place.offset // 4 : (place.offset + place.size) // 4].reshape(self._steps, self._rows, -1)
        return jax.lax.bitcast_convert_type(rows[..., : place.width], jnp.float32)


def chained_layers(
    blocks: Sequence[Any], x: jax.Array, heads: Heads, caches: Sequence[KeyValues], lengths: jax.Array
) -> list[tuple[jax.Array, KeyValues]]:
    """The result and the cache of each frozen `Block` in turn, from `x` [rows, 1, width]."""
    chain = Chain(len(x))
    results = chain.layers(x[:, 0], blocks, heads, caches, lengths.reshape(1, -1))
    return [(chain[result].swapaxes(0, 1), cache) for result, cache in zip(results, chain.run("layers"), strict=True)]


def _shapes(arrays: Sequence[Any], chosen: Sequence[int]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(arrays[index].shape, arrays[index].dtype) for index in chosen)


def _emulated(code: Any, blocks: int, arrays: list[Any], updated: list[int]) -> Sequence[jax.Array]:
    def run(*given: Any) -> tuple[np.ndarray, ...]:
        emulate(code, copies := [np.array(array) for array in given], blocks, THREADS, SHARED_BYTES)
        return tuple(copies[index] for index in updated)

    return jax.pure_callback(run, _shapes(arrays, updated), *arrays)


def _launched(name: str, code: Any, blocks: int, arrays: list[Any], updated: list[int]) -> Sequence[jax.Array]:
    from jax.experimental.mosaic import gpu as mgpu
    from jax.experimental.mosaic.gpu import utils
    from jax.interpreters import mlir
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import llvm

    read = [index for index in range(len(arrays)) if index not in updated]

    def body(_: Any, *refs: Any) -> None:
        i32, i64 = (ir.IntegerType.get_signless(bits) for bits in (32, 64))
        by_operand = dict(zip(read + updated, refs, strict=False))
        operands = [llvm.ptrtoint(i32, utils.memref_ptr(refs[-1]))]
        operands += [llvm.ptrtoint(i64, utils.memref_ptr(by_operand[index])) for index in range(len(arrays))]
        constraints = "r," + "l," * len(arrays) + "~{memory}"
        llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, code.text(), constraints, has_side_effects=True)

    shared, sizes = jax.ShapeDtypeStruct((SHARED_BYTES,), jnp.int8), ((blocks, 1, 1), (THREADS, 1, 1))
    with mlir.make_ir_context(), ir.Location.unknown():
        kernel = mgpu.as_gpu_kernel(
            body, *sizes, _shapes(arrays, read), (), shared, kernel_name=name, inout_shape=_shapes(arrays, updated)
        )
    return jax.tree.leaves(kernel(*(arrays[index] for index in read + updated)))
