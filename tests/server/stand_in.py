"""A speech model that a test can hold, break and size, and that needs no compiling."""

import threading
import time
from types import SimpleNamespace

import numpy as np

from jaxaudio import Audio, JaxAudioError
from jaxaudio.models.speech import SpeechJob, SpeechModel
from jaxaudio.runtime.engine import Engine
from jaxaudio.runtime.memory import MemoryPlan

MIB = 1 << 20
PIECE = np.full(240, 0.5, np.float32)


class StandInEngine(Engine):
    """Speaks one piece a step for each word. Some words are orders."""

    def __init__(self, controls):
        super().__init__()
        self._controls = controls

    def _start(self, job):
        if job.request.text == "refuse":
            raise JaxAudioError("This one cannot start.")
        job.words = job.request.text.split()

    def _advance(self):
        time.sleep(0.002)
        for job in list(self.jobs):
            if not job.words:
                self._finish(job, Audio(PIECE[:0], 24_000))
            elif job.words[0] == "crash":
                raise RuntimeError("secret detail")
            elif job.words[0] == "fail":
                self._fail(job, JaxAudioError("This one failed."))
            elif job.words[0] != "hold" or self._controls.go_on.is_set():
                del job.words[0]
                job.pieces.append(PIECE)
                self._notify(job)

    def _drop(self, job):
        pass

    def _reset(self):
        pass


def stand_in_family():
    """Returns what replaces `open_model`, and the test's controls. A model called `a60` needs 60 MiB."""
    controls = SimpleNamespace(go_on=threading.Event(), may_load=threading.Event(), loads=[], broken=False)
    controls.may_load.set()

    class StandIn:
        sample_rate, batch_size, is_noise, on_cpu, settings = 24_000, 2, False, True, frozenset()

        def __init__(self, name, memory=100 * MIB):
            self.name, self.budget = name, memory

        def memory_plan(self):
            return MemoryPlan({"weights": int(self.name[1:]) * MIB})

        def load(self):
            assert controls.may_load.wait(60)
            if controls.broken:
                raise JaxAudioError("The weights are gone.")
            controls.loads.append(self.name)
            return self

        def check(self, request):
            if request.text == "?":
                raise JaxAudioError("Nothing to say.")

        def prepare(self, request, stream):
            return SpeechJob(request, stream)

        def new_engine(self):
            return StandInEngine(controls)

        def voice_names(self):
            return ["default"]

        voice = warm_up = warn_if_noise = release = lambda *_: None

    SpeechModel.register(StandIn)
    return StandIn, controls
