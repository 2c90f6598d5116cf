"""YuE2's own arguments of `load`, and its default ladders. None of the memory controls changes the mathematics."""

from dataclasses import dataclass
from typing import Any

from jaxaudio.errors import JaxAudioError, check_choice, check_number
from jaxaudio.files import PathLike
from jaxaudio.models.base import Options

CPU_RUNGS = {
    "batch": (1, 2, 4),
    "capacity": (256, 1024, 2048, 3072, 6144, 12288, 16384),
    "prompt": (64, 256),
    "frames": (64, 128, 256, 512, 1024, 1536, 2304, 3072, 4608, 6144, 9216),
    "tile": (16, 64),
    "top_k": (128,),
}
ACCELERATOR_RUNGS = {
    "batch": (1, 2, 4, 8, 16),
    "capacity": (2048, 3072, 6144, 12288, 16384),
    "prompt": (512,),
    "frames": (768, 1536, 2304, 3072, 4096, 5120, 6144, 7680, 9216),
    "tile": (544,),
    "top_k": (128,),
}
# A GPU's attention kernels skip the padded positions, so more capacities would only cost compile time.
GPU_RUNGS = ACCELERATOR_RUNGS | {"capacity": (3072, 12288, 16384)}
RUNGS = {"cpu": CPU_RUNGS, "gpu": GPU_RUNGS}
CPU_TILE_FRAMES, ACCELERATOR_TILE_FRAMES = 128, 512


@dataclass(frozen=True, kw_only=True)
class SongOptions(Options):
    vae: PathLike | None = None  # a folder or hub id, in place of the checkpoint's own
    lora: Any = None  # an adapter's path, a list of them, or a mapping from path to scale
    attention: str = "auto"  # of the acoustic stage: "flash", or "eager" with explicit scores
    attention_tile_rows: int | None = None
    packed_projections: bool = True
    cache_alignment: int = 1
    vae_tile_frames: int | None = None
    memory_saver: bool | None = None  # by default, on if a full song needs it

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("attention", self.attention, ("auto", "flash", "eager"))
        for name in ("attention_tile_rows", "cache_alignment", "vae_tile_frames"):
            check_number(name, getattr(self, name), 1, 32_768, whole=True)
        for name in ("packed_projections", "memory_saver"):
            if not isinstance(getattr(self, name), bool | None):
                raise JaxAudioError(f"{name} must be True or False.")
        if not isinstance(self.vae, str | None) and not hasattr(self.vae, "__fspath__"):
            raise JaxAudioError("vae must be a folder or a hub id.")
