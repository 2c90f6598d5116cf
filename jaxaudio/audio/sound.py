"""The audio that models return."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxaudio.audio.encoders import encode, format_of
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, write_bytes


@dataclass(frozen=True)
class Timing:
    """A chunk of text, and the seconds between which it is spoken."""

    text: str
    start: float
    end: float


@dataclass(frozen=True, eq=False)
class Audio:
    samples: np.ndarray  # float32, [time] or [time, channels]
    sample_rate: int
    truncated: bool = False  # a length limit ended it, not the model
    seed: int | None = None
    is_noise: bool = False  # it came from random weights
    segments: tuple[Timing, ...] = ()

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    def encode(self, format: str = "wav") -> bytes:
        return encode(self.samples, self.sample_rate, format)

    def save(self, path: PathLike, format: str | None = None) -> None:
        """Write the file whole or not at all. The format defaults to the name's ending."""
        write_bytes(path, self.encode(format or format_of(Path(path))))


def check_finite(samples: np.ndarray) -> None:
    if not np.isfinite(samples).all():
        raise not_finite()


def not_finite() -> JaxAudioError:
    return JaxAudioError("The model gave values that are not finite. Use bf16 or f32 weights, or check the checkpoint.")
