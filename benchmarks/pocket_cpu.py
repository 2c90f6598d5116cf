"""Pocket TTS on the CPU at batch 1, beside the official package, in one interleaved run.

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
from importlib.metadata import version
from pathlib import Path

Speak = Callable[[str], Iterator[int]]  # yields each piece's sample count
CONTENDERS = ("jaxaudio f32", "official f32", "jaxaudio int8", "official int8")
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


def serve(speak: Speak, versions: str) -> None:
    """Time each line of standard input."""
    for text in sys.stdin:
        started = time.perf_counter()
        pieces = [(count, time.perf_counter() - started) for count in speak(text.strip())]
        seconds = sum(count for count, _ in pieces) / SAMPLE_RATE
        run = {
            "audio_seconds": seconds,
            "audio_s_per_s": seconds / pieces[-1][1],
            "first_audio_ms": 1000 * pieces[0][1],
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
        "first_audio_ms": statistics.median(run["first_audio_ms"] for run in runs),
    }


def _compare(rounds: int, peer_python: str) -> dict:
    from peer_checkpoint import TEXT, write_checkpoint

    from jaxaudio.runtime.devices import device_name, find_device

    with tempfile.TemporaryDirectory() as folder:
        config = write_checkpoint(Path(folder))
        processes = {
            name: subprocess.Popen(
                [peer_python if "official" in name else sys.executable, __file__, "--serve", name, config],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for name in CONTENDERS
        }
        turns = [{name: ask(process, TEXT) for name, process in processes.items()} for _ in range(rounds + 1)]
        for process in processes.values():
            process.communicate()
    results = {name: summary([turn[name] for turn in turns[1:]]) for name in CONTENDERS}  # the first turn warms up
    if len({result["audio_seconds"] for result in results.values()}) > 1:
        raise SystemExit(f"The contenders made different lengths of audio: {results}")
    pairs = [("jaxaudio f32", "official f32"), ("jaxaudio int8", "official int8"), ("jaxaudio int8", "official f32")]
    ratios = {
        f"{ours} / {theirs}": {
            key: results[ours][key] / results[theirs][key] for key in ("audio_s_per_s", "first_audio_ms")
        }
        for ours, theirs in pairs
    }
    return {"hardware": device_name(find_device("cpu")), "rounds": rounds, "results": results, "ratios": ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has pocket-tts 4.0.1")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        program, weights = arguments.serve[0].split()
        serve(*(_jaxaudio if program == "jaxaudio" else official)(Path(arguments.serve[1]), weights))
    else:
        print(json.dumps(_compare(arguments.rounds, arguments.peer_python), indent=1))


if __name__ == "__main__":
    main()
