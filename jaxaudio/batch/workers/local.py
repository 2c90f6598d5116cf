"""Workers on this machine's devices."""

import os
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

import jax

from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.input.rows import Row
from jaxaudio.batch.workers.device import DeviceWorker, Setup, load_for_job
from jaxaudio.batch.workers.dispatch import Report
from jaxaudio.batch.workers.helpers import Helpers, HostWork
from jaxaudio.batch.workers.remote import Assignment, BatchActor, News, RemoteWorker
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model
from jaxaudio.models.registry import open_model
from jaxaudio.process import CAN_START, Process
from jaxaudio.runtime.devices import find_device, host_cpu

FEW_ROWS = 64  # helpers would take longer to start than to do so much
_MOST_HELPERS = 8  # for each device


def spare_cores() -> int:
    """For other processes. Two are left to the threads that drive a device and copy its results."""
    return max(0, host_cpu()[1] - 2) * CAN_START


def local_devices(chosen: Any) -> list[jax.Device]:
    """All of JAX's by default, all of a kind for "gpu", or those of a list such as "gpu:0,gpu:2"."""
    if isinstance(chosen, str) and "," in chosen:
        chosen = [name.strip() for name in chosen.split(",")]
    if isinstance(chosen, list | tuple):
        return list(dict.fromkeys(device for name in chosen for device in local_devices(name)))
    first = find_device(chosen)
    is_one = chosen is not None and (not isinstance(chosen, str) or ":" in chosen)
    return [first] if is_one else jax.local_devices(backend=first.platform)


def _name_of(device: jax.Device) -> str:
    return f"{device.platform}:{jax.local_devices(backend=device.platform).index(device)}"


class _ProcessLink:
    """To a process that sees one device."""

    def __init__(self, device: jax.Device, assignment: Assignment) -> None:
        environment = {"JAX_PLATFORMS": "cpu"}
        if device.platform == "gpu":
            number, visible = device.local_hardware_id, os.environ.get("CUDA_VISIBLE_DEVICES")
            environment = {"CUDA_VISIBLE_DEVICES": visible.split(",")[number] if visible else str(number)}
        own = replace(assignment, options=assignment.options | {"device": f"{device.platform}:0"})
        self._arguments: tuple[Any, ...] = _name_of(device), own
        self._process = Process(environment)
        self.interrupt, self.close = self._process.kill, self._process.close

    def exchange(self, rows: list[Row]) -> News:
        if self._arguments:
            self._process.build(BatchActor, *self._arguments)
            self._arguments = ()
        return self._process.call("exchange", rows)


def start_helpers(model: Model, shaping: Shaping) -> Helpers:
    return Helpers(HostWork.of(model, shaping), min(_MOST_HELPERS, spare_cores()))


def start_workers(
    model: Model | PathLike,
    options: dict[str, Any],
    rows: int,
    setup: Setup,
    reports: "SimpleQueue[Report]",
    helpers: Helpers | None = None,
) -> None:
    """A model that is loaded already works on its own device, with any `helpers`. One that is named is loaded on each.

    Several devices each get a process. A TPU's chips cannot, since this process holds them all, and the user's own
    `listen` function stays in the user's process.
    """
    devices = [model.device] if isinstance(model, Model) else local_devices(options.get("device"))[:rows]
    cores = spare_cores() if rows > FEW_ROWS else 0
    setup = replace(setup, helpers=min(_MOST_HELPERS, cores // len(devices)))
    if isinstance(model, Model):
        DeviceWorker(_name_of(model.device), model, lambda: None, setup, reports, helpers)
        return
    for device in devices:
        if len(devices) > 1 and cores and device.platform != "tpu" and not callable(setup.listen):
            link = _ProcessLink(device, Assignment(model, options, setup, os.getcwd()))
            RemoteWorker(_name_of(device), link, True, reports)
        else:
            opened = open_model(model, **options | {"device": device})
            DeviceWorker(_name_of(device), opened, partial(load_for_job, opened), setup, reports)
