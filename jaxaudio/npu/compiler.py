"""Rockchip's compiler, in an environment of its own: it pins versions of NumPy and protobuf that JAX cannot use."""

import logging
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import reachable, write_bytes
from jaxaudio.runtime.devices import cache_folder

if TYPE_CHECKING:
    from jaxaudio.npu.graph import Graph

log = logging.getLogger(__name__)
TOOLKIT = "rknn-toolkit2==2.5.0"
CHIPS = ("rk3588", "rk3576", "rk3568", "rk3566", "rk3562", "rv1126b")  # those that rknn-toolkit-lite2 runs on
LICENCE = (
    "rknn-toolkit2 is Rockchip's proprietary software, under the RKNN SDK License. That permits its use only to "
    "design, develop and test software for Rockchip's products, and forbids reverse engineering. Read it at "
    "https://github.com/airockchip/rknn-toolkit2/blob/master/LICENSE"
)
# The toolkit's own list allows a setuptools that it cannot import with, and an old torch that ONNX input does not need.
_DEPENDENCIES = (
    "torch==2.13.0 setuptools<81 numpy==1.26.4 protobuf==4.25.4 onnx==1.18.0 onnxruntime==1.26.0 "
    "opencv-python-headless==4.11.0.86 psutil ruamel.yaml scipy tqdm fast-histogram"
)
_MAX_REGISTER_FAULTS = 100_000  # audio.cpp's limit: the build goes on, but its engine is wrong


def environment() -> Path:
    return Path(os.environ.get("JAXAUDIO_RKNN_COMPILER") or cache_folder() / TOOLKIT.replace("==", "-")).absolute()


def is_installed() -> bool:
    return (environment() / "jaxaudio-ready").exists() and (environment() / "bin" / "python").exists()


def _last_lines(output: str) -> str:
    return "\n".join(f"  {line:.300}" for line in re.sub(r"\x1b\[[0-9;]*m", "", output).strip().splitlines()[-8:])


def _run(doing: str, *command: object) -> None:
    log.info("%s", doing)
    try:
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise JaxAudioError(f"Cannot run {command[0]}: {error.strerror}.") from error
    if result.returncode:
        raise JaxAudioError(f"{doing} failed:\n{_last_lines(result.stdout + result.stderr)}")


def install(python: str | None = None) -> None:
    """Make the environment, or finish making it. The caller has shown `LICENCE` and had it accepted."""
    folder, python = reachable(environment()), python or sys.executable
    if folder.is_dir() and any(folder.iterdir()) and not (folder / "jaxaudio-made").exists():
        raise JaxAudioError(f"{folder} holds other files. Point JAXAUDIO_RKNN_COMPILER at a new folder.")
    supported = "import sys; sys.platform == 'linux' and (3, 11) <= sys.version_info < (3, 13) or sys.exit(sys.argv[1])"
    remedy = "The compiler needs Linux with Python 3.11 or 3.12. Name one with --python."
    _run(f"Checking {python}", python, "-c", supported, remedy)
    write_bytes(folder / "jaxaudio-made", b"")
    _run(f"Making {folder}", python, "-m", "venv", folder)
    pip = (folder / "bin" / "python", "-I", "-m", "pip", "install", "--no-compile")
    _run("Installing the compiler's dependencies", *pip, *_DEPENDENCIES.split())
    _run(f"Installing {TOOLKIT}", *pip, "--no-deps", TOOLKIT)
    _run("Starting the compiler", *pip[:2], "-c", "from rknn.api import RKNN; RKNN().release()")
    write_bytes(folder / "jaxaudio-ready", b"")


def require_installed() -> None:
    if not is_installed():
        raise JaxAudioError(f"Rockchip's compiler is not installed in {environment()}. Run `jaxaudio rknn setup`.")


@dataclass(frozen=True)
class BuildLog:
    weight_bytes: int
    internal_bytes: int
    cpu_operations: dict[str, int]


def parse_log(text: str) -> BuildLog:
    if text.count("REGTASK") >= _MAX_REGISTER_FAULTS:
        raise JaxAudioError("The rung is too long for the NPU's registers. Choose a shorter one.")
    sizes = {kind: float(size) for kind, size in re.findall(r"Total (\w+) Memory Size: *([\d.e+]+)KB", text)}
    operations = re.findall(r"\] \d+ +(\w+) +\w+ +(CPU|NPU|GPU) ", text)
    if not operations or not {"Weight", "Internal"} <= sizes.keys():
        raise JaxAudioError(f"The compiler's log lacks its memory sizes or its operations. Is it {TOOLKIT}?")
    on_cpu = Counter(kind for kind, target in operations if target != "NPU" and not kind.endswith("putOperator"))
    return BuildLog(math.ceil(sizes["Weight"] * 1024), math.ceil(sizes["Internal"] * 1024), dict(on_cpu))


class Compiled:
    """A new engine, and the simulator of its optimised graph."""

    def __init__(self, folder: Path, worker: subprocess.Popen[str]) -> None:
        self.path = folder / "engine.rknn"
        self._folder = folder
        self._worker = worker
        started = time.perf_counter()
        self._await_reply()
        self.seconds = time.perf_counter() - started
        self.log = parse_log(self._log_text())

    def _log_text(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def _await_reply(self) -> None:
        assert self._worker.stdout
        if not self._worker.stdout.readline():
            if self._worker.wait() == -9:
                raise JaxAudioError("Rockchip's compiler was killed, most likely for lack of memory.")
            raise JaxAudioError(f"Rockchip's compiler failed:\n{_last_lines(self._log_text())}")

    def simulate(self, inputs: list[np.ndarray]) -> np.ndarray:
        assert self._worker.stdin
        np.savez(self._folder / "inputs.npz", *inputs)
        with suppress(BrokenPipeError):  # the missing reply says why
            os.write(self._worker.stdin.fileno(), b"\n")
        self._await_reply()
        return np.load(self._folder / "output.npy")


@contextmanager
def compiled(graph: "Graph", chip: str) -> Iterator[Compiled]:
    require_installed()
    command = [str(environment() / "bin" / "python"), "-I", str(Path(__file__).with_name("compile_worker.py")), chip]
    # The compiler drops copies of the graph in its working and temporary folders.
    with tempfile.TemporaryDirectory(prefix="jaxaudio-rknn-") as name, open(Path(name) / "log", "wb") as errors:
        try:
            graph.save(Path(name) / "graph.onnx")
        except OSError as error:
            raise JaxAudioError(f"Cannot write in {name}: {error.strerror}. Point TMPDIR at a larger disk.") from error
        del graph
        pipe, variables = subprocess.PIPE, {**os.environ, "TMPDIR": name}
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=errors, cwd=name, env=variables, text=True
        ) as worker:
            try:
                yield Compiled(Path(name), worker)
            finally:
                worker.kill()
