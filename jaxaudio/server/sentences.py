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
_CLAUSE_END = re.compile(r"(?:[,;،؛] |[，；])(?=\w)")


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
        """Iterate over the pieces. This blocks for each, so call it on another thread."""
        return iter(self._pieces.get, None)


class Sentences:
    """Each goes into `ready` when it has ended or, `by_word`, with its first word. None follows the last.

    `split` is "sentence", or "clause" to cut at commas and semicolons too, or "none" to keep the text whole.
    """

    def __init__(self, lexicon: Lexicon | None, by_word: bool, split: str = "sentence") -> None:
        self.ready: asyncio.Queue[Sentence | None] = asyncio.Queue()
        self._lexicon, self._split, self.by_word = lexicon, split, by_word and split != "none"
        self.characters, self.is_closed = 0, False
        self._held = ""  # all of the sentence that has not ended
        self._open: Sentence | None = None

    def take(self, piece: str) -> None:
        self._held += piece
        self.characters += len(piece)
        if self._split != "none":
            ends = safe_sentence_ends(self._held, self._lexicon)
            self._end_at(self._with_clause_ends(ends) if self._split == "clause" else ends)
        if self.by_word:
            self._pass_on(self._held[: safe_end(self._held, self._lexicon)])

    def _with_clause_ends(self, sentence_ends: list[int]) -> list[int]:
        ends, sure = [0], set(sentence_ends)
        for end in sorted(sure | {mark.end() for mark in _CLAUSE_END.finditer(self._held)}):
            if end in sure or safe_end(self._held[ends[-1] : end + 1], self._lexicon) == end - ends[-1]:
                ends.append(end)
        return ends[1:]

    def take_lull(self) -> None:
        """A language model sends the space after a sentence with the next word, which may be long in coming."""
        may_end = self._split != "none" and not _MAY_BE_DECIMAL.search(self._held)
        if may_end and len(self._held) + 1 in safe_sentence_ends(self._held + " ", self._lexicon):
            self._end_at([len(self._held)])

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._end_at([len(self._held)])
            self.ready.put_nowait(None)

    def _pass_on(self, so_far: str) -> None:
        # A whole text of marks alone gets a short silence, as it does over HTTP.
        if not self._open and (so_far.strip() if self._split == "none" else has_speech(so_far)):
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
