"""A CosyVoice3 voice: from a recording, through two ONNX graphs; from its file; or from upstream's `spk2info.pt`."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors.numpy

from jaxaudio.audio.clips import Recording, checked_speech, label_of, read_clip, read_from_speech
from jaxaudio.audio.features import kaldi_fbank, vocoder_mel, whisper_mel
from jaxaudio.audio.sinc import resample
from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError, import_extra
from jaxaudio.files import PathLike, write_bytes
from jaxaudio.models.cosyvoice3.config import (
    FRAME_SAMPLES,
    MEL_BINS,
    MEL_WINDOW,
    SAMPLE_RATE,
    SPEAKER_GRAPH,
    SPEAKER_WIDTH,
    TOKEN_FRAMES,
    TOKEN_RATE,
    TOKENIZER_GRAPH,
)
from jaxaudio.models.cosyvoice3.text import Tokenizer
from jaxaudio.models.speech import Voice
from jaxaudio.text.qwen import encodable
from jaxaudio.weights.checkpoint import Checkpoint
from jaxaudio.weights.tensors import metadata_of, safetensors_bytes
from jaxaudio.weights.torch_zip import TorchFile, View

MAX_SECONDS = 30
MAX_FILE_BYTES = 256 << 20
_VERSION = 1
_REMAKE = "Make it again with `jaxaudio voice` and this model."
ENCODER_RATE = 16000
MAX_SOURCE_SECONDS = 3600
_TOKEN_SAMPLES = 640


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
        write_bytes(path, safetensors_bytes(tensors, metadata))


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
        metadata = metadata_of(content)
        if int(metadata["jaxaudio_voice"]) > _VERSION:
            raise JaxAudioError(f"{label} is from a later release. Upgrade jaxaudio.")
        mel, embedding = tensors["mel"].astype(np.float32), tensors["embedding"].astype(np.float32)
        return CosyVoice(tensors["tokens"], mel, embedding, metadata["text"])
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise JaxAudioError(f"{label} is not a CosyVoice3 voice file. {_REMAKE}") from error


def _is_embedding(entry: Any) -> bool:
    """`spk2embedding.pt` has only these, as lists of numbers."""
    if isinstance(entry, View):
        return entry.shape in ((SPEAKER_WIDTH,), (1, SPEAKER_WIDTH))
    return isinstance(entry, list) and len(entry) == SPEAKER_WIDTH and all(type(x) in (float, int) for x in entry)


def speaker_names(file: TorchFile) -> list[str]:
    return [name for name, entry in file.content.items() if isinstance(entry, dict) or _is_embedding(entry)]


def read_speaker(file: TorchFile, name: str | None, tokenizer: Tokenizer, label: str) -> CosyVoice:
    """The speaker called `name`, or the file's only one. A fine-tuned speaker has an embedding and nothing else."""
    names = speaker_names(file)
    if not names:
        raise JaxAudioError(f"{label} holds no speakers: each needs an embedding of {SPEAKER_WIDTH} numbers.")
    if name not in names and (name or len(names) != 1):
        raise JaxAudioError(f"Name one speaker of {label}, as in {label}:NAME. It has: {', '.join(names):.300}.")
    saved = file.content[name or names[0]]
    entry = saved if isinstance(saved, dict) else {"embedding": saved}

    def tensor(*keys: str) -> np.ndarray:
        found: Any = next((each for each in map(entry.get, keys) if isinstance(each, View) or _is_embedding(each)), [])
        return (file.values(found) if isinstance(found, View) else np.array(found)).reshape(-1)

    try:
        return CosyVoice(
            tensor("flow_prompt_speech_token").astype(np.int32),
            tensor("prompt_speech_feat").astype(np.float32).reshape(-1, MEL_BINS),
            tensor("flow_embedding", "embedding").astype(np.float32),
            tokenizer.decode(tensor("prompt_text").tolist()),
        )
    except (ValueError, TypeError, OverflowError) as error:
        raise JaxAudioError(f"{label} does not hold CosyVoice3 speakers. {_REMAKE}") from error


def prompt_mel(samples: np.ndarray) -> np.ndarray:
    return vocoder_mel(samples, SAMPLE_RATE, MEL_WINDOW, FRAME_SAMPLES, MEL_BINS)


