"""A speech model that a test can hold, break and size, and that needs no compiling."""

import threading
import time
from types import SimpleNamespace

import numpy as np

from jaxaudio import JaxAudioError
from jaxaudio.models.speech import SpeechModel
from jaxaudio.models.speech_job import Segments, SpeechJob
from jaxaudio.models.traits import Traits
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.engine import Engine, Recipe
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.memory import MemoryPlan
from jaxaudio.runtime.stages import Stage

MIB = 1 << 20
PIECE = np.full(240, 0.5, np.float32)


class Clock(Stage):
    """Counts the engine's steps. Like a device, it can fail every job at once."""

    busy, steps, is_broken = False, 0, False

    def step(self, more_coming=False):
        if self.is_broken:
            raise RuntimeError("secret detail")
        time.sleep(0.002)
        self.steps += 1
        return True

    def compile_tasks(self):
        return ()


class StandInRecipe(Recipe):
    """Speaks one piece a step for each word. Some words are commands."""

    def __init__(self, controls):
        self._controls = controls

    def stages(self, batches, usage):
        return (Clock(),)

    def run(self, stages, job, segment):
        [clock] = stages
        for word in segment.content.split():
            clock.is_broken |= word == "crash"
            yield lambda before=clock.steps: clock.steps > before
            if word == "fail":
                raise JaxAudioError("This one failed.")
            if word == "hold":
                yield self._controls.go_on.is_set
            segment.write(PIECE)


class StandInJob(SpeechJob):
    def start(self):
        if self.request.text == "refuse":
            raise JaxAudioError("This one cannot start.")
        super().start()


def stand_in_family():
    """Returns what replaces `open_model`, and the test's controls. A model called `a60` needs 60 MiB."""
    controls = SimpleNamespace(go_on=threading.Event(), may_load=threading.Event(), loads=[], broken=False)
    controls.may_load.set()

    class StandIn:
        sample_rate, batch_size, is_noise, backend = 24_000, 2, False, Backend.of(None)
        traits = Traits(None, {})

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
            return StandInJob(request, stream, Segments([request.text], 1), self.sample_rate, self.is_noise)

        def new_engine(self):
            return Engine(StandInRecipe(controls), Ladder([self.batch_size]))

        def voice_names(self):
            return ["default"]

        voice = can_clone = warm_up = release = lambda *_: None

    SpeechModel.register(StandIn)
    return StandIn, controls
