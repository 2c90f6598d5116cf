"""`jaxaudio serve` beside the official Pocket TTS server on the CPU, under concurrent clients, in one interleaved run.

All servers load the same checkpoint of the published size and stay warm. They take turns: every client posts the same
form to /tts at once, and throughput is the audio received over the time until the last reply ends.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from peer_checkpoint import FRAMES, TEXT, write_checkpoint

from jaxaudio.runtime.devices import device_name, find_device

# The first two are the programs' defaults.
CONTENDERS = ("jaxaudio int8", "official f32", "official int8")
_SPEECH_SECONDS = FRAMES / 12.5
_HEADER_BYTES, _BYTES_PER_SECOND = 44, 48_000
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _command(contender: str, config: Path, peer_python: str) -> list[str | Path]:
    program, weights = contender.split()
    if program == "jaxaudio":
        flags = ["--model", config, "--weights", weights, "--device", "cpu", "--data", config.with_name("data")]
        return [sys.executable, "-m", "jaxaudio", "serve", *flags]
    flags = ["--config", config, "--default-voice", config.with_name("voice.safetensors")]
    return [peer_python, "-m", "pocket_tts", "serve", *flags, *["--quantize"] * (weights == "int8")]


@contextmanager
def _server(command: list[str | Path]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, offline = f"http://127.0.0.1:{port}", os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], env=offline, stdout=2) as process:
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    raise SystemExit(f"This server did not start: {command}")
                time.sleep(0.5)
            yield url
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    with suppress(OSError), _direct.open(f"{url}/health"):
        return True
    return False


def _speak(url: str) -> float:
    """Returns the seconds until the first sample."""
    started = time.perf_counter()
    with _direct.open(f"{url}/tts", urllib.parse.urlencode({"text": TEXT}).encode()) as reply:
        reply.read(_HEADER_BYTES + 2)
        first = time.perf_counter() - started
        seconds = (2 + len(reply.read())) / _BYTES_PER_SECOND
    if round(seconds - _SPEECH_SECONDS, 3) not in (0, 0.2):  # the official server appends 200 ms of silence
        raise SystemExit(f"{url} sent {seconds} s of audio, not {_SPEECH_SECONDS} s.")
    return first


def _turn(url: str, clients: int) -> tuple[float, float]:
    with ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        firsts = list(pool.map(_speak, [url] * clients))
        return clients * _SPEECH_SECONDS / (time.perf_counter() - started), 1000 * statistics.median(firsts)


def _summary(turns: list[tuple[float, float]]) -> dict:
    speeds, firsts = zip(*turns, strict=True)
    return {
        "audio_s_per_s": statistics.median(speeds),
        "audio_s_per_s_range": [min(speeds), max(speeds)],
        "first_audio_ms": statistics.median(firsts),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has pocket-tts 4.0.1")
    arguments = parser.parse_args()
    names = ours, *peers = CONTENDERS
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        config = write_checkpoint(Path(folder))
        urls = {name: servers.enter_context(_server(_command(name, config, arguments.peer_python))) for name in names}
        for url in urls.values():
            _speak(url)
        rounds = [{name: _turn(url, arguments.clients) for name, url in urls.items()} for _ in range(arguments.rounds)]
    results = {name: _summary([turns[name] for turns in rounds]) for name in names}
    ratios = {
        f"{ours} / {theirs}": results[ours]["audio_s_per_s"] / results[theirs]["audio_s_per_s"] for theirs in peers
    }
    setting = {"hardware": device_name(find_device("cpu")), "jax": version("jax")}
    counts = {"clients": arguments.clients, "rounds": arguments.rounds}
    print(json.dumps({**setting, **counts, "results": results, "throughput_ratios": ratios}, indent=1))


if __name__ == "__main__":
    main()
