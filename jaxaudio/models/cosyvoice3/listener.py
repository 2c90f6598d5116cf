"""From a recording to speech tokens and a voice, through the checkpoint's two ONNX graphs."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxaudio.audio.clips import Recording, check_speech, label_of, read_clip
from jaxaudio.audio.features import kaldi_fbank, vocoder_mel, whisper_mel
from jaxaudio.audio.sinc import resample
from jaxaudio.audio.sound import Audio
from jaxaudio.errors import JaxAudioError
from jaxaudio.models.cosyvoice3.config import (
    FRAME_SAMPLES,
    MEL_BINS,
    MEL_WINDOW,
    SAMPLE_RATE,
    SPEAKER_WIDTH,
    TOKEN_FRAMES,
)
from jaxaudio.models.cosyvoice3.layout import SPEAKER_GRAPH, TOKENIZER_GRAPH
from jaxaudio.models.cosyvoice3.text import extra
from jaxaudio.models.cosyvoice3.voices import MAX_SECONDS, CosyVoice
from jaxaudio.weights.checkpoint import Checkpoint

LISTENING_RATE = 16000
MAX_SOURCE_SECONDS = 3600
_TOKEN_SAMPLES = 640


def prompt_mel(samples: np.ndarray) -> np.ndarray:
    return vocoder_mel(samples, SAMPLE_RATE, MEL_WINDOW, FRAME_SAMPLES, MEL_BINS)


def _read(source: Recording, max_seconds: int, remedy: str) -> Audio:
    clip, label = read_clip(source, max_seconds), label_of(source)
    if clip.truncated:
        raise JaxAudioError(f"{label} is over the limit of {max_seconds} s. {remedy}")
    if clip.sample_rate < LISTENING_RATE:
        raise JaxAudioError(
            f"{label} has {clip.sample_rate} samples a second; CosyVoice3 needs {LISTENING_RATE} or more."
        )
    check_speech(clip, label)
    return clip


def _parts(samples: np.ndarray) -> Iterator[np.ndarray]:
    """The tokenizer takes 30 s at most. Longer audio is cut at the quietest moment of each part's last third."""
    most = MAX_SECONDS * LISTENING_RATE
    while len(samples) > most:
        start, end = 2 * most // 3, most - LISTENING_RATE
        loudness = np.abs(samples[start:end]).reshape(-1, _TOKEN_SAMPLES).sum(axis=1)
        part, samples = np.split(samples, [start + int(loudness.argmin()) * _TOKEN_SAMPLES])
        yield part
    yield samples


class Listener:
    """A graph is opened, and so downloaded, only when a recording first needs it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._sessions: dict[str, Any] = {}
        self._lock = threading.Lock()

    def _run(self, name: str, *inputs: np.ndarray) -> np.ndarray:
        runtime = extra("onnxruntime", ", on Python 3.14 or earlier, or use a voice file")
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
        clip = _read(source, MAX_SECONDS, "Cut it shorter, and give the transcript of what is left.")
        heard = resample(clip.samples, clip.sample_rate, LISTENING_RATE)
        mel = prompt_mel(resample(clip.samples, clip.sample_rate, SAMPLE_RATE))
        tokens = self._tokens(heard)
        return CosyVoice(tokens, mel[: TOKEN_FRAMES * len(tokens)], self._embedding(heard))

    def source_tokens(self, source: Recording) -> list[np.ndarray]:
        """The speech tokens of each part of a recording that is to be converted."""
        clip = _read(source, MAX_SOURCE_SECONDS, "Convert it in parts.")
        return [self._tokens(part) for part in _parts(resample(clip.samples, clip.sample_rate, LISTENING_RATE))]

    def release(self) -> None:
        self._sessions.clear()


class StandInListener(Listener):
    """For a synthetic model, which has no graphs: values of the right shapes that depend on the recording."""

    def _tokens(self, samples: np.ndarray) -> np.ndarray:
        return whisper_mel(samples)[::4].argmax(axis=1).astype(np.int32)

    def _embedding(self, samples: np.ndarray) -> np.ndarray:
        return np.resize(kaldi_fbank(samples).std(axis=0), SPEAKER_WIDTH)
