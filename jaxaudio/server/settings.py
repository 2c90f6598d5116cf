"""What the person who runs the server chooses, and the limits that are fixed."""

import ipaddress
import os
from dataclasses import dataclass, field
from pathlib import Path

from jaxaudio.errors import JaxAudioError, check_number
from jaxaudio.text.lexicon import Lexicon

SOCKET_ROUTE, REALTIME_ROUTE = "/v1/audio/speech/stream", "/v1/realtime"
MAX_JSON_BYTES = 1 << 20
MAX_NAME_CHARACTERS = 100
MAX_VOICES = 256
SONG_BYTES = 128 << 20  # the disk space held for a song until it is made: 11 minutes of uncompressed audio
# A player that reads MP3 in real time can leave a full socket untouched for minutes.
STALLED_READER_SECONDS = 300
# Supervisors kill a server that is slow to stop: Docker does after 10 s.
STALLED_READER_SECONDS_WHILE_STOPPING = 3
# A WebSocket's limits are those that vLLM-Omni's clients are used to.
CONFIG_SECONDS, IDLE_SECONDS = 10, 30
MAX_MESSAGE_BYTES = 128 << 10
# A Realtime client sends nothing while its user talks, and such a session holds no place in a queue.
REALTIME_IDLE_SECONDS = 3600
MAX_TURNS = 256  # that wait in one session; Pipecat makes one of each sentence


def default_data_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "jaxaudio" / "server"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    queue: int = 64  # requests that may wait for each model, beyond its batch
    max_characters: int = 20_000
    max_upload_mib: int = 100
    data: Path = field(default_factory=default_data_folder)
    lexicon: Lexicon | None = None

    @property
    def max_cloning_bytes(self) -> int:
        """Of JSON that holds an upload. Base64 adds a third, and some writers escape slashes or wrap lines."""
        return MAX_JSON_BYTES + (self.max_upload_mib << 20) * 3 // 2

    def __post_init__(self) -> None:
        check_number("--port", self.port, 0, 65_535, whole=True)
        check_number("--queue", self.queue, 0, 100_000, whole=True)
        check_number("--max-characters", self.max_characters, 1, MAX_JSON_BYTES // 12, whole=True)  # 12: two \uXXXX
        check_number("--max-upload-mib", self.max_upload_mib, 1, 4096, whole=True)
        if self.api_key is not None and not (self.api_key and all("!" <= letter <= "~" for letter in self.api_key)):
            raise JaxAudioError("The API key must be ASCII letters, digits and punctuation, and not empty.")
