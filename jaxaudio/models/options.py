"""The arguments of `load`, and a family's defaults for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxaudio.errors import check_choice, check_number
from jaxaudio.nn.override import Override, rules_of
from jaxaudio.nn.sizes import STORAGE_TYPES
from jaxaudio.runtime.ladder import Rungs


class Defaults(NamedTuple):
    """A family's choices for one platform. Storage is the fastest that keeps quality there."""

    weights: str
    codec_weights: str
    rungs: Mapping[str, tuple[int, ...]]  # by ladder; "batch" counts the rows that decode together


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `load`. A family with more of its own extends this."""

    weights: str | None = None
    codec_weights: str | None = None
    override: Override | None = None  # the storage of single layers
    device: Any = None  # a name, a `jax.Device` or a `Backend`
    batch_size: int | None = None
    memory: int | str | None = None
    rungs: Rungs | None = None

    def __post_init__(self) -> None:
        check_choice("weights", self.weights, STORAGE_TYPES)
        check_choice("codec_weights", self.codec_weights, STORAGE_TYPES)
        rules_of(self.override)
        check_number("batch_size", self.batch_size, 1, 4096, whole=True)
