"""The workload of real sentences: a file of them, each spoken with several seeds."""

import hashlib
import math
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from jaxaudio.asr import count_words
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import read_text
from jaxaudio.models.base import Model
from jaxaudio.models.speech import SpeechModel
from jaxaudio.models.speech_request import SpeechRequest

MAX_BYTES = 1 << 20
MAX_UTTERANCES = 4096  # their audio is kept in memory until it has been heard
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))  # left by joining files, and by pasting from the web


@dataclass(frozen=True)
class Texts:
    path: Path
    lines: dict[int, str]  # the sentences, by line number
    voice: str | None = None
    voice_text: str | None = None

    @classmethod
    def read(cls, path: Path, voice: str | None = None, voice_text: str | None = None) -> "Texts":
        text = unicodedata.normalize("NFC", read_text(path, MAX_BYTES)).translate(_INVISIBLE)
        lines = {number: " ".join(words) for number, line in enumerate(text.split("\n"), 1) if (words := line.split())}
        if not count_words(text):
            raise JaxAudioError(f"{path} has no words. Write one sentence on each line.")
        for number, line in lines.items():
            if not count_words(line):
                raise JaxAudioError(f"Line {number} of {path} has no words: {line!r:.60}. Remove it.")
            if "\x1b" in line:
                raise JaxAudioError(f"Line {number} of {path} holds a terminal's escape codes. Save it as plain text.")
        return cls(path, lines, voice, voice_text)

    @property
    def sentences(self) -> list[str]:
        return list(self.lines.values())

    @property
    def digest(self) -> str:
        """Equal for the same sentences, however they were saved."""
        return hashlib.sha256("\n".join(self.sentences).encode()).hexdigest()[:16]

    def requests(self, model: Model, batch: int, seeds: int) -> list[SpeechRequest]:
        """The file, `seeds` times over, and then as much of it as fills the last batch. Each seed is its index."""
        sentences, voice = self.sentences, self.voice
        if not isinstance(model, SpeechModel):
            raise JaxAudioError(f"{model.name} makes songs, and --texts is for speech. Leave it out; see --snr.")
        if voice is None and not model.voice_names():
            if not model.is_noise:
                raise JaxAudioError(f"{model.name} comes with no voice. Give a recording or a voice file as --voice.")
            voice = model.workload(0).voice
        return [
            SpeechRequest(sentences[index % len(sentences)], voice=voice, voice_text=self.voice_text, seed=index)
            for index in range(batch * math.ceil(len(sentences) * seeds / batch))
        ]

    def check(self, model: Model, seeds: int) -> None:
        if len(self.lines) * seeds > MAX_UTTERANCES:
            count = f"{len(self.lines):,} sentences with {seeds} seeds"
            raise JaxAudioError(f"{count} are over the limit of {MAX_UTTERANCES:,} utterances. Use fewer of either.")
        for number, request in zip(self.lines, self.requests(model, 1, 1), strict=True):
            try:
                model.check(request)
            except JaxAudioError as error:
                raise JaxAudioError(f"Cannot speak line {number} of {self.path}. {error}") from error
