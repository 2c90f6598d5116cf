"""Reading the recordings that users bring."""

import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxaudio.audio.levels import Levels, without_offset
from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike

Recording = PathLike | bytes | Audio
# Sound containers only: FFmpeg's playlist formats would open whatever other files or addresses they name.
_CONTAINERS = "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,caf,au"
MIN_SECONDS = 0.1
MIN_RATE, MAX_RATE = 4_000, 384_000
_SILENT_PEAK = 10 ** (-80 / 20)
MAX_LEAD_SECONDS = 300
_CANCELLED = 0.25  # the power of the channels' sum, as a share of what unrelated channels give


class _Mixer:
    """Averages channels, and notes whether they cancel, as they do when one is wired in opposite phase."""

    def __init__(self) -> None:
        self._powers: Any = 0.0  # of each channel
        self._power_of_sum = 0.0

    def mix(self, block: np.ndarray) -> np.ndarray:
        """[time, channels] to [time]."""
        with np.errstate(all="ignore"):  # samples that are not finite are refused later
            mixed = block.mean(axis=1)
            if len(block) and block.shape[1] > 1:
                self._powers += len(block) * np.ascontiguousarray(block.T).var(axis=1)
                self._power_of_sum += len(block) * block.shape[1] ** 2 * mixed.var()
        return mixed

    def channel_to_use(self) -> int | None:
        """The first strong channel if they cancel, or else None."""
        if self._power_of_sum < _CANCELLED * np.sum(self._powers):
            return int(np.argmax(self._powers >= self._powers.max() / 2))
        return None


def _decode(
    source: PathLike | bytes, label: str, max_seconds: float, to_mono: Callable[[np.ndarray], np.ndarray]
) -> Audio:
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
                    blocks.append(to_mono(converted.to_ndarray().reshape(converted.samples, -1)))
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


def _read(source: Recording, max_seconds: float, to_mono: Callable[[np.ndarray], np.ndarray]) -> Audio:
    label = label_of(source)
    clip = source if isinstance(source, Audio) else _decode(source, label, max_seconds, to_mono)
    _check_rate(clip.sample_rate, label)
    limit = round(max_seconds * clip.sample_rate)
    samples = np.asarray(clip.samples[:limit], np.float32)
    samples = to_mono(samples) if samples.ndim == 2 else samples
    if not np.isfinite(samples).all():
        raise JaxAudioError(f"{label} holds samples that are not finite. Export it again.")
    return Audio(samples, clip.sample_rate, truncated=len(clip.samples) > limit)


def read_clip(source: Recording, max_seconds: float) -> Audio:
    """A recording as mono at its own rate. Reading stops at `max_seconds`; `truncated` says that there was more."""
    mixer = _Mixer()
    clip = _read(source, max_seconds, mixer.mix)
    if (channel := mixer.channel_to_use()) is None:
        return clip
    return _read(source, max_seconds, lambda block: block[:, channel].copy())  # so no read holds all the channels


def read_from_speech(source: Recording, max_seconds: float) -> Audio:
    """As `read_clip`, but a long silence at the start is dropped, and does not count towards `max_seconds`."""
    clip = read_clip(source, max_seconds)
    if clip.seconds < MIN_SECONDS:
        return clip
    rate = clip.sample_rate
    levels = Levels(clip.samples, rate)
    if clip.truncated and (levels.long_lead or levels.is_steady):
        clip = read_clip(source, MAX_LEAD_SECONDS + max_seconds)
        levels = Levels(clip.samples, rate)
        if clip.truncated and (levels.long_lead > MAX_LEAD_SECONDS * rate or (levels.is_steady and levels.is_faint)):
            raise JaxAudioError(
                f"{label_of(source)} starts with over {MAX_LEAD_SECONDS} s of silence. Cut the silent part off."
            )
    start = levels.long_lead
    end = start + round(max_seconds * rate)
    return Audio(clip.samples[start:end], rate, truncated=clip.truncated or len(clip.samples) > end)


def checked_speech(clip: Audio, label: str) -> Audio:
    """The clip without its DC offset. One that is too short or too quiet to hold a voice is refused."""
    if clip.seconds < MIN_SECONDS:
        raise JaxAudioError(
            f"{label} lasts {clip.seconds:.3f} s; the minimum is {MIN_SECONDS} s, and 5 to 15 s is best."
        )
    if np.ptp(clip.samples) < 2 * _SILENT_PEAK:
        raise JaxAudioError(f"{label} is silent. Use a recording of speech.")
    return replace(clip, samples=without_offset(clip.samples, clip.sample_rate))
