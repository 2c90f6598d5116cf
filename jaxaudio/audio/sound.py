"""The audio that models return."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from jaxaudio.audio.encoders import channels_of, format_of
from jaxaudio.audio.shaping import Shaping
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
    """Samples, and how they were made. No method changes it in place."""

    samples: np.ndarray  # float32, [time] or [time, channels]
    sample_rate: int  # in hertz
    truncated: bool = False  # a length limit ended it, not the model
    seed: int | None = None  # pass it to a request to repeat the result
    is_noise: bool = False  # it came from random weights
    segments: tuple[Timing, ...] = ()  # when each chunk of the text is spoken
    outputs: dict[str, list[np.ndarray]] = field(default_factory=dict)  # those asked for; an array for each segment

    @property
    def seconds(self) -> float:
        """The duration."""
        return len(self.samples) / self.sample_rate

    def resample(self, sample_rate: int) -> "Audio":
        """The audio at another sample rate, from 8,000 to 192,000 Hz, with no added delay."""
        return self._shaped(Shaping(sample_rate=sample_rate))

    def with_loudness(self, loudness: float) -> "Audio":
        """The audio at `loudness` LUFS, with peaks limited to 1 dB under full scale. Warns if the target is missed."""
        return self._shaped(Shaping(loudness=loudness))

    def _shaped(self, shaping: Shaping) -> "Audio":
        pieces = shaping.shape([self.samples], self.sample_rate, channels_of(self.samples))
        samples = np.concatenate([*pieces] or [self.samples]).reshape(-1, *self.samples.shape[1:])
        return replace(self, samples=samples, sample_rate=shaping.rate_for(self.sample_rate))

    def encode(self, format: str = "wav", *, sample_rate: int | None = None, loudness: float | None = None) -> bytes:
        """The bytes of a file in `format`: wav, flac, pcm, mp3, aac, opus, ulaw or alaw."""
        return Shaping(format, sample_rate, loudness).encode(self.samples, self.sample_rate)

    def save(
        self,
        path: PathLike,
        format: str | None = None,
        *,
        sample_rate: int | None = None,
        loudness: float | None = None,
    ) -> None:
        """Write the file whole or not at all. The format defaults to the file's extension."""
        write_bytes(path, self.encode(format or format_of(Path(path)), sample_rate=sample_rate, loudness=loudness))


def check_finite(samples: np.ndarray) -> None:
    if not np.isfinite(samples).all():
        raise not_finite()


def not_finite() -> JaxAudioError:
    return JaxAudioError("The model gave values that are not finite. Use bf16 or f32 weights, or check the checkpoint.")
