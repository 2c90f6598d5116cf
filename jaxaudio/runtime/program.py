"""Compiled programs: one function, compiled for one device, once for each set of shapes."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax

from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.nn.target import ProbeSink, Target, tracing_for
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.compilation_cache import ExecutableCache, Source, compile_lowered
from jaxaudio.runtime.compiler_options import compiler_options, times_kernels
from jaxaudio.runtime.describe import Indescribable, digest
from jaxaudio.runtime.devices import host_cpu
from jaxaudio.runtime.guest import own_settings
from jaxaudio.runtime.shared_kernels import SharedKernels
from jaxaudio.runtime.shared_lock import device_lock, device_to_itself
from jaxaudio.runtime.tracers import Export, Tracers, placement_on
from jaxaudio.runtime.weight_store import WeightStore

log = logging.getLogger(__name__)
_MOST_COMPILERS = 32

# Tracing holds the interpreter's lock. Side by side, no program would reach the compiler before the last was traced.
_tracing = threading.RLock()
_is_counted = ContextVar("is_counted", default=False)  # this thread's programs share one line of progress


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
            with device_lock.shared():
                return self.compiled(*arguments)
        with device_to_itself():
            results = jax.block_until_ready(self.compiled(*arguments))
        self.must_run_alone = False
        return results


class Program:
    """Call it as `function` without the weights. Positional arguments are arrays; keyword arguments are static.

    The weights are passed as a flat list, which costs a fraction of walking the module on every call.
    """

    def __init__(
        self,
        owner: "Programs",
        name: str,
        function: Callable,
        part: str | None,
        donate: Sequence[int],
        is_tuned: bool,
        is_overlapped: bool = False,
    ) -> None:
        self.name, self.part = name, part
        self.variants: dict[Hashable, Variant] = {}
        self.result_shapes: dict[Hashable, Any] = {}
        self.owner = owner
        self._function, self.is_tuned, self._is_overlapped = function, is_tuned, is_overlapped
        self._donate = tuple(index + 1 for index in donate)
        self._locks: dict[Hashable, threading.Lock] = {}
        self._namesakes = sum(other.name == name for other in owner)  # alike functions may close over other objects
        self.bind(None)

    def bind(self, weights: Any) -> None:
        self.weight_leaves, self._structure = jax.tree.flatten(weights)

    @own_settings()
    def __call__(self, *arguments: Any, **static: Hashable) -> Any:
        variant = self.compile(*arguments, **static)
        with self.owner.weights.holding(self.part) if self.part else nullcontext():
            if observer := self.owner.observer:
                return observer(self, variant, partial(variant.run, self.weight_leaves, *arguments))
            return variant.run(self.weight_leaves, *arguments)

    def task(self, *arguments: Any, **static: Hashable) -> "CompileTask":
        """Compile later, for arguments that may be `jax.ShapeDtypeStruct`s."""
        return CompileTask(self, _shapes(arguments), static)

    def compile(self, *arguments: Any, **static: Hashable) -> Variant:
        return self.variant_for(arguments, static)

    def variant_for(self, arguments: tuple[Any, ...], static: dict[str, Hashable], group: Hashable = None) -> Variant:
        probe_sink = self.owner.probe_sink
        key = (_signature(arguments, static), probe_sink)
        if variant := self.variants.get(key):
            return variant
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self.variants:
                self.variants[key] = self._compile(CompileTask(self, _shapes(arguments), static, group), probe_sink)
            return self.variants[key]

    def _with_weights(self, static: dict[str, Hashable]) -> Callable[..., Any]:
        def run(leaves: list[jax.Array], *arguments: Any) -> Any:
            weights = [jax.tree.unflatten(self._structure, leaves)] if self.part else []
            return self._function(*weights, *arguments, **static)

        run.__name__ = self.name
        return run

    def trace(self, target: Target, shapes: tuple[Any, ...], static: dict[str, Hashable], **placement: Any) -> Any:
        with own_settings(), tracing_for(target):
            function = jax.jit(self._with_weights(static), donate_argnums=self._donate, **placement)
            return function.trace(_shapes(self.weight_leaves), *shapes)

    def export(self, target: Target, shapes: tuple[Any, ...], static: dict[str, Hashable], platform: str) -> Export:
        with own_settings(), tracing_for(target):
            return Export.of(self._with_weights(static), (_shapes(self.weight_leaves), *shapes), platform)

    @cached_property
    def identity(self) -> str:
        weights = self._structure, _shapes(self.weight_leaves)
        settings = self._donate, self.is_tuned, self._is_overlapped
        return digest((self.name, self._namesakes, self._function, weights, settings))

    def _cache_key(self, target: Target, task: "CompileTask") -> str | None:
        if not self.owner.cache or target.probe_sink:
            return None
        try:
            return self.owner.cache.key(self.identity, _signature(task.arguments, task.static), target)
        except Indescribable as error:
            log.debug("%s is not kept on disk, since a part of it cannot be compared: %s", self.name, error)
            return None

    @own_settings()
    def is_kept(self, task: "CompileTask") -> bool:
        cache, key = self.owner.cache, self._cache_key(self.owner.backend.target(kernels=True), task)
        return bool(cache and key and cache.has(key))

    @own_settings()
    def _compile(self, task: "CompileTask", probe_sink: ProbeSink | None) -> Variant:
        """With the kernels, unless they have failed to compile in this program."""
        owner, backend = self.owner, self.owner.backend
        if backend.device is None:
            raise JaxAudioError("This model has no device, so its programs can be lowered but not run.")
        uses_kernels = bool(backend.kernels or backend.matrix_kernels) and self not in owner.without_kernels
        try:
            return self._variant(backend.target(probe_sink, uses_kernels), task)
        except Exception as error:  # Pallas, LLVM and ptxas each fail in their own way
            if not uses_kernels or "RESOURCE_EXHAUSTED" in str(error):
                raise
            variant = self._variant(backend.target(probe_sink), task)
            with _tracing:
                if not owner.without_kernels:
                    cause = str(error).partition("\n")[0][:200]
                    warn(f"A GPU kernel did not compile, so slower XLA takes its place in {self.name}: {cause}")
                owner.without_kernels.add(self)
            return variant

    def _variant(self, target: Target, task: "CompileTask") -> Variant:
        """From the cache, or else compiled and kept there."""
        started, device, cache = time.perf_counter(), self.owner.backend.device, self.owner.cache
        key = self._cache_key(target, task)
        if not (found := cache.read(key) if cache and key else None):
            log.log(logging.DEBUG if _is_counted.get() else logging.INFO, "Compiling %s", self.name)
            lowered, target = self._lowered(target, task.arguments, task.static)
            compiled, is_new = self._compiled(lowered, target, task.group)
            found = compiled, target.has_flash_attention
            if cache and key and (is_new or (device and device.platform == "gpu")):
                cache.write(key, *found)
        return Variant(found[0], task.arguments, task.static, time.perf_counter() - started, must_run_alone=found[1])

    def _lowered(
        self, target: Target, shapes: tuple[Any, ...], static: dict[str, Hashable]
    ) -> tuple[jax.stages.Lowered | Export, Target]:
        """With what tracing has noted in the target."""
        device: Any = self.owner.backend.device
        if self.owner.tracers and not target.probe_sink:
            with suppress(Indescribable):
                request = target, shapes, static, _lowering_platform(device.platform)
                if made := self.owner.tracers.export(self.name, self.identity, *request):
                    return made
        with _tracing, jax.default_device(device):
            return self.trace(target, shapes, static, **placement_on(device)).lower(), target

    def _compiled(
        self, lowered: jax.stages.Lowered | Export, target: Target, group: Hashable
    ) -> tuple[jax.stages.Compiled, bool]:
        options = compiler_options(target, self.is_tuned, self._is_overlapped)
        if group is not None and target.platform == "gpu":
            try:
                with self.owner.kernels.options(group) as sharing:
                    return self._with_options(lowered, options | sharing)
            except (jax.errors.JaxRuntimeError, OSError) as error:
                log.debug("%s cannot share kernels: %.300s", self.name, error)
        try:
            return self._with_options(lowered, options)
        except jax.errors.JaxRuntimeError as error:
            if "No such compile option" not in str(error):
                raise
            log.warning("This JAX release lacks a tuning option, so %s will be slower: %s", self.name, error)
            return self._with_options(lowered, {})

    def _with_options(
        self, lowered: jax.stages.Lowered | Export, options: dict[str, Any]
    ) -> tuple[jax.stages.Compiled, bool]:
        backend, tracers = self.owner.backend, self.owner.tracers
        if isinstance(lowered, Export):
            assert tracers and backend.device
            is_apart = backend.compiles_apart and not times_kernels(options, backend.platform)
            if is_apart and (compiled := tracers.compile(lowered, self._donate, options, backend.device)):
                return compiled, False
            with jax.default_device(backend.device):
                lowered = lowered.lower(self._donate, backend.device)
        with device_lock.shared():
            return compile_lowered(lowered, options)

    def jaxpr(self, variant: Variant) -> Any:
        """What `variant` computes, in plain XLA operations."""
        return self.trace(self.owner.backend.target(), variant.arguments, variant.static).jaxpr


@dataclass(frozen=True, eq=False)
class CompileTask:
    """A program with one set of shapes. Calling it compiles."""

    program: Program
    arguments: tuple[Any, ...]
    static: dict[str, Hashable]
    group: Hashable = None

    def in_group(self, *group: Hashable) -> "CompileTask":
        """The tasks of one group have most of their kernels in common, which are compiled and tuned once."""
        return replace(self, group=group)

    def __call__(self) -> Variant:
        return self.program.variant_for(self.arguments, self.static, self.group)

    def _traced(self) -> Any:
        return self.program.trace(self.program.owner.backend.target(kernels=True), self.arguments, self.static)

    def result_shapes(self) -> Any:
        """A program that is on disk is read sooner than it is traced."""
        known, signature = self.program.result_shapes, _signature(self.arguments, self.static)
        if signature not in known:
            known[signature] = _shapes((self().compiled if self.program.is_kept(self) else self._traced()).out_info)
        return known[signature]

    def lower(self) -> jax.stages.Lowered:
        """For the backend's platform, which need not be present."""
        return self._traced().lower(lowering_platforms=(_lowering_platform(self.program.owner.backend.platform),))


