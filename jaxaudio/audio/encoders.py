"""Samples to bytes, whole or as a stream."""

import io
import shutil
import struct
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxaudio.errors import JaxAudioError, check_choice, warn

# FFmpeg's container and codec for each format that is not plain 16-bit samples.
_CODECS = {
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "ulaw": ("mulaw", "pcm_mulaw"),
    "alaw": ("alaw", "pcm_alaw"),
}
FORMATS = ("wav", "pcm", *_CODECS)
G711 = ("ulaw", "alaw")
_UNKNOWN_SIZE = 0xFFFFFFFF


def format_of(path: Path) -> str:
    ending = path.suffix.lower().removeprefix(".")
    if ending not in FORMATS:
        raise JaxAudioError(f"Cannot tell an audio format from {path.name!r}. End it in .{', .'.join(FORMATS)}.")
    return ending


def rates_of(format: str) -> list[int]:
    """The sample rates that the format can hold; empty if it holds any."""
    if format not in _CODECS:
        return []
    import av

    return sorted(av.Codec(_CODECS[format][1], "w").audio_rates or ())


def channels_of(samples: np.ndarray) -> int:
    return 1 if samples.ndim == 1 else samples.shape[1]


def to_int16(samples: np.ndarray) -> np.ndarray:
    scaled = samples * np.float32(32767)
    return np.clip(scaled, -32767, 32767, out=scaled).astype("<i2")


def _wav_header(rate: int, channels: int, data_bytes: int | None) -> bytes:
    sizes = (_UNKNOWN_SIZE, _UNKNOWN_SIZE) if data_bytes is None else (36 + data_bytes, data_bytes)
    if sizes[0] > _UNKNOWN_SIZE:
        raise JaxAudioError("A WAV file holds at most 4 GiB. Save this audio as .flac.")
    layout = struct.pack("<IHHIIHH", 16, 1, channels, rate, rate * channels * 2, channels * 2, 16)
    return b"RIFF" + struct.pack("<I", sizes[0]) + b"WAVEfmt " + layout + b"data" + struct.pack("<I", sizes[1])


class _Compressor:
    def __init__(self, sink: Any, format: str, rate: int, channels: int) -> None:
        import av

        container, codec = _CODECS[format]
        self._rate, self._layout, self._written = rate, "mono" if channels == 1 else "stereo", 0
        options = {"fflags": "+bitexact", "flush_packets": "1"}  # the same samples give the same bytes
        if container == "ogg":
            options["page_duration"] = "100000"  # microseconds: short pages, so that a stream starts at once
        self._container = av.open(sink, "w", format=container, options=options)
        if rate not in (rates_of(format) or [rate]):
            warn(f"{format} cannot hold {rate} Hz, so the audio is written at 48000 Hz.")
            rate = 48000
        stream = self._container.add_stream(codec, rate, layout=self._layout)
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        if format not in ("flac", *G711):
            stream.codec_context.bit_rate = 96_000 * channels

    def write(self, samples: np.ndarray) -> None:
        import av

        for start in range(0, len(samples), self._rate):
            block = to_int16(samples[start : start + self._rate])
            frame = av.AudioFrame.from_ndarray(block.reshape(1, -1), format="s16", layout=self._layout)
            frame.sample_rate, frame.pts = self._rate, self._written
            self._written += len(block)
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        self._container.mux(self._stream.encode(None))
        self._container.close()

    def abandon(self) -> None:
        """Close it while its sink is still open. Left alone, it would write its trailer when it is collected."""
        with suppress(Exception):  # the error that stopped the writing is the one to report
            self._container.close()


def encode_into(file: IO[bytes], pieces: Iterable[np.ndarray], rate: int, format: str, channels: int = 1) -> None:
    """Fill an empty file from pieces of samples, keeping none of them. Its header gets exact sizes."""
    check_choice("The audio format", format, FORMATS)
    if not file.seekable():  # the header is finished last
        with tempfile.TemporaryFile() as spool:
            encode_into(spool, pieces, rate, format, channels)
            spool.seek(0)
            shutil.copyfileobj(spool, file)
    elif format in _CODECS:
        compressor = _Compressor(file, format, rate, channels)
        try:
            for samples in pieces:
                compressor.write(samples)
            compressor.close()
        except BaseException:
            compressor.abandon()
            raise
    else:
        header, size = _wav_header(rate, channels, 0) if format == "wav" else b"", 0
        file.write(header)
        for samples in pieces:
            size += samples.size * 2
            header = header and _wav_header(rate, channels, size)  # refuses too long a file as soon as it is one
            file.write(np.ascontiguousarray(to_int16(samples)).data)
        file.seek(0)
        file.write(header)


def encode(samples: np.ndarray, rate: int, format: str) -> bytes:
    """A whole file, with exact sizes in its header."""
    file = io.BytesIO()
    encode_into(file, [samples], rate, format, channels_of(samples))
    return file.getvalue()


class _Pipe:
    """A sink that cannot seek, so that FFmpeg never goes back to bytes already sent."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def write(self, content: bytes) -> None:
        self.parts.append(bytes(content))


class StreamEncoder:
    """One encoder for a whole stream. Each call returns the bytes that are ready to send."""

    def __init__(self, format: str, rate: int, channels: int = 1) -> None:
        check_choice("The audio format", format, FORMATS)
        self._pipe = _Pipe()
        self.compresses = format in _CODECS
        self._compressor = _Compressor(self._pipe, format, rate, channels) if self.compresses else None
        if format == "wav":
            self._pipe.write(_wav_header(rate, channels, None))

    def write(self, samples: np.ndarray) -> bytes:
        if self._compressor:
            self._compressor.write(samples)
        else:
            self._pipe.write(to_int16(samples).tobytes())
        return self._drain()

    def close(self) -> bytes:
        if self._compressor:
            self._compressor.close()
        return self._drain()

    def _drain(self) -> bytes:
        parts, self._pipe.parts = self._pipe.parts, []
        return b"".join(parts)
