"""A folder of recordings, from which each row without a voice draws one."""

import functools
import hashlib
import posixpath
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxaudio.batch.addresses import is_address, shown
from jaxaudio.batch.locations import files_under, joined, location_of, read_whole
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, decode_text, resolved

# Adding an ending would add voices to users' pools, and so change their rows.
_ENDINGS = {
    *(".wav", ".w64", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".mp4", ".aac", ".webm", ".mka"),
    *(".aif", ".aiff", ".caf", ".au", ".safetensors"),
}
_MAX_TRANSCRIPT_BYTES = 1 << 20


def _composed(name: str) -> str:
    """macOS may list a name with its accents apart."""
    return unicodedata.normalize("NFC", name)


def _key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8], "big")


def _mixed(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's last step, on [voices] of uint64."""
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)


def _is_within(output: str, folder: str) -> bool:
    if is_address(output) or is_address(folder):
        return f"{output.rstrip('/')}/".startswith(f"{folder.rstrip('/')}/")
    return resolved(output).is_relative_to(resolved(folder))


class VoicePool:
    """Voices go by their names within the folder, so the folder may move."""

    def __init__(self, folder: PathLike, output: PathLike | None = None) -> None:
        location = location_of(folder)
        self._folder = location if is_address(location) else str(Path(location).absolute())
        if output is not None and _is_within(location_of(output), self._folder):
            raise JaxAudioError(
                f"The output is inside {shown(folder)}, so what the job makes would join the voices. "
                "Give --voices a folder that holds only voices."
            )
        files = [(name, *posixpath.splitext(name)) for name in sorted(files_under(self._folder), key=_composed)]
        self.names = [name for name, _, ending in files if ending.lower() in _ENDINGS]
        if not self.names:
            raise JaxAudioError(
                f"{shown(folder)} holds no recordings. Give --voices a folder of WAV, FLAC or MP3 files."
            )
        self._transcripts = {stem: name for name, stem, ending in files if ending.lower() == ".txt"}
        self._keys = np.array([_key(_composed(name)) for name in self.names], np.uint64)
        self.transcript = functools.lru_cache(65_536)(self._read_transcript)

    def draw(self, seed: int, id: str) -> str:
        """Rendezvous hashing: each voice scores the row by itself, so a new voice takes only the rows that it wins."""
        return self.names[int(np.argmax(_mixed(self._keys ^ np.uint64(_key(f"voice:{seed}:{id}")))))]

    def location(self, name: str) -> str:
        return joined(self._folder, name)

    def files(self) -> Iterator[str]:
        return map(self.location, [*self.names, *self._transcripts.values()])

    def _read_transcript(self, name: str) -> str | None:
        if not (file := self._transcripts.get(posixpath.splitext(name)[0])):
            return None
        location = self.location(file)
        return " ".join(decode_text(read_whole(location, _MAX_TRANSCRIPT_BYTES), shown(location)).split()) or None
