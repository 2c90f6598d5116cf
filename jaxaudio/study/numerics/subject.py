"""The model under study, and the forms in which it is loaded."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.base import Model
from jaxaudio.models.checks import Study
from jaxaudio.models.registry import checks_of, open_model

# Of different lengths, so that the rows of a batch are padded differently.
TEXTS = ("The ferry left the harbour at seven.", "Rain is on the way.", "We can talk about it on the walk home.")
SECONDS = 1.8  # it fills no default rung exactly
_ROWS = 4  # enough for a study; left alone, a model plans for all the memory that is free
_BACKEND_OPTIONS = ("rknn", "rknn_budget", "rknn_core_mask")


@dataclass(frozen=True)
class Subject:
    name: str
    options: Mapping[str, Any] = field(default_factory=dict)  # of `load`, apart from storage
    storages: tuple[tuple[str | None, str | None], ...] = ((None, None),)  # weights and codec weights to try
    settings: Mapping[str, Any] = field(default_factory=dict)  # fields of the request, in place of the example's
    seed: int = 0
    seconds: float = SECONDS
    reference: str | None = None  # another checkpoint of the same model
    reference_device: str | None = None

    @cached_property
    def unloaded(self) -> Model:
        return open_model(self.name, **self.options)

    @cached_property
    def study(self) -> Study:
        return checks_of(self.unloaded).STUDY

    @property
    def has_backend(self) -> bool:
        return any(name in self.options for name in _BACKEND_OPTIONS)

    def request(self, row: int = 0) -> Any:
        """Each row has its own text, seed and length."""
        seconds = self.seconds * (1 - row / 16)
        request = self.study.example(self.unloaded, self.settings.get("text", TEXTS[row]), self.seed + row, seconds)
        settings = {name: value for name, value in self.settings.items() if name != "text"}
        if unknown := settings.keys() - {each.name for each in fields(request)}:
            raise JaxAudioError(f"{self.name} has no setting {', '.join(sorted(unknown))}. Leave it out.")
        return replace(request, **settings)

    def check(self) -> None:
        """Refuse a mistake before any weights are read."""
        self.unloaded.check(self.request())
        for weights, codec_weights in self.storages:
            open_model(self.name, **self.options, weights=weights, codec_weights=codec_weights)
        if self._open_reference().family != self.unloaded.family:
            raise JaxAudioError(f"The reference {self.reference} is not of the family {self.unloaded.family}.")

    def exact_rungs(self, apart_from: str = "") -> dict[str, Any]:
        """With every length a rung, nothing is padded. Programs compile on first use, so the rest cost nothing."""
        ladders = self.unloaded.ladders.items()
        return {name: ladder.rungs if name == apart_from else range(1, ladder.top + 1) for name, ladder in ladders}

    def _open_reference(self, **changes: Any) -> Model:
        options = {name: value for name, value in self.options.items() if name not in _BACKEND_OPTIONS}
        options |= {"device": self.reference_device or options.get("device"), "weights": "f32", **changes}
        return open_model(self.reference or self.name, **{"batch_size": _ROWS, **options})

    def load_reference(self, **changes: Any) -> Model:
        gc.collect()  # the last model refers to itself, and this one needs its memory
        return self._open_reference(**changes).load()

    def load(self, **changes: Any) -> Model:
        gc.collect()
        return open_model(self.name, **{"batch_size": _ROWS, **self.options, **changes}).load()