def long_mel(samples: np.ndarray) -> np.ndarray:
    """`prompt_mel` a part at a time, since its windows take many times the samples' memory."""
    parts, size, halo = [], MAX_SECONDS * SAMPLE_RATE, MEL_WINDOW
    for start in range(0, len(samples), size):
        mel = prompt_mel(samples[max(0, start - halo) : start + size + halo])
        parts.append(mel[min(start, halo) // FRAME_SAMPLES :][: size // FRAME_SAMPLES])
    return np.concatenate(parts)


def _checked(clip: Audio, label: str, max_seconds: int, remedy: str) -> Audio:
    if clip.truncated:
        raise JaxAudioError(f"{label} is over the limit of {max_seconds} s. {remedy}")
    if clip.sample_rate < ENCODER_RATE:
        raise JaxAudioError(
            f"{label} has {clip.sample_rate} samples a second; CosyVoice3 needs {ENCODER_RATE} or more."
        )
    return checked_speech(clip, label)


def _parts(samples: np.ndarray) -> Iterator[np.ndarray]:
    """The tokenizer takes 30 s at most. Longer audio is cut at the quietest moment of each part's last third."""
    most = MAX_SECONDS * ENCODER_RATE
    while len(samples) > most:
        start, end = 2 * most // 3, most - ENCODER_RATE
        loudness = np.abs(samples[start:end]).reshape(-1, _TOKEN_SAMPLES).sum(axis=1)
        part, samples = np.split(samples, [start + int(loudness.argmin()) * _TOKEN_SAMPLES])
        yield part
    yield samples


class VoiceEncoder:
    """A graph is opened, and so downloaded, only when a recording first needs it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._sessions: dict[str, Any] = {}
        self._lock = threading.Lock()

    def _run(self, name: str, *inputs: np.ndarray) -> np.ndarray:
        runtime = import_extra("onnxruntime", "cosyvoice", "It needs Python 3.14 or earlier. Or use a voice file.")
        path = self._checkpoint.file(name)
        try:
            with self._lock:
                if name not in self._sessions:
                    options = runtime.SessionOptions()
                    options.enable_cpu_mem_arena = False  # it would keep the longest clip's activations for good
                    self._sessions[name] = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
                session = self._sessions[name]
            feed = {port.name: value for port, value in zip(session.get_inputs(), inputs, strict=True)}
            return session.run(None, feed)[0].reshape(-1)
        except Exception as error:  # onnxruntime's errors have no common type
            raise JaxAudioError(f"{path} cannot be run. Is the download or copy complete? {error!s:.300}") from error

    def _tokens(self, samples: np.ndarray) -> np.ndarray:
        features = np.ascontiguousarray(whisper_mel(samples).T[None])
        return self._run(TOKENIZER_GRAPH, features, np.array(features.shape[2:], np.int32)).astype(np.int32)

    def _embedding(self, samples: np.ndarray) -> np.ndarray:
        return self._run(SPEAKER_GRAPH, kaldi_fbank(samples)[None])

    def voice(self, source: Recording) -> CosyVoice:
        remedy = "Cut it shorter, and give the transcript of what is left."
        clip = _checked(read_from_speech(source, MAX_SECONDS), label_of(source), MAX_SECONDS, remedy)
        heard = resample(clip.samples, clip.sample_rate, ENCODER_RATE)
        mel = prompt_mel(resample(clip.samples, clip.sample_rate, SAMPLE_RATE))
        tokens = self._tokens(heard)
        return CosyVoice(tokens, mel[: TOKEN_FRAMES * len(tokens)], self._embedding(heard))

    def source_tokens(self, source: Recording) -> list[np.ndarray]:
        """The speech tokens of each part of a recording that is to be converted."""
        clip = read_clip(source, MAX_SOURCE_SECONDS)  # with its silences, since the result keeps its timing
        clip = _checked(clip, label_of(source), MAX_SOURCE_SECONDS, "Convert it in parts.")
        return [self._tokens(part) for part in _parts(resample(clip.samples, clip.sample_rate, ENCODER_RATE))]

    def release(self) -> None:
        self._sessions.clear()


class StandInVoiceEncoder(VoiceEncoder):
    """For a synthetic model, which has no graphs: values of the right shapes that depend on the recording."""

    def _tokens(self, samples: np.ndarray) -> np.ndarray:
        return whisper_mel(samples)[::4].argmax(axis=1).astype(np.int32)

    def _embedding(self, samples: np.ndarray) -> np.ndarray:
        return np.resize(kaldi_fbank(samples).std(axis=0), SPEAKER_WIDTH)
