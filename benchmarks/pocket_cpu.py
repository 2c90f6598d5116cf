"""Pocket TTS on the CPU at batch 1, beside the official package and the Rust runtime `ptts`, in one interleaved run.

Each contender is a warm process of its own. They take turns streaming the same request, and medians are compared.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

Speak = Callable[[str], Iterator[int]]  # yields each piece's sample count
# Each of ours, and a peer that it is compared with.
PAIRS = (
    ("jaxaudio f32", "ptts f32"),
    ("jaxaudio f32", "official f32"),
    ("jaxaudio int8", "ptts q8_0"),
    ("jaxaudio int8", "official int8"),
    ("jaxaudio int8", "official f32"),
)
SAMPLE_RATE = 24_000


def _jaxaudio(config: Path, weights: str) -> tuple[Speak, str]:
    import jaxaudio

    tts = jaxaudio.load(config, weights=weights, device="cpu")
    return lambda text: (len(piece.samples) for piece in tts.stream(text)), f"jax {version('jax')}"


def official(config: Path, weights: str, device: str = "cpu") -> tuple[Speak, str]:
    from pocket_tts import TTSModel

    tts = TTSModel.load_model(config=str(config), quantize=weights == "int8").to(device)
    voice = tts.get_state_for_audio_prompt(config.with_name("voice.safetensors"))
    versions = f"pocket-tts {version('pocket-tts')}, torch {version('torch')}"
    return lambda text: (len(piece.cpu()) for piece in tts.generate_audio_stream(voice, text)), versions


def _ptts(config: Path, weights: str) -> tuple[Speak, str]:
    import ptts

    tts = ptts.TTS(str(config.with_name("ptts")), quant=None if weights == "f32" else weights, lang=None)
    return lambda text: map(len, tts.stream(text)), f"ptts {version('ptts')}, {ptts.get_num_threads()} threads"


PROGRAMS = {"jaxaudio": _jaxaudio, "ptts": _ptts, "official": official}


def serve(speak: Speak, versions: str) -> None:
    """Time each line of standard input."""
    for text in sys.stdin:
        started, cpu_started = time.perf_counter(), time.process_time()
        pieces = [(count, time.perf_counter() - started) for count in speak(text.strip())]
        seconds = sum(count for count, _ in pieces) / SAMPLE_RATE
        run = {
            "audio_seconds": seconds,
            "audio_s_per_s": seconds / pieces[-1][1],
            "first_audio_ms": 1000 * pieces[0][1],
            "busy_cores": (time.process_time() - cpu_started) / pieces[-1][1],
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        }
        print(json.dumps({"versions": versions, **run}), flush=True)


def ask(process: subprocess.Popen, text: str) -> dict:
    print(text, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def summary(runs: list[dict]) -> dict:
    speeds = [run["audio_s_per_s"] for run in runs]
    return {
        **runs[-1],
        "audio_s_per_s": statistics.median(speeds),
        "audio_s_per_s_range": [min(speeds), max(speeds)],
        **{key: statistics.median(run[key] for run in runs) for key in ("first_audio_ms", "busy_cores")},
    }


def _take_turns(pythons: dict[str, str], rounds: int, lock: Path | None) -> list[dict[str, dict]]:
    """Each round's run of each contender. `pythons` has the interpreter for each."""
    from peer_checkpoint import LIMIT_FRAMES, TEXT, write_checkpoint, write_for_ptts

    from jaxaudio.study.bench.lock import holding

    def turn() -> dict[str, dict]:
        runs = {}
        for name, process in processes.items():
            try:
                runs[name] = ask(process, TEXT)
            except (json.JSONDecodeError, BrokenPipeError):
                raise SystemExit(f"{name} did not run under {pythons[name]}. Its error is above.") from None
        if len({run["audio_seconds"] for run in runs.values()}) > 1:
            raise SystemExit(f"The contenders made different lengths of audio: {runs}")
        return runs

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        with holding(lock, alone=False):
            config = write_checkpoint(Path(folder), LIMIT_FRAMES)
            write_for_ptts(config)
            processes = {}
            for name, python in pythons.items():
                command = [python, __file__, "--serve", name, config]
                process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
                processes[name] = stack.enter_context(process)
            turn()  # warms up
        with holding(lock, alone=True):
            return [turn() for _ in range(rounds)]


def _compare(pairs: list[tuple[str, str]], rounds: int, peer_python: str, lock: Path | None) -> dict:
    from jaxaudio.runtime.devices import device_name, find_device

    pythons = {name: peer_python if "official" in name else sys.executable for pair in pairs for name in pair}
    turns = _take_turns(pythons, rounds, lock)
    results = {name: summary([turn[name] for turn in turns]) for name in pythons}
    ratios = {
        f"{ours} / {theirs}": {
            key: results[ours][key] / results[theirs][key] for key in ("audio_s_per_s", "first_audio_ms")
        }
        for ours, theirs in pairs
    }
    return {"hardware": device_name(find_device("cpu")), "rounds": rounds, "results": results, "ratios": ratios}


def main() -> None:
    peers = ["ptts", "official"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--weights", nargs="+", choices=("f32", "int8"), default=("f32", "int8"), help="ours")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has pocket-tts 4.0.1")
    parser.add_argument("--lock", type=Path, help="take turns with other work, as `jaxaudio bench --lock` does")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.serve:
        program, weights = arguments.serve[0].split()
        serve(*PROGRAMS[program](Path(arguments.serve[1]), weights))
        return
    pairs = [
        (ours, theirs)
        for ours, theirs in PAIRS
        if ours.split()[1] in arguments.weights and theirs.split()[0] in arguments.peers
    ]
    print(json.dumps(_compare(pairs, arguments.rounds, arguments.peer_python, arguments.lock), indent=1))


if __name__ == "__main__":
    main()
