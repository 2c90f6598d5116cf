"""Programs that need no model."""

import jax

from jaxaudio.runtime.backend import Backend
from jaxaudio.runtime.program import Programs
from jaxaudio.runtime.weight_store import WeightStore


def programs_for(backend=None, **parts):
    """`parts` are weights, by name."""
    backend = backend or Backend.of(jax.devices()[0])
    weights = WeightStore(backend.device, parts)
    weights.replace({name: lambda part=part: part for name, part in parts.items()})
    return Programs(backend, weights)
