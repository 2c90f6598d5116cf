"""How audio is written out: its format, sample rate and loudness. Commands, the server and `Audio` all use this."""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO

import numpy as np

from jaxaudio.audio.encoders import FORMATS, G711, StreamEncoder, channels_of, encode_into, rates_of
from jaxaudio.audio.loudness import MAX_LUFS, MIN_LUFS, at_loudness
from jaxaudio.audio.resampling import Resampler, resampled
from jaxaudio.errors import JaxAudioError, check_choice, check_number, warn

MIN_RATE, MAX_RATE = 8_000, 192_000
_TELEPHONE_RATE = 8_000
_LOSSY = ("mp3", "opus", "aac")
_PEAK_DB, _LOSSY_PEAK_DB = -1, -2  # a lossy codec overshoots
_LAME_SCALE = 0.95  # LAME turns its input down by this at our bit rates, which is 0.45 LU
Warn = Callable[[str], None]  # is told when the loudness cannot be reached


@dataclass(frozen=True)
class Shaping:
    """Checked when it is made. None changes nothing, but G.711 is mono, and 8 kHz unless a rate is given."""

    format: str = "wav"
    sample_rate: int | None = None
    loudness: float | None = None  # LUFS

    def __post_init__(self) -> None:
        check_choice("The audio format", self.format, FORMATS)
        check_number("The sample rate in Hz", self.sample_rate, MIN_RATE, MAX_RATE, whole=True)
        check_number("The loudness in LUFS", self.loudness, MIN_LUFS, MAX_LUFS)
        if self.sample_rate and (rates := rates_of(self.format)) and self.sample_rate not in rates:
            raise JaxAudioError(
                f"{self.format} cannot hold {self.sample_rate} Hz. Choose one of {', '.join(map(str, rates))}, "
                "or use wav or flac."
            )

    def rate_for(self, rate: int) -> int:
        """The rate at which audio that was made at `rate` is written."""
        return int(self.sample_rate or (_TELEPHONE_RATE if self.format in G711 else rate))

    def shape(
        self, pieces: Iterable[np.ndarray], rate: int, channels: int = 1, warn: Warn = warn
    ) -> Iterable[np.ndarray]:
        """Loudness comes last, since resampling changes both it and the peaks."""
        pieces = resampled(pieces, rate, self.rate_for(rate), channels)
        if self.loudness is None:
            return pieces
        peak_db = _LOSSY_PEAK_DB if self.format in _LOSSY else _PEAK_DB
        pieces = at_loudness(pieces, self.rate_for(rate), channels, float(self.loudness), peak_db, warn)
        return (samples / _LAME_SCALE for samples in pieces) if self.format == "mp3" else pieces

    def encode_into(
        self, file: IO[bytes], pieces: Iterable[np.ndarray], rate: int, channels: int = 1, warn: Warn = warn
    ) -> None:
        """Fill an empty file from pieces of samples, in memory that does not depend on how many there are."""
        if self.format in G711 and channels > 1:
            pieces, channels = (samples.mean(axis=1) for samples in pieces), 1
        encode_into(file, self.shape(pieces, rate, channels, warn), self.rate_for(rate), self.format, channels)

    def encode(self, samples: np.ndarray, rate: int, warn: Warn = warn) -> bytes:
        file = io.BytesIO()
        self.encode_into(file, [samples], rate, channels_of(samples), warn)
        return file.getvalue()

    def check_streamable(self) -> None:
        if self.loudness is not None:
            raise JaxAudioError(
                "Loudness is measured over the whole audio, so a stream cannot have it. "
                "Leave it out, or ask for a whole file."
            )


class ShapedStream(StreamEncoder):
    """Encodes mono audio that is made at `rate`. Each call returns the bytes that are ready to send."""

    def __init__(self, shaping: Shaping, rate: int) -> None:
        shaping.check_streamable()
        new_rate = shaping.rate_for(rate)
        super().__init__(shaping.format, new_rate)
        self._resampler = Resampler(rate, new_rate) if new_rate != rate else None

    def write(self, samples: np.ndarray) -> bytes:
        return super().write(self._resampler.write(samples) if self._resampler else samples)

    def close(self) -> bytes:
        rest = super().write(self._resampler.close()) if self._resampler else b""
        return rest + super().close()
