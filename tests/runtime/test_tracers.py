"""Programs that another process lowers and compiles equal those made here, and nothing depends on that process."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest

from jaxaudio.models.registry import open_model
from jaxaudio.nn import rope
from jaxaudio.runtime import tracers
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.compilation_cache import Source
from tests.support import PACKS


class _TracedApart(Backend):
    traces_apart = property(lambda backend: backend.device is not None)


def _children():
    return set(psutil.Process().children())


def _arguments(variant):
    """The bytes that it reads, and those of them that are donated."""
    sizes = variant.compiled.memory_analysis()
    return sizes.argument_size_in_bytes, sizes.alias_size_in_bytes


@pytest.mark.parametrize("compiles_apart", [False, True])
def test_a_tracer_gives_the_same_program_unless_the_code_has_changed(compiles_apart, monkeypatch):
    monkeypatch.setattr(_TracedApart, "compiles_apart", compiles_apart)
    monkeypatch.setenv("JAXAUDIO_CACHE", "0")
    # With int8, JAX 0.12 would pass a constant as an argument, but only in the program that is traced here.
    before, options = _children(), {"rungs": "batch=1 capacity=64 prefill=16 codec_frames=4", "weights": "f32"}
    apart, here = (
        open_model(PACKS / "pocket_tts" / "tiny", device=kind(jax.devices("cpu")[0], "cpu"), **options).load()
        for kind in (_TracedApart, Backend)
    )
    apart.programs.tracers.start(1)
    ours, compiled_here = here.generate("Go on.", seed=0, force_seconds=0.3).samples, []
    jax.monitoring.register_event_duration_secs_listener(note := lambda event, *_, **__: compiled_here.append(event))
    theirs = apart.generate("Go on.", seed=0, force_seconds=0.3).samples
    jax.monitoring.unregister_event_duration_listener(note)
    assert any("backend_compile" in event for event in compiled_here) != compiles_apart
    assert np.array_equal(ours, theirs) and ours.any()
    for local, exported in zip(here.programs, apart.programs, strict=True):
        assert list(map(_arguments, local.variants.values())) == list(map(_arguments, exported.variants.values()))
    [step] = apart.recipe.decoder.speak.variants.values()
    assert "call_exported" in step.compiled.as_text()

    with monkeypatch.context() as patched:
        patched.setattr(rope, "rope_frequencies", lambda *_: None)
        assert "call_exported" not in apart.recipe.decoder.mover.blank.compile(rows=2, capacity=64).compiled.as_text()
    apart.release()
    assert _children() <= before


class _Process:
    """It is lost at its second program."""

    def __init__(self, environment):
        self.answers = ["lowered"]

    def call(self, *_):
        return self.answers.pop()

    build = kill = close = lambda *_: None


@pytest.mark.parametrize(("programs", "lowered"), [(3, 0), (6, 2)])
def test_only_a_crowd_starts_tracers_and_none_waits_for_one_that_is_lost(programs, lowered, monkeypatch):
    monkeypatch.setattr(tracers, "Process", _Process)
    monkeypatch.setattr(tracers, "_tracer_count", lambda: 2)
    monkeypatch.setattr(tracers, "_MOMENT", 0.5 if programs < 4 else 30)
    group = tracers.Tracers(Source("model", ["jaxaudio.nn.target"]), None)
    with ThreadPoolExecutor(programs) as pool:
        results = list(pool.map(group.export, range(programs), timeout=60))
    assert (results.count("lowered"), results.count(None)) == (lowered, programs - lowered)
