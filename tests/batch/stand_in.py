"""A speech model that compiles nothing, and whose samples are the bytes of its text.

As a program it runs one job, whose arguments come as JSON, and prints how many rows are done as it goes.
"""

import io
import itertools
import json
import os
import re
import sys
import time
import wave
from pathlib import Path

import numpy as np

from examples.toy.model import Toy
from jaxaudio import JaxAudioError
from jaxaudio.batch import bucket, job, run_batch
from jaxaudio.batch.workers import local
from jaxaudio.models import registry
from jaxaudio.models.base import Options
from jaxaudio.models.speech_job import Segments, SpeechJob
from jaxaudio.runtime.engine import Engine, Recipe
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.stages import Stage
from jaxaudio.weights.checkpoint import Synthetic

_STEP = 64  # between the 16-bit values of two bytes


class _Clock(Stage):
    busy, steps = False, 0

    def __init__(self, pause):
        self._pause = pause

    def step(self, more_coming=False):
        time.sleep(self._pause)
        self.steps += 1
        return True

    def compile_tasks(self):
        return ()


class _Spelling(Recipe):
    def __init__(self, pause, limit, gate):
        self._pause, self._limit, self._gate, self._numbers = pause, limit, gate, itertools.count()

    def stages(self, batches, usage):
        return (_Clock(self._pause),)

    def run(self, stages, job, segment):
        [clock] = stages
        if self._limit is not None and next(self._numbers) >= self._limit:
            yield lambda: os.path.exists(self._gate)
        yield lambda before=clock.steps: clock.steps > before
        if "FAIL" in segment.content:
            raise JaxAudioError("This one failed.")
        segment.write(np.frombuffer(segment.content.encode(), np.uint8) * np.float32(_STEP / 32768))


class Speller(Toy):
    """Each batch takes `pause` seconds. A text with FAIL in it fails.

    After `limit` rows it waits for the file `gate`, so that a job cannot end before a test has stopped it.
    """

    batch_size, is_noise = 16, False

    def __init__(self, pause=0.0, options=None, limit=None, gate=""):
        super().__init__(Synthetic("speller"), options or Options())
        self._recipe_settings = pause, limit, gate

    def load(self):
        return self

    def new_engine(self, batch_size):
        return Engine(_Spelling(*self._recipe_settings), Ladder([batch_size]))

    def check(self, request):
        self._check_voice(request.voice)

    def prepare(self, request, stream=False):
        self.check(request)
        return SpeechJob(request.seeded(), stream, Segments([request.text], 1), self.sample_rate, self.is_noise)


class SpellerName(str):
    """Names the speller in any process that makes or unpickles it."""

    def __new__(cls, pause=0.0):
        name = super().__new__(cls, "speller")
        name.pause, registry.resolve = pause, _resolve
        return name

    def __reduce__(self):
        return SpellerName, (self.pause,)


def _resolve(model, resolve=registry.resolve):
    def speller(checkpoint, options):
        return Speller(model.pause, options)

    speller.traits = Speller.traits
    return (speller, None) if isinstance(model, SpellerName) else resolve(model)


def text_in(audio):
    """What a whole WAV file of the speller's says."""
    with wave.open(io.BytesIO(audio)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        assert len(samples) == file.getnframes()
    return np.rint(samples / _STEP).astype(np.uint8).tobytes().decode()


def _main(pause=0.0, spare_cores=None, by_name=False, patience=bucket.PATIENCE_SECONDS, show_peak=False, **arguments):
    bucket.PATIENCE_SECONDS = patience
    if spare_cores is not None:
        local.spare_cores, job.LARGE_MANIFEST_BYTES = lambda: spare_cores, 0

    def show(summary):
        print(summary.made + summary.skipped, flush=True)

    limits = {name: arguments.pop(name) for name in ("limit", "gate") if name in arguments}
    summary = run_batch(model=(SpellerName if by_name else Speller)(pause, **limits), on_progress=show, **arguments)
    if show_peak:  # in KiB; `getrusage` would count the parent's too
        print(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return bool(summary.failed)


if __name__ == "__main__":
    from tests.batch import stand_in  # under its own name, by which other processes unpickle its classes

    sys.exit(stand_in._main(**json.loads(sys.argv[1])))
