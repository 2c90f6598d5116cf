"""From a recording to a voice."""

import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxaudio.audio.clips import Recording, check_speech, label_of, read_clip
from jaxaudio.audio.sound import Audio, check_finite
from jaxaudio.errors import warn
from jaxaudio.models.pocket_tts.config import MimiConfig
from jaxaudio.models.pocket_tts.language import LanguageModel
from jaxaudio.models.pocket_tts.mimi import VoiceEncoder
from jaxaudio.models.pocket_tts.voices import PocketVoice
from jaxaudio.nn.transformer import Cache
from jaxaudio.runtime.ladder import Ladder, padded
from jaxaudio.runtime.program import CompileTask, Programs

MAX_SECONDS = 30
_ENCODER_FRAMES = 16  # per call
_PROMPT_ROWS = 64
_CAPACITIES = Ladder([384])  # holds the longest recording, so that cloning is always the same programs
_SPEECH_RANGE_DB = 35


def read_prompt(source: Recording) -> Audio:
    label = label_of(source)
    clip = read_clip(source, MAX_SECONDS)
    check_speech(clip, label)
    if clip.truncated:
        warn(f"{label} is longer than {MAX_SECONDS} s; only its start is used.")
    return clip


def prompt_audio(clip: Audio, rate: int) -> np.ndarray:
    """A mono clip as the encoder should hear it: at `rate`, and ending on a pause."""
    from scipy.signal import resample_poly

    samples = clip.samples if clip.sample_rate == rate else resample_poly(clip.samples, rate, clip.sample_rate)
    window = rate // 50
    if len(samples) < window:
        return samples.astype(np.float32)
    windows = samples[: len(samples) // window * window].reshape(-1, window).astype(np.float32)
    levels = 20 * np.log10(np.sqrt((windows**2).mean(axis=1)) + 1e-12)
    windows = windows[: np.flatnonzero(levels > levels.max() - _SPEECH_RANGE_DB)[-1] + 1]
    windows[-1] *= np.linspace(1, 0, window, dtype=np.float32)
    return padded(windows.reshape(-1), windows.size + round(0.08 * rate))


def _read_rows(language: LanguageModel, rows: jax.Array, cache: Cache, start: jax.Array) -> Cache:
    return language.backbone(rows, cache, start)[1]


class Cloner:
    """Most users never clone, so the encoder's weights are read on first use."""

    def __init__(
        self,
        programs: Programs,
        config: MimiConfig,
        language: LanguageModel,
        surveyed: VoiceEncoder,
        load_encoder: Callable[[], VoiceEncoder],
    ) -> None:
        self._programs, self._config, self._language, self._surveyed = programs, config, language, surveyed
        self._load_encoder: Callable[[], VoiceEncoder] | None = load_encoder
        self._loading = threading.Lock()
        self._encode = programs.add("voice_encoder", VoiceEncoder.__call__, surveyed)
        self._read = programs.add("voice_prefill", _read_rows, language)

    def _blank_encoder_call(self) -> tuple[np.ndarray, object, np.ndarray]:
        audio, done = np.zeros((1, _ENCODER_FRAMES * self._config.frame_samples), np.float32), np.zeros(1, np.int32)
        state = self._programs.shapes_of(lambda encoder: encoder(audio, None, done)[1], self._surveyed)
        return audio, _zeros(state), done

    def _blank_cache(self, capacity: int) -> Cache:
        return _zeros(self._programs.shapes_of(lambda: self._language.backbone.blank_cache(1, capacity)))

    def require_encoder(self) -> None:
        with self._loading:
            if self._load_encoder:
                with jax.default_device(self._programs.device):
                    self._encode.bind(self._load_encoder())
                self._load_encoder = None

    def encode(self, audio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mimi's latents [frames, inner], and their rows for the language model [frames, width]."""
        self.require_encoder()
        blank, state, _ = self._blank_encoder_call()
        parts = []
        for index, start in enumerate(range(0, len(audio), blank.size)):
            piece = padded(audio[start : start + blank.size], blank.size)[None]
            part, state = self._encode(piece, state, np.array([index * _ENCODER_FRAMES], np.int32))
            parts.append(part)
        frames = -(-len(audio) // self._config.frame_samples)
        latents, rows = (np.concatenate(arrays, axis=1)[0, :frames] for arrays in zip(*parts, strict=True))
        return latents, rows

    def voice_from_rows(self, rows: np.ndarray) -> PocketVoice:
        if self._language.voice_opening is not None:
            rows = np.concatenate([np.asarray(self._language.voice_opening)[0], rows])
        cache = self._blank_cache(_CAPACITIES.fit(len(rows)))
        for start, count, rung in Ladder([_PROMPT_ROWS]).pieces(len(rows)):
            cache = self._read(padded(rows[start : start + count], rung)[None], cache, np.array([start], np.int32))
        filled = np.array([[np.asarray(half)[:, : len(rows)].swapaxes(0, 1) for half in layer] for layer in cache])
        check_finite(filled)
        return PocketVoice(filled.astype(np.float32))

    def compile_tasks(self) -> Iterator[CompileTask]:
        yield self._encode.task(*self._blank_encoder_call())
        rows = np.zeros((1, _PROMPT_ROWS, self._surveyed.speaker.weight.values.shape[0]), np.float32)
        yield self._read.task(rows, self._blank_cache(_CAPACITIES.top), np.zeros(1, np.int32))


def _zeros(shapes: Cache) -> Cache:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
