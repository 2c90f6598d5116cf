"""Workers on this machine's devices."""

from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import jax

from jaxaudio.asr import Transcriber
from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.workers.device import DeviceWorker, load_for_job
from jaxaudio.batch.workers.dispatch import Report
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.devices import find_device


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


def start_workers(
    model: Model | PathLike,
    options: dict[str, Any],
    rows: int,
    staging: Path | None,
    shaping: Shaping,
    reports: "SimpleQueue[Report]",
    listen: Transcriber | str | None = None,
) -> None:
    """A model that is loaded already works on its own device. One that is named is loaded on each."""
    if isinstance(model, Model):
        DeviceWorker(_name_of(model.device), lambda: model, staging, shaping, reports, listen)
        return
    devices = local_devices(options.get("device"))[:rows]
    for device in devices:
        opened = open_model(model, **options | {"device": device})
        load = partial(load_for_job, opened, rows // len(devices))
        DeviceWorker(_name_of(device), load, staging, shaping, reports, listen)
