"""A program that must first run alone keeps other work off the device meanwhile."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax

from jaxaudio.runtime.program import Variant
from jaxaudio.runtime.weight_store import WeightStore


def test_weights_are_not_built_during_a_first_run():
    running, built = threading.Event(), threading.Event()
    store = WeightStore(jax.devices()[0], {"part": None})
    store.replace({"part": lambda: built.set() or 1})

    def compiled():
        running.set()
        return built.wait(0.5)

    with ThreadPoolExecutor(1) as pool:
        overlapped = pool.submit(Variant(compiled, (), {}, 0.0, must_run_alone=True).run)
        running.wait(30)
        assert store.get("part") == 1
    assert not overlapped.result()
