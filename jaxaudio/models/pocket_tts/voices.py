"""A voice is the language model's cache after reading a recording. Files are in upstream's format."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import jax
import numpy as np
import safetensors.numpy

from jaxaudio.audio.clips import Recording, checked_speech, label_of, read_from_speech
from jaxaudio.audio.levels import speech_end, windows_of
from jaxaudio.audio.sound import Audio, check_finite
from jaxaudio.errors import JaxAudioError, warn
from jaxaudio.files import PathLike, read_bytes, write_bytes
from jaxaudio.models.pocket_tts.codec import VoiceEncoder
from jaxaudio.models.pocket_tts.config import BackboneConfig, MimiConfig
from jaxaudio.models.pocket_tts.networks import LanguageModel
from jaxaudio.models.speech import Voice
from jaxaudio.nn.transformer import Cache
from jaxaudio.runtime.guest import own_settings
from jaxaudio.runtime.ladder import Ladder, packed, padded
from jaxaudio.runtime.program import CompileTask, Programs
from jaxaudio.weights.fingerprint import Fingerprint
from jaxaudio.weights.tensors import metadata_of, safetensors_bytes

MAX_FILE_BYTES = 512 << 20
MAX_POSITIONS = 2048
_VERSION = 1
MAX_SECONDS = 30
_ENCODER_FRAMES = 16  # per call
_PROMPT_ROWS = 64
_CAPACITIES = Ladder([384])  # holds the longest recording, so that cloning is always the same programs
_REMAKE = "Make it again with `jaxaudio voice` and this model."


def _key(layer: int, name: str) -> str:
    return f"transformer.layers.{layer}.self_attn/{name}"


@dataclass(frozen=True, eq=False)
class PocketVoice(Voice):
    cache: np.ndarray  # float32 [layers, 2, positions, kv_heads, width]: rotated keys, then values
    weights: str | None = None  # the fingerprint of those that made it, if that is known

    @property
    def length(self) -> int:
        return self.cache.shape[2]

    def save(self, path: PathLike) -> None:
        """The official package reads this file too, if its name ends in `.safetensors`."""
        write_bytes(path, self.encode())

    def made_with(self, weights: str | None) -> "PocketVoice":
        """This voice, naming `weights` unless it names others."""
        return self if self.weights else replace(self, weights=weights)

    def encode(self) -> bytes:
        tensors = {}
        for layer, cache in enumerate(self.cache):
            tensors[_key(layer, "cache")] = np.ascontiguousarray(cache[:, None])
            tensors[_key(layer, "offset")] = np.array([self.length], np.int64)
            tensors[_key(layer, "pad")] = np.zeros(1, np.int64)
        metadata = {"jaxaudio_voice": str(_VERSION)} | ({"weights": self.weights} if self.weights else {})
        return safetensors_bytes(tensors, metadata)


def is_voice_file(opening: bytes) -> bool:
    """Safetensors begins with the 64-bit length of a JSON header."""
    return opening[4:9] == b"\0\0\0\0{"


def read_tensors(content: bytes, label: str) -> dict[str, np.ndarray]:
    if len(content) > MAX_FILE_BYTES:
        raise JaxAudioError(f"{label} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a voice file.")
    try:
        return safetensors.numpy.load(content)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise JaxAudioError(f"{label} is not a readable voice file: {error}") from error


def _layer_cache(tensors: Mapping[str, np.ndarray], layer: int) -> np.ndarray:
    # Files from upstream's 1.1 give the offset as the length of `current_end`; those before 3 have no `pad`.
    old_end = tensors.get(_key(layer, "current_end"))
    end = int(tensors[_key(layer, "offset")].item()) if old_end is None else len(old_end)
    start = int(tensors.get(_key(layer, "pad"), np.zeros(1)).item())
    cache = tensors[_key(layer, "cache")]
    if not 0 <= start <= end <= cache.shape[2]:
        raise ValueError("its offset lies outside its cache")
    return cache[:, 0, start:end]


def voice_from_tensors(tensors: Mapping[str, np.ndarray], label: str) -> PocketVoice:
    try:
        layers = sum(name.endswith("/cache") for name in tensors)
        cache = np.stack([_layer_cache(tensors, layer) for layer in range(layers)], dtype=np.float32)
    except (KeyError, ValueError, IndexError, TypeError, OverflowError) as error:
        raise JaxAudioError(
            f"{label} is not a Pocket TTS voice file ({error}). Make one with `jaxaudio voice`."
        ) from error
    if not np.isfinite(cache).all():
        raise JaxAudioError(f"{label} holds values that are not finite. Make it again with `jaxaudio voice`.")
    return PocketVoice(cache)


def read_voice_file(source: PathLike | bytes, label: str) -> PocketVoice:
    content = read_bytes(source, MAX_FILE_BYTES + 1)
    tensors, metadata = read_tensors(content, label), metadata_of(content)
    if metadata.get("jaxaudio_voice", str(_VERSION)) != str(_VERSION):
        raise JaxAudioError(f"{label} is from a later release. Upgrade jaxaudio.")
    weights = metadata.get("weights") if "jaxaudio_voice" in metadata else None
    return replace(voice_from_tensors(tensors, label), weights=weights)


def naming_weights(path: PathLike, weights: str | None) -> bytes:
    """The content of a voice file, which now names `weights` unless it named others."""
    return read_voice_file(path, str(path)).made_with(weights).encode()


def check_fits(voice: Voice, backbone: BackboneConfig, label: str) -> PocketVoice:
    wanted = (backbone.num_layers, 2, backbone.heads.key_values, backbone.heads.width)
    if not isinstance(voice, PocketVoice) or voice.cache.shape[:2] + voice.cache.shape[3:] != wanted:
        raise JaxAudioError(f"{label} was made for another model. {_REMAKE}")
    if voice.length > MAX_POSITIONS:
        raise JaxAudioError(f"{label} has {voice.length} positions, over the limit of {MAX_POSITIONS}.")
    return voice


class VoiceFit:
    """Whether voices belong to one model."""

    def __init__(self, name: str, backbone: BackboneConfig, fingerprint: Fingerprint) -> None:
        self._name, self._backbone, self._fingerprint = name, backbone, fingerprint
        self._warned: weakref.WeakSet[PocketVoice] = weakref.WeakSet()  # a batch uses one voice many times

    def checked(self, voice: Voice, label: str) -> PocketVoice:
        """Other weights get a warning and not an error, since a lightly tuned model may still speak the voice well."""
        voice, weights = check_fits(voice, self._backbone, label), self._fingerprint.value
        if voice.weights and weights and voice.weights != weights and voice not in self._warned:
            self._warned.add(voice)
            warn(f"{label} was made with other weights than those of {self._name}, so it may sound wrong. {_REMAKE}")
        return voice


def read_prompt(source: Recording) -> Audio:
    label = label_of(source)
    clip = checked_speech(read_from_speech(source, MAX_SECONDS), label)
    if clip.truncated:
        warn(f"{label} is longer than {MAX_SECONDS} s; only its start is used.")
    return clip


def prompt_audio(clip: Audio, rate: int) -> np.ndarray:
    """A mono clip as the encoder should hear it: at `rate`, and ending on a pause."""
    from scipy.signal import resample_poly

    samples = clip.samples if clip.sample_rate == rate else resample_poly(clip.samples, rate, clip.sample_rate)
    windows = windows_of(samples, rate).astype(np.float32)
    if not len(windows):
        return samples.astype(np.float32)
    windows = windows[: speech_end(windows)]
    windows[-1] *= np.linspace(1, 0, windows.shape[1], dtype=np.float32)
    return padded(windows.reshape(-1), windows.size + round(0.08 * rate))


def _read_rows(language: LanguageModel, rows: jax.Array, cache: Cache, start: jax.Array) -> Cache:
    return language.backbone(rows, cache, start)[1]


class Cloner:
    def __init__(self, programs: Programs, config: MimiConfig) -> None:
        self._programs, self._config = programs, config
        self._encode = programs.add("voice_encoder", VoiceEncoder.__call__, "encoder")
        self._read = programs.add("voice_prefill", _read_rows, "lm")

    def _blank_encoder_call(self, rows: int = 1) -> tuple[np.ndarray, object, np.ndarray]:
        audio = np.zeros((rows, _ENCODER_FRAMES * self._config.frame_samples), np.float32)
        done = np.zeros(rows, np.int32)
        encoder = self._programs.weights.shapes["encoder"]
        return audio, _zeros(self._programs.shapes_of(lambda encoder: encoder(audio, None, done)[1], encoder)), done

    def _blank_cache(self, capacity: int) -> Cache:
        backbone = self._programs.weights.shapes["lm"].backbone
        return _zeros(self._programs.shapes_of(lambda: backbone.blank_cache(1, capacity)))

    @own_settings()
    def _encoded(self, clips: list[np.ndarray], rows: int, outputs: int) -> list[list[np.ndarray]]:
        """For each clip, the first so many of the encoder's outputs. It is causal, so padding changes nothing."""
        self._programs.weights.get("encoder")  # if there is none, say so before compiling
        blank, state, done = self._blank_encoder_call(rows)
        parts, size = [], blank.shape[1]
        for index, start in enumerate(range(0, max(map(len, clips)), size)):
            pieces = packed((clip[start : start + size] for clip in clips), blank.shape)
            part, state = self._encode(pieces, state, done + index * _ENCODER_FRAMES)
            parts.append(part[:outputs])
        joined = [np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True)]
        frames = (-(-len(clip) // self._config.frame_samples) for clip in clips)
        return [[array[row, :count] for array in joined] for row, count in enumerate(frames)]

    def encode(self, audio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mimi's latents [frames, inner], and their rows for the language model [frames, width]."""
        [(latents, rows)] = self._encoded([audio], 1, 2)
        return latents, rows

    def latents(self, clips: list[np.ndarray], rows: Ladder) -> list[np.ndarray]:
        """Of each clip. Those of like lengths share calls."""
        order, latents = sorted(range(len(clips)), key=lambda index: -len(clips[index])), dict[int, list[np.ndarray]]()
        for start, count, rung in rows.pieces(len(clips)):
            group = order[start : start + count]
            latents.update(zip(group, self._encoded([clips[index] for index in group], rung, 1), strict=True))
        return [latents[index][0] for index in range(len(clips))]

    @own_settings()
    def voice_from_rows(self, rows: np.ndarray) -> PocketVoice:
        if (opening := self._programs.weights.get("lm").voice_opening) is not None:
            rows = np.concatenate([np.asarray(opening)[0], rows])
        cache = self._blank_cache(_CAPACITIES.fit(len(rows)))
        for start, count, rung in Ladder([_PROMPT_ROWS]).pieces(len(rows)):
            cache = self._read(padded(rows[start : start + count], rung)[None], cache, np.array([start], np.int32))
        filled = np.array([[np.asarray(half)[:, : len(rows)].swapaxes(0, 1) for half in layer] for layer in cache])
        check_finite(filled)
        return PocketVoice(filled.astype(np.float32))

    def compile_tasks(self) -> Iterator[CompileTask]:
        yield self._encode.task(*self._blank_encoder_call())
        rows = np.zeros((1, _PROMPT_ROWS, self._programs.weights.shapes["lm"].norm.weight.shape[0]), np.float32)
        yield self._read.task(rows, self._blank_cache(_CAPACITIES.top), np.zeros(1, np.int32))


def _zeros(shapes: Cache) -> Cache:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
