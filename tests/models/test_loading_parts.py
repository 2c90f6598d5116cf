"""An accelerator's parts of the weights load side by side."""

import functools
import threading
import time

import jax
import pytest

from jaxaudio.models.registry import open_model
from jaxaudio.runtime.backend import Backend
from tests.support import PACKS


def test_a_part_that_fails_stops_the_others_and_they_can_be_read_later():
    model = open_model(PACKS / "pocket_tts" / "tiny", device=Backend.of(jax.devices("cpu")[0], "gpu"))
    loader, store, read = model.loader, model.programs.weights, model.loader.reader()
    together, is_broken = threading.Barrier(2), True
    meet = functools.cache(lambda thread: together.wait(10))

    def failing(tensor):
        if is_broken:
            meet(threading.current_thread())
            if tensor.name.startswith("mimi."):
                raise OSError("The disk has gone.")
            time.sleep(0.05)
        return read(tensor)

    with pytest.raises(OSError, match="has gone"):
        loader.load(store, loader.parts, {}, failing)
    assert not store.on_device
    is_broken = False
    assert store.get("lm") and store.get("codec")
