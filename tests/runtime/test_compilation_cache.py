"""The cache of executables: an entry is used for its own program alone, and damage costs only time."""

import importlib
import logging
import os
import random
import resource
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxaudio import JaxAudioWarning
from jaxaudio.models.pocket_tts.model import PocketTTS
from jaxaudio.models.registry import open_model, resolve
from jaxaudio.nn.block import Block
from jaxaudio.runtime import compilation_cache, describe
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.compilation_cache import ExecutableCache, Source
from tests.runtime.support import programs_for
from tests.support import ROOT

TINY = ROOT / "jaxaudio" / "models" / "pocket_tts" / "tiny_pack"


def _use_jax_cache(folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    reset_cache()


def _forget():
    """What a process works out only once."""
    for function in (compilation_cache._versions, compilation_cache._processor, describe.files_digest):
        function.cache_clear()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, caplog):
    before = jax.config.jax_compilation_cache_dir
    _use_jax_cache(None)
    monkeypatch.setenv("JAXAUDIO_CACHE", str(tmp_path / "programs"))
    caplog.set_level(logging.INFO, "jaxaudio")
    yield tmp_path / "programs"
    _use_jax_cache(before)
    _forget()


def _times(x, factor=2):
    return factor * x


@pytest.fixture
def compiles(caplog):
    """Whether a new model had to compile a small program. It checks the program's result too."""

    def run(size=1, programs=None, function=_times, is_tuned=False, **static):
        if programs is None:
            programs = programs_for()
            programs.cache = ExecutableCache.open(programs.backend.device, Source("model", ["jaxaudio.nn.target"]))
        caplog.clear()
        x = np.ones(size, np.float32)
        assert np.array_equal(programs.add("times", function, is_tuned=is_tuned)(x, **static), function(x, **static))
        return "Compiling times" in caplog.messages

    return run


