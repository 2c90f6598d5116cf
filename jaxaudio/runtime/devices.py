"""Choosing a device, and the process-wide JAX settings that jaxaudio relies on."""

import functools
import os
from pathlib import Path

import jax

from jaxaudio.errors import JaxAudioError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxaudio"


@functools.cache
def configure_jax() -> None:
    """Apply the settings that the user has not made themselves."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        # Stages overlap on our own threads; JAX's dispatch thread would put them back in one queue.
        jax.config.update("jax_cpu_enable_async_dispatch", False)


def find_device(name: "str | jax.Device | None" = None) -> jax.Device:
    """A device by a name such as "cpu", "gpu" or "gpu:1". The default is JAX's first."""
    configure_jax()
    if name is None:
        return jax.local_devices()[0]
    if not isinstance(name, str):
        return name
    platform, _, index = name.lower().partition(":")
    try:
        if platform in ("cpu", "gpu", "cuda", "tpu") and not index.startswith("-"):
            return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError):
        pass
    present = ", ".join(f"{device.platform}:{i}" for i, device in enumerate(jax.local_devices()))
    raise JaxAudioError(f"There is no device {name!r}; JAX sees {present}. A GPU needs the `cuda` extra, a TPU `tpu`.")


def kernels_available(device: jax.Device) -> bool:
    """The Pallas kernels need Ampere or later and JAX's Triton backend. JAXAUDIO_KERNELS=0 turns them off."""
    if device.platform != "gpu" or "NVIDIA" not in device.device_kind or os.environ.get("JAXAUDIO_KERNELS") == "0":
        return False
    return float(device.compute_capability) >= 8 and jax.__version_info__ < (0, 13)


def device_name(device: jax.Device) -> str:
    """The card's or the processor's own name, for reports."""
    cpuinfo = Path("/proc/cpuinfo")
    if device.platform == "cpu" and cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()}, {os.cpu_count()} cores"
    return device.device_kind
