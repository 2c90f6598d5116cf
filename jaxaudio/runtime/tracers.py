"""Tracing, lowering and compiling in other processes.

The first two are Python, so threads do them one at a time, hold up the loading of weights, and leave a heap that is
slow to collect. A tracer opens the same model with no device and no weights, and sends back StableHLO. Within one
process, Mosaic GPU and XLA also take turns at LLVM, so a tracer compiles what needs no timing on the device.
It is only ever a short cut: whatever it cannot do, or might do differently, is done here.
"""

import functools
import gc
import logging
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable, topologies
from jaxlib.xla_client import get_topology_for_devices

from jaxaudio.process import CAN_START, ONE_THREAD, Process
from jaxaudio.runtime.compilation_cache import Source, loaded, shaping_options
from jaxaudio.runtime.devices import host_cpu
from jaxaudio.runtime.memory import free_host_memory

log = logging.getLogger(__name__)
_MOST_TRACERS = 12
_TRACER_BYTES = 1 << 30
# A tracer takes seconds to start, which pays only if this many programs need one within a moment.
_CROWD, _MOMENT = 4, 0.1
_IDLE_SECONDS = 60  # enough to last from loading until warming up
_ENVIRONMENT = ONE_THREAD | {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "HF_HUB_OFFLINE": "1"}
_ENVIRONMENT |= {"JAX_ENABLE_COMPILATION_CACHE": "false"}  # an entry of JAX's cache could not be loaded there


@dataclass(frozen=True)
class Export:
    """A lowered function of pytrees, which can be pickled. Calling it inlines it into the program being traced."""

    flat: jax.export.Exported
    arguments: tuple[Any, ...]  # their shapes
    results: Any  # their tree structure

    @classmethod
    def of(cls, function: Callable[..., Any], arguments: tuple[Any, ...], platform: str) -> "Export":
        (leaves, structure), results = jax.tree.flatten(arguments), []

        def flat(*leaves: jax.Array) -> list[jax.Array]:
            made, tree = jax.tree.flatten(function(*jax.tree.unflatten(structure, leaves)))
            results.append(tree)
            return made

        flat.__name__ = function.__name__
        any_call = jax.export.DisabledSafetyCheck.custom_call("ALL")  # the check is for other versions of JAX
        exported = jax.export.export(jax.jit(flat), platforms=[platform], disabled_checks=[any_call])(*leaves)
        return cls(replace(exported, _get_vjp=None), arguments, results[0])

    def __call__(self, *arguments: Any) -> Any:
        # Arguments that it does not read must look unread, or every call would pass them to the device.
        read, blank = set(self.flat.module_kept_var_idx), functools.cache(jnp.zeros)
        leaves = enumerate(jax.tree.leaves(arguments))
        given = [leaf if index in read else blank(leaf.shape, leaf.dtype) for index, leaf in leaves]
        return jax.tree.unflatten(self.results, self.flat.call(*given))

    def lower(self, donate: Sequence[int], device: jax.Device) -> jax.stages.Lowered:
        def run(*arguments: Any) -> Any:
            return self(*arguments)

        run.__name__ = self.flat.fun_name
        return jax.jit(run, donate_argnums=donate, **placement_on(device)).lower(*self.arguments)


def placement_on(device: jax.Device) -> dict[str, Any]:
    """As keywords of `jax.jit`."""
    return dict.fromkeys(("in_shardings", "out_shardings"), jax.sharding.make_single_device_sharding(device))


