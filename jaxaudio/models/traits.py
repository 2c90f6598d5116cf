"""What is true of every model of a family, whatever its checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property

from jaxaudio.models.loader import Loader
from jaxaudio.models.options import Defaults, Options
from jaxaudio.models.speech_request import SpeechRequest

_COMMON_SETTINGS = {"text", "voice", "seed", "speed", "split", "force_seconds"}


@dataclass(frozen=True)
class Traits:
    """The defaults are those of a speech model."""

    loader_type: type[Loader]
    defaults: Mapping[str, Defaults]  # by platform
    options_type: type[Options] = Options
    request_type: type = SpeechRequest  # a frozen dataclass
    text_field: str = "text"  # the request's field that holds its words
    other_keys: tuple[str, ...] = ()  # that a request's JSON form may have besides its fields
    characters_per_second: float = 15  # roughly; a batch job orders its rows by it
    settings: frozenset[str] = frozenset()  # the family's own fields of a `SpeechRequest`
    output_names: tuple[str, ...] = ()  # that `generate` can give
    encoded_names: tuple[str, ...] = ()  # that `encode_audio` can give
    voices_need_weights: bool = True
    takes_streamed_text: bool = False

    @cached_property
    def lacks(self) -> tuple[str, ...]:
        """The fields of a `SpeechRequest` that belong to other families."""
        return tuple(each.name for each in fields(SpeechRequest) if each.name not in _COMMON_SETTINGS | self.settings)
