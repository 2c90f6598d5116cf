"""Four-bit weights. Each is an integer from −8 to 7, times its group's multiplier, times its row's scale.

The multiplier is an integer from −15 to 15, so the first two factors make an int8, and int8's products serve for both.
A group of 16 is eight bytes of nibbles and one for its multiplier: 4.5 bits a weight. There are two layouts of the same
values. For the kernels, a row holds its nibbles and then its multipliers. For the CPU's vector units, a row is 16
planes: the first weight of every group, then the second, and so on.
"""

import jax
import jax.numpy as jnp
import numpy as np

GROUP = 16
_ALIGNMENT, _ROW_ALIGNMENT = 64, 32  # rows are padded to so many weights, and then bytes, for the kernels' copies
LEVEL_BIAS, MULTIPLIER_BIAS = 8, 16  # what is stored is never negative
_MOST = 15
# Where each of eight weights lies in a word. One mask then takes out two neighbours, as a pair of 16-bit values.
_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.int32)


def _levels(groups: jax.Array, multipliers: jax.Array) -> jax.Array:
    return jnp.rint(groups / multipliers).clip(-LEVEL_BIAS, LEVEL_BIAS - 1)


def _best_multipliers(groups: jax.Array, axis: int) -> jax.Array:
    """The one that takes a group's largest weight to −8, or a neighbour of it with less squared error."""
    high, low = groups.max(axis, keepdims=True), groups.min(axis, keepdims=True)
    sign, nearest = jnp.where(high > -low, -1, 1), jnp.rint(jnp.maximum(high, -low) / LEVEL_BIAS)
    best, least = sign.astype(jnp.float32), jnp.full_like(high, jnp.inf)
    for offset in (-1, 0, 1, 2):
        trial = sign * (nearest + offset).clip(1, _MOST)
        error = jnp.square(groups - _levels(groups, trial) * trial).sum(axis, keepdims=True)
        best, least = jnp.where(error < least, trial, best), jnp.minimum(error, least)
    return best


def _in_steps(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Padded, and in units of each row's scale; and that scale."""
    weight = jnp.pad(weight.astype(jnp.float32), ((0, 0), (0, -weight.shape[1] % _ALIGNMENT)))
    scale = jnp.maximum(jnp.abs(weight).max(-1), 1e-30) / (LEVEL_BIAS * _MOST)
    return weight / scale[:, None], scale


@jax.jit
def pack(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[rows, width] as int8 [rows, bytes], and the float32 scale [rows]."""
    (steps, scale), rows = _in_steps(weight), len(weight)
    multipliers = _best_multipliers(groups := steps.reshape(rows, -1, GROUP), axis=2)
    nibbles = (_levels(groups, multipliers) + LEVEL_BIAS).astype(jnp.int32).reshape(rows, -1, len(_SHIFTS))
    words = jax.lax.bitcast_convert_type((nibbles << _SHIFTS).sum(-1), jnp.int8).reshape(rows, -1)
    packed = jnp.concatenate([words, (multipliers[..., 0] + MULTIPLIER_BIAS).astype(jnp.int8)], axis=1)
    return jnp.pad(packed, ((0, 0), (0, -packed.shape[1] % _ROW_ALIGNMENT))), scale


def padded_width(row_bytes: int) -> int:
    return row_bytes // (_ALIGNMENT // 2 + _ALIGNMENT // GROUP) * _ALIGNMENT


def unpack(packed: jax.Array) -> jax.Array:
    """int8 [rows, padded width], before the rows' scales."""
    rows, half = len(packed), padded_width(packed.shape[1]) // 2
    multipliers = packed[:, half : half + 2 * half // GROUP, None] - MULTIPLIER_BIAS
    words = jax.lax.bitcast_convert_type(packed[:, :half].reshape(rows, -1, 4), jnp.int32)
    levels = ((words[..., None] >> _SHIFTS) & 15).astype(jnp.int8).reshape(rows, -1, GROUP) - LEVEL_BIAS
    return (levels * multipliers).reshape(rows, -1)


def to_planes(rows: jax.Array) -> jax.Array:
    """[rows, padded width], with its columns in the order of the planes."""
    return rows.reshape(len(rows), -1, GROUP).swapaxes(1, 2).reshape(rows.shape)


def from_planes(rows: jax.Array) -> jax.Array:
    return rows.reshape(len(rows), GROUP, -1).swapaxes(1, 2).reshape(rows.shape)


@jax.jit
def pack_planes(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[rows, width] as int8 [rows, 9, groups], and the scale. Plane p shares its bytes with plane p + 8."""
    steps, scale = _in_steps(weight)
    multipliers = _best_multipliers(groups := to_planes(steps).reshape(len(steps), GROUP, -1), axis=1)
    low, high = jnp.split(_levels(groups, multipliers).astype(jnp.int8), 2, axis=1)
    return jnp.concatenate([(low & 15) | (high << 4), multipliers.astype(jnp.int8)], axis=1), scale


def unpack_planes(planes: jax.Array) -> list[jax.Array]:
    """The left and right halves of the int8 matrix, in the planes' order. Joining them takes longer than unpacking."""
    pairs, multipliers = planes[:, :-1], planes[:, -1:]
    return [((levels >> 4) * multipliers).reshape(len(planes), -1) for levels in (pairs << 4, pairs)]


def planes_times_vector(planes: jax.Array, x: jax.Array) -> jax.Array:
    """[rows], from `x` [padded width] in the planes' order. One fused loop reads the weights as they are stored."""
    low, high = x.reshape(2, GROUP // 2, -1)
    total = jnp.zeros((), x.dtype)
    for plane in range(GROUP // 2):
        pairs = planes[:, plane].astype(jnp.int32)
        total += (pairs << 28 >> 28).astype(x.dtype) * low[plane] + (pairs >> 4).astype(x.dtype) * high[plane]
    return (total * planes[:, -1].astype(x.dtype)).sum(-1)
