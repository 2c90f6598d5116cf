"""Every choice that depends on the device. Each form can also run on the CPU, where it is tested."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import jax
import numpy as np

from jaxaudio.errors import check_choice, warn
from jaxaudio.nn.ranges import fits_flash
from jaxaudio.nn.storage import compute_type
from jaxaudio.nn.target import ProbeSink, Target
from jaxaudio.runtime.devices import (
    cpu_features,
    is_ampere_or_later,
    is_before_ampere,
    is_shared_by_mps,
    kernels_available,
)

T = TypeVar("T")


@dataclass(frozen=True)
class Backend:
    device: jax.Device | None  # with None, programs can be lowered but not run
    platform: str  # whose forms the programs take: "cpu", "gpu" or "tpu"
    kernels: Literal["compiled", "interpreted"] | None = None  # whether the Pallas kernels serve decode steps
    flash_attention: bool = False
    multiprocessors: int = 132  # that a kernel is sure to have to itself
    lacks_bfloat16: bool = False  # NVIDIA's cards before Ampere multiply it no faster than float32
    matrix_kernels: bool = False  # whether those for long attention and convolutions run, which need Hopper

    @classmethod
    def of(cls, device: jax.Device | None, like: str | None = None) -> "Backend":
        """`of(cpu, "gpu")` runs a GPU's rungs, types and loops on the CPU. `of(None, "tpu")` needs no TPU."""
        check_choice("like", like, ("cpu", "gpu", "tpu"))
        if device is None or like not in (None, device.platform):
            return cls(device, like or "cpu")
        if not kernels_available(device):
            return cls(
                device, device.platform, None, is_ampere_or_later(device), lacks_bfloat16=is_before_ampere(device)
            )
        if is_shared := is_shared_by_mps():  # two launches could each get part of their grid, and wait for the rest
            warn("This GPU is shared through MPS, so a single request decodes on slower kernels, one after another.")
        multiprocessors, is_hopper = 0 if is_shared else device.core_count, float(device.compute_capability) < 10
        return cls(device, device.platform, "compiled", True, multiprocessors, matrix_kernels=is_hopper)

    def choose(self, by_platform: Mapping[str, T]) -> T:
        """This platform's entry of a family's table. A platform without one gets the GPU's. Hopper may have its own."""
        if self.matrix_kernels and "hopper" in by_platform:
            return by_platform["hopper"]
        return by_platform[self.platform if self.platform in by_platform else "gpu"]

    @property
    def is_accelerator(self) -> bool:
        """It has its own memory, works while the host does, and gains from large calls. The CPU has none of that."""
        return self.platform != "cpu"

    @property
    def run_ahead(self) -> int:
        """Decode calls queued before the host reads the last one, so that the device never waits for the host."""
        return int(self.is_accelerator)

    @property
    def flat_cache(self) -> bool:
        """Whether heads of 64 lie side by side in the cache. Apart, the TPU's compiler pads them and copies them."""
        return self.platform == "tpu"

    @property
    def fast_loops(self) -> bool:
        """Whether a fused loop on one CPU core reads weights about as fast as a dot does on two.

        So it is with JAX 0.12 on AMD's Zen cores, which alone have the instruction CLZERO.
        On a Xeon, the same forms lose a third of the speed.
        """
        return self.platform == "cpu" and jax.__version_info__ >= (0, 12) and "clzero" in cpu_features()

    @property
    def compiles_ahead(self) -> bool:
        """Whether the host's cores are free to compile programs that are only likely to be needed."""
        return self.device is not None and self.device.platform != "cpu"

    @property
    def traces_apart(self) -> bool:
        """Whether processes with no device may lower its programs. There, Mosaic GPU assumes a Hopper card."""
        return self.compiles_ahead and (self.matrix_kernels or not self.kernels)

    @property
    def compiles_apart(self) -> bool:
        """Whether those may compile too, which pays with Mosaic GPU's kernels. They compile for the first device."""
        return self.matrix_kernels and self.device is not None and self.device.id == 0

    def steps_per_call(self, on_accelerator: int) -> int:
        """Several decode steps hide the host's share of a call. On the CPU that share is too small to matter."""
        return on_accelerator if self.is_accelerator else 1

    def compute_type(self, storage: str) -> Any:
        return compute_type(storage, self.platform)

    def value_bytes(self, storage: str) -> int:
        """Of one activation or cache entry."""
        return np.dtype(self.compute_type(storage)).itemsize

    def has_flash(self, storage: str, head_width: int) -> bool:
        return self.flash_attention and fits_flash(self.compute_type(storage), head_width)

    def target(self, probe_sink: ProbeSink | None = None, kernels: bool = False) -> Target:
        """What layers read while one program is traced."""
        used = self.kernels if kernels else None
        features = self.flash_attention, self.multiprocessors, self.fast_loops
        return Target(self.platform, probe_sink, used, *features, matrix_kernels=kernels and self.matrix_kernels)
