"""Moving rows between state pytrees. A leaf's first axis is its rows, or a multiple: each row's heads in turn."""

from typing import Any

import jax
import jax.numpy as jnp


def _entries(leaf: jax.Array, rows: int, chosen: jax.Array) -> jax.Array:
    per_row = len(leaf) // rows
    return (chosen[:, None] * per_row + jnp.arange(per_row)).reshape(-1)


def take_rows(state: Any, rows: int, chosen: jax.Array) -> Any:
    """The `chosen` of the `rows` in `state`. An index past the end repeats the last entry."""
    return jax.tree.map(lambda leaf: jnp.take(leaf, _entries(leaf, rows, chosen), axis=0, mode="clip"), state)


def put_rows(state: Any, rows: int, chosen: jax.Array, new: Any) -> Any:
    """`state` with the rows of `new` at `chosen`. A row whose index is past the end is dropped."""
    return jax.tree.map(lambda old, part: old.at[_entries(old, rows, chosen)].set(part, mode="drop"), state, new)


def resized(state: Any, like: Any) -> Any:
    """Each leaf cropped, or padded with zeros, to the shape it has in `like`."""

    def resize(leaf: jax.Array, model: Any) -> jax.Array:
        edges = [(0, wanted - size, 0) for size, wanted in zip(leaf.shape, model.shape, strict=True)]
        return jax.lax.pad(leaf, jnp.zeros((), leaf.dtype), edges)

    return jax.tree.map(resize, state, like)
