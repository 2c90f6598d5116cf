"""jaxaudio's own checkpoint format: Orbax weights, copies of the small files, and a versioned manifest.

Tensors keep their published names and types, so the format does not depend on how a release arranges them in memory.
"""

import errno
import os
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, new_folder, read_json, write_json
from jaxaudio.weights import hub
from jaxaudio.weights.checkpoint import Checkpoint
from jaxaudio.weights.tensors import TensorFile

MANIFEST = "jaxaudio.json"
VERSION = 1
# Users add voices under the names that a published folder has for them. These win over the conversion's own.
_ADDED_VOICES = ("voice.safetensors", "embeddings/*.safetensors", "spk2info.pt")


def _layer_of(name: str) -> str:
    """The name up to its first number, as in `model.layers.3.`; without a number, its module."""
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name


class _OrbaxTensors:
    """Restores a layer at a time, since each call to Orbax has a fixed cost. A tensor is let go once it is read."""

    def __init__(self, folder: Path, shapes: dict[str, list[int]]) -> None:
        self._folder = folder
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self._read: set[str] = set()
        self._waiting: dict[str, np.ndarray] = {}  # the rest of the last layer

    def read(self, name: str) -> np.ndarray:
        if 0 in self.shapes[name]:
            return np.zeros(self.shapes[name], np.float32)
        tensor = self._waiting.pop(name, None)
        if tensor is None:
            self._waiting = {}
            prefix = _layer_of(name)
            layer = {other for other, shape in self.shapes.items() if _layer_of(other) == prefix and 0 not in shape}
            restored = self._restore({name} | (layer - self._read))
            tensor, self._waiting = restored.pop(name), restored
        self._read.add(name)
        if not isinstance(tensor, np.ndarray) or tensor.shape != self.shapes[name]:
            raise JaxAudioError(f"{name} in {self._folder} does not match the manifest. Convert the model again.")
        return tensor

    def _restore(self, names: Collection[str]) -> dict[str, np.ndarray]:
        import orbax.checkpoint as ocp

        as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
        wanted = ocp.args.PyTreeRestore(dict.fromkeys(names, 0), restore_args=as_numpy, partial_restore=True)
        try:
            return ocp.PyTreeCheckpointer().restore(self._folder, args=wanted)
        except Exception as error:  # Orbax and TensorStore have no common error type
            raise JaxAudioError(f"The weights in {self._folder} are damaged. Convert the model again.") from error


class Converted(Checkpoint):
    def __init__(self, root: Path, label: str) -> None:
        manifest = read_json(root / MANIFEST)
        version = manifest.get("version") if isinstance(manifest, dict) else None
        if version != VERSION:
            raise JaxAudioError(f"{root} has format version {version}; this release reads {VERSION}. Upgrade jaxaudio.")
        try:
            super().__init__(label, manifest["variant"])
            self.family: str = manifest["family"]
            self.is_noise = manifest["is_noise"]
            self._files: dict[str, str] = manifest["files"]
            self._weights: dict[str, dict] = manifest["weights"]
        except KeyError as error:
            raise JaxAudioError(f"{root / MANIFEST} lacks {error}. Convert the model again.") from error
        self.root = root.absolute()
        added = (
            path.relative_to(self.root).as_posix() for pattern in _ADDED_VOICES for path in self.root.glob(pattern)
        )
        self._files = {**self._files, **{name: name for name in added}}

    def _locate(self, name: str) -> Path | None:
        return path if name in self._files and (path := self.root / self._files[name]).is_file() else None

    def find(self, name: str) -> Path | None:
        return super().find(name) if hub.is_address(name) and name not in self._files else self._locate(name)

    def listing(self, pattern: str) -> list[str]:
        names = [name for name in [*self._files, *self._weights] if not hub.is_address(name)]
        return sorted(name for name in names if PurePosixPath("/", name).match(f"/{pattern}"))

    def is_local(self, name: str) -> bool:
        return name in self._weights or name in self._files

    def tensors(self, name: str) -> TensorFile:
        if name not in self._weights:
            return super().tensors(name)
        return _OrbaxTensors(self.root / self._weights[name]["folder"], self._weights[name]["shapes"])


def _check_space(folder: Path, size: int) -> None:
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < size:  # some network file systems report no size
        raise OSError(f"its disk has {disk.free >> 20:,} MiB free, and the next weights take {-(-size >> 20):,} MiB")


def _save(arrays: dict[str, np.ndarray], folder: Path) -> None:
    """Write an Orbax checkpoint, or raise `OSError` once no write is running any more."""
    import jax
    import orbax.checkpoint as ocp

    failures: list[Exception] = []

    class PatientHandler(ocp.type_handlers.NumpyHandler):
        """Orbax's own gives up at the first failure, and each write that it abandons then prints a traceback."""

        async def _open_and_write(self, *arguments: Any) -> None:
            try:
                await super()._open_and_write(*arguments)
            except ValueError as error:
                failures.append(error)

    usual = jax.Array, ocp.type_handlers.get_type_handler(jax.Array)  # unused, but Orbax warns without it
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, PatientHandler()), usual)
    try:
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry)).save(folder, arrays)
    except ValueError as error:
        failures.append(error)
    if failures:
        code = re.search(r"os_error_code='(\d+)'", str(failures[0]))  # TensorStore gives it only in its message
        raise OSError(os.strerror(int(code[1]) if code else errno.EIO)) from failures[0]


def convert(
    source: Checkpoint,
    family: str,
    files: Collection[str],
    weight_files: Mapping[str, TensorFile],
    target: PathLike,
    rewritten: Mapping[str, bytes] | None = None,
) -> None:
    """Write the named small files of `source`, and the weights, to the new folder `target`.

    `rewritten` holds the new content of those small files that are not simply copied.
    """
    stored = {name: f"files/{i}/{PurePosixPath(name.partition('@')[0]).name}" for i, name in enumerate(files)}
    weights = {}
    with new_folder(target) as folder:
        for index, (name, file) in enumerate(weight_files.items()):
            weights[name] = {"folder": f"weights/{index}", "shapes": dict(file.shapes)}
            arrays = {
                key: np.asarray(file.read(key), order="C") for key, shape in file.shapes.items() if 0 not in shape
            }
            _check_space(folder, sum(array.nbytes for array in arrays.values()))
            _save(arrays, folder / f"weights/{index}")
        for name, place in stored.items():
            (folder / place).parent.mkdir(parents=True)
            if rewritten and name in rewritten:
                (folder / place).write_bytes(rewritten[name])
            else:
                shutil.copyfile(source.file(name), folder / place)
        about = {"family": family, "variant": source.variant, "source": source.label, "is_noise": source.is_noise}
        write_json(folder / MANIFEST, {"version": VERSION, **about, "files": stored, "weights": weights})
