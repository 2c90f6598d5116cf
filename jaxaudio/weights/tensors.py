"""Weight files, seen as named tensors that are read one at a time."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that safetensors asks it for)
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from jaxaudio.errors import JaxAudioError
from jaxaudio.weights.torch_zip import open_torch_weights

Shape = tuple[int, ...]


class TensorFile(Protocol):
    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def read(self, name: str) -> np.ndarray: ...


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            self.metadata: dict[str, str] = file.metadata() or {}

    def _open(self) -> safe_open:
        try:
            return safe_open(self._path, framework="numpy")
        except (SafetensorError, OSError) as error:
            raise JaxAudioError(f"{self._path} is not a readable safetensors file: {error}") from error

    def read(self, name: str) -> np.ndarray:
        # Mapped anew for each tensor, so the file's pages never add up in this process's memory.
        with self._open() as file:
            try:
                return file.get_tensor(name)
            except (SafetensorError, TypeError, AttributeError) as error:
                raise JaxAudioError(f"{name} in {self._path} has a type that cannot be read: {error}") from error


def open_tensors(path: Path) -> TensorFile:
    return open_torch_weights(path) if path.suffix.lower() == ".pt" else SafetensorsFile(path)


def _header_end(content: bytes) -> int:
    return 8 + int.from_bytes(content[:8], "little")


def metadata_of(content: bytes) -> dict[str, str]:
    """Of a safetensors file that the library has accepted. The library itself gives it only for a path."""
    return json.loads(content[8 : _header_end(content)]).get("__metadata__") or {}


def safetensors_bytes(tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> bytes:
    """The same bytes each time, which the library does not give: it writes metadata in a random order."""
    content = safetensors.numpy.save(tensors)
    end = _header_end(content)
    header = json.dumps({"__metadata__": metadata, **json.loads(content[8:end])}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + content[end:]
