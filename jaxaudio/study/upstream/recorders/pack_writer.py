"""What the recorders share: reading the job that the driver left in the working folder, and writing its cases."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

MIN_SNR_DB = 80.0


def as_array(value: Any) -> np.ndarray:
    """In a pack's types: float32, int32 (int16 PCM stays), booleans and text."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().numpy()
    array = np.asarray(value)
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    return array.astype(np.int32) if array.dtype == np.int64 else array


class PackWriter:
    """`checkpoint` is a folder in the published layout, and `settings` is what `layouts.py` says about it.

    Its files may be links to the user's own, so write only to `scratch`.
    """

    def __init__(self) -> None:
        job = json.loads(Path("job.json").read_text(encoding="utf-8"))
        self.settings: dict[str, Any] = job["settings"]
        self.checkpoint, self.scratch = Path("checkpoint").absolute(), Path.cwd()
        self._folder = Path(job["cases"])
        self._cases: list[dict[str, Any]] = []
        self._sources: dict[str, str] = job["sources"]  # the folder that a package must come from
        self._check_sources()
        for stored in self.checkpoint.glob("*.pt.safetensors"):  # the driver has no PyTorch to write these with
            from safetensors.torch import load_file

            torch.save(load_file(stored), stored.with_suffix(""))
            stored.unlink()
        torch.set_grad_enabled(False)
        torch.manual_seed(0)

    def _check_sources(self) -> None:
        """Python passes over a folder that only has the package's name, and takes an installed package instead."""
        for name, module in list(sys.modules.items()):
            folder = self._sources.get(name.partition(".")[0])
            file = folder and getattr(module, "__file__", None)
            if folder and file and not Path(file).is_relative_to(folder):
                raise SystemExit(f"{name} was imported from {file}, not from {folder}. Is --upstream a checkout?")

    def add(
        self,
        name: str,
        stage: str,
        inputs: dict[str, Any],
        outputs: dict[str, Any],
        params: dict[str, Any] | None = None,
        min_snr_db: float = MIN_SNR_DB,
    ) -> None:
        """One case of the family's PACK_STAGES. Values are tensors, arrays, lists or scalars, with no batch axis."""
        arrays = {f"in.{key}": as_array(value) for key, value in inputs.items()}
        arrays |= {f"out.{key}": as_array(value) for key, value in outputs.items()}
        for key, array in arrays.items():
            if key.startswith("out.") and array.dtype.kind == "f" and not np.isfinite(array).all():
                raise ValueError(f"Upstream's {key[4:]} in the case {name} is not finite. Are the weights sound?")
        np.savez_compressed(self._folder / f"{name}.npz", **arrays)  # type: ignore[arg-type]
        self._cases.append({"name": name, "stage": stage, "params": params or {}, "min_snr_db": min_snr_db})
        print(f"recorded {name}", flush=True)

    def finish(self, upstream: str) -> None:
        """`upstream` names the code that ran. The driver adds a checkout's commit."""
        self._check_sources()  # again, for the modules that were imported on the way
        result = {"upstream": f"{upstream} (torch {torch.__version__})", "cases": self._cases}
        (self.scratch / "result.json").write_text(json.dumps(result), encoding="utf-8")
