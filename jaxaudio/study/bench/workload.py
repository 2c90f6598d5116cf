"""The benchmark's requests, and the call that a user would make with them."""

from typing import Any, Literal

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.models.speech import SpeechModel

Workload = Literal["even", "ragged"]


def requests_of(model: Model, workload: Workload, batch: int, seconds: float | None) -> list[Any]:
    if workload == "even":
        return [model.workload(seed, seconds) for seed in range(batch)]
    if not isinstance(model, SpeechModel):
        raise JaxAudioError(f"{model.name} makes songs, and only speech has a ragged workload. Leave out --ragged.")
    return model.ragged_workload(batch)


def public_call(model: Any, requests: list[Any]) -> list[Any]:
    return model.generate_batch(requests) if isinstance(model, SpeechModel) else model.run_batch(requests)
