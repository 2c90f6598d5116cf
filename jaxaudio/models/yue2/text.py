"""Byte-pair encoding from a tiktoken rank file, and the prompts made of it."""

import base64
import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxaudio.errors import JaxAudioError
from jaxaudio.files import read_text
from jaxaudio.models.yue2.request import INSTRUCTIONS, SongRequest
from jaxaudio.text.qwen import split_pieces

END_OF_TEXT = 151_643  # also the number of ordinary tokens
ABC_START, ABC_END = 151_847, 151_848
MUSIC_START, MUSIC_END = 151_851, 151_852
_SPECIAL_NAMES = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<R>", "<S>", "<X>", "<mask>", "<sep>"),
    *(f"<extra_{index}>" for index in range(196)),
    *("<abc>", "</abc>", "<extra_198>", "<extra_199>"),
]


@dataclass(frozen=True)
class Phase:
    """What a sampled stage may draw: `size` consecutive ids from `first`, and its end token."""

    name: str
    first: int
    size: int
    end: int

    @property
    def ids(self) -> np.ndarray:
        """The vocabulary id of each choice. Choice `size` is the end."""
        return np.append(np.arange(self.first, self.first + self.size), self.end).astype(np.int32)


PLAN = Phase("plan", 0, END_OF_TEXT, ABC_END)
SEMANTIC = Phase("semantic", MUSIC_END + 1, 32_768, MUSIC_END)


def joined(*parts: int | Iterable[int]) -> np.ndarray:
    return np.concatenate([np.asarray(part, np.int32).reshape(-1) for part in parts])


class Tokenizer:
    def __init__(self, ranks: dict[bytes, int]) -> None:
        self._ranks = ranks
        self._tokens = {rank: token for token, rank in ranks.items()}
        self._tokens |= {END_OF_TEXT + index: name.encode() for index, name in enumerate(_SPECIAL_NAMES)}

    @classmethod
    def of_bytes(cls) -> "Tokenizer":
        return cls({bytes([value]): value for value in range(256)})

    @classmethod
    def read(cls, path: Path, may_be_short: bool) -> "Tokenizer":
        try:
            lines = (line.split() for line in read_text(path).splitlines() if line.strip())
            ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        except ValueError as error:
            raise JaxAudioError(f"{path} is not a tiktoken file: {error}.") from error
        has_bytes = all(bytes([value]) in ranks for value in range(256))
        if not has_bytes or sorted(ranks.values()) != list(range(len(ranks) if may_be_short else END_OF_TEXT)):
            raise JaxAudioError(f"{path} does not hold Qwen's {END_OF_TEXT:,} tokens. Is the copy complete?")
        return cls(ranks)

    def encode(self, text: str) -> np.ndarray:
        return np.array([rank for piece in split_pieces(text) for rank in self._merged(piece.encode())], np.int32)

    def _merged(self, piece: bytes) -> list[int]:
        """Join the lowest-ranked pair, leftmost first. A heap keeps a long unspaced line from taking quadratic time."""
        if piece in self._ranks:
            return [self._ranks[piece]]
        ends = {start: start + 1 for start in range(len(piece))}  # of each part, by its start
        starts = {end: start for start, end in ends.items()}
        pairs: list[tuple[int, int, int, int]] = []

        def offer(seam: int) -> None:
            if (
                seam in starts
                and seam in ends
                and (rank := self._ranks.get(piece[starts[seam] : ends[seam]])) is not None
            ):
                heapq.heappush(pairs, (rank, starts[seam], seam, ends[seam]))

        for seam in range(len(piece)):
            offer(seam)
        while pairs:
            _, start, seam, end = heapq.heappop(pairs)
            if ends.get(start) == seam and ends.get(seam) == end:
                del ends[seam], starts[seam]
                ends[start], starts[end] = end, start
                offer(start)
                offer(end)
        return [self._ranks[piece[start:end]] for start, end in ends.items()]

    def decode(self, ids: np.ndarray) -> str:
        """An id that a short test vocabulary lacks reads as U+FFFD and its number."""
        tokens = (self._tokens.get(rank, b"\xff%d" % rank) for rank in ids.tolist() if rank < MUSIC_START)
        return b"".join(tokens).decode(errors="replace")

    def planning_prompt(self, request: SongRequest) -> np.ndarray:
        return joined(END_OF_TEXT, self.encode(request.prompt), ABC_START)

    def prefix(self, request: SongRequest, abc_ids: np.ndarray) -> np.ndarray:
        return joined(self.planning_prompt(request), abc_ids, ABC_END, MUSIC_START)

    def negative_prefix(self, request: SongRequest, abc_ids: np.ndarray) -> np.ndarray:
        """What guidance steers away from: the prefix without style and lyrics."""
        score = () if request.cot == "off" else joined(ABC_START, abc_ids, ABC_END)
        return joined(END_OF_TEXT, self.encode(INSTRUCTIONS[request.cot]), score, MUSIC_START)