class _Twin:
    """In a tracer."""

    def __init__(self, open_programs: Callable[[], Any]) -> None:
        warnings.simplefilter("ignore")  # the user's own process gives them
        gc.disable()
        self._programs = open_programs()
        self._programs.source.digest()
        gc.freeze()
        gc.set_threshold(200_000)
        gc.enable()

    def answer(self, source: str, options: dict[str, Any], work: str, *request: Any) -> Any:
        if source != self._programs.source.digest():
            raise RuntimeError("The code or the model is not as it is on disk.")
        for name, value in (options | {"jax_export_ignore_forward_compatibility": True}).items():
            if jax.config.values.get(name, value) != value:
                jax.config.update(name, value)
        try:
            return getattr(self, work)(*request)
        except Exception as error:  # doing it again in the user's process shows whether the fault is its own
            log.debug("A tracer could not %s a program: %.300s", work, error)
            return None

    def export(self, *request: Any) -> Any:
        return self._programs.export(*request)

    def compile(self, export: Export, donate: Sequence[int], options: dict[str, Any], card: str | None) -> Any:
        """For the `card` that XLA has described, or else for the CPU."""
        absent = card and topologies.get_topology_desc(platform="cuda", target_config=card, topology="1x1x1")
        device = absent.devices[0] if absent else jax.devices()[0]
        return serialize_executable.serialize(export.lower(donate, device).compile(options))


def _tracer_count() -> int:
    count = min(_MOST_TRACERS, host_cpu()[1] * 3 // 4, free_host_memory() // (2 * _TRACER_BYTES))
    return count if count > 1 and CAN_START else 0


class Tracers:
    """One model's processes. `open_programs` is pickled, and returns its `Programs` again, with no device."""

    def __init__(self, source: Source, open_programs: Callable[[], Any]) -> None:
        self._source, self._open_programs = source, open_programs
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Future[Any], tuple[Any, ...]]] = deque()
        self._working: dict[Process, threading.Thread] = {}
        self._has_failed = False

    def export(self, *request: Any) -> Any:
        """What `Programs.export` returns in a tracer, or None if the caller has to trace."""
        return self._ask("export", *request)

    def compile(
        self, export: Export, donate: Sequence[int], options: dict[str, Any], device: jax.Device
    ) -> jax.stages.Compiled | None:
        """None if the caller has to compile."""
        try:
            card = get_topology_for_devices([device]).target_config if device.platform == "gpu" else None
            code = self._ask("compile", export, donate, options, card)
            return code and loaded(code, device)
        except Exception as error:
            log.debug("%s cannot be compiled apart: %.300s", export.flat.fun_name, error)
            return None

    def _ask(self, work: str, *request: Any) -> Any:
        job = Future[Any](), (self._source.digest(), shaping_options(), work, *request)
        with self._changed:
            if self._has_failed and not self._working:
                return None
            # The slowest programs are asked for first, and should not fall behind the rest.
            self._waiting.insert(0 if work == "compile" else len(self._waiting), job)
            if len(self._waiting) >= _CROWD:
                self.start()
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: self._working or job not in self._waiting, _MOMENT):
                self._waiting.remove(job)
                return None
        return job[0].result()

    def start(self, count: int | None = None) -> None:
        """By default, as many as the host has room for."""
        with self._changed, suppress(OSError):
            for _ in range(0 if self._working or self._has_failed else count or _tracer_count()):
                process = Process(_ENVIRONMENT)
                self._working[process] = threading.Thread(target=self._work, args=[process], name="tracer", daemon=True)
                self._working[process].start()

    def _work(self, process: Process) -> None:
        result = None
        try:
            with closing(process):  # while it is still listed, so that `end` waits for it
                process.build(_Twin, self._open_programs)
                while job := self._next_job(process):
                    result, request = job
                    result.set_result(process.call("answer", *request))
        except Exception as error:
            log.debug("A tracer has ended: %s", error)
            self._has_failed |= process in self._working  # and not dismissed
        finally:
            if result and not result.done():
                result.set_result(None)
            self._dismiss(process)

    def _next_job(self, process: Process) -> tuple[Future[Any], tuple[Any, ...]] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or process not in self._working, _IDLE_SECONDS)
            return self._waiting.popleft() if self._waiting and process in self._working else None

    def _dismiss(self, process: Process) -> None:
        with self._changed:
            if self._working.pop(process, None) and not self._working:
                while self._waiting:
                    self._waiting.popleft()[0].set_result(None)
            self._changed.notify_all()

    def end(self) -> None:
        """End the processes now. Another crowd of programs starts new ones."""
        with self._changed:
            working = dict(self._working)
            for process in working:
                self._dismiss(process)
        for process, thread in working.items():
            process.kill()
            thread.join()
