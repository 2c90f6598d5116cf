"""What a model will need on its device, known before anything is loaded."""

import re
import sys
from dataclasses import dataclass, field

import jax
import psutil

from jaxaudio.errors import JaxAudioError
from jaxaudio.runtime.cgroup import room_under_limits


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes by purpose. Everything `resident` is held throughout; of `stages`, one at a time."""

    resident: dict[str, int]
    stages: dict[str, int] = field(default_factory=dict)

    @property
    def peak(self) -> int:
        return sum(self.resident.values()) + max(self.stages.values(), default=0)

    def require(self, budget: int, what: str, remedy: str) -> None:
        if self.peak > budget:
            raise JaxAudioError(f"{what} needs {in_units(self.peak)} of memory, but has {in_units(budget)}. {remedy}")


def in_units(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def parse_size(size: int | str) -> int:
    """Bytes, from a count of them or from text such as "8GiB" or "500 MB"."""
    if isinstance(size, int) and size > 0:
        return size
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])(ib|b|)", str(size).strip().lower())
    if not match:
        raise JaxAudioError(f"A memory budget looks like 8GiB or 500MB, not {size!r}.")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** ("kmgt".index(match[2]) + 1))


def free_memory(device: jax.Device) -> int:
    if stats := device.memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return free_host_memory()


def free_host_memory() -> int:
    return min([psutil.virtual_memory().available, *room_under_limits()])


def peak_memory(device: jax.Device) -> int:
    """The most this process has held on `device` so far; on the CPU, its peak resident size."""
    if stats := device.memory_stats():
        return stats["peak_bytes_in_use"]
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # psutil has the peak on Windows only, and Windows has no such module

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
