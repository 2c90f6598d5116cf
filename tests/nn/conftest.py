from functools import partial

import pytest

from jaxaudio.nn.chain.recorder import Chain
from jaxaudio.nn.kernels import spans, step, thin


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that are traced."""
    names, launch, run = set(), step.launch, Chain.run
    monkeypatch.setattr(step, "launch", lambda name, *rest: names.add(name) or launch(name, *rest))
    monkeypatch.setattr(Chain, "run", lambda chain, name: names.add(name) or run(chain, name))
    for module, name in ((spans, "attend_spans"), (thin, "layers")):
        monkeypatch.setattr(module, name, partial(_noted, names, module, getattr(module, name)))
    return names


def _noted(names, module, function, *arguments):
    names.add(module.__name__.rpartition(".")[2])
    return function(*arguments)
