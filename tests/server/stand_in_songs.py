"""A song model and a speech model that need no compiling. Some words of a text or of lyrics are commands."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np

from jaxaudio import Audio, JaxAudioError, SongResult
from jaxaudio.models.yue2.recipe.stages import SongJob
from jaxaudio.runtime.engine import Engine
from jaxaudio.runtime.ladder import Ladder
from jaxaudio.runtime.memory import MemoryPlan
from jaxaudio.server import model_pool
from tests.server.stand_in import MIB, StandInRecipe, stand_in_family


def score_of(seed):
    return f"X:1\nT:{seed}\nK:C\nCDE"


def length_of(seed):
    """In samples, so that a song's audio tells its seed."""
    return 4800 + seed % 1000


class SingingRecipe(StandInRecipe):
    def run(self, stages, job, request):
        job.stage = "plan"
        if "fail" in request.lyrics:
            raise JaxAudioError("The model ended the song before its first code. Raise semantic_sampling.min_tokens.")
        job.song, job.stage = replace(job.song, abc=request.abc or score_of(request.seed)), "latents"
        job.report(0, 0)
        if "hold" in request.lyrics:
            yield self._controls.go_on.is_set
        job.song = replace(job.song, audio=Audio(np.full((length_of(request.seed), 2), 0.5, np.float32), 48_000))


class Singer:
    sample_rate, batch_size, is_noise, budget = 48_000, 4, False, MIB

    def __init__(self, controls):
        self._controls = controls

    def memory_plan(self):
        return MemoryPlan({"weights": MIB})

    def load(self):
        return self

    def prepare(self, request):
        if "overflow" in request.lyrics:
            raise JaxAudioError("It does not fit. Shorten the lyrics or the score, or lower abc_sampling.max_tokens.")
        return SongJob(SongResult(request), None, 0, None)

    def new_engine(self):
        return Engine(SingingRecipe(self._controls), Ladder([self.batch_size]))

    check = prepare
    warm_up = release = lambda *_: None


def stand_ins():
    """A speech model and a song model, and the event that ends a `hold` in either."""
    plain, controls = stand_in_family()

    class Speaker(plain):
        def prepare(self, request, stream):
            job = super().prepare(request.seeded(), stream)
            job.truncated = "endless" in request.text
            return job

        def read_voice(self, content, transcript):
            return SimpleNamespace(save=lambda path: path.write_bytes(content))

    with mock.patch.object(model_pool, "open_model", lambda name: Speaker(name) if name == "a1" else Singer(controls)):
        return [model_pool.Served(name, {}) for name in ("a1", "singer")], controls.go_on
