import pytest

from jaxaudio.nn.chain.recorder import Chain
from jaxaudio.nn.kernels import step


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that are traced."""
    names, launch, run = set(), step.launch, Chain.run
    monkeypatch.setattr(step, "launch", lambda name, *rest: names.add(name) or launch(name, *rest))
    monkeypatch.setattr(Chain, "run", lambda chain, name: names.add(name) or run(chain, name))
    return names
