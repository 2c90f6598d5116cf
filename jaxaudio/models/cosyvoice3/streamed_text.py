"""Text that arrives in pieces: read as soon as what follows cannot change it, and fed to a segment as it comes."""

import itertools
import re
import threading
from collections import deque
from collections.abc import Iterable, Iterator

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.cosyvoice3.text import SEGMENT_TOKENS, TextSegment, Tokenizer
from jaxaudio.models.script import FrontEnd
from jaxaudio.models.speech_job import Segments
from jaxaudio.models.speech_request import MAX_CHARACTERS
from jaxaudio.runtime.job import Job
from jaxaudio.text.splitting import clean, has_speech
from jaxaudio.text.streaming import MAX_HELD, safe_end

_WORD_STARTS = re.compile(r"(?<=\S)(?=\s)|(?<=[。！？，；、])(?=\w)")
_SENTENCE_END = re.compile(r"([.!?][\"”’)]?\s|[。！？][”」]?)\s*$")
_LONGEST_SEGMENT = 3 * SEGMENT_TOKENS
_START = "."  # stands for the text before the first word


class _Words:
    """Passes pieces through the front end, and gives the seconds of pauses, and words to tokenise one by one."""

    def __init__(self, front_end: FrontEnd, tags: re.Pattern[str]) -> None:
        self._front_end, self._tags = front_end, tags
        self._held = ""
        self._cuts: list[int] = []  # where pieces ended in that
        self._word = ""  # read, but not given: Chinese can be read up to the middle of one
        self._tail, self._space = _START, ""  # the end of what was given, and the white space that is still to follow

    def take(self, piece: str, is_last: bool = False) -> Iterator[str | float]:
        held = self._held + piece
        # A space is tokenised with the word after it.
        end = len(held) if is_last else len(held[: self._readable(held)].rstrip())
        cuts = [*self._cuts, len(held)] if piece else self._cuts
        written, self._held, self._cuts = held[:end], held[end:], [cut - end for cut in cuts if cut > end]
        for passage, pause in itertools.zip_longest(*self._front_end.read(written)) if written else ():
            spoken = self._cleaned(passage, is_last)
            # Text that needs no change is tokenised as its writer cut it, as upstream does.
            kept = [cut for cut in cuts if cut < end] if spoken == written and not self._tags.search(spoken) else []
            for start, stop in itertools.pairwise([0, *kept, len(spoken)]):
                *words, self._word = _WORD_STARTS.split(self._word + spoken[start:stop])
                yield from words
                if stop < len(spoken):
                    yield self._take_word()
            if pause is not None:
                yield from (self._take_word(), pause)
                self._tail, self._space = _START, ""
        if is_last or end in cuts or _WORD_STARTS.match(held, end):
            yield self._take_word()

    def _readable(self, held: str) -> int:
        """A number waits for the end of its sentence, whose words tell its language."""
        end = safe_end(held, self._front_end.lexicon)
        return 0 if 0 < end <= MAX_HELD and self._front_end.awaits_language(held[:end]) else end

    def _take_word(self) -> str:
        word, self._word = self._word, ""
        return word

    def _cleaned(self, text: str, is_last: bool) -> str:
        if not self._front_end.normalize:
            return text
        text, before = self._space + text, f"x{self._tail}"  # after a letter, `clean` keeps leading marks and spaces
        spoken, self._space = clean(before + text)[len(before) :], text[len(text.rstrip()) :]
        self._tail = (self._tail + spoken)[-4:]
        return spoken + self._space * is_last


class StreamedSegments(Segments):
    """Text that is read from an iterator, on a thread of its own.

    The flow's cost grows with the square of a segment, so a long text goes on in a new one. With no `front_end`, the
    pieces go to one segment as they are, which is upstream's rule.
    """

    def __init__(self, pieces: Iterable[str], tokenizer: Tokenizer, front_end: FrontEnd | None) -> None:
        self._unbegun: deque[TextSegment] = deque()
        super().__init__(iter(self._unbegun.popleft, None), 0)
        self.is_whole = False
        self.text_tokens = 0
        self._pieces, self._tokenizer = pieces, tokenizer
        self._words = _Words(front_end, tokenizer.tags) if front_end else None
        self._segment: TextSegment | None = None
        self._ids: list[int] = []  # all of that one's: the model takes its own away
        self._unspoken: list[int] = []  # marks and spaces that no segment has taken yet
        self._tail = ""

    def start(self, job: Job) -> None:
        threading.Thread(target=self._read, args=[job], name="text", daemon=True).start()

    def _read(self, job: Job) -> None:
        characters = 0
        try:
            for piece in self._pieces:
                if job.done or job.is_abandoned:
                    return
                if not isinstance(piece, str):
                    raise JaxAudioError(f"Each piece of streamed text must be a string, not {type(piece).__name__}.")
                characters += len(piece) or 1
                if characters > MAX_CHARACTERS:
                    raise JaxAudioError(f"The text is over the limit of {MAX_CHARACTERS:,} characters.")
                self._take(job, piece)
            self._take(job, "", is_last=True)
            self._close_segment()
            self.script.check_not_empty()
            self.is_whole = True
        except Exception as error:  # the caller's own iterator may raise anything
            self.error = error

    def _take(self, job: Job, piece: str, is_last: bool = False) -> None:
        for part in self._words.take(piece, is_last) if self._words else [piece]:
            if not isinstance(part, str):
                self._close_segment()
                self.script.add_pause(part)
                self.script.check_pauses()
            else:
                self._add(part)
        job.input_tokens = self.text_tokens

    def _add(self, part: str) -> None:
        lead = part[: len(part) - len(part.lstrip())]
        most = SEGMENT_TOKENS if _SENTENCE_END.search(self._tail + lead[:2]) else _LONGEST_SEGMENT
        self._tail = (self._tail + part)[-4:]
        ids = self._tokenizer.encode(part)
        if self._segment is None and not has_speech(part):
            self._unspoken = (self._unspoken + ids)[-SEGMENT_TOKENS:]
            return
        for token in [*self._unspoken, *ids]:
            if self._segment is None or (self._words and len(self._ids) >= most and has_speech(part)):
                self._close_segment()
                self._segment = TextSegment(closed=False)
                self._unbegun.append(self._segment)
                self.count += 1
            self._segment.ids.append(token)
            self._ids.append(token)
            self.text_tokens += 1
            most = _LONGEST_SEGMENT + SEGMENT_TOKENS  # inside a word, only as a last resort
        self._unspoken = []

    def _close_segment(self) -> None:
        if self._segment is not None:
            self.script.add([self._tokenizer.decode(self._ids).strip()])  # first: the segment may end at once
            self._segment.closed = True
        self._segment, self._ids = None, []
