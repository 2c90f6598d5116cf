"""A CosyVoice3 voice, its file, and the speakers in upstream's `spk2info.pt`."""

import json
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, write_bytes
from jaxaudio.models.cosyvoice3.config import MEL_BINS, SPEAKER_WIDTH, TOKEN_FRAMES, TOKEN_RATE
from jaxaudio.models.cosyvoice3.tokenizer import Tokenizer
from jaxaudio.models.speech import Voice
from jaxaudio.text.qwen import encodable
from jaxaudio.weights.torch_zip import TorchFile, View

MAX_SECONDS = 30
MAX_FILE_BYTES = 256 << 20
_VERSION = 1
_REMAKE = "Make it again with `jaxaudio voice` and this model."


@dataclass(frozen=True, eq=False)
class CosyVoice(Voice):
    tokens: np.ndarray  # int32 [tokens]
    mel: np.ndarray  # [frames, mel]
    embedding: np.ndarray  # [speaker width]
    text: str = ""  # the transcript, if it is known

    def trimmed(self) -> "CosyVoice":
        """With exactly two frames for each token."""
        count = min(len(self.tokens), len(self.mel) // TOKEN_FRAMES)
        return replace(self, tokens=self.tokens[:count], mel=self.mel[: count * TOKEN_FRAMES])

    def save(self, path: PathLike) -> None:
        tensors = {name: np.ascontiguousarray(getattr(self, name)) for name in ("tokens", "mel", "embedding")}
        metadata = {"jaxaudio_voice": str(_VERSION), "family": "cosyvoice3", "text": encodable(self.text)}
        write_bytes(path, safetensors.numpy.save(tensors, metadata))


def checked(voice: Voice, speech_tokens: int, label: str) -> CosyVoice:
    if not (
        isinstance(voice, CosyVoice)
        and voice.tokens.ndim == 1
        and voice.tokens.dtype.kind in "iu"
        and voice.mel.shape[1:] == (MEL_BINS,)
        and voice.embedding.shape == (SPEAKER_WIDTH,)
        and len(voice.mel) <= TOKEN_FRAMES * len(voice.tokens) <= TOKEN_FRAMES * (MAX_SECONDS * TOKEN_RATE + 1)
        and ((voice.tokens >= 0) & (voice.tokens < speech_tokens)).all()
    ):
        raise JaxAudioError(f"{label} was made for another model, or is damaged. {_REMAKE}")
    if not (np.isfinite(voice.mel).all() and np.isfinite(voice.embedding).all()):
        raise JaxAudioError(f"{label} holds values that are not finite. {_REMAKE}")
    return voice


def is_voice_file(opening: bytes) -> bool:
    """Safetensors begins with the 64-bit length of a JSON header."""
    return opening[4:9] == b"\0\0\0\0{"


def is_speakers_file(opening: bytes) -> bool:
    return opening.startswith(b"PK\x03\x04")


def read_voice_file(content: bytes, label: str) -> CosyVoice:
    try:
        tensors = safetensors.numpy.load(content)
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        if int(metadata["jaxaudio_voice"]) > _VERSION:
            raise JaxAudioError(f"{label} is from a later release. Upgrade jaxaudio.")
        mel, embedding = tensors["mel"].astype(np.float32), tensors["embedding"].astype(np.float32)
        return CosyVoice(tensors["tokens"], mel, embedding, metadata["text"])
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise JaxAudioError(f"{label} is not a CosyVoice3 voice file. {_REMAKE}") from error


def speaker_names(file: TorchFile) -> list[str]:
    return [name for name, entry in file.content.items() if isinstance(entry, dict)]


def read_speaker(file: TorchFile, name: str | None, tokenizer: Tokenizer, label: str) -> CosyVoice:
    """The speaker called `name`, or the file's only one. A fine-tuned speaker has an embedding and nothing else."""
    names = speaker_names(file)
    if name not in names and (name or len(names) != 1):
        raise JaxAudioError(f"Name one speaker of {label}, as in {label}:NAME. It has: {', '.join(names):.300}.")
    entry = file.content[name or names[0]]

    def tensor(*keys: str) -> np.ndarray:
        views = (entry[key] for key in keys if isinstance(entry.get(key), View))
        return next(map(file.values, views), np.zeros(0)).reshape(-1)

    try:
        return CosyVoice(
            tensor("flow_prompt_speech_token").astype(np.int32),
            tensor("prompt_speech_feat").astype(np.float32).reshape(-1, MEL_BINS),
            tensor("flow_embedding", "embedding").astype(np.float32),
            tokenizer.decode(tensor("prompt_text").tolist()),
        )
    except (ValueError, TypeError, OverflowError) as error:
        raise JaxAudioError(f"{label} does not hold CosyVoice3 speakers. {_REMAKE}") from error
