"""Transcribing a worker's takes, and comparing them with their texts."""

import functools
import os
import threading
from typing import NamedTuple

from jaxaudio.asr import Transcriber, whisper, word_errors
from jaxaudio.audio.sound import Audio
from jaxaudio.batch.quality import Passages
from jaxaudio.errors import JaxAudioError, import_extra
from jaxaudio.text.language import language_of
from jaxaudio.text.lexicon import Lexicon

_one_at_a_time = threading.Lock()  # a process's devices share one recogniser, which has threads of its own


@functools.cache
def _leave_cores_to_the_engine() -> None:
    """Torch's threads spin while they wait for each other, which is very slow when one has no core."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch = import_extra("torch", "listen")
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))


class Heard(NamedTuple):
    transcript: str | None = None
    word_error_rate: float | None = None  # None if the row has no words
    words: int = 0


class Listener:
    """Making one loads the recogniser. `listen` is a Whisper model's name or folder, or any function of an `Audio`."""

    def __init__(self, listen: Transcriber | str) -> None:
        self._transcriber = functools.cache(lambda language: listen if callable(listen) else whisper(listen, language))
        self._language: str | None = None
        if not callable(listen):
            with _one_at_a_time:
                _leave_cores_to_the_engine()
        self.expect(None)

    def expect(self, language: str | None) -> None:
        """The language of every take, or None if each text must tell its own."""
        with _one_at_a_time:
            self._transcriber(language)
        self._language = language

    def hear(self, audio: Audio, passages: Passages, lexicon: Lexicon | None) -> Heard:
        text = " ".join(passages.texts)
        language = self._language or language_of(text, None)
        with _one_at_a_time:
            transcript = self._transcriber(language)(audio)
        if not isinstance(transcript, str):
            raise JaxAudioError(f"The function given as `listen` must return a string, not {transcript!r:.60}.")
        errors, words = word_errors(text, transcript, language, lexicon)
        return Heard(transcript, errors / words if words else None, words)
