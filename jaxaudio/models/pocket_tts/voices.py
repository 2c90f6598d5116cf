"""A Pocket TTS voice is the language model's cache after reading a prompt. Files are in upstream's format."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, write_bytes
from jaxaudio.models.pocket_tts.config import BackboneConfig
from jaxaudio.models.speech import Voice

MAX_FILE_BYTES = 512 << 20
MAX_POSITIONS = 2048
_VERSION = 1


def _key(layer: int, name: str) -> str:
    return f"transformer.layers.{layer}.self_attn/{name}"


@dataclass(frozen=True, eq=False)
class PocketVoice(Voice):
    cache: np.ndarray  # float32 [layers, 2, positions, kv_heads, width]: rotated keys, then values

    @property
    def length(self) -> int:
        return self.cache.shape[2]

    def save(self, path: PathLike) -> None:
        """The official package reads this file too, if its name ends in `.safetensors`."""
        tensors = {}
        for layer, cache in enumerate(self.cache):
            tensors[_key(layer, "cache")] = np.ascontiguousarray(cache[:, None])
            tensors[_key(layer, "offset")] = np.array([self.length], np.int64)
            tensors[_key(layer, "pad")] = np.zeros(1, np.int64)
        write_bytes(path, safetensors.numpy.save(tensors, metadata={"jaxaudio_voice": str(_VERSION)}))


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


def check_fits(voice: Voice, backbone: BackboneConfig, label: str) -> PocketVoice:
    wanted = (backbone.num_layers, 2, backbone.heads.key_values, backbone.heads.width)
    if not isinstance(voice, PocketVoice) or voice.cache.shape[:2] + voice.cache.shape[3:] != wanted:
        raise JaxAudioError(f"{label} was made for another model. Make it again with `jaxaudio voice` and this model.")
    if voice.length > MAX_POSITIONS:
        raise JaxAudioError(f"{label} has {voice.length} positions, over the limit of {MAX_POSITIONS}.")
    return voice
