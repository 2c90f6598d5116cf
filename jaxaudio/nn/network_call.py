"""What a plain network's public calls do for their caller: check the arguments, and follow a mesh and a precision."""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from types import EllipsisType
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, get_abstract_mesh

from jaxaudio.errors import JaxAudioError
from jaxaudio.nn.attention import KeyValues
from jaxaudio.nn.target import has_callers_precision, target
from jaxaudio.weights.loading import variables_of

Method = TypeVar("Method", bound=Callable[..., Any])


class Arguments:
    """Those of one call. An axis that is given by name must have the same size wherever the name is used."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.sizes: dict[str, Any] = {}
        self.bad_rows: list[jax.Array] = []  # each [batch]: where a traced value is out of range

    def array(self, name: str) -> Any:
        if not isinstance(value := self.values[name], jax.Array):
            try:
                value = self.values[name] = np.asarray(value)
                jax.typeof(value)
            except (TypeError, ValueError) as error:
                raise JaxAudioError(f"{name} must be one array of numbers, with its rows padded alike.") from error
        return value

    def shape(self, name: str, *axes: int | str | EllipsisType) -> None:
        """A leading `...` stands for any axes."""
        self._match(name, self.array(name).shape, axes)

    def _match(self, name: str, shape: tuple[int, ...], axes: tuple[Any, ...]) -> None:
        labels = {axis: f"{axis}={size}" for axis, size in self.sizes.items()} | {...: "..."}
        shown = ", ".join(labels.get(axis, str(axis)) for axis in axes)
        sizes, axes = (shape[1 - len(axes) :], axes[1:]) if axes[0] is ... else (shape, axes)
        pairs = zip(axes, sizes, strict=False)
        wanted = tuple(self.sizes.setdefault(axis, size) if isinstance(axis, str) else axis for axis, size in pairs)
        if len(sizes) != len(axes) or wanted != sizes:
            raise JaxAudioError(f"{name} must have the shape [{shown}], not {list(shape)}.")

    def cache(self, name: str, transformer: Any) -> None:
        """Its length gets the name "capacity"."""
        cache, layers, heads = self.values[name], len(transformer.blocks), transformer.heads
        if not (isinstance(cache, tuple) and [type(layer) for layer in cache] == [KeyValues] * layers):
            raise JaxAudioError(f"{name} must hold the keys and values of {layers} layers, as this network gives them.")
        axes = self.sizes["batch"] * heads.key_values, "capacity", heads.width
        self._match(f"Each array of {name}", cache[0].keys.shape, axes)

    def bounded(self, name: str, low: int, high: Any, counts: Any = None) -> None:
        """Whole numbers, with one `high` or one for each column. Only each row's first `counts` [batch] are read."""
        if not jnp.issubdtype((values := self.array(name)).dtype, jnp.integer):
            raise JaxAudioError(f"{name} must hold whole numbers, not {values.dtype}.")
        is_traced = any(isinstance(each, jax.core.Tracer) for each in (values, counts))
        xp: Any = jnp if is_traced else np
        values = xp.asarray(values)
        is_outside = (values < low) | (values > xp.asarray(high))
        if counts is not None:
            is_outside &= xp.arange(values.shape[1]) < xp.asarray(counts)[:, None]
        if is_traced:
            self.bad_rows.append(is_outside.any(axis=tuple(range(1, values.ndim))))
        elif is_outside.any():
            place = np.argwhere(is_outside)[0].tolist()
            raise JaxAudioError(f"{name} must be from {low} to {high}, but {name}{place} is {values[*place]}.")

    def ids(self, name: str, low: int, high: int) -> None:
        """A padded batch, with its true "lengths"."""
        self.shape(name, "batch", "time")
        self.shape("lengths", "batch")
        self.bounded("lengths", 0, self.sizes["time"])
        self.bounded(name, low, high, self.array("lengths"))

    def cached_ids(self, name: str, low: int, high: int, transformer: Any) -> None:
        """Ids that are written to a "cache" from the positions "starts"."""
        self.shape(name, "batch", "time")
        self.bounded(name, low, high)
        self.cache("cache", transformer)
        self.shape("starts", "batch")
        self.bounded("starts", 0, self.sizes["capacity"] - self.sizes["time"])


def _run(method: Any, static: Any, network: Any, arrays: dict[str, Any], bad_rows: list[jax.Array]) -> Any:
    """Traced values cannot raise an error, so a row with one out of range gives NaN."""
    matrices = (each for each in variables_of(network) if isinstance(each, nnx.Param) and each.ndim > 1)
    is_narrow = all(each.dtype.itemsize < 4 for each in matrices)
    # Attention multiplies two activations, so it cannot take its precision from a weight.
    with jax.default_matmul_precision("bfloat16") if is_narrow and not has_callers_precision() else nullcontext():
        outputs = method(network, **jax.tree.map(jnp.asarray, arrays), **dict(static))
    if not bad_rows:
        return outputs
    is_bad = jnp.stack(bad_rows).any(axis=0)

    def marked(output: Any) -> Any:
        if isinstance(output, KeyValues) or not jnp.issubdtype(output.dtype, jnp.floating):
            return output
        by_row = output.reshape(is_bad.shape[0], -1)
        return (by_row * jnp.where(is_bad, jnp.nan, 1)[:, None]).reshape(output.shape)

    # A cache that is passed in is updated in place, which marking it would prevent.
    return jax.tree.map(marked, outputs, is_leaf=lambda node: "cache" in arrays and isinstance(node, KeyValues))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_on_mesh(sharding: NamedSharding, method: Any, static: Any, *operands: Any) -> Any:
    """Inside the network, XLA chooses every sharding."""
    run = functools.partial(_run, method, static)
    return auto_axes(run, axes=sharding.mesh.explicit_axes, out_sharding=sharding)(*operands)


def _output_sharding(network: Any, arrays: dict[str, Any]) -> NamedSharding | None:
    """On a mesh with explicit axes, the outputs' rows are sharded as the arguments' are."""
    of_weights, given = (
        [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
        for tree in (network, arrays)
    )
    meshes = (get_abstract_mesh(), *(sharding.mesh for sharding in given + of_weights))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    rows = next((sharding.spec[0] for sharding in given if any(sharding.spec[:1])), None)
    return None if mesh is None else NamedSharding(mesh, PartitionSpec(rows))


def network_call(check: Callable[[Any, Arguments], None]) -> Callable[[Method], Method]:
    """For a method whose outputs all begin with the batch axis. A frozen network's method is left as it is."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(network: Any, *positional: Any, **named: Any) -> Any:
            if not (target().is_plain and variables_of(network)):
                return method(network, *positional, **named)
            _, *bound = inspect.signature(method).bind(network, *positional, **named).arguments.items()
            check(network, given := Arguments(dict(bound)))
            static = {name: value for name, value in given.values.items() if isinstance(value, int) or callable(value)}
            arrays = {name: value for name, value in given.values.items() if name not in static}
            operands = method, tuple(static.items()), network, arrays, given.bad_rows
            sharding = _output_sharding(network, arrays)
            return _run(*operands) if sharding is None else _run_on_mesh(sharding, *operands)

        return cast(Method, call)

    return decorate
