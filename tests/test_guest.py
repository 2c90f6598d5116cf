"""jaxaudio inside someone else's program. Each test has a process of its own."""

import os
import subprocess
import sys
import threading

import jaxaudio
from jaxaudio.models.registry import FAMILIES
from tests.support import ROOT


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


_GUEST = """
import csv, decimal, gc, json, locale, logging, multiprocessing, os, signal, socket, sys, threading, warnings
import jax, numpy as np
from flax import nnx

def settings():
    loggers = {name: (each.level, each.handlers, each.propagate) for name, each in watched.items()}
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    basic = csv.field_size_limit(), gc.get_threshold(), gc.get_freeze_count(), gc.isenabled(), sys.getswitchinterval()
    more = sys.getrecursionlimit(), socket.getdefaulttimeout(), locale.setlocale(locale.LC_ALL), os.getcwd()
    options = {name: jax.config.values[name] for name in names}
    private = vars(sys.modules["jax._src.compilation_cache"])
    functions = {name: value for name, value in private.items() if callable(value)}
    start = multiprocessing.get_start_method(allow_none=True)
    return options, functions, repr(loggers), handlers, basic, more, start, dict(os.environ)

def speak():
    with jaxaudio.load(TINY, rungs="batch=1 capacity=64 prefill=16 codec_frames=4") as tts:
        return tts, tts.generate("Go on.", seed=0, force_seconds=0.3).samples

def in_child(work):
    try:
        work()
    except jaxaudio.JaxAudioError as error:
        os._exit(0 if "spawn" in str(error) else 1)
    os._exit(1)

watched = {name: logging.getLogger(name) for name in ("", "jax", "jaxaudio", "gcsfs", "fsspec")}
names = list(jax.config.values)
jax.devices()
before = settings()
import jaxaudio
TINY = os.path.join(jaxaudio.__path__[0], "models", "pocket_tts", "tiny_pack")
jaxaudio.load_networks(TINY)
tts, usual = speak()
with open("rows.csv", "w") as file:
    file.write("id,text,force_seconds\\na,Go on.,0.3\\n")
assert jaxaudio.run_batch("rows.csv", "out", tts).made == 1
tts.release()
assert settings() == before, [(was, now) for was, now in zip(before, settings()) if was != now]

for work in (speak, lambda: tts.generate("Go on.")):
    child = multiprocessing.get_context("fork").Process(target=in_child, args=(work,), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0

os.environ["JAXAUDIO_CACHE"] = "0"  # so that the programs are traced again
strict = {"numpy_rank_promotion": "raise", "numpy_dtype_promotion": "strict", "transfer_guard": "disallow_explicit"}
for name, value in strict.items():
    jax.config.update(f"jax_{name}", value)
with jax.set_mesh(mesh := jax.make_mesh((2,), ("x",))):
    before = settings()
    assert np.array_equal(speak()[1], usual) and usual.any()
    assert settings() == before and jax.sharding.get_abstract_mesh() == mesh.abstract_mesh
"""


def test_the_users_settings_stay_and_do_not_reach_the_audio_and_a_fork_is_refused(tmp_path):
    run(_GUEST, cwd=tmp_path, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "PYTHONPATH": ROOT})
