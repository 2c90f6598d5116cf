"""The model under study, and the forms in which it is loaded."""

import gc
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike
from jaxaudio.models.base import Model
from jaxaudio.models.checks import Study
from jaxaudio.models.registry import checks_of, open_model

# Of different lengths, so that the rows of a batch are padded differently.
TEXTS = ("The ferry left the harbour at seven.", "Rain is on the way.", "We can talk about it on the walk home.")
SECONDS = 1.8  # it fills no default rung exactly
_ROWS = 4  # enough for a study; left alone, a model plans for all the memory that is free
_BACKEND_OPTIONS = ("rknn", "rknn_budget", "rknn_core_mask")
Storage = tuple[str | None, str | None]  # weights and codec weights


def _storages(*given: str | None) -> tuple[Storage, ...]:
    """Lists such as "bf16,int8" pair up, and a single value serves every pair."""
    lists: list[list[Any]] = [[None] if text is None else [part.strip() for part in text.split(",")] for text in given]
    count = max(map(len, lists))
    if any(len(values) not in (1, count) for values in lists):
        raise JaxAudioError("--weights and --codec-weights pair up. Give as many of each, or one of either.")
    return tuple(dict.fromkeys(zip(*(values * (count // len(values)) for values in lists), strict=True)))


@dataclass(frozen=True)
class Subject:
    name: str
    options: Mapping[str, Any] = field(default_factory=dict)  # of `load`, apart from storage
    storages: tuple[Storage, ...] = ((None, None),)  # to try
    settings: Mapping[str, Any] = field(default_factory=dict)  # fields of the request, in place of the example's
    seed: int = 0
    seconds: float = SECONDS
    reference: str | None = None  # another checkpoint of the same model
    reference_device: str | None = None

    @classmethod
    def of(cls, model: PathLike, options: Mapping[str, Any], settings: Mapping[str, Any], **rest: Any) -> "Subject":
        """From a user's arguments, in which None means the default, and `options` name the storage too."""
        own, given = (
            {name: value for name, value in each.items() if value is not None} for each in (options, settings)
        )
        storages = _storages(own.pop("weights", None), own.pop("codec_weights", None))
        return cls(model if isinstance(model, str) else os.path.abspath(model), own, storages, given, **rest)

    def with_default_storage(self) -> "Subject":
        """With no storage named, study what the device runs by default, or bf16 where that would be float32 again."""
        if self.storages != ((None, None),):
            return self
        if self.reference or self.reference_device or self.has_backend:
            return replace(self, storages=(("f32", None),))
        is_plain = self.unloaded.weights == "f32" and not self.unloaded.overridden
        return replace(self, storages=(("bf16", None),)) if is_plain else self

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
        self.unloaded.overridden  # noqa: B018
        for weights, codec_weights in self.storages:
            open_model(self.name, **self.options, weights=weights, codec_weights=codec_weights)
        if self.open_reference().family != self.unloaded.family:
            raise JaxAudioError(f"The reference {self.reference} is not of the family {self.unloaded.family}.")

    def exact_rungs(self, apart_from: str = "") -> dict[str, Any]:
        """With every length a rung, nothing is padded. Programs compile on first use, so the rest cost nothing."""
        ladders = self.unloaded.ladders.items()
        return {name: ladder.rungs if name == apart_from else range(1, ladder.top + 1) for name, ladder in ladders}

    def batching_rungs(self) -> dict[str, Any]:
        """A CPU's codec takes one row at a time, which would leave the rows of its state unchecked."""
        rungs = {name: ladder.rungs for name, ladder in self.unloaded.ladders.items()}
        return rungs | {"codec_rows": (1, len(TEXTS))} if rungs.get("codec_rows") == (1,) else rungs

    def open_reference(self, **changes: Any) -> Model:
        options = {name: value for name, value in self.options.items() if name not in (*_BACKEND_OPTIONS, "override")}
        options |= {"device": self.reference_device or options.get("device"), "weights": "f32", **changes}
        return open_model(self.reference or self.name, **{"batch_size": _ROWS, **options})

    def load_reference(self, **changes: Any) -> Model:
        gc.collect()  # the last model refers to itself, and this one needs its memory
        return self.open_reference(**changes).load()

    def load(self, **changes: Any) -> Model:
        gc.collect()
        return open_model(self.name, **{"batch_size": _ROWS, **self.options, **changes}).load()
