"""A request for a song, and upstream's JSON form of it."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from jaxaudio.errors import JaxAudioError, check_choice, check_number
from jaxaudio.files import read_text
from jaxaudio.models.speech_request import MAX_SEED

STAGES = ("plan", "semantic", "latents", "audio")
CONTEXT = 24_576
MAX_PENALTY_WINDOW = 100
MAX_CHARACTERS = 200_000  # of each text; the context holds fewer
INSTRUCTIONS = {
    "full": "Generate a chord-annotated ABC transcription, "
    "then generate music with codec tokens from the given conditions.",
    "melody": "Generate a melody-only ABC transcription without chord symbols, "
    "then generate music with codec tokens from the given conditions.",
    "off": "Generate music with codec tokens from the given conditions.",
}
_DEFAULTS = {"cot": "full", "seed": 831001, "id": "song"}
_ALIASES, _IGNORED_KEYS = ("tags", "abc_path", "prompt"), ("lang", "eval_index", "clip_id")
OTHER_KEYS = (*_ALIASES, *_IGNORED_KEYS)  # upstream's, besides the fields
_SAMPLING_RANGES = {  # the lowest, the highest, and whether it is a whole number
    "temperature": (0, 5, False),
    "top_p": (1e-30, 1, False),
    "top_k": (1, 2**31 - 1, True),
    "repetition_penalty": (1e-30, 1e30, False),
    "penalty_window": (1, MAX_PENALTY_WINDOW, True),
    "min_tokens": (0, CONTEXT, True),
    "max_tokens": (1, CONTEXT, True),
}


def _checked_sampling(name: str, settings: Any) -> dict[str, Any]:
    if not isinstance(settings, Mapping | None):
        raise JaxAudioError(f'{name} must be a mapping, such as {{"temperature": 0.8}}.')
    checked = {}
    for key, value in (settings or {}).items():
        check_choice(f"A key of {name}", str(key), _SAMPLING_RANGES)
        low, high, whole = _SAMPLING_RANGES[key]
        check_number(f"{name}.{key}", value, low, high, whole)
        if value is not None:
            checked[key] = int(value) if whole else float(value)
    return checked


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float
    penalty_window: int
    min_tokens: int
    max_tokens: int

    def overridden(self, name: str, settings: Any) -> "Sampling":
        result = replace(self, **_checked_sampling(name, settings))
        if result.min_tokens > result.max_tokens:
            raise JaxAudioError(
                f"{name}.min_tokens ({result.min_tokens}) is above max_tokens ({result.max_tokens}). Set both."
            )
        return result


@dataclass(frozen=True)
class SongRequest:
    """A style, lyrics, and how to sing them. None leaves a setting at the model's default.

    - `cot`: plan a score with chords ("full"), one with the "melody" only, or none ("off").
    - `abc`: your own score, in place of a planned one.
    - `cfg_scale`: guidance, from 0 to 20; 1, or 1.01 with cot="off".
    - `id`: the name of the song's folder.
    - `abc_sampling`, `semantic_sampling`: only the sampling settings that you change.
    - `steps`: midpoint steps of the acoustic solver; 32.
    - `stop_after`: "plan", "semantic" or "latents".
    - `force_seconds`: makes exactly this many seconds, whether or not the song has ended.
    """

    style: str
    lyrics: str
    _: KW_ONLY
    cot: str = "full"
    seed: int = 831001
    abc: str | None = None
    cfg_scale: float | None = None
    id: str = "song"
    abc_sampling: Mapping[str, Any] = field(default_factory=dict, hash=False)
    semantic_sampling: Mapping[str, Any] = field(default_factory=dict, hash=False)
    steps: int | None = None
    stop_after: str | None = None
    force_seconds: float | None = None

    def __post_init__(self) -> None:
        for name, default in _DEFAULTS.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        for name in ("style", "lyrics", *(() if self.abc is None else ("abc",))):
            _check_text(name, getattr(self, name))
        check_choice("cot", self.cot, INSTRUCTIONS)
        check_number("seed", self.seed, 0, MAX_SEED, whole=True)
        check_number("cfg_scale", self.cfg_scale, 0, 20)
        check_number("steps", self.steps, 1, 1024, whole=True)
        check_choice("stop_after", self.stop_after, STAGES[:-1])
        check_number("force_seconds", self.force_seconds, 0.04, 1000)
        if not isinstance(self.id, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,179}", self.id):
            raise JaxAudioError(
                f"id must be up to 180 letters, digits and _.-, and start with a letter or digit, not {self.id!r:.60}."
            )
        if self.abc is not None and self.cot == "off":
            raise JaxAudioError("With cot=off a song has no score. Leave abc out, or use cot=full or cot=melody.")
        if self.abc is not None and not self.abc.strip():
            raise JaxAudioError("The score is blank. Leave abc out to have one planned.")
        for name in ("abc_sampling", "semantic_sampling"):
            object.__setattr__(self, name, _checked_sampling(name, getattr(self, name)))
        for name, kind in (("seed", int), ("steps", int), ("cfg_scale", float), ("force_seconds", float)):
            if getattr(self, name) is not None:  # JSON cannot hold NumPy's numbers
                object.__setattr__(self, name, kind(getattr(self, name)))

    @property
    def guidance(self) -> float:
        return self.cfg_scale if self.cfg_scale is not None else 1.01 if self.cot == "off" else 1.0

    @property
    def prompt(self) -> str:
        return f"{INSTRUCTIONS[self.cot]}\n[Tags]\n{self.style}\n[Lyrics]\n{self.lyrics}\n"

    @classmethod
    def from_json(cls, mapping: Any, base: Path | None) -> "SongRequest":
        """Read upstream's keys and these fields. `abc_path` is relative to `base`, and is refused without one."""
        if not isinstance(mapping, Mapping):
            raise JaxAudioError('A song request is a JSON object, such as {"style": "folk", "lyrics": "..."}.')
        known = [*(entry.name for entry in fields(cls)), *_ALIASES]
        if unknown := sorted(map(str, mapping.keys() - {*known, *_IGNORED_KEYS})):
            raise JaxAudioError(f"A song request has no key {', '.join(unknown):.200}. It has {', '.join(known)}.")
        settings = {key: value for key, value in mapping.items() if key in known and value is not None}
        tags, path, prompt = (settings.pop(key, None) for key in _ALIASES)
        if tags is not None and settings.setdefault("style", tags) != tags:
            raise JaxAudioError("tags is another name for style, and the two differ. Give one of them.")
        if missing := [name for name in ("style", "lyrics") if name not in settings]:
            raise JaxAudioError(f"A song request needs {' and '.join(missing)}.")
        if path is not None:
            if base is None:
                raise JaxAudioError("abc_path cannot be used here. Give the score's text as abc.")
            if "abc" in settings or not isinstance(path, str) or "\0" in path:
                raise JaxAudioError("Give either abc, the score's text, or abc_path, the name of its file.")
            settings["abc"] = read_text(base / path.replace("\\", "/"), 4 * MAX_CHARACTERS)
        request = cls(**settings)
        if prompt is not None and prompt != request.prompt:
            raise JaxAudioError("prompt is not the text that cot, style and lyrics make. Leave it out.")
        return request

    def to_json(self) -> dict[str, Any]:
        """The fields as a dictionary that `from_json` reads."""
        return asdict(self)


def _check_text(name: str, text: Any) -> None:
    if not isinstance(text, str):
        raise JaxAudioError(f"{name} must be a string, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise JaxAudioError(f"{name} is over the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
    if re.search("[\ud800-\udfff]", text):
        raise JaxAudioError(f"{name} is not valid Unicode. Save it as UTF-8.")
