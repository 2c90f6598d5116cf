"""Cold and warm start: from the start of a fresh process to the end of its first request."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.registry import load
from jaxaudio.study.bench.workload import public_call


def cache_settings(folder: Path) -> dict[str, Any]:
    """JAX's settings that keep every program in `folder`, as jaxaudio's own cache does."""
    return {"jax_compilation_cache_dir": str(folder.absolute()), "jax_persistent_cache_min_compile_time_secs": 0}


def _start(task: dict[str, Any], cache: Path) -> dict[str, float]:
    variables = {name.upper(): str(value) for name, value in cache_settings(cache).items()}
    environment = os.environ | variables | {"JAX_ENABLE_COMPILATION_CACHE": "true"}
    command = [sys.executable, "-m", __name__, json.dumps(task)]
    started = time.time()  # the one clock that is sure to be the same in two processes
    process = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode:
        reason = process.stderr.strip().rpartition("\n")[2]
        raise JaxAudioError(f"The process ended with status {process.returncode}: {reason}")
    imported, loaded, finished = json.loads(process.stdout.splitlines()[-1])
    return {
        "total_s": finished - started,
        "import_s": imported - started,
        "load_s": loaded - imported,
        "first_request_s": finished - loaded,
    }


def starts(model: str, options: dict[str, Any], seconds: float | None, cache: Path | None) -> dict[str, Any]:
    """The cold start fills `cache`, which must be empty, or else a temporary folder. The warm start reads it."""
    task, figures = {"model": model, "options": options, "seconds": seconds}, dict[str, Any]()
    with tempfile.TemporaryDirectory() as temporary:
        try:
            for name in ("cold", "warm"):
                figures[name] = _start(task, cache or Path(temporary))
        except JaxAudioError as error:
            figures["error"] = str(error)[:2000]
    return figures


def _first_request(model: str, options: dict[str, Any], seconds: float | None) -> None:
    imported = time.time()
    ready = load(model, **options)
    loaded = time.time()
    public_call(ready, [ready.workload(0, seconds)])
    print(json.dumps([imported, loaded, time.time()]))


if __name__ == "__main__":
    _first_request(**json.loads(sys.argv[1]))
