"""Running a family's recorder in upstream's environment, and making a pack of what it wrote."""

import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, check_new_folder, new_folder, read_json, resolved, write_json
from jaxaudio.models.base import Model
from jaxaudio.models.checks import Unavailable
from jaxaudio.models.registry import absolute_name
from jaxaudio.study.upstream.layouts import LAYOUTS
from jaxaudio.weights.checkpoint import PACK_VERSION, Pack, RecordedPack, Synthetic

log = logging.getLogger(__name__)
_RECORDERS = Path(__file__).parent / "recorders"
_LINES_SHOWN = 8


class _Upstream(NamedTuple):
    package: str
    remedy: str
    bundled: tuple[str, ...] = ()  # folders of a checkout that it also imports from


_CHECKOUT = "a checkout of {}, given with --upstream DIR --upstream-python EXE"
_UPSTREAMS = {
    "pocket_tts": _Upstream("pocket_tts", "`pip install pocket-tts==4.0.1`"),
    "cosyvoice3": _Upstream("cosyvoice", _CHECKOUT.format("FunAudioLLM/CosyVoice"), ("third_party/Matcha-TTS",)),
    "yue2": _Upstream("yue2", _CHECKOUT.format("multimodal-art-projection/YuE")),
}


def record_pack(model: Model, folder: PathLike, upstream: Path | None = None, python: str | None = None) -> None:
    """Write to the new `folder` what upstream's code makes of the model's checkpoint. The model need not be loaded.

    `upstream` is a checkout, and `python` the interpreter of its environment. With neither, this interpreter's
    installed package is used, and `Unavailable` is raised if it is missing or fails.
    """
    check_new_folder(folder)
    refusal = Unavailable if upstream is None and python is None else JaxAudioError
    if reason := _why_not(model):
        raise refusal(reason)
    known = _UPSTREAMS[model.family]
    if refusal is Unavailable and importlib.util.find_spec(known.package) is None:
        raise Unavailable(f"it needs {known.remedy}")
    command = [_interpreter(python), str(_RECORDERS / f"record_{model.family}.py")]
    paths = [] if upstream is None else _import_paths(known, upstream)
    environment = _environment(paths, is_this_python=python is None)
    sources = {known.package: str(paths[0] / known.package)} if paths else {}
    with tempfile.TemporaryDirectory() as name, new_folder(folder) as pack:
        scratch = Path(name)
        (pack / "cases").mkdir(parents=True)
        settings = LAYOUTS[model.family](model, scratch / "checkpoint")
        write_json(scratch / "job.json", {"settings": settings, "cases": str(pack / "cases"), "sources": sources})
        if failure := _run(command, scratch, environment):
            raise refusal(f"Upstream's code for {model.family} failed under {command[0]}. {failure}")
        result = read_json(scratch / "result.json")
        about = {"family": model.family, "upstream": result["upstream"] + _commit(upstream)}
        write_json(pack / "pack.json", about | _weights_entry(model, pack) | {"cases": result["cases"]})


def _why_not(model: Model) -> str | None:
    if model.family not in _UPSTREAMS:
        return f"{model.family} has no recorder"
    if isinstance(model.checkpoint, Synthetic):
        return "a synthetic model has no files for upstream to read"
    return "upstream cannot apply a LoRA adapter" if getattr(model.options, "lora", None) else None


def _interpreter(python: str | None) -> str:
    found = shutil.which(python) if python else sys.executable
    if found is None:
        raise JaxAudioError(f"{python} is not a program. Give --upstream-python the Python of upstream's environment.")
    return os.path.abspath(found)  # a virtual environment's Python is a link, which must not be followed


def _import_paths(known: _Upstream, upstream: Path) -> list[Path]:
    """The first holds the package."""
    root = resolved(upstream)
    home = next((place for place in (root, root / "src") if (place / known.package).is_dir()), None)
    if home is None:
        raise JaxAudioError(f"{upstream} has no folder {known.package} or src/{known.package}. Is it a checkout?")
    return [home, *(root / name for name in known.bundled)]


def _environment(paths: list[Path], is_this_python: bool) -> dict[str, str]:
    if is_this_python:
        paths = paths + [resolved(name) for name in os.environ.get("PYTHONPATH", "").split(os.pathsep) if name]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [_RECORDERS, *paths])),
        "PYTHONDONTWRITEBYTECODE": "1",  # the checkout is left as it was
        "PYTHONUTF8": "1",
        "HF_HUB_OFFLINE": "1",  # every file is laid out already
        "CUDA_VISIBLE_DEVICES": "",  # JAX holds the GPU's memory, and the reference is float32 on the CPU
    }


def _run(command: list[str], scratch: Path, environment: dict[str, str]) -> str | None:
    """How the recorder failed, if it did."""
    last_lines: deque[str] = deque(maxlen=_LINES_SHOWN)
    output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    try:
        process = subprocess.Popen(command, cwd=scratch, env=environment, encoding="utf-8", errors="replace", **output)
    except OSError as error:
        return f"It cannot be started: {error.strerror}."
    with process:
        try:
            for line in process.stdout or ():
                last_lines.append(line.rstrip())
                if line.startswith("recorded "):
                    log.info("Upstream: %s", line.rstrip())
            status = process.wait()
        finally:
            process.kill()
    if status < 0:
        return f"It was ended by signal {-status}. Is there memory for the weights in float32?"
    if status or not (scratch / "result.json").is_file():
        return "\n  ".join(["Its last words were:", *last_lines]) if last_lines else "It recorded nothing."
    return None


def _commit(upstream: Path | None) -> str:
    if upstream is None or not (Path(upstream) / ".git").exists() or not shutil.which("git"):
        return ""
    found = subprocess.run(["git", "-C", upstream, "rev-parse", "HEAD"], capture_output=True, text=True, check=False)
    return "" if found.returncode else f", commit {found.stdout.strip()}"


def _weights_entry(model: Model, pack: Path) -> dict[str, Any]:
    """A synthetic pack's recipe and small files are copied, so the new pack stands alone. Other models are named."""
    checkpoint, vae = model.checkpoint, getattr(model.options, "vae", None)
    options = {"vae": os.path.abspath(vae) if os.path.isdir(vae) else vae} if vae else {}
    if isinstance(checkpoint, RecordedPack):
        return {"version": PACK_VERSION, "model": checkpoint.spec["model"], **options}
    if isinstance(checkpoint, Pack):
        shutil.copytree(checkpoint.root, pack / "checkpoint", copy_function=shutil.copyfile)
        return {"seed": checkpoint.spec["seed"], "weights": checkpoint.spec["weights"], **options}
    return {"version": PACK_VERSION, "model": absolute_name(model.name), **options}
