"""Choosing a device, and finding out what it can run."""

import ctypes
import functools
import importlib
import os
import re
from pathlib import Path
from platform import machine

import jax

from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.runtime.guest import refuse_fork

_MPS_ENABLED = 133  # CU_DEVICE_ATTRIBUTE_MPS_ENABLED


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxaudio"


def find_device(name: "str | jax.Device | None" = None) -> jax.Device:
    """A device by a name such as "cpu", "gpu" or "gpu:1". The default is JAX's first."""
    refuse_fork()
    if isinstance(name, jax.Device):
        return name
    if not isinstance(name, str | None):
        raise JaxAudioError(
            f"A model runs on one device, so device must be a name or a jax.Device, not a {type(name).__name__}. "
            "Load one for each device, or give run_batch several `devices`."
        )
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


def _is_nvidia(device: jax.Device) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version


def is_ampere_or_later(device: jax.Device) -> bool:
    """Whether it is an NVIDIA card that cuDNN's fused attention runs on."""
    return _is_nvidia(device) and float(device.compute_capability) >= 8


def is_before_ampere(device: jax.Device) -> bool:
    """Whether it is a card such as the T4 or V100, whose matrix units take float16 and not bfloat16."""
    return _is_nvidia(device) and 7 <= float(device.compute_capability) < 8


def kernels_available(device: jax.Device) -> bool:
    """Whether the Pallas kernels can serve decode steps. Warns of a GPU without them, unless JAXAUDIO_KERNELS=0."""
    if device.platform != "gpu" or os.environ.get("JAXAUDIO_KERNELS") == "0":
        return False
    if not (is_ampere_or_later(device) and 9 <= float(device.compute_capability) < 11):
        reason = f"they need an NVIDIA Hopper or data-centre Blackwell card, and this is {device.device_kind}"
    else:
        try:
            importlib.import_module("jaxaudio.nn.kernels.launch").check_support()
            return True
        except Exception as error:  # Pallas still changes often, and fails in many ways
            cause = str(error).partition("\n")[0][:120]
            reason = f"they need the Mosaic GPU of JAX 0.11 or later, and JAX {jax.__version__} gave: {cause}"
    warn(f"The GPU kernels are off, so decoding is slower: {reason}. JAXAUDIO_KERNELS=0 silences this.")
    return False


def is_shared_by_mps() -> bool:
    """Whether NVIDIA's MPS runs other processes' kernels beside ours. A driver older than CUDA 12.3 cannot say."""
    enabled = ctypes.c_int()
    if ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(enabled), _MPS_ENABLED, 0):
        return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()
    return bool(enabled.value)


def host_cpu() -> tuple[str, int]:
    """The processor's name, and how many of its cores this process may use."""
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return named[1] if named else machine(), cores


@functools.cache
def cpu_features() -> frozenset[str]:
    """As Linux lists them, with an Arm core's part number. Elsewhere there are none."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = re.findall(r"^(?:flags|Features|CPU part)\s*:(.*)", cpuinfo.read_text() if cpuinfo.exists() else "", re.M)
    return frozenset(" ".join(lines).split())


def device_name(device: jax.Device) -> str:
    """The card's or the processor's own name, for reports."""
    return "{}, {} cores".format(*host_cpu()) if device.platform == "cpu" else device.device_kind
