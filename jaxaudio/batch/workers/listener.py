"""Transcribing a worker's takes, and comparing them with their texts."""

import io
import os
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxaudio import process
from jaxaudio.asr import Transcriber, Whisper, word_errors
from jaxaudio.audio.clips import read_clip
from jaxaudio.audio.sound import Audio
from jaxaudio.batch.quality import Passages
from jaxaudio.errors import JaxAudioError, describe
from jaxaudio.models.script import Script
from jaxaudio.text.language import language_of
from jaxaudio.text.lexicon import Lexicon

_RAW_SUBTYPES = {"pcm": "PCM_16", "ulaw": "ULAW", "alaw": "ALAW"}  # the formats that have no header
_MOST_SECONDS = 7 * 24 * 3600  # longer than any row
_one_at_a_time = threading.Lock()  # a process's devices share the user's function


class Stored(NamedTuple):
    """Speech that an earlier run wrote."""

    content: bytes
    format: str
    sample_rate: int

    def decoded(self) -> Audio:
        if self.format not in _RAW_SUBTYPES:
            return read_clip(self.content, _MOST_SECONDS)
        import soundfile

        layout = {"samplerate": self.sample_rate, "channels": 1, "subtype": _RAW_SUBTYPES[self.format]}
        return Audio(*soundfile.read(io.BytesIO(self.content), dtype="float32", format="RAW", **layout))


class Speech(NamedTuple):
    audio: Audio | Stored
    script: Script
    lexicon: Lexicon | None


class Heard(NamedTuple):
    error: str | None = None
    transcript: str | None = None
    word_error_rate: float | None = None  # None if the row has no words
    words: int = 0


class _Judge:
    def __init__(self, listen: Transcriber | str, language: str | None, unspoken: re.Pattern[str] | None) -> None:
        self._language, self._unspoken = language, unspoken
        self._recogniser = listen if callable(listen) else Whisper(listen, on_gpu=True)
        if isinstance(self._recogniser, Whisper):
            self._recogniser.options_for(language)

    def hear(self, speeches: Sequence[Speech]) -> list[Heard]:
        if len(speeches) > 1 and not isinstance(self._recogniser, Whisper):
            return [heard for speech in speeches for heard in self.hear([speech])]
        try:
            return self._hear(speeches)
        except Exception as error:
            if len(speeches) == 1:
                return [Heard(f"Cannot listen to it. {describe(error)}")]
        return [heard for speech in speeches for heard in self.hear([speech])]

    def _hear(self, speeches: Sequence[Speech]) -> list[Heard]:
        texts = [" ".join(Passages.of(speech.script, self._unspoken).texts) for speech in speeches]
        languages = [self._language or language_of(text, None) for text in texts]
        audios = [speech.audio.decoded() if isinstance(speech.audio, Stored) else speech.audio for speech in speeches]
        heard = {}
        for language in set(languages):
            alike = [index for index, own in enumerate(languages) if own == language]
            for index, transcript in zip(alike, self._transcribe([audios[i] for i in alike], language), strict=True):
                errors, words = word_errors(texts[index], transcript, language, speeches[index].lexicon)
                heard[index] = Heard(None, transcript, errors / words if words else None, words)
        return [heard[index] for index in range(len(speeches))]

    def _transcribe(self, audios: list[Audio], language: str | None) -> list[str]:
        if isinstance(self._recogniser, Whisper):
            return self._recogniser.transcribe(audios, language)
        with _one_at_a_time:
            transcript = self._recogniser(*audios)
        if not isinstance(transcript, str):
            raise JaxAudioError(f"The function given as `listen` must return a string, not {transcript!r:.60}.")
        return [transcript]


class Listener:
    """Making one loads the recogniser. `listen` is a Whisper model's name or folder, or any function of an `Audio`.

    Whisper gets a process of its own, which keeps torch's threads and CUDA libraries apart from JAX's.
    """

    def __init__(self, listen: Transcriber | str, language: str | None, unspoken: re.Pattern[str] | None) -> None:
        """`language` is that of every take, or None if each text must tell its own."""
        self._arguments: tuple[Any, ...] = listen, language, unspoken
        self._process: process.Process | None = None
        if callable(listen) or not process.CAN_START:
            self._judge = _Judge(*self._arguments)
        else:
            self._start()

    def _start(self) -> None:
        from jaxaudio.runtime.devices import host_cpu  # not at the top: the listener's process needs no JAX

        # Torch's threads spin while they wait for each other, which is very slow when one has no core.
        threads = os.environ.get("OMP_NUM_THREADS", str(max(1, host_cpu()[1] // 2)))
        self.close()
        self._process = process.Process({"OMP_NUM_THREADS": threads})
        try:
            self._process.build(_Judge, *self._arguments)
        except BaseException:
            self.close()
            raise

    def hear(self, speeches: Sequence[Speech]) -> list[Heard]:
        """A process that is lost is replaced once."""
        if not self._process:
            return self._judge.hear(speeches)
        try:
            return self._process.call("hear", speeches)
        except process.ProcessLost:
            self._start()
            return self._process.call("hear", speeches)

    def close(self) -> None:
        if self._process:
            self._process.close()
