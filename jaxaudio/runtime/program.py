"""Compiled programs: one function, compiled for one device, once for each set of shapes."""

import logging
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax._src.config import traceback_in_locations_limit  # the public setter is for the whole process

from jaxaudio.nn.target import Listener, Target, tracing_for
from jaxaudio.runtime.devices import is_ampere_or_later, kernels_available
from jaxaudio.runtime.turns import Turns

log = logging.getLogger(__name__)
CompileTask = Callable[[], object]

# With these, XLA's own fused loop reads narrow weights as stored. They slow matrix-matrix products badly.
_CPU_MATVEC_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_disable_hlo_passes": "tree_reduction_rewriter"}
# The ODE stages' products are large. Given them unmerged, cuBLAS adds the bias and the activation at no cost.
_GPU_ODE_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}


# cuDNN records its attention kernel when a program first runs, and fails if another thread uses the GPU meanwhile.
# Such programs are also loaded one at a time.
_device_turns = Turns()
_flash_loading = threading.Lock()


@dataclass(eq=False)
class Variant:
    """A program compiled for one set of shapes."""

    compiled: jax.stages.Compiled
    arguments: tuple[Any, ...]  # shapes and types only
    static: dict[str, Hashable]
    compile_seconds: float
    must_run_alone: bool

    def run(self, *arguments: Any) -> Any:
        if not self.must_run_alone:
            with _device_turns.shared():
                return self.compiled(*arguments)
        with _device_turns.alone():
            results = jax.block_until_ready(self.compiled(*arguments))
        self.must_run_alone = False
        return results


class Program:
    """Call it as `function` without the weights. Positional arguments are arrays; keyword arguments are static.

    The weights are passed as a flat list, which costs a fraction of walking the module on every call.
    """

    def __init__(self, owner: "Programs", name: str, function: Callable, weights: Any, donate: Sequence[int]) -> None:
        self.name = name
        self.variants: dict[Hashable, Variant] = {}
        self._owner = owner
        self._function = function
        self._donate = tuple(index + 1 for index in donate)
        self._locks: dict[Hashable, threading.Lock] = {}
        self.bind(weights)

    def bind(self, weights: Any) -> None:
        """Use other weights of the same shapes. Surveyed ones, which hold no memory, are enough to compile."""
        self._has_weights = weights is not None
        self.weight_leaves, self._structure = jax.tree.flatten(weights)

    def __call__(self, *arguments: Any, **static: Hashable) -> Any:
        variant = self.compile(*arguments, **static)
        if observer := self._owner.observer:
            return observer(self, variant, partial(variant.run, self.weight_leaves, *arguments))
        return variant.run(self.weight_leaves, *arguments)

    def task(self, *arguments: Any, **static: Hashable) -> CompileTask:
        """Compile later, for arguments that may be `jax.ShapeDtypeStruct`s."""
        return partial(self.compile, *arguments, **static)

    def compile(self, *arguments: Any, **static: Hashable) -> Variant:
        leaves, structure = jax.tree.flatten(arguments)
        listener = self._owner.listener
        key = (structure, tuple([(leaf.shape, leaf.dtype) for leaf in leaves]), tuple(sorted(static.items())), listener)
        if variant := self.variants.get(key):
            return variant
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self.variants:
                self.variants[key] = self._compile(arguments, static, listener)
            return self.variants[key]

    def _jit(self, static: dict[str, Hashable], **placement: Any) -> Any:
        def run(leaves: list[jax.Array], *arguments: Any) -> Any:
            weights = [jax.tree.unflatten(self._structure, leaves)] if self._has_weights else []
            return self._function(*weights, *arguments, **static)

        run.__name__ = self.name
        return jax.jit(run, donate_argnums=self._donate, **placement)

    def _compile(self, arguments: tuple[Any, ...], static: dict[str, Hashable], listener: Listener | None) -> Variant:
        log.info("Compiling %s", self.name)
        started = time.perf_counter()
        device = self._owner.device
        sharding = jax.device_put(0, device).sharding
        shapes = _shapes(arguments)
        kernels: Any = "compiled" if self._owner.use_kernels else None
        target = replace(self._owner.plain_target(), listener=listener, kernels=kernels)
        # A kernel's text is part of the cache's key. With the caller's stack in it, each entry point would miss.
        without_stack = traceback_in_locations_limit(0) if kernels else nullcontext()
        with tracing_for(target), jax.default_device(device), without_stack:
            jitted = self._jit(static, in_shardings=sharding, out_shardings=sharding)
            lowered = jitted.lower(_shapes(self.weight_leaves), *shapes)
        options = _compiler_options(target)
        with _flash_loading if target.has_flash_attention else nullcontext(), _device_turns.shared():
            try:
                compiled = lowered.compile(options)
            except jax.errors.JaxRuntimeError as error:
                if "No such compile option" not in str(error):
                    raise
                log.warning("This JAX release lacks a tuning option, so %s will be slower: %s", self.name, error)
                compiled = lowered.compile()
        return Variant(compiled, shapes, static, time.perf_counter() - started, target.has_flash_attention)

    def jaxpr(self, variant: Variant) -> Any:
        """What `variant` computes, in plain XLA operations."""
        with tracing_for(self._owner.plain_target()):
            return self._jit(variant.static).trace(_shapes(self.weight_leaves), *variant.arguments).jaxpr

    def export(self, variant: Variant, platform: str) -> jax.export.Exported:
        """Lower `variant` for another platform, which need not be present."""
        with tracing_for(Target("gpu" if platform == "cuda" else platform)):
            exporter = jax.export.export(self._jit(variant.static), platforms=[platform])
            return exporter(_shapes(self.weight_leaves), *variant.arguments)


def _compiler_options(target: Target) -> dict[str, Any]:
    if target.has_flash_attention:
        return _GPU_ODE_OPTIONS
    return _CPU_MATVEC_OPTIONS if target.has_narrow_matvec and not target.has_narrow_matmul else {}


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


class Programs:
    """All the programs of one model."""

    def __init__(self, device: jax.Device) -> None:
        self.device = device
        self.use_kernels = kernels_available(device)
        self.listener: Listener | None = None  # receives probed values; programs compile anew for each listener
        self.observer: Callable[[Program, Variant, Callable[[], Any]], Any] | None = None  # makes each call
        self._programs: list[Program] = []

    def add(self, name: str, function: Callable, weights: Any = None, donate: Sequence[int] = ()) -> Program:
        """`function` takes `weights` first, if there are any. `donate` counts the arguments after them."""
        self._programs.append(Program(self, name, function, weights, donate))
        return self._programs[-1]

    def __iter__(self) -> Iterator[Program]:
        return iter(self._programs)

    def plain_target(self) -> Target:
        """This device, without kernels or a listener."""
        return Target(self.device.platform, flash_attention=is_ampere_or_later(self.device))

    def shapes_of(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What `function` would return on this device, without running it."""
        with tracing_for(self.plain_target()):
            return jax.eval_shape(partial(function), *arguments)  # wrapped anew: traces are cached by identity

    @property
    def compiled_count(self) -> int:
        return sum(len(program.variants) for program in self)

    def release(self) -> None:
        for program in self:
            program.variants.clear()


def compile_all(tasks: Iterable[CompileTask]) -> None:
    with ThreadPoolExecutor(min(12, os.cpu_count() or 1)) as pool:
        for future in [pool.submit(task) for task in tasks]:
            future.result()
