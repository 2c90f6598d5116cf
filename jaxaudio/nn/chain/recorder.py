"""Joining layers into one launch, for a few rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaudio.nn.attention import KeyValues
from jaxaudio.nn.chain.attention import Attend, Join
from jaxaudio.nn.chain.emulator import emulate
from jaxaudio.nn.chain.grid import EXCHANGE, SHARED_BYTES, THREADS, Phase, Place, Unit, program
from jaxaudio.nn.chain.product import ACTIVATIONS, MOST_ROWS, TILE, Product, input_type
from jaxaudio.nn.norms import LayerNorm
from jaxaudio.nn.rope import rope_frequencies
from jaxaudio.nn.sizes import Heads
from jaxaudio.nn.stored_linear import StoredLinear
from jaxaudio.nn.target import target

_MOST_BLOCKS, _WIDEST, _MOST_SPLITS = 128, 8192, 16
_SHORT_CACHE = 512  # up to here, joining splits takes longer than they save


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
    """It records products and layers. After `run`, their results can be read."""

    def __init__(self, rows: int) -> None:
        self._rows, self._size = rows, 0
        self._arrays: list[Any] = [None]  # the exchange buffer, whose size is not yet known
        self._updated = [EXCHANGE]
        self._units: list[Unit] = []

    def given(self, array: Any) -> Any:
        """A vector that all rows share, or an array whose first axis is rows."""
        if array is None or isinstance(array, Place):
            return array
        operand = next((index for index, known in enumerate(self._arrays) if known is array), len(self._arrays))
        self._arrays[operand:] = [array, *self._arrays[operand + 1 :]]
        stride = array.size // len(array) * array.dtype.itemsize if array.ndim > 1 else 0
        return Place(array.shape[-1], np.dtype(array.dtype), stride, operand)

    def fresh(self, width: int, dtype: Any = jnp.float32, parts: int = 1) -> Place:
        stride = -(-width * np.dtype(dtype).itemsize // 128) * 128
        place = Place(width, np.dtype(dtype), stride, EXCHANGE, self._size)
        self._size += parts * self._rows * stride
        return place

    def product(self, x: Any, layer: Any, dtype: Any = jnp.float32, norm: Any = None, **form: Any) -> Place:
        """`form` has further fields of `Product`."""
        weight, is_gated = layer.weight, bool(form.get("activation") and form["activation"].gated)
        if norm is not None:
            form |= {"eps": norm.eps, "gain": norm.weight, "offset": norm.bias if isinstance(norm, LayerNorm) else None}
        form = {"x": x, "weight": weight.values, "scale": weight.scale, "bias": layer.bias} | form
        form |= {name: self.given(value) for name, value in form.items() if hasattr(value, "shape")}
        out = self.fresh(len(weight.values) // (1 + is_gated), dtype)
        self._units.append((Product(self._rows, weight.storage, out=out, **form),))
        return out

    def add(self, phase: Phase) -> None:
        self._units.append((phase,))

    def repeats(self, count: int) -> None:
        """The last `count` phases belong together. Where the next are like them, the kernel loops."""
        self._units[-count:] = [tuple(phase for unit in self._units[-count:] for phase in unit)]

    def layers(
        self, x: Any, blocks: Sequence[Any], heads: Heads, caches: Sequence[KeyValues], lengths: jax.Array
    ) -> list[Place]:
        """The result of each frozen `Block` in turn, at the positions `lengths`."""
        frequencies, results = rope_frequencies(heads.rope_base, heads.width), []
        signed = np.stack([-frequencies, frequencies], axis=-1 if heads.rope_adjacent else 0).ravel()
        positions = {"lengths": self.given(lengths), "frequencies": self.given(signed)}
        for block, cache in zip(blocks, caches, strict=True):
            before = len(self._units)
            packed = self.product(x, block.qkv[0], norm=block.attention_norm)
            x = self.product(self._attend(packed, block, heads, cache, positions), block.out, residual=x)
            hidden = self.product(x, block.up[0], cache.keys.dtype, block.mlp_norm, activation=block.activation)
            results.append(x := self.product(hidden, block.down, residual=x))
            self.repeats(len(self._units) - before)
        return results

    def _attend(self, packed: Place, block: Any, heads: Heads, cache: KeyValues, form: dict[str, Any]) -> Place:
        rows, together, width, capacity = self._rows, _together(heads), heads.queries * heads.width, cache.keys.shape[1]
        splits = min(_MOST_SPLITS if capacity > _SHORT_CACHE else 1, _blocks() * together // (rows * heads.queries))
        keys, values = map(self.given, cache)
        self._updated += [keys.operand, values.operand]
        if block.query_norm is not None:
            gains = {"query_gain": self.given(block.query_norm.weight), "key_gain": self.given(block.key_norm.weight)}
            form = form | gains | {"eps": block.query_norm.eps}
        mixed, logarithms = self.fresh(width, keys.dtype, splits), self.fresh(heads.queries, jnp.float32, splits)
        places = {"packed": packed, "keys": keys, "values": values, "out": mixed, "logarithms": logarithms}
        self.add(Attend(rows, heads, capacity, together, splits, **places, **form))
        if splits > 1:
            self.add(Join(rows, splits, mixed, logarithms, mixed := self.fresh(width, keys.dtype)))
        return mixed

    def run(self, name: str) -> list[KeyValues]:
        """Returns the caches of its layers."""
        self._arrays[EXCHANGE] = jnp.full(self._size // 4, -1, jnp.int32)
        launch = _emulated if target().kernels == "interpreted" else partial(_launched, name)
        self._exchange, *caches = launch(program(self._units, _blocks()), self._arrays, self._updated)
        return list(map(KeyValues, caches[::2], caches[1::2]))

    def __getitem__(self, place: Place) -> jax.Array:
        """A float32 result, [rows, width]."""
        words = jax.lax.slice(self._exchange, [place.offset // 4], [(place.offset + self._rows * place.stride) // 4])
        return jax.lax.bitcast_convert_type(words.reshape(self._rows, -1)[:, : place.width], jnp.float32)


def chained_layers(
    blocks: Sequence[Any], x: jax.Array, heads: Heads, caches: Sequence[KeyValues], lengths: jax.Array
) -> list[tuple[jax.Array, KeyValues]]:
    """The result and the cache of each frozen `Block` in turn, from `x` [rows, 1, width]."""
    chain = Chain(len(x))
    results = chain.layers(x[:, 0], blocks, heads, caches, lengths.reshape(-1))
    return [(chain[result][:, None], cache) for result, cache in zip(results, chain.run("layers"), strict=True)]


def _shapes(arrays: Sequence[Any], chosen: Sequence[int]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(arrays[index].shape, arrays[index].dtype) for index in chosen)


def _emulated(code: Any, arrays: list[Any], updated: list[int]) -> Sequence[jax.Array]:
    def run(blocks: int, *given: Any) -> tuple[np.ndarray, ...]:
        emulate(code, copies := [np.array(array) for array in given], blocks, THREADS, SHARED_BYTES)
        return tuple(copies[index] for index in updated)

    return jax.pure_callback(partial(run, _blocks()), _shapes(arrays, updated), *arrays)


def _launched(name: str, code: Any, arrays: list[Any], updated: list[int]) -> Sequence[jax.Array]:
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

    shared, sizes = jax.ShapeDtypeStruct((SHARED_BYTES,), jnp.int8), ((_blocks(), 1, 1), (THREADS, 1, 1))
    with mlir.make_ir_context(), ir.Location.unknown():
        kernel = mgpu.as_gpu_kernel(
            body, *sizes, _shapes(arrays, read), (), shared, kernel_name=name, inout_shape=_shapes(arrays, updated)
        )
    return jax.tree.leaves(kernel(*(arrays[index] for index in read + updated)))
