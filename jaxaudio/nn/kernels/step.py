"""A decode step on the kernels. For a single row, a whole layer is one launch."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxaudio.nn.attention import KeyValues
from jaxaudio.nn.block import Activation, Heads
from jaxaudio.nn.kernels.attention import Attend, Join, tile_for
from jaxaudio.nn.kernels.launch import COUNT, MOST_BLOCKS, Phase, launch
from jaxaudio.nn.kernels.product import Product, fits
from jaxaudio.nn.norms import LayerNorm
from jaxaudio.nn.rope import Rotation
from jaxaudio.nn.target import target

_MOST_SPLITS = 32
_SHORT_CACHE = 512  # up to here, a second launch to join splits takes longer than they save
_SILU = Activation(jax.nn.silu)


class _Kernel:
    """Gathers phases, and the arrays that they name."""

    def __init__(self, **inputs: jax.Array) -> None:
        self.inputs, self.phases = inputs, list[Phase]()
        self.outputs: dict[str, jax.ShapeDtypeStruct] = {}

    def given(self, name: str, array: Any) -> Any:
        if array is not None:
            self.inputs[name] = array
        return None if array is None else name

    def output(self, name: str, shape: tuple[int, ...], dtype: Any = jnp.float32) -> str:
        self.outputs[name] = jax.ShapeDtypeStruct(shape, dtype)
        return name

    def product(self, x: str, layer: Any, out: str, dtype: Any = jnp.float32, norm: Any = None, **form: Any) -> None:
        weight, is_gated = layer.weight, bool(form.get("activation") and form["activation"].gated)
        if norm is not None:
            form |= {"eps": norm.eps, "gain": (self.given(f"{out} gain", norm.weight), 0)}
            form |= {"offset": (self.given(f"{out} offset", norm.bias), 0)} if isinstance(norm, LayerNorm) else {}
        names = (
            self.given(f"{out} weight", weight.values),
            self.output(out, (len(weight.values) // (1 + is_gated),), dtype),
        )
        vectors = self.given(f"{out} scale", weight.scale), self.given(f"{out} bias", layer.bias)
        self.phases.append(Product(x, *names, *vectors, is_packed=weight.storage == "int4", **form))

    def attention(self, plan: Attend, block: Any, rows: int, cache: KeyValues) -> None:
        heads, width = rows * plan.heads, cache.keys.shape[2]
        if plan.eps is not None:
            self.inputs |= {"query_gain": block.query_norm.weight, "key_gain": block.key_norm.weight}
        self.phases.append(plan)
        if plan.splits > 1:
            self.output("parts", (heads, plan.splits, width))
            self.output("peaks", (heads, plan.splits))
            self.output("totals", (heads, plan.splits))

    def run(self, name: str, updated: dict[str, jax.Array]) -> dict[str, jax.Array]:
        interpret = target().kernels == "interpreted"
        return launch(name, tuple(self.phases), self.inputs, updated, tuple(self.outputs.items()), interpret)


def _plan(heads: Heads, block: Any, rows: int, capacity: int, in_layer: bool) -> Attend:
    """With few rows the positions are split, to keep every multiprocessor reading."""
    count, shared, entries = tile_for(heads.width).rows, heads.queries // heads.key_values, rows * heads.key_values
    together = shared if shared <= 2 or entries >= MOST_BLOCKS else 1
    blocks = rows * heads.queries // together
    room = MOST_BLOCKS if in_layer else 0 if capacity <= _SHORT_CACHE else 4 * MOST_BLOCKS
    splits = max(1, min(_MOST_SPLITS, room // blocks) // count * count)
    # More tiles at once hide more of the memory's delay, and leave registers for fewer blocks. Measured on an H200.
    most_tiles = 12 if in_layer else 4 if blocks * splits > MOST_BLOCKS or together > 2 else 8
    tiles = min(most_tiles, -(-capacity // (splits * count)))
    eps = None if block.query_norm is None else block.query_norm.eps
    return Attend(heads.queries, eps, heads.rope_adjacent, together, splits, tiles, in_layer)


def can_step(heads: Heads, cache: KeyValues) -> bool:
    is_narrow = cache.keys.dtype in (jnp.bfloat16, jnp.float16)
    return is_narrow and heads.width in (16, 32, 64, 128) and cache.keys.shape[1] >= tile_for(heads.width).rows


def _holds_all_blocks() -> bool:
    """Whether the blocks of a kernel with barriers can all be on the device at once."""
    return 2 * target().multiprocessors >= MOST_BLOCKS


def _fits_one_launch(block: Any, heads: Heads) -> bool:
    if not _holds_all_blocks() or len(block.qkv) + len(block.up) > 2 or heads.queries > MOST_BLOCKS:
        return False
    qkv, up = block.qkv[0].weight, block.up[0].weight
    plain = fits(block.out.weight) and fits(block.down.weight)
    return plain and fits(qkv) and fits(up, block.activation.gated)


def _for_both(first: jax.Array, second: jax.Array, adjacent: bool) -> jax.Array:
    """[rows, width], from the values for the first and the second channel of each pair."""
    return jnp.stack([first, second], axis=-1 if adjacent else -2).reshape(len(first), -1)


def layer_steps(
    blocks: Sequence[Any],
    x: jax.Array,
    heads: Heads,
    rotation: Rotation,
    caches: Sequence[KeyValues],
    lengths: jax.Array,
    shared: jax.Array | None = None,
) -> Iterator[tuple[jax.Array, KeyValues]]:
    """The result and the cache of each frozen `Block` in turn, from `x` [rows, 1, width]."""
    cos = _for_both(rotation.cos, rotation.cos, heads.rope_adjacent)
    positions = {"lengths": lengths, "cos": cos, "sin": _for_both(-rotation.sin, rotation.sin, heads.rope_adjacent)}
    positions |= {} if shared is None else {"shared": shared}
    count = jnp.zeros(1, jnp.int32)

    @partial(jax.jit, inline=True)  # layers of one storage type share one trace
    def step(block: Any, x: jax.Array, positions: Any, cache: KeyValues, count: jax.Array) -> tuple[Any, ...]:
        if len(x) == 1 and _fits_one_launch(block, heads):
            return _whole_layer(block, x, heads, positions, cache, count)
        return *_attention_alone(block, x, heads, positions, cache), count

    for block, cache in zip(blocks, caches, strict=True):
        x, cache, count = step(block, x, positions, cache, count)
        yield x, cache


def _whole_layer(
    block: Any, x: jax.Array, heads: Heads, positions: dict[str, jax.Array], cache: KeyValues, count: jax.Array
) -> tuple[jax.Array, KeyValues, jax.Array]:
    kernel, narrow = _Kernel(x=x.reshape(-1), **positions), cache.keys.dtype
    kernel.product("x", block.qkv[0], "packed", norm=block.attention_norm)
    kernel.attention(plan := _plan(heads, block, 1, cache.keys.shape[1], in_layer=True), block, 1, cache)
    kernel.phases += [Join()] * (plan.splits > 1)
    kernel.product(kernel.output("mixed", (heads.queries * heads.width,), narrow), block.out, "attended", residual="x")
    kernel.product("attended", block.up[0], "hidden", narrow, block.mlp_norm, activation=block.activation)
    kernel.product("hidden", block.down, "result", residual="attended")
    made = kernel.run("layer", {**cache._asdict(), COUNT: count})
    return made["result"][None, None], KeyValues(made["keys"], made["values"]), made[COUNT]


def _attention_alone(
    block: Any, x: jax.Array, heads: Heads, positions: dict[str, jax.Array], cache: KeyValues
) -> tuple[jax.Array, KeyValues]:
    """The products are XLA's, which use the matrix units."""
    rows, kernel = len(x), _Kernel(packed=block.packed_heads(x).reshape(-1), **positions)
    kernel.attention(plan := _plan(heads, block, rows, cache.keys.shape[1], in_layer=False), block, rows, cache)
    mixed = "mixed", (rows * heads.queries * heads.width,), cache.keys.dtype
    if plan.splits == 1:
        kernel.output(*mixed)
    made = kernel.run("attention", cache._asdict())
    if plan.splits > 1:
        join = _Kernel(**{name: made[name] for name in kernel.outputs})
        join.phases.append(Join())
        join.output(*mixed)
        made |= join.run("join_splits", {})
    x = x + block.out(made["mixed"].reshape(rows, 1, -1))
    return x + block.feed_forward(x), KeyValues(made["keys"], made["values"])


def can_modulate(mlps: Sequence[Any]) -> bool:
    layers = [layer for mlp in mlps for layer in (mlp.first, mlp.second)]
    return bool(layers) and all(fits(layer.weight) for layer in layers) and _holds_all_blocks()


def modulated_steps(x: jax.Array, mlps: Sequence[Any], modulation: jax.Array, eps: float) -> jax.Array:
    """`modulated_mlps` for a single row, as one launch."""
    kernel, width, last = _Kernel(x=x[0], modulation=modulation[0]), x.shape[1], "x"
    for index, mlp in enumerate(mlps):
        gain, offset, gate = (("modulation", (3 * index + part) * width) for part in range(3))
        kernel.product(last, mlp.first, f"hidden {index}", eps=eps, gain=gain, offset=offset, activation=_SILU)
        kernel.product(f"hidden {index}", mlp.second, f"result {index}", gate=gate, residual=last)
        last = f"result {index}"
    return kernel.run("modulated_mlps", {COUNT: jnp.zeros(1, jnp.int32)})[last][None]
