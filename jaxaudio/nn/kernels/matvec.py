"""Norm, matrix-vector product, activation and residual in one launch. Weights are read as stored, int8 included.

Every load has the same shape, the input's too: Triton gives tiles of different shapes different layouts, and converts
between them through shared memory, which costs more than the product.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxaudio.nn.kernels.launch import launch

_WARPS = 4
_WARP_COLUMNS = 256  # 32 threads, each loading 8 values at once
_LARGE = 8_000_000  # weights


@dataclass(frozen=True)
class Form:
    eps: float | None = None  # of the norm before the product
    activation: Callable | None = None
    gated: bool = False  # the weight has the activation's rows, then those that multiply it
    modulation_at: int | None = None  # where `gain`, `offset` and `gate` begin, if one array holds all three


def _kernel(refs: dict[str, Any], out: Any, *, form: Form, tile: tuple[int, int], tiles: int, fence: bool) -> None:
    (outputs,), (width,) = out.shape, refs["x"].shape
    starts = range(0, width, tile[1])
    firsts = [(pl.program_id(0) * tiles + index) * tile[0] for index in range(tiles)]
    rows = [pl.ds(first + half * outputs, tile[0]) for half in range(1 + form.gated) for first in firsts]
    down, across = (jax.lax.broadcasted_iota(jnp.int32, tile, axis) for axis in (0, 1))
    at = form.modulation_at
    origins = {} if at is None else {"gain": at, "offset": at + width, "gate": at + 2 * outputs}

    def load(part: Any, start: int, **hints: Any) -> jax.Array:
        edge: Any = {} if start + tile[1] <= width else {"mask": across < width - start, "other": 0}
        return triton.load(part, **edge, **hints)

    def repeated(name: str, start: int) -> jax.Array:
        return load(refs[name].at[origins.get(name, 0) + start + across], start).astype(jnp.float32)

    def mean(parts: list[jax.Array]) -> jax.Array:
        return sum(parts[1:], parts[0]).sum(axis=1) / width

    # The weights are asked for first, and are not to push the input out of the cache.
    weights = [
        [
            load(refs["weight"].at[own.start + down, start + across], start, eviction_policy="evict_first")
            for own in rows
        ]
        for start in starts
    ]
    if fence:
        triton.debug_barrier()  # or the assembler puts each load off until it is needed, to save registers
    centred = "offset" in refs
    if centred:
        x = [repeated("x", start) for start in starts]
        centre = mean(x)[:, None]
        x = [jnp.where(across < width - start, part - centre, 0) for part, start in zip(x, starts, strict=True)]
        inverse = jax.lax.rsqrt(mean([part * part for part in x])[:, None] + (form.eps or 0))
    squares = jnp.zeros(tile, jnp.float32)
    sums = [squares] * len(rows)
    for index, start in enumerate(starts):
        part = x[index] * inverse if centred else repeated("x", start)
        squares += part * part
        part = part * repeated("gain", start) if "gain" in refs else part
        part = part + repeated("offset", start) if centred else part
        sums = [so_far + weight.astype(jnp.float32) * part for so_far, weight in zip(sums, weights[index], strict=True)]
    # An RMS norm is one factor, which can wait until after the product.
    factor = 1.0 if centred or form.eps is None else jax.lax.rsqrt(mean([squares]) + form.eps)
    results = [terms.sum(axis=1) * factor for terms in sums]
    if "scale" in refs:
        results = [y * refs["scale"][own] for y, own in zip(results, rows, strict=True)]
    if "bias" in refs:
        results = [y + refs["bias"][own] for y, own in zip(results, rows, strict=True)]
    for index, own in enumerate(rows[:tiles]):
        y = form.activation(results[index]) if form.activation else results[index]
        y = y * results[tiles + index] if form.gated else y
        y = y * refs["gate"][pl.ds(origins["gate"] + own.start, tile[0])] if "gate" in refs else y
        out[own] = y + refs["residual"][own] if "residual" in refs else y


def _rows_per_warp(arrays: dict[str, jax.Array]) -> int:
    """More rows share each load of the input; fewer leave more warps to fill the device. Measured on an H200."""
    is_large = arrays["weight"].size >= _LARGE
    if "gain" in arrays:
        return 4 if is_large else 2
    return 1 if not is_large else 2 if "scale" in arrays else 8


@partial(jax.jit, static_argnames=("form", "interpret"))
def matvec(arrays: dict[str, jax.Array], form: Form, interpret: bool) -> jax.Array:
    """float32 [out] from `x` [in] and `weight` [out, in], or [2 * out, in] if gated.

    Optional arrays: the norm's `gain` and, for a layer norm, `offset` [in]; `scale`, `bias`, `gate`, `residual` [out].
    """
    rows, width = arrays["weight"].shape
    outputs = rows // (1 + form.gated)
    warps_per_row = min(_WARPS, pl.next_power_of_2(pl.cdiv(width, _WARP_COLUMNS * (2 if form.gated else 4))))
    tile = (math.gcd(outputs, _WARPS // warps_per_row), _WARP_COLUMNS * warps_per_row)
    tiles = math.gcd(max(1, _rows_per_warp(arrays) // (1 + form.gated)), outputs // tile[0])
    kernel = partial(_kernel, form=form, tile=tile, tiles=tiles, fence=not interpret)
    result, grid = jax.ShapeDtypeStruct((outputs,), jnp.float32), (outputs // (tile[0] * tiles),)
    return launch(kernel, f"matvec_{rows}x{width}", grid, result, _WARPS, interpret=interpret)(arrays)
