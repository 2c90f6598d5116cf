"""The benchmark's requests, and the call that a user would make with them."""

from dataclasses import replace
from typing import Any, Literal

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.models.speech import SpeechModel

Workload = Literal["even", "ragged", "texts"]


def requests_of(model: Model, workload: Workload, batch: int, seconds: float | None) -> list[Any]:
    if workload == "even":
        return [model.workload(seed, seconds) for seed in range(batch)]
    if not isinstance(model, SpeechModel):
        raise JaxAudioError(f"{model.name} makes songs, and only speech has a ragged workload. Leave out --ragged.")
    return model.workloads.ragged(batch)


def with_steps(requests: list[Any], steps: int | None) -> list[Any]:
    return [replace(request, steps=steps) for request in requests] if steps else requests


def check_steps(model: Any, steps: int) -> None:
    """A Pocket TTS head with no time input accepts steps and ignores them, so every point would be the same."""
    if model.family == "pocket_tts" and not len(model.loader.abstract.lm.head.times):
        kind = model.config.flow_lm.flow.type
        raise JaxAudioError(f"{model.name} has a {kind} head, which always takes one step. Leave out --steps.")
    model.check(*with_steps([model.workload(0)], steps))


def public_call(model: Any, requests: list[Any]) -> list[Any]:
    return model.generate_batch(requests) if isinstance(model, SpeechModel) else model.run_batch(requests)
