"""Running one step of the flow estimator on the smallest engine that fits."""

import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.files import PathLike
from jaxaudio.npu import contract, settings
from jaxaudio.npu.folder import EngineFile, priced_engines
from jaxaudio.npu.manifest import read_manifest
from jaxaudio.npu.residency import Device, LoadedEngine, Residency, fit_together
from jaxaudio.runtime.ladder import Ladder, padded

OUTDATED = "An earlier release built it, and its mask lets padding through. Run `jaxaudio rknn build` again."


class EngineLadder:
    """The engines in `folder`, each loaded when first needed. Steps from several threads take turns.

    `estimator_sha256` gives the identity of the checkpoint in use, to compare with the manifest's.
    """

    def __init__(
        self,
        folder: PathLike,
        mel_channels: int,
        estimator_sha256: Callable[[], str],
        device: Device,
        budget_mib: int | None = None,
    ) -> None:
        self.folder = Path(folder).absolute()
        self.mel_channels = mel_channels
        self.device = device
        self.residency = Residency(budget := settings.budget_mib(budget_mib))
        self.manifest = read_manifest(self.folder)
        self._estimator_sha256 = estimator_sha256
        self._lock = threading.Lock()
        files = priced_engines(self.folder, self.manifest, device)
        self.engines = {file.frames: file for file in files if fit_together([file.cost_mib], budget)}
        if len(self.engines) < len(files):
            costs = ", ".join(
                f"{file.path.name} ({file.cost_mib} MiB)" for file in files if file.frames not in self.engines
            )
            if not self.engines:
                raise JaxAudioError(
                    f"No engine fits the NPU budget of {budget} MiB: {costs}. Raise it, or set it to 0."
                )
            warn(f"Over the NPU budget of {budget} MiB, and so left unused: {costs}.")
        self._rungs = Ladder(self.engines)

    @property
    def max_frames(self) -> int:
        return self._rungs.top

    @property
    def engine_count(self) -> int:
        return len(self.engines)

    @property
    def planned_bytes(self) -> int:
        """The most that the resident engines can take."""
        total = sum(file.cost_mib for file in self.engines.values())
        return min(total, self.residency.budget_mib or total) * settings.MIB

    def require_device(self) -> None:
        """Refuse a machine with no NPU, and engines that were built from other weights."""
        self.device.require()
        if self.manifest and self.manifest.estimator_sha256 != self._estimator_sha256():
            raise JaxAudioError(
                f"The engines in {self.folder} were built from {self.manifest.checkpoint}, whose flow estimator "
                "differs from this model's. Run `jaxaudio rknn build` for this model."
            )

    def close(self) -> None:
        """Free the NPU's memory. A later step loads its engine again."""
        with self._lock:
            self.residency.clear()

    def _load(self, file: EngineFile) -> LoadedEngine:
        if file.record and file.record.is_outdated:
            warn(f"{file.path}: {OUTDATED}")
        engine = self.device.load(file.path)
        if fault := contract.mismatch(engine.inputs, engine.outputs, file.frames, self.mel_channels):
            engine.release()
            raise JaxAudioError(f"{file.path} does not fit this model: {fault}. Build it again.")
        return engine

    def step(
        self, x: np.ndarray, mu: np.ndarray, cond: np.ndarray, spks: np.ndarray, t: float, mask: np.ndarray
    ) -> np.ndarray:
        """The velocity at time `t`, conditioned branch first.

        `x`, `mu`, `cond` and the result are [2, mel, frames]; `spks` is [2, mel]; `mask` is [2, frames].
        Masked frames at the end do not count toward the rung, and come back as zeros.
        """
        frames = np.shape(x)[-1]
        mel = (contract.BRANCHES, self.mel_channels, frames)
        shapes = [np.shape(array) for array in (x, mu, cond, spks, mask)]
        if shapes != (wanted := [mel, mel, mel, mel[:2], mel[::2]]):
            raise JaxAudioError(f"x, mu, cond, spks and mask must have the shapes {wanted}, not {shapes}.")
        real = len(np.trim_zeros(np.any(mask, axis=0), "b"))
        if not 0 < real <= self.max_frames:
            raise JaxAudioError(f"The NPU's engines take 1 to {self.max_frames} frames, not {real}.")
        file = self.engines[self._rungs.fit(real)]
        x, mu, cond, mask = (array[..., :real] for array in (x, mu, cond, mask))
        with self._lock:
            engine = self.residency.get(file.frames, file.cost_mib, lambda: self._load(file))
            inputs = contract.engine_inputs(
                x, mu, cond, spks, t, mask, file.frames, contract.takes_raw_time(engine.inputs)
            )
            try:
                output = engine.run(
                    [array.reshape(shape) for array, (_, shape) in zip(inputs, engine.inputs, strict=True)]
                )
                velocity = output.reshape(*mel[:2], file.frames)[..., :real]
                if not np.isfinite(velocity).all():
                    raise JaxAudioError(f"{file.path} gave values that are not finite. Run `jaxaudio rknn check`.")
            except BaseException:
                self.residency.evict(file.frames)  # its state is unknown
                raise
        return padded(velocity, frames, axis=2)
