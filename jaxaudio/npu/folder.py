"""The engines in a folder, and what each would cost, without loading any."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from jaxaudio.errors import JaxAudioError
from jaxaudio.npu.manifest import EngineRecord, Manifest
from jaxaudio.npu.residency import Device
from jaxaudio.npu.settings import MIB

MIB_PER_FRAME = 5  # a guess for audio.cpp's engines, when the driver cannot say


@dataclass(frozen=True)
class EngineFile:
    path: Path
    frames: int
    cost_mib: int
    priced_by: str  # "manifest", "driver" or "estimate"
    record: EngineRecord | None = None


def engine_name(frames: int) -> str:
    return f"flow_estimator_seq{frames}.rknn"


def engine_paths(folder: Path) -> dict[int, Path]:
    """By the length in each name, shortest first."""
    try:
        paths = sorted(path for path in folder.iterdir() if re.fullmatch(r"(?i)flow_estimator.*\.rknn", path.name))
    except OSError as error:
        raise JaxAudioError(f"Cannot read the folder of NPU engines {folder}: {error.strerror}.") from error
    found: dict[int, Path] = {}
    for path in paths:
        length = re.search(r"(?i)seq0*([1-9][0-9]*)", path.stem)
        if not length:
            raise JaxAudioError(f"The name of {path} must give its length in frames, as in {engine_name(200)}.")
        if not path.is_file():
            raise JaxAudioError(f"{path} is not a file. Copy the engine again.")
        if (first := found.setdefault(int(length[1]), path)) != path:
            raise JaxAudioError(f"{first} and {path.name} both hold {length[1]} frames. Move one away.")
    return dict(sorted(found.items()))


def recorded_cost_mib(record: EngineRecord) -> int:
    """The file is a little larger than its weights, so it is the safer figure for them."""
    return math.ceil((max(record.file_bytes, record.weight_bytes) + record.internal_bytes) / MIB)


def priced_engines(folder: Path, manifest: Manifest | None, device: Device) -> list[EngineFile]:
    engines = []
    internal_so_far = 0
    for frames, path in engine_paths(folder).items():
        size = path.stat().st_size
        if record := manifest and manifest.engines.get(path.name):
            if size != record.file_bytes:
                raise JaxAudioError(
                    f"{path} has {size:,} bytes, but was built with {record.file_bytes:,}. Copy it again."
                )
            engines.append(EngineFile(path, frames, recorded_cost_mib(record), "manifest", record))
        elif reported := device.memory(path):
            weights, internal = reported
            # The driver's figure has 32 bits. A longer engine that seems to need far less has wrapped around.
            while internal < internal_so_far - 256 * MIB:
                internal += 1 << 32
            internal_so_far = internal
            engines.append(EngineFile(path, frames, math.ceil((weights + internal) / MIB), "driver"))
        else:
            engines.append(EngineFile(path, frames, max(math.ceil(size / MIB), MIB_PER_FRAME * frames), "estimate"))
    if not engines:
        raise JaxAudioError(f"{folder} holds no engine such as {engine_name(200)}. `jaxaudio rknn build` makes them.")
    return engines
