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
    """A text and how to speak it. None leaves a setting at its default. A model refuses a setting that it lacks.

    - `text`: a string or, for CosyVoice3, pieces that arrive over time.
    - `voice`: a name, the path or `hf://` URL of a recording or voice file, or what `voice()` returned.
    - `seed`: fixes the random draws. Without one, the result's `seed` says what was drawn.
    - `speed`: from 0.25 to 4, at the same pitch.
    - `split`: "default", "sentences" for a timing of each, or "upstream" for the original package's rule.
    - `force_seconds`: makes exactly this many seconds, up to 300, whether or not the speech has ended.
    - `steps`: of Pocket TTS's sampler for each frame (1), or of CosyVoice3's flow (10), up to 256. Pocket TTS's
      drifting and pointwise heads have only one.
    - `normalize`: read markup, numbers and symbols as a person would.
    - `lexicon`: your own spellings, as a mapping or a path, which is read once.

    Pocket TTS:

    - `temperature`: the variance of the sampler's noise; the config's, or 0.3.
    - `noise_clamp`: truncates the noise to this size.
    - `eos_threshold`: the logit above which speech has ended; the config's.
    - `frames_after_eos`: frames kept after that; 3, or 5 for up to four words.
    - `max_tokens`: the most tokens in a chunk; 50.

    CosyVoice3:

    - `voice_text`: the transcript of the voice's recording.
    - `instruct`: how to say the text.
    - `source`: a recording to convert to the voice, in place of a text.
    - `guidance`: the strength of the flow's classifier-free guidance, from 0 to 10; the config's, or 0.7.
    """

    text: str | Iterable[str] = ""
    _: KW_ONLY
    voice: Any = None
    seed: int | None = None
    speed: float = 1.0
    split: str = "default"
    force_seconds: float | None = None
    steps: int | None = None
    normalize: bool | None = None
    lexicon: Lexicon | Mapping[str, str] | PathLike | None = None
    temperature: float | None = None
    noise_clamp: float | None = None
    eos_threshold: float | None = None
    frames_after_eos: int | None = None
    max_tokens: int | None = None
    voice_text: str | None = None
    instruct: str | None = None
    source: Any = None
    guidance: float | None = None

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

    def with_voice(self, voice: Any) -> "SpeechRequest":
        """As `replace` does, at a tenth of its cost: nothing is checked again."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), voice=voice)
        return twin

    def seeded(self) -> "SpeechRequest":
        """With a fresh seed if it had none, so that the result can say how to repeat it."""
        return self if self.seed is not None else replace(self, seed=secrets.randbits(32))
