"""The recordings that rows name or hold, and the pool from which each row without a voice draws one."""

import hashlib
import os
import posixpath
import re
import threading
import unicodedata
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache

from jaxaudio.batch.input.locations import VOICE_ENDINGS, files_under, joined, location_of, read_whole
from jaxaudio.batch.store import is_address, plain_form, shown
from jaxaudio.errors import JaxAudioError
from jaxaudio.files import PathLike, decode_text, identity, reading, resolved, sha256_of
from jaxaudio.weights import hub

REMEMBERED = 65_536  # paths and addresses, in each cache
_MAX_BYTES = 512 << 20  # as much as a voice file may have
_MAX_TRANSCRIPT_BYTES = 1 << 20
_HUB_FILE = re.compile(r"hf://(?!datasets/|spaces/|buckets/)[^/@]+/[^/@]+/")  # as `speak` takes it; fsspec has the rest

_Value = TypeVar("_Value")
_contents: LRUCache[str, bytes] = LRUCache(_MAX_BYTES, len)  # the recordings that this process used last, by digest
_contents_lock = threading.Lock()


def remembered(cache: LRUCache[Any, _Value], key: Any, make: Callable[[Any], _Value]) -> _Value:
    """Unlike a function with `lru_cache`, an object that holds such a cache can be pickled."""
    try:
        return cache[key]
    except KeyError:
        value = cache[key] = make(key)
        return value


def _fetch(address: str) -> tuple[str, bytes]:
    content = read_whole(str(hub.fetch(address)) if _HUB_FILE.match(address) else address, _MAX_BYTES)
    digest = hashlib.sha256(content).hexdigest()
    with _contents_lock:
        _contents[digest] = content
    return digest, content


@dataclass(frozen=True, slots=True)
class Recording:
    """A placeholder for a remote or embedded recording, which is read where the row is prepared."""

    digest: str
    source: str | bytes = field(repr=False)  # its address, or its content if the manifest holds it

    def read(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        with _contents_lock:
            content = _contents.get(self.digest)
        if content is None:
            digest, content = _fetch(self.source)
            if digest != self.digest:
                raise JaxAudioError(f"{shown(self.source)} has changed since the job began. Run the job again.")
        return content


class Recordings:
    """A job's recordings. Each file or URL is read once for its digest, and a failure is remembered."""

    def __init__(self) -> None:
        self._found: LRUCache[str, tuple[str | Recording, str | None] | JaxAudioError] = LRUCache(REMEMBERED)
        self._files: LRUCache[Hashable, tuple[str, str]] = LRUCache(REMEMBERED)  # by identity
        self._embedded: LRUCache[str, Recording] = LRUCache(64)

    def of(self, source: str | bytes) -> tuple[str | Recording, str | None]:
        """Return the value that a request holds for `source`, and its digest, which is None for a missing file."""
        if isinstance(source, bytes):  # rows that hold the same recording share one copy
            digest = hashlib.sha256(source).hexdigest()
            return self._embedded.setdefault(digest, Recording(digest, source)), digest
        if isinstance(found := remembered(self._found, source, self._find), JaxAudioError):
            raise JaxAudioError(*found.args)
        return found

    def _find(self, location: str) -> tuple[str | Recording, str | None] | JaxAudioError:
        try:
            if is_address(location):
                digest, _ = _fetch(location)
                return Recording(digest, location), digest
            if not os.path.isfile(location):
                return location, None
            # The model keeps voices by path, so all the names of one recording go by the first.
            with reading(location):
                return remembered(self._files, identity(location), lambda _: (location, sha256_of(location)))
        except JaxAudioError as error:
            return JaxAudioError(str(error))  # without the traceback, which holds what was read


def _nfc(name: str) -> str:
    """macOS may list a name with its accents apart."""
    return unicodedata.normalize("NFC", name)


def _key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8], "big")


def _splitmix64(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's last step, on [voices] of uint64."""
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)


def _is_within(output: str, folder: str) -> bool:
    if is_address(output) != is_address(folder):
        return False
    if is_address(output):
        return f"{plain_form(output)}/".startswith(f"{plain_form(folder)}/")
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
        files = [(name, *posixpath.splitext(name)) for name in sorted(files_under(self._folder), key=_nfc)]
        self.names = [name for name, _, ending in files if ending.lower() in VOICE_ENDINGS]
        if not self.names:
            raise JaxAudioError(
                f"{shown(folder)} holds no recordings. Give --voices a folder of WAV, FLAC or MP3 files."
            )
        self._transcripts = {stem: name for name, stem, ending in files if ending.lower() == ".txt"}
        self._keys = np.array([_key(_nfc(name)) for name in self.names], np.uint64)
        self._texts: LRUCache[str, str | None] = LRUCache(REMEMBERED)

    def draw(self, seed: int, id: str) -> str:
        """Rendezvous hashing: each voice scores the row by itself, so a new voice takes only the rows that it wins."""
        return self.names[int(np.argmax(_splitmix64(self._keys ^ np.uint64(_key(f"voice:{seed}:{id}")))))]

    def location(self, name: str) -> str:
        return joined(self._folder, name)

    def files(self) -> Iterator[str]:
        return map(self.location, [*self.names, *self._transcripts.values()])

    def transcript(self, name: str) -> str | None:
        return remembered(self._texts, name, self._read_transcript)

    def _read_transcript(self, name: str) -> str | None:
        if not (file := self._transcripts.get(posixpath.splitext(name)[0])):
            return None
        location = self.location(file)
        return " ".join(decode_text(read_whole(location, _MAX_TRANSCRIPT_BYTES), shown(location)).split()) or None
