"""A WebSocket's text, cut into sentences as it arrives. It lives on the event loop."""

import asyncio
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue

from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.splitting import has_speech
from jaxaudio.text.streaming import safe_end, safe_sentence_ends

_MAY_BE_DECIMAL = re.compile(r"\d\.\Z")


@dataclass(eq=False)
class Sentence:
    text: str = ""  # so far
    is_whole: bool = False
    arrived: float = field(default_factory=time.perf_counter)
    _pieces: SimpleQueue[str | None] = field(default_factory=SimpleQueue)

    def add(self, piece: str) -> None:
        self.text += piece
        self._pieces.put(piece)

    def close(self) -> None:
        self.is_whole = True
        self._pieces.put(None)

    def pieces(self) -> Iterator[str]:
        """For a thread of its own: it waits for each."""
        return iter(self._pieces.get, None)


class Sentences:
    """Each goes into `ready` when it has ended or, `by_word`, with its first word. None follows the last."""

    def __init__(self, lexicon: Lexicon | None, by_word: bool) -> None:
        self.ready: asyncio.Queue[Sentence | None] = asyncio.Queue()
        self._lexicon, self._by_word = lexicon, by_word
        self._held = ""  # all of the sentence that has not ended
        self._open: Sentence | None = None

    def take(self, piece: str) -> None:
        self._held += piece
        self._end_at(safe_sentence_ends(self._held, self._lexicon))
        if self._by_word:
            self._pass_on(self._held[: safe_end(self._held, self._lexicon)])

    def take_lull(self) -> None:
        """A language model sends the space after a sentence with the next word, which may be long in coming."""
        is_over = len(self._held) + 1 in safe_sentence_ends(self._held + " ", self._lexicon)
        if is_over and not _MAY_BE_DECIMAL.search(self._held):
            self._end_at([len(self._held)])

    def close(self) -> None:
        self._end_at([len(self._held)])
        self.ready.put_nowait(None)

    def _pass_on(self, so_far: str) -> None:
        if not self._open and has_speech(so_far):
            self._open = Sentence()
            self.ready.put_nowait(self._open)
        if self._open and len(so_far) > len(self._open.text):
            self._open.add(so_far[len(self._open.text) :])

    def _end_at(self, ends: list[int]) -> None:
        start = 0
        for end in ends:
            if self._open and end < len(self._open.text):  # the model has the words beyond it already
                continue
            self._pass_on(self._held[start:end])
            if self._open:
                self._open.close()
            self._open, start = None, end
        self._held = self._held[start:]
