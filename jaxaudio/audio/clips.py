"""Reading the recordings that users bring."""

import io
from typing import Any

import numpy as np

from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike

Recording = PathLike | bytes | Audio
# Sound containers only: FFmpeg's playlist formats would open whatever other files or addresses they name.
_CONTAINERS = "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,caf,au"
MIN_SECONDS = 0.1
MIN_RATE, MAX_RATE = 4_000, 384_000
_SILENT_PEAK = 10 ** (-80 / 20)


def _decode(source: PathLike | bytes, label: str, max_seconds: float) -> Audio:
    import av

    blocks, count, rate = [], 0, 0
    # Before release 19, PyAV refuses a file whose tags are not UTF-8 unless told otherwise.
    lenient: Any = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        # A file object hides the name from FFmpeg, so the format is told by content.
        with (
            io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file,
            av.open(_Unnamed(file), "r", options={"format_whitelist": _CONTAINERS}, **lenient) as media,
        ):
            to_float = av.AudioResampler(format="flt")
            for frame in media.decode(audio=0):
                rate = frame.sample_rate
                _check_rate(rate, label)
                for converted in to_float.resample(frame):
                    blocks.append(converted.to_ndarray().reshape(converted.samples, -1).mean(axis=1))
                    count += converted.samples
                if count > max_seconds * rate:
                    break
    except (av.FFmpegError, ValueError, IndexError) as error:
        raise JaxAudioError(f"{label} is not audio that can be read. Use WAV, FLAC, MP3, Ogg, M4A or WebM.") from error
    except OSError as error:
        raise JaxAudioError(f"Cannot read {label}: {error.strerror}.") from error
    if not blocks:
        raise JaxAudioError(f"{label} holds no audio. Is the file complete?")
    return Audio(np.concatenate(blocks), rate)


class _Unnamed:
    def __init__(self, file: Any) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell


def _check_rate(rate: int, label: str) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise JaxAudioError(f"{label} has {rate} samples a second; from {MIN_RATE} to {MAX_RATE} are supported.")


def label_of(source: Recording) -> str:
    return "The recording" if isinstance(source, bytes | Audio) else str(source)


def read_clip(source: Recording, max_seconds: float) -> Audio:
    """A recording as mono at its own rate. Reading stops at `max_seconds`; `truncated` says that there was more."""
    label = label_of(source)
    clip = source if isinstance(source, Audio) else _decode(source, label, max_seconds)
    _check_rate(clip.sample_rate, label)
    limit = round(max_seconds * clip.sample_rate)
    samples = np.asarray(clip.samples[:limit], np.float32)
    samples = samples.mean(axis=1) if samples.ndim == 2 else samples
    if not np.isfinite(samples).all():
        raise JaxAudioError(f"{label} holds samples that are not finite. Export it again.")
    return Audio(samples, clip.sample_rate, truncated=len(clip.samples) > limit)


def check_speech(clip: Audio, label: str) -> None:
    """Refuse a clip that is too short or too quiet to hold a voice."""
    if clip.seconds < MIN_SECONDS:
        raise JaxAudioError(
            f"{label} lasts {clip.seconds:.3f} s; the minimum is {MIN_SECONDS} s, and 5 to 15 s is best."
        )
    if np.ptp(clip.samples) < 2 * _SILENT_PEAK:
        raise JaxAudioError(f"{label} is silent. Use a recording of speech.")
