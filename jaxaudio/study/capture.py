"""Intermediate values of a running model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.nn.target import ProbeSink

Captured = dict[str, list[np.ndarray]]


class _Relay:
    """Programs compile anew for each sink, so a model keeps this one through all its captures."""

    receiver: ProbeSink | None = None

    def __call__(self, name: str, value: np.ndarray) -> None:
        if receiver := self.receiver:
            receiver(name, value)


_relays: WeakKeyDictionary[Model, _Relay] = WeakKeyDictionary()


@contextmanager
def capture(
    model: Model, pattern: str = "*", reduce: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> Iterator[Captured]:
    """Collect the output of each layer whose name matches `pattern`, such as "lm.*", while the block runs.

    The dictionary has an array for each call of a layer, in float32 and with its padding. `reduce` picks what to keep
    of it. The first capture compiles the model's programs again; outside a capture they run as before.
    """
    if model.programs.probe_sink is not None:
        raise JaxAudioError("This model is being captured already. Use one capture, with a wider pattern.")
    captured: Captured = {}

    def keep(name: str, value: np.ndarray) -> None:
        if fnmatchcase(name, pattern):
            captured.setdefault(name, []).append(reduce(np.asarray(value).astype(np.float32)))

    relay = _relays.setdefault(model, _Relay())
    relay.receiver, model.programs.probe_sink = keep, relay
    try:
        yield captured
    finally:
        model.programs.probe_sink = None
        jax.effects_barrier()
        relay.receiver = None
