"""Fixed steps along dx/dt = velocity(x, t), on traced or NumPy arrays. A negative step goes back in time."""

from collections.abc import Callable
from typing import Any

Velocity = Callable[[Any, Any], Any]  # (x, time)
Euler = Callable[[Any, Any, Any, Any], Any]  # `euler_step` with its velocity bound: (x, time, step, at)


def euler_step(velocity: Velocity, x: Any, time: Any, step: Any, at: Any = None) -> Any:
    """Move `x` by the velocity found there, or at the point `at`."""
    return x + step * velocity(x if at is None else at, time)


def midpoint_step(euler: Euler, x: Any, time: Any, step: Any) -> Any:
    """Two Euler steps from `x`. If `euler` is a compiled program, the network is traced only once."""
    halfway = euler(x, time, step / 2, x)
    return euler(x, time + step / 2, step, halfway)
