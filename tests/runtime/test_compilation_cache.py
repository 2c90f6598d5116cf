"""A damaged compilation cache mends itself."""

import os
import subprocess
import sys

# Each line of input compiles the same program anew, under that limit on the size of files.
_COMPILER = """
import resource, sys, warnings
import jax, numpy as np
from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.devices import find_device
from jaxaudio.runtime.program import Programs
from jaxaudio.runtime.weight_store import WeightStore

hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
for line in sys.stdin:
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(line), resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    hits.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        programs = Programs(Backend.of(find_device()), WeightStore(None, {}))
        assert programs.add("twice", lambda x: 2 * x)(np.ones(1, np.float32)) == 2
    faults = {str(warning.message).split()[1] for warning in caught if "compilation cache" in str(warning.message)}
    print("cached" if any(hits) else "compiled", *faults, flush=True)
"""


def test_a_failed_write_leaves_no_entry_and_an_unreadable_one_is_written_again(tmp_path):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment = {**inherited, "XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-B", "-c", _COMPILER], env=environment, **pipes) as compiler:

        def compile_once(file_limit=1 << 30):
            print(file_limit, file=compiler.stdin, flush=True)
            return compiler.stdout.readline().strip()

        def entries():
            return list((tmp_path / "jaxaudio" / "xla").glob("jit_twice*"))

        assert compile_once(file_limit=100) == "compiled writing"
        assert entries() == []
        assert [compile_once(), compile_once()] == ["compiled", "cached"]
        (entry,) = entries()
        for damaged in (entry.read_bytes()[:100], b""):
            entry.write_bytes(damaged)
            assert [compile_once(), compile_once()] == ["compiled", "cached"]
