"""Many Pocket TTS streams at once, through the thread that the server drives its engine with. No HTTP is involved.

In each round all the streams arrive at the same instant. A stream falls behind if a player that started at its first
piece would ever run out of samples.
"""

import argparse
import gc
import json
import threading
import time
from importlib.metadata import version

import numpy as np

from jaxaudio.models.registry import open_model
from jaxaudio.models.speech import SpeechModel
from jaxaudio.runtime.devices import device_name
from jaxaudio.runtime.job import Job
from jaxaudio.server.warm_up import get_ready
from jaxaudio.server.worker import Worker


class _Listener:
    """Takes a stream's pieces as they are made, and notes when."""

    def __init__(self, job: Job, sample_rate: int, arrived: float) -> None:
        self.job, self._sample_rate, self._arrived = job, sample_rate, arrived
        self.times: list[float] = []
        self.seconds: list[float] = []
        self.ended = threading.Event()

    def __call__(self) -> None:
        while self.job.pieces:
            self.seconds.append(len(self.job.pieces.popleft()) / self._sample_rate)
            self.times.append(time.perf_counter() - self._arrived)
        if self.job.done:
            self.ended.set()

    def least_in_hand(self) -> float:
        """The fewest seconds that the player had left when a piece came. Below zero, it ran out."""
        needed_at = self.times[0] + np.cumsum(self.seconds)[:-1]
        return float((needed_at - self.times[1:]).min(initial=sum(self.seconds)))


def _round(model: SpeechModel, worker: Worker, seeds: range, seconds: float | None) -> list[_Listener]:
    requests = [model.workload(seed, seconds) for seed in seeds]
    listeners, arrived = [], time.perf_counter()
    for request in requests:
        listeners.append(_Listener(model.prepare(request, stream=True), model.sample_rate, arrived))
        worker.submit(listeners[-1].job, listeners[-1])
    for listener in listeners:
        listener.ended.wait()
        if listener.job.error:
            raise listener.job.error
    return listeners


def _median_ms(listeners: list[_Listener]) -> float:
    return round(1000 * float(np.median([listener.times[0] for listener in listeners])), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="synthetic:pocket-tts")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seconds", type=float, help="of each stream; by default the workload's")
    parser.add_argument("--rungs")
    arguments = parser.parse_args()
    count = arguments.streams
    model = open_model(arguments.model, batch_size=count, rungs=arguments.rungs).load()
    worker = get_ready(model)
    compiled = model.programs.compiled_count
    opening = _round(model, worker, range(count), arguments.seconds)  # reported apart
    collections: list[float] = []  # when each garbage collection started and stopped
    gc.callbacks.append(lambda *_: collections.append(time.perf_counter()))
    rounds = [
        _round(model, worker, range(index * count, (index + 1) * count), arguments.seconds)
        for index in range(arguments.rounds)
    ]
    gc.callbacks.pop()
    worker.stop()
    pauses = np.diff(collections)[::2]
    streams = [listener for listeners in rounds for listener in listeners]
    first_ms = [1000 * stream.times[0] for stream in streams]
    wall_seconds = sum(max(stream.times[-1] for stream in listeners) for listeners in rounds)
    result = {
        "hardware": device_name(model.device),
        "jax": version("jax"),
        "model": model.name,
        "weights": model.weights,
        "streams": count,
        "rounds": arguments.rounds,
        "first_audio_ms": {f"p{share}": float(np.percentile(first_ms, share)) for share in (50, 95, 100)},
        "first_audio_ms_median_by_round": [_median_ms(listeners) for listeners in rounds],
        "first_audio_ms_median_of_warm_up_round": _median_ms(opening),
        "gc_seconds": {"total": float(pauses.sum()), "longest": float(pauses.max(initial=0))},
        "streams_behind_real_time": sum(stream.least_in_hand() < 0 for stream in streams),
        "least_audio_in_hand_ms": 1000 * min(stream.least_in_hand() for stream in streams),
        "audio_s_per_s": sum(sum(stream.seconds) for stream in streams) / wall_seconds,
        "compiled_while_timed": model.programs.compiled_count - compiled,
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
