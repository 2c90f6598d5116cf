"""Your install of the official Pocket TTS package, on the sizes of `jaxaudio bench`'s even workload at batch 1.

The weights are random, at the published size. The first request warms up, and the rest give the medians.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from pocket_cpu import ask, official, serve, summary


def _measure(python: str, device: str, weights: str, runs: int) -> dict:
    from peer_checkpoint import TEXT, write_checkpoint

    from jaxaudio.models.workloads import WORKLOAD_SECONDS
    from jaxaudio.runtime.devices import host_cpu

    with tempfile.TemporaryDirectory() as folder:
        config = write_checkpoint(Path(folder))
        command = [python, __file__, "--device", device, "--weights", weights, "--serve", config]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            try:
                timed = [ask(process, TEXT) for _ in range(runs + 1)][1:]
            except (json.JSONDecodeError, BrokenPipeError):
                raise SystemExit(f"The official package did not run under {python}. Its error is above.") from None
    if any(run["audio_seconds"] != WORKLOAD_SECONDS for run in timed):
        raise SystemExit(f"The official package did not make the workload's {WORKLOAD_SECONDS:g} s: {timed}")
    host = dict(zip(("cpu", "cores"), host_cpu(), strict=True))
    return {"device": device, "host": host, "weights": weights, "runs": runs, **summary(timed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="as PyTorch names it, such as cuda")
    parser.add_argument("--weights", choices=("f32", "int8"), default="f32")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has pocket-tts 4.0.1")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    if arguments.serve:
        serve(*official(arguments.serve, arguments.weights, arguments.device))
    else:
        figures = _measure(arguments.peer_python, arguments.device, arguments.weights, arguments.runs)
        print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