def _lowering_platform(platform: str) -> str:
    return "cuda" if platform == "gpu" else platform


def distinct(tasks: Iterable[CompileTask]) -> Iterator[CompileTask]:
    seen: set[Hashable] = set()
    for task in tasks:
        if (key := (task.program, _signature(task.arguments, task.static))) not in seen:
            seen.add(key)
            yield task


def slowest_first(tasks: Iterable[CompileTask]) -> list[CompileTask]:
    """So that no thread is left with a slow one at the end. Programs with no weights only move rows."""
    tasks = list(distinct(tasks))
    first = {task.group: task for task in reversed(tasks)}

    def rank(task: CompileTask) -> tuple[bool, ...]:
        waits = task.group is not None and first[task.group] is not task
        return not task.program.part, waits, not task.program.is_tuned

    return sorted(tasks, key=rank)


def _signature(arguments: tuple[Any, ...], static: dict[str, Hashable]) -> Hashable:
    leaves, structure = jax.tree.flatten(arguments)
    return structure, tuple([(leaf.shape, leaf.dtype) for leaf in leaves]), tuple(sorted(static.items()))


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


class Programs:
    """All the programs of one model."""

    def __init__(self, backend: Backend, weights: WeightStore, source: Source | None = None) -> None:
        """With a `source`, compiled programs are kept on disk."""
        self.backend, self.weights, self.source = backend, weights, source
        self.cache = ExecutableCache.open(backend.device, source) if backend.device and source else None
        self.tracers: Tracers | None = None
        self.kernels = SharedKernels()
        self.without_kernels: set[Program] = set()
        self.compilers: list[ThreadPoolExecutor] = []  # of programs that nobody waits for
        self.probe_sink: ProbeSink | None = None  # receives probed values; programs compile anew for each sink
        self.observer: Callable[[Program, Variant, Callable[[], Any]], Any] | None = None  # makes each call
        self._programs: list[Program] = []

    def add(
        self,
        name: str,
        function: Callable,
        part: str | None = None,
        select: Callable[[Any], Any] = lambda part: part,
        donate: Sequence[int] = (),
        is_tuned: bool = False,
        is_overlapped: bool = False,
    ) -> Program:
        """With a `part` of the weights, `function` first takes what `select` picks from it.

        `donate` counts the arguments after that. A program that runs for most of a request `is_tuned`: on a GPU, XLA
        then compiles and times dozens of kernels for each of its products and sums, and keeps the fastest. One that
        runs beside another stage's thread `is_overlapped`: on two fast CPU cores, its fused loops keep to one.
        """
        self._programs.append(program := Program(self, name, function, part, donate, is_tuned, is_overlapped))
        if part:
            self.weights.watch(part, lambda weights: program.bind(select(weights)))
        return program

    def once(self, name: str, *settings: Any) -> Program:
        """The program of this name, which is added when it is first asked for."""
        return next((program for program in self if program.name == name), None) or self.add(name, *settings)

    def __iter__(self) -> Iterator[Program]:
        return iter(self._programs)

    def export(self, name: str, identity: str, target: Target, *request: Any) -> tuple[Export, Target] | None:
        """In a tracer, for the program that has this identity in the user's process."""
        program = next((program for program in self if program.name == name and program.identity == identity), None)
        return (program.export(target, *request), target) if program else None

    def shapes_of(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What `function` would return on this device, without running it."""
        with own_settings(), tracing_for(self.backend.target()):
            return jax.eval_shape(partial(function), *arguments)  # wrapped anew: traces are cached by identity

    @property
    def compiled_count(self) -> int:
        return sum(len(program.variants) for program in self)

    def release(self) -> None:
        while self.compilers:
            self.compilers.pop().shutdown(cancel_futures=True)
        self.end_tracers()
        self.kernels.clear()
        for program in self:
            program.variants.clear()

    def end_tracers(self) -> None:
        if self.tracers:
            self.tracers.end()


def _compiler_count() -> int:
    """More than the cores, since most wait for their turn to trace or to tune."""
    return min(_MOST_COMPILERS, 2 * host_cpu()[1] - 1)


def compile_ahead(tasks: Iterable[CompileTask]) -> ThreadPoolExecutor:
    """Start compiling, and do not wait. A call that needs one of them waits for it, or meets its error."""
    pool = ThreadPoolExecutor(_compiler_count(), "compile")
    for task in distinct(tasks):  # one by one, since listing the next may have to trace it
        if pool not in task.program.owner.compilers:
            task.program.owner.compilers.append(pool)
        pool.submit(task)
    pool.shutdown(wait=False)
    return pool


def compile_all(tasks: Iterable[CompileTask]) -> None:
    """With one line of progress: a bar on a terminal, and a count in a log."""
    with ThreadPoolExecutor(_compiler_count(), initializer=partial(_is_counted.set, True)) as pool:
        futures = [pool.submit(task) for task in slowest_first(tasks)]
        line = f"Compiling {len(futures)} programs"
        shows_bar = log.isEnabledFor(logging.INFO) and sys.stderr.isatty()
        if not shows_bar:
            log.info(line)
        for future in _with_bar(futures, line) if shows_bar else futures:
            future.result()


def _with_bar(steps: Sequence[Any], description: str) -> Iterable[Any]:
    from rich.console import Console
    from rich.progress import track

    return track(steps, description, console=Console(stderr=True))
