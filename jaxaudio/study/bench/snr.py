"""A setting's SNR against float32 at the default steps, teacher-forced, for models that cannot be listened to."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.models.checks import Study
from jaxaudio.study.numerics.precision import END_TO_END, Reference, compare
from jaxaudio.study.numerics.subject import TEXTS, Subject

_LOWERING = ("weights", "codec_weights", "override")  # the options that the reference goes without


def _over_seeds(values: Sequence[float]) -> dict[str, Any]:
    """JSON has no infinity, so None stands for an exact match."""
    median, *ends = (None if db == math.inf else db for db in (statistics.median(values), min(values), max(values)))
    return {"snr_db": median, "snr_range": ends}


def _at_steps(model: Model, study: Study, request: Any, reference: Reference, steps: int | None) -> Reference:
    """Each family keeps the steps in its own part of a sample. The arrays are what was drawn, and stay."""
    other = study.sample(model, replace(request, steps=steps)) if steps else {}
    settings = {key: value for key, value in other.items() if not isinstance(value, np.ndarray)}
    return replace(reference, sample=reference.sample | settings)


def _check_responds(model: Model, study: Study, request: Any, reference: Reference) -> None:
    """Stages that ignored the steps would call every count exact. Of two counts, only one can be the default."""
    tried = (compare(model, study, _at_steps(model, study, request, reference, steps)) for steps in (2, 1))
    if all(np.array_equal(each.audio, reference.sample["audio"]) for each in tried):  # type: ignore[arg-type]
        raise JaxAudioError(f"The teacher-forced stages of {model.name} ignore its steps. Leave out --steps.")


class References:
    """What the float32 model made of a short request with each seed. The model itself is not kept."""

    def __init__(self, name: str, options: Mapping[str, Any], steps: Sequence[int | None], seeds: int) -> None:
        self.subject = Subject(name, {key: value for key, value in options.items() if key not in _LOWERING})
        self._by_steps: dict[int | None, list[Reference]] = {count: [] for count in steps}
        model, study = self.subject.load_reference(), self.subject.study
        for seed in range(seeds):
            settings = {"text": TEXTS[seed % len(TEXTS)], "steps": None}  # an example may take fewer than the default
            request = replace(self.subject, seed=seed, settings=settings).request()
            reference = Reference.record(model, study, request)
            if any(steps) and not seed:
                _check_responds(model, study, request, reference)
            for count, references in self._by_steps.items():
                references.append(_at_steps(model, study, request, reference, count))

    def figures(self, model: Model, steps: int | None) -> dict[str, Any]:
        """The headline is of the audio's spectrogram: a slight shift of phase would ruin the waveform's."""
        comparisons = [compare(model, self.subject.study, each, -math.inf) for each in self._by_steps[steps]]
        if faults := [fault for comparison in comparisons for fault in comparison.faults]:
            raise JaxAudioError(faults[0])
        outputs = {
            (seeds[0]["stage"], seeds[0]["output"]): seeds
            for seeds in zip(*(comparison.outputs for comparison in comparisons), strict=True)
        }
        return _over_seeds([each["spectral_snr_db"] for each in outputs[END_TO_END, "audio"]]) | {
            "snr_outputs": [
                {"stage": stage, "output": output, **_over_seeds([each["snr_db"] for each in seeds])}
                for (stage, output), seeds in outputs.items()
            ]
        }
