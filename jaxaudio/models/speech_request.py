"""A request for speech."""

import math
import os
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from jaxaudio.errors import JaxAudioError, check_choice, check_number
from jaxaudio.files import PathLike
from jaxaudio.text.lexicon import Lexicon

MAX_CHARACTERS = 5_000_000
MAX_SEED = 2**63 - 1


@dataclass(frozen=True)
class SpeechRequest:
    """None leaves a setting at the model's default. A model refuses a setting that it does not have."""

    text: str | Iterable[str] = ""  # pieces that arrive over time, for a model that takes streamed text
    _: KW_ONLY
    voice: Any = None  # a name, the path of a recording or voice file, or what `voice()` returned
    seed: int | None = None
    speed: float = 1.0
    split: str = "default"  # or "sentences", for a timing of each, or "upstream"
    force_seconds: float | None = None  # turns the stop rule off and fixes the length
    steps: int | None = None  # of Pocket TTS's sampler for each frame, or of CosyVoice3's flow
    normalize: bool | None = None  # read markup, numbers and symbols as a person would
    lexicon: Lexicon | Mapping[str, str] | PathLike | None = None  # your own spellings; a path is read here, once
    # Pocket TTS
    temperature: float | None = None
    noise_clamp: float | None = None
    eos_threshold: float | None = None
    frames_after_eos: int | None = None
    max_tokens: int | None = None
    # CosyVoice3
    voice_text: str | None = None
    instruct: str | None = None
    source: Any = None
    guidance: float | None = None  # the strength of the flow's classifier-free guidance; 0 is none

    def __post_init__(self) -> None:
        if isinstance(self.text, bytes | dict | os.PathLike) or not isinstance(self.text, Iterable):
            raise JaxAudioError(f"text must be a string, not {type(self.text).__name__}.")
        if isinstance(self.text, str) and len(self.text) > MAX_CHARACTERS:
            raise JaxAudioError(f"The text is over the limit of {MAX_CHARACTERS:,} characters. Send it in parts.")
        for name in ("voice_text", "instruct"):
            if not isinstance(getattr(self, name), str | None):
                raise JaxAudioError(f"{name} must be a string.")
        if not isinstance(self.normalize, bool | None):
            raise JaxAudioError("normalize must be true or false.")
        for name, default in (("speed", 1.0), ("split", "default")):
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        check_number("seed", self.seed, 0, MAX_SEED, whole=True)
        check_number("speed", self.speed, 0.25, 4.0)
        check_choice("split", self.split, ("default", "sentences", "upstream"))
        check_number("force_seconds", self.force_seconds, 0.04, 300)
        check_number("temperature", self.temperature, 0, 100)
        check_number("steps", self.steps, 1, 256, whole=True)
        check_number("guidance", self.guidance, 0, 10)
        check_number("noise_clamp", self.noise_clamp, 1e-6, math.inf)
        check_number("eos_threshold", self.eos_threshold, -1e30, 1e30)
        check_number("frames_after_eos", self.frames_after_eos, 0, 1000, whole=True)
        check_number("max_tokens", self.max_tokens, 1, 1000, whole=True)
        if self.lexicon is not None:
            object.__setattr__(self, "lexicon", Lexicon.of(self.lexicon))

    def seeded(self) -> "SpeechRequest":
        """With a fresh seed if it had none, so that the result can say how to repeat it."""
        return self if self.seed is not None else replace(self, seed=secrets.randbits(32))
