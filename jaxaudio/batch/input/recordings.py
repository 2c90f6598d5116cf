"""Recordings that are no file on this machine: those at an address, and those inside a manifest."""

import hashlib
import threading
from collections import OrderedDict
from dataclasses import dataclass, field

from jaxaudio.batch.addresses import shown
from jaxaudio.batch.locations import read_whole
from jaxaudio.errors import JaxAudioError
from jaxaudio.runtime.lru import LruCache

MAX_BYTES = 512 << 20  # as much as a voice file may have
_CACHE_BYTES = 256 << 20
_ADDRESSES_REMEMBERED = 65_536


class _Contents:
    """The recordings that this process used last, by digest."""

    def __init__(self) -> None:
        self._contents: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, digest: str) -> bytes | None:
        with self._lock:
            if digest in self._contents:
                self._contents.move_to_end(digest)
            return self._contents.get(digest)

    def add(self, content: bytes) -> str:
        digest = hashlib.sha256(content).hexdigest()
        with self._lock:
            self._size += len(content) - len(self._contents.pop(digest, b""))
            self._contents[digest] = content
            while self._size > _CACHE_BYTES and len(self._contents) > 1:
                self._size -= len(self._contents.popitem(last=False)[1])
        return digest


_contents = _Contents()


@dataclass(frozen=True, slots=True)
class RemoteRecording:
    """Stands in a request until the row is prepared, which may be on another machine."""

    digest: str
    address: str = field(repr=False)

    def read(self) -> bytes:
        if (content := _contents.get(self.digest)) is None:
            content = read_whole(self.address, MAX_BYTES)
            if _contents.add(content) != self.digest:
                raise JaxAudioError(f"{shown(self.address)} has changed since the job began. Run the job again.")
        return content


@dataclass(frozen=True, slots=True)
class EmbeddedRecording:
    digest: str
    content: bytes = field(repr=False)

    def read(self) -> bytes:
        return self.content


class Recordings:
    """One job's. Each address is fetched once for its digest, and one that fails is not tried for every row."""

    def __init__(self) -> None:
        self._remote: LruCache[RemoteRecording | str] = LruCache(_ADDRESSES_REMEMBERED)
        self._embedded: LruCache[EmbeddedRecording] = LruCache(64)

    def at(self, address: str) -> RemoteRecording:
        def fetch() -> RemoteRecording | str:
            try:
                return RemoteRecording(_contents.add(read_whole(address, MAX_BYTES)), address)
            except JaxAudioError as error:
                return str(error)

        if isinstance(found := self._remote.get(address, fetch), str):
            raise JaxAudioError(found)
        return found

    def of(self, content: bytes) -> EmbeddedRecording:
        """Rows that hold the same recording share one copy."""
        digest = hashlib.sha256(content).hexdigest()
        return self._embedded.get(digest, lambda: EmbeddedRecording(digest, content))
