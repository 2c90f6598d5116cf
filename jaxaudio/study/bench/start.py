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
from jaxaudio.runtime.compilation_cache import FOLDER_VARIABLE
from jaxaudio.study.bench.workload import public_call


def _start(task: dict[str, Any], cache: Path) -> dict[str, float]:
    environment = {name: value for name, value in os.environ.items() if not name.endswith("COMPILATION_CACHE_DIR")}
    environment |= {FOLDER_VARIABLE: str(cache.absolute()), "JAX_ENABLE_COMPILATION_CACHE": "true"}
    command = [sys.executable, "-m", __name__, json.dumps(task)]
    started = time.time()  # the one clock that is sure to be the same in two processes
    process = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode:
        reason = process.stderr.strip().rpartition("\n")[2]
        raise JaxAudioError(f"The process ended with status {process.returncode}: {reason}")
    imported, loaded, warmed, finished = json.loads(process.stdout.splitlines()[-1])
    return {
        "total_s": finished - started,
        "import_s": imported - started,
        "load_s": loaded - imported,
        **({"warm_up_s": warmed - loaded} if task["warms_up"] else {}),
        "first_request_s": finished - warmed,
    }


def starts(
    model: str, options: dict[str, Any], seconds: float | None, cache: Path | None, warms_up: bool
) -> dict[str, Any]:
    """The cold start fills `cache`, which must be empty, or else a temporary folder. The warm start reads it."""
    task, figures = {"model": model, "options": options, "seconds": seconds, "warms_up": warms_up}, dict[str, Any]()
    with tempfile.TemporaryDirectory() as temporary:
        try:
            for name in ("cold", "warm"):
                figures[name] = _start(task, cache or Path(temporary))
        except JaxAudioError as error:
            figures["error"] = str(error)[:2000]
    return figures


def _first_request(model: str, options: dict[str, Any], seconds: float | None, warms_up: bool) -> None:
    imported = time.time()
    ready = load(model, **options)
    loaded = time.time()
    if warms_up:
        ready.warm_up()
    warmed = time.time()
    public_call(ready, [ready.workload(0, seconds)])
    print(json.dumps([imported, loaded, warmed, time.time()]))


if __name__ == "__main__":
    _first_request(**json.loads(sys.argv[1]))
