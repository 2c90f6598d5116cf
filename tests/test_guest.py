"""jaxaudio inside someone else's program. Each test has a process of its own."""

import subprocess
import sys
import threading

import jaxaudio
from jaxaudio.models.registry import FAMILIES


def run(script, **settings):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_requests_configs_and_text_need_no_jax():
    modules = ["batch", "models.script", *(f"models.{name}.{file}" for name in FAMILIES for file in ("config", "text"))]
    script = f"""
import sys, {", ".join(f"jaxaudio.{module}" for module in modules)}
from jaxaudio import Audio, JaxAudioError, SongRequest, SongResult, SpeechRequest, save_subtitles
print(sorted({{"jax", "jaxlib", "flax", "scipy"}} & sys.modules.keys()))
"""
    assert run(script) == "[]\n"


def test_every_public_name_is_found_and_listed():
    assert all(getattr(jaxaudio, name).__name__ == name and name in dir(jaxaudio) for name in jaxaudio.__all__)
    assert not hasattr(jaxaudio, "laod")


def test_leaving_a_with_block_ends_the_threads_and_the_model_still_works():
    before = set(threading.enumerate())
    with jaxaudio.load("starter", weights="f32", rungs="codec_frames=4") as tts:
        first = tts.generate("Go on.", seed=0, force_seconds=0.3)
        held = tts.engine, tts.stream("Go on.", seed=0, force_seconds=0.3)  # so that no collector ends them
        assert set(threading.enumerate()) - before
    assert not set(threading.enumerate()) - before
    assert sum(len(piece.samples) for piece in held[1]) == len(first.samples)
