"""A program that must first run alone keeps other work off the device meanwhile."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from jaxaudio.runtime.program import Variant
from jaxaudio.runtime.shared_lock import device_put
from jaxaudio.runtime.weight_store import WeightStore
from tests.support import ROOT


@pytest.mark.parametrize("work", ["building weights", "a transfer"])
def test_other_work_waits_for_a_first_run(work):
    running, done = threading.Event(), threading.Event()
    store = WeightStore(jax.devices()[0], {"part": None})
    store.replace({"part": lambda: done.set() or 1})

    def compiled():
        running.set()
        return done.wait(0.5)

    with ThreadPoolExecutor(1) as pool:
        overlapped = pool.submit(Variant(compiled, (), {}, 0.0, must_run_alone=True).run)
        running.wait(30)
        assert (device_put(1, jax.devices()[0]) if work == "a transfer" else store.get("part")) == 1
        done.set()
    assert not overlapped.result()


def test_no_stage_makes_a_transfer_that_the_lock_does_not_know_of():
    files = [file for folder in ("models", "runtime") for file in (ROOT / "jaxaudio" / folder).rglob("*.py")]
    assert [file.name for file in files if "jax.device_put(" in file.read_text(encoding="utf-8")] == ["shared_lock.py"]
