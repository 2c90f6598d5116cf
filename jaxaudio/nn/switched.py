"""Layers that hold their weights both wide and narrow. An array picks between them, so a change compiles nothing."""

from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxaudio.nn.stored_conv import ConvBase, ConvLayout, StoredConv
from jaxaudio.nn.stored_linear import StoredLinear


class _Switched(nnx.Module):
    """One product of the layer with this `number`. Its result is float32 either way."""

    def __init__(self, wide: Any, narrow: Any, number: int) -> None:
        self.wide, self.narrow = wide, narrow
        self.number, self.chosen = jax.device_put(np.int32(number)), jax.device_put(np.int32(-1))

    @property
    def storage(self) -> str:
        return self.wide.storage

    def __call__(self, x: jax.Array, *settings: Any) -> jax.Array:
        def narrow() -> jax.Array:
            return self.narrow(x, *settings).astype(np.float32)

        return jax.lax.cond(self.number == self.chosen, narrow, lambda: self.wide(x, *settings))


class _SwitchedConv(_Switched, ConvBase):
    def __init__(self, wide: StoredConv, narrow: StoredConv, number: int) -> None:
        _Switched.__init__(self, wide, narrow, number)
        ConvBase.__init__(
            self, wide.outputs, wide.taps, ConvLayout(wide.stride, wide.dilation, wide.groups, wide.is_long)
        )


def both_ways(wide: Any, narrow: Any, number: int) -> Any:
    """One frozen layer, from its float32 form and a narrower one. It starts wide."""

    def joined(first: Any, second: Any) -> Any:
        if isinstance(first, StoredConv):
            return _SwitchedConv(first, second, number)
        return _Switched(first, second, number) if isinstance(first, StoredLinear) else first

    return jax.tree.map(joined, wide, narrow, is_leaf=lambda node: isinstance(node, StoredLinear | StoredConv))


def narrow_only(tree: Any, number: int) -> Any:
    """`tree`, with the same weights, and the layer of this `number` alone narrow."""
    chosen, copy = jax.device_put(np.int32(number)), jax.tree.map(lambda leaf: leaf, tree)
    for node in jax.tree.leaves(copy, is_leaf=lambda node: isinstance(node, _Switched)):
        if isinstance(node, _Switched):
            node.chosen = chosen
    return copy
