"""What a request says, segment by segment: known at once, or read from an iterator on a thread of its own."""

import re
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.cosyvoice3.sequence import Line
from jaxaudio.models.cosyvoice3.text import SEGMENT_TOKENS
from jaxaudio.models.cosyvoice3.tokenizer import Tokenizer
from jaxaudio.models.speech_request import MAX_CHARACTERS
from jaxaudio.text.splitting import check_has_speech, has_speech

_WORD_STARTS = re.compile(r"(?<=\S)(?=\s)|(?<=[。！？，；、])(?=\w)")
_SENTENCE_END = re.compile(r"([.!?][\"”’)]?\s|[。！？][”」]?)\s*$")
_LONGEST_LINE = 3 * SEGMENT_TOKENS


class Script:
    """Each of `segments` is a `Line` of text, or the speech tokens of a recording."""

    def __init__(self, segments: Iterable[Any] = ()) -> None:
        self.segments = deque(segments)  # those not yet begun
        self.count = len(self.segments)
        self.text_tokens = sum(len(line.ids) for line in self.segments if isinstance(line, Line))
        self.is_whole = True
        self.error: Exception | None = None

    def start(self) -> None:
        """The job has entered an engine."""

    def stop(self) -> None:
        """The job has left it."""


class StreamedScript(Script):
    """The flow's cost grows with the square of a segment, so with `split` a long text goes on in a new one."""

    def __init__(self, pieces: Iterable[str], tokenizer: Tokenizer, split: bool) -> None:
        super().__init__()
        self.is_whole = False
        self._pieces, self._tokenizer, self._split = pieces, tokenizer, split
        self._line: Line | None = None
        self._unspoken: list[int] = []  # marks and spaces that no line has taken yet
        self._line_tokens = 0
        self._tail = ""
        self._stopped = False

    def start(self) -> None:
        threading.Thread(target=self._read, name="text", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True

    def _read(self) -> None:
        characters = 0
        try:
            for piece in self._pieces:
                if self._stopped:
                    return
                if not isinstance(piece, str):
                    raise JaxAudioError(f"Each piece of streamed text must be a string, not {type(piece).__name__}.")
                characters += len(piece) or 1
                if characters > MAX_CHARACTERS:
                    raise JaxAudioError(f"The text is over the limit of {MAX_CHARACTERS:,} characters.")
                for part in _WORD_STARTS.split(piece) if self._split else [piece]:
                    self._add(part)
            if self._line is None:
                check_has_speech("")
            else:
                self._line.closed = self.is_whole = True
        except Exception as error:  # the caller's own iterator may raise anything
            self.error = error

    def _add(self, part: str) -> None:
        lead = part[: len(part) - len(part.lstrip())]
        most = SEGMENT_TOKENS if _SENTENCE_END.search(self._tail + lead[:2]) else _LONGEST_LINE
        self._tail = (self._tail + part)[-4:]
        ids = self._tokenizer.encode(part)
        if self._line is None and not has_speech(part):
            self._unspoken = (self._unspoken + ids)[-SEGMENT_TOKENS:]
            return
        for token in [*self._unspoken, *ids]:
            if self._line is None or (self._split and self._line_tokens >= most and has_speech(part)):
                self._begin_line()
            assert self._line is not None
            self._line.ids.append(token)
            self._line_tokens += 1
            self.text_tokens += 1
            most = _LONGEST_LINE + SEGMENT_TOKENS  # inside a word, only as a last resort
        self._unspoken = []

    def _begin_line(self) -> None:
        if self._line is not None:
            self._line.closed = True
        self._line, self._line_tokens = Line(closed=False), 0
        self.count += 1
        self.segments.append(self._line)
