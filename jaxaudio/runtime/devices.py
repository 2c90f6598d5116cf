"""Choosing a device, and the process-wide JAX settings that jaxaudio relies on."""

import functools
import importlib
import os
from pathlib import Path

import jax

from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.runtime.compilation_cache import enable_compilation_cache


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxaudio"


@functools.cache
def configure_jax() -> None:
    """Apply the settings that the user has not made themselves."""
    enable_compilation_cache(cache_folder() / "xla")
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        # Stages overlap on our own threads; JAX's dispatch thread would put them back in one queue.
        jax.config.update("jax_cpu_enable_async_dispatch", False)


def find_device(name: "str | jax.Device | None" = None) -> jax.Device:
    """A device by a name such as "cpu", "gpu" or "gpu:1". The default is JAX's first."""
    configure_jax()
    if name is not None and not isinstance(name, str):
        return name
    try:
        devices = jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts when it has skipped every listed platform
        reason = (
            " ".join(str(error).split()) or f"it found no device for JAX_PLATFORMS={jax.config.values['jax_platforms']}"
        )
        raise JaxAudioError(
            f"JAX cannot start: {reason.rstrip('.')}. To use the CPU, set JAX_PLATFORMS=cpu."
        ) from error
    if name is None:
        return devices[0]
    platform, _, index = name.lower().partition(":")
    try:
        if platform in ("cpu", "gpu", "cuda", "tpu") and not index.startswith("-"):
            return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError):
        pass
    present = ", ".join(f"{device.platform}:{i}" for i, device in enumerate(devices))
    raise JaxAudioError(f"There is no device {name!r}; JAX sees {present}. A GPU needs the `cuda` extra, a TPU `tpu`.")


def is_ampere_or_later(device: jax.Device) -> bool:
    """Whether it is an NVIDIA card that cuDNN's fused attention and the Pallas kernels run on."""
    is_nvidia = device.platform == "gpu" and "cuda" in device.client.platform_version
    return is_nvidia and float(device.compute_capability) >= 8


def kernels_available(device: jax.Device) -> bool:
    """Whether the Pallas kernels can serve decode steps. Warns of a GPU without them, unless JAXAUDIO_KERNELS=0."""
    if device.platform != "gpu" or os.environ.get("JAXAUDIO_KERNELS") == "0":
        return False
    if not is_ampere_or_later(device):
        reason = f"they need an NVIDIA card from Ampere on, and this is {device.device_kind}"
    else:
        try:
            importlib.import_module("jax.experimental.pallas.triton")
            return True
        except ImportError as error:
            reason = f"they need Pallas's Triton backend, which JAX {jax.__version__} cannot import ({error})"
    warn(f"The GPU kernels are off, so decoding is slower: {reason}. JAXAUDIO_KERNELS=0 silences this.")
    return False


def device_name(device: jax.Device) -> str:
    """The card's or the processor's own name, for reports."""
    cpuinfo = Path("/proc/cpuinfo")
    if device.platform == "cpu" and cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()}, {os.cpu_count()} cores"
    return device.device_kind