def test_each_part_of_the_key_gives_a_new_program(compiles, monkeypatch, tmp_path):
    (package := tmp_path / "own_family").mkdir()
    source = "from jaxaudio.models.pocket_tts.model import PocketTTS\nclass Own(PocketTTS): pass\n"
    (package / "__init__.py").touch()
    (package / "model.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    own, checkpoint = importlib.import_module("own_family.model").Own, resolve(TINY)[1]

    def is_new(kind=own, options=(), edit=lambda model: None, **program):
        edit(model := kind(checkpoint, kind.traits.options_type(**{"weights": "f32", **dict(options)})))
        model.loader.part_shapes = shapes.setdefault(str(options), None) or model.loader.part_shapes
        shapes[str(options)] = model.loader.part_shapes  # which take a while to trace
        _forget()
        return compiles(programs=model.programs, **program)

    def with_config(model):
        model.loader.config = replace(model.config, default_temperature=0.123)

    shapes = {}
    assert is_new() and not is_new()
    assert not is_new(options={"batch_size": 3, "memory": "1GiB"})
    assert is_new(PocketTTS)
    assert is_new(edit=with_config)
    for options in ({"weights": "bf16"}, {"override": "lm.0=int8"}, {"device": Backend.of(jax.devices()[0], "tpu")}):
        assert is_new(options=options), options
    for program in ({"size": 2}, {"factor": 3}, {"function": partial(_times, factor=4)}, {"is_tuned": True}):
        assert is_new(**program), program
    with jax.default_matmul_precision("bfloat16"):
        assert is_new()
    # Each of these stays, so each is the only change since the one before.
    changes = [
        lambda: (package / "imported_late.py").write_text("GAIN = 2"),
        lambda: monkeypatch.setattr(Block, "feed_forward", lambda self, x: x),
        lambda: monkeypatch.setattr(Block.project, "__code__", Block.packed_heads.__code__),
        lambda: monkeypatch.setattr("jaxaudio.nn.stored_conv._MOST_UNROLLED", 0),
        lambda: monkeypatch.setattr("jaxaudio.runtime.compiler_options._CPU_MATVEC_OPTIONS", {}),
        lambda: monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
        lambda: monkeypatch.setattr(jax, "__version__", "9.0"),
        lambda: (tmp_path / "jax_cuda13_plugin-9.0.dist-info").mkdir(),
        lambda: monkeypatch.setattr(compilation_cache, "host_cpu", lambda: ("another", 2)),
    ]
    for number, change in enumerate(changes):
        change()
        assert is_new(), number
    assert not is_new()


def test_our_own_files_are_part_of_the_key(tmp_path, monkeypatch):
    before = describe.files_digest("jaxaudio")
    shutil.copytree(ROOT / "jaxaudio", copy := tmp_path / "copy", ignore=shutil.ignore_patterns("*.*[!y]"))
    monkeypatch.setattr(sys.modules["jaxaudio"], "__path__", [str(copy)])
    assert describe.files_digest.__wrapped__("jaxaudio") == before
    with (copy / "nn" / "kernels" / "step.py").open("a") as file:
        file.write("_MOST_SPLITS = 1")
    assert describe.files_digest.__wrapped__("jaxaudio") != before


def test_a_program_that_closes_over_what_cannot_be_compared_is_not_kept(compiles, folder):
    lock = threading.Lock()
    assert compiles(function=lambda x: x * lock.locked()) and not list(folder.iterdir())


def test_a_damaged_or_misplaced_entry_is_compiled_and_written_again(compiles, folder):
    assert compiles(factor=3)
    (other,) = folder.iterdir()
    assert compiles()
    (entry,) = set(folder.iterdir()) - {other}
    whole = entry.read_bytes()
    for damaged in (b"", whole[:1000], whole[:-900] + bytes(100) + whole[-800:], other.read_bytes()):
        entry.write_bytes(damaged)
        assert compiles() and not compiles()


def test_a_full_disk_or_a_backend_that_cannot_serialise_leaves_nothing(compiles, folder, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        compiles()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    monkeypatch.setattr(compilation_cache.serialize_executable, "serialize", lambda _: 1 / 0)
    assert compiles() and not list(folder.iterdir())


def test_the_entries_used_longest_ago_make_room_and_other_files_stay(compiles, folder, monkeypatch):
    assert compiles(factor=3) and compiles(factor=4)
    (folder / f"{'0' * 64}.killed.partial").write_bytes(bytes(5000))
    (folder / "notes.txt").write_bytes(bytes(100_000))
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    size = next(folder.glob("*.program")).stat().st_size
    monkeypatch.setenv("JAXAUDIO_CACHE_SIZE", f"{2.5 * size / 1000}kB")
    assert not compiles(factor=3) and compiles(factor=5)
    assert sorted(path.suffix for path in folder.glob("*.[pt][rx]*")) == [".program", ".program", ".txt"]
    assert not compiles(factor=3) and compiles(factor=4)


def test_nothing_that_others_could_have_written_is_loaded(compiles, folder, monkeypatch):
    assert compiles() and folder.stat().st_mode & 0o777 == 0o700
    next(folder.iterdir()).chmod(0o666)
    assert compiles() and not compiles()
    folder.chmod(0o770)
    with pytest.warns(JaxAudioWarning, match="others must not be able to write"):
        assert compiles()
    folder.chmod(0o755)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.warns(JaxAudioWarning, match="must belong to you"):
        assert compiles()


def test_it_can_be_turned_off(monkeypatch):
    assert open_model(TINY).programs.cache
    monkeypatch.setenv("JAXAUDIO_CACHE", "0")
    assert open_model(TINY).programs.cache is None


def test_a_program_from_the_users_own_jax_cache_is_not_serialised_again(compiles, folder, tmp_path):
    _use_jax_cache(str(tmp_path / "xla"))
    assert compiles() and not compiles() and list((tmp_path / "xla").glob("jit_times*"))
    shutil.rmtree(folder)
    assert compiles() and compiles()


# JAX is imported once, and started only in the children.
_SHARER = """
import os, random, sys
import numpy as np
from jaxaudio.runtime.compilation_cache import ExecutableCache, Source
from tests.runtime.support import programs_for

def work():
    while True:
        programs, factor = programs_for(), random.randrange(6)
        programs.cache = ExecutableCache.open(programs.backend.device, Source("model", ["jaxaudio.nn.target"]))
        result = programs.add("times", lambda x, factor: factor * x)(np.ones(1, np.float32), factor=factor)
        os.write(1, f"{os.getpid()} {'right' if result == factor else 'wrong'}\\n".encode())

for _ in sys.stdin:
    if not os.fork():
        random.seed()
        try:
            work()
        finally:
            os.write(1, f"{os.getpid()} failed\\n".encode())
            os._exit(1)
"""


def test_eight_processes_share_it_while_they_are_killed(compiles, folder):
    """It has room for only some of their programs, so they read, write and trim all the time."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment |= {"JAXAUDIO_CACHE_SIZE": "35kB", "JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    draw, alive, killed = random.Random(0), set(), set()
    command = [sys.executable, "-c", _SHARER]
    with subprocess.Popen(command, env=environment, cwd=ROOT, start_new_session=True, **pipes) as parent:
        try:
            parent.stdin.write("\n" * 8)
            while len(killed) < 12:
                process, outcome = parent.stdout.readline().split()
                assert outcome == "right"
                alive |= {int(process)} - killed
                if len(alive) == 8 or (killed and len(alive) > 5):
                    time.sleep(draw.uniform(0, 0.02))
                    os.kill(victim := draw.choice(sorted(alive)), 9)
                    alive.remove(victim)
                    killed.add(victim)
                    parent.stdin.write("\n")
        finally:
            os.killpg(parent.pid, 9)
    entries = [(path.stem, path.read_bytes()) for path in folder.glob("*.program")]
    assert entries and all(data[:32] == compilation_cache._checksum(key, data[32:]) for key, data in entries)
