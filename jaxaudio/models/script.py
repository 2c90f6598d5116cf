"""From a request's text to its script: the chunks that a model speaks, the pauses between them, and their captions."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.text.cuts import CUT
from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.markup import Tags
from jaxaudio.text.pauses import split_at_pauses
from jaxaudio.text.reading import awaits_language, spell, visible_text
from jaxaudio.text.splitting import check_has_speech, clean, has_speech, sentence_parts

UNKNOWN_LANGUAGE = "und"  # ISO 639's code; digits stay as they are
# Pauses may last about as long as the text would at the slowest speed, and ten minutes more.
_FREE_PAUSE_SECONDS, _PAUSE_SECONDS_PER_CHARACTER = 600, 0.25
_LANGUAGE_CONTEXT = 1000  # characters


@dataclass
class Script:
    """The chunks and pauses that a text is spoken as. With streamed text, it grows as the text arrives."""

    chunks: list[str] = field(default_factory=list)
    pauses: list[tuple[int, float]] = field(default_factory=list)  # how many chunks come before each, and its seconds
    captions: dict[int, str] = field(default_factory=dict)  # the text of each timing, by the index of its last chunk
    _characters: int = 0
    _pause_seconds: float = 0

    def add(self, chunks: list[str], caption: str | None = None) -> None:
        """With a `caption` the chunks share one timing. Otherwise each has its own."""
        first = len(self.chunks)
        self.chunks += chunks
        self._characters += sum(map(len, chunks))
        self.captions.update(enumerate(chunks, first) if caption is None else {len(self.chunks) - 1: caption})

    def add_pause(self, seconds: float) -> None:
        self.pauses.append((len(self.chunks), seconds))
        self._pause_seconds += seconds

    def check_pauses(self) -> None:
        if self._pause_seconds > (most := _FREE_PAUSE_SECONDS + _PAUSE_SECONDS_PER_CHARACTER * self._characters):
            raise JaxAudioError(
                f"The pauses add up to over {most:,.0f} s, the limit for this much text. Shorten them, or send the "
                "text in parts."
            )

    def check_not_empty(self) -> None:
        """A pause alone is something to say: a client may send it as a fragment of its own."""
        if not (self.chunks or self.pauses):
            check_has_speech("")


class FrontEnd:
    """Reads the stretches of one request's text, in order."""

    def __init__(self, request: SpeechRequest, language: str | None, tags: Tags = None) -> None:
        """Without a `language`, that of each sentence is detected. `tags` matches the model's tags, which are kept."""
        self.normalize = request.split != "upstream" if request.normalize is None else request.normalize
        self.lexicon = None if request.lexicon is None else Lexicon.of(request.lexicon)
        self._split, self._language, self._tags = request.split, language, tags
        self._before = ""

    def _visible(self, text: str) -> str:
        return visible_text(text, self._tags) if self.normalize else text

    def _with_lexicon(self, text: str) -> str:
        return self.lexicon.apply(text, self._tags) if self.lexicon else text

    def _spelt(self, parts: list[str]) -> list[str]:
        """Spell out the parts as one text, so that the cuts between them change no word."""
        text = self._with_lexicon(CUT.join(parts))
        if self.normalize:
            before, self._before = self._before, (self._before + text.replace(CUT, ""))[-_LANGUAGE_CONTEXT:]
            text = spell(text, self._language, self._tags, before)
        return text.split(CUT)

    def _passages(self, text: str) -> tuple[list[str], list[float]]:
        text = text.replace(CUT, "")
        return ([self._visible(text)], []) if self._split == "upstream" else split_at_pauses(text, self._visible)

    def read(self, text: str) -> tuple[list[str], list[float]]:
        """The passages as they are spoken, and the seconds of the pause after each but the last."""
        passages, pauses = self._passages(text)
        return self._spelt(passages), pauses

    def awaits_language(self, text: str) -> bool:
        """Whether `text` has numbers, and the words that follow it may still decide their language."""
        if not self.normalize or self._language:
            return False
        return awaits_language(self._with_lexicon("".join(self._passages(text)[0])), self._tags, self._before)

    def script(self, text: str, cut: Callable[[str], list[str]]) -> Script:
        """Make the script of a whole text. `cut` is the model's rule for making chunks of a passage."""
        script = Script()
        passages, pauses = self._passages(text)
        by_sentence = self._split == "sentences"
        written = [sentence_parts(passage) if by_sentence else [passage] for passage in passages]
        spelt = iter(self._spelt([part for parts in written for part in parts]))
        for parts, pause in itertools.zip_longest(written, pauses):
            for caption, spoken in _sentences(parts, spelt) if by_sentence else [(None, next(spelt))]:
                if has_speech(spoken) or self._split == "upstream":
                    script.add(cut(spoken), caption)
            if pause is not None:
                script.add_pause(pause)
        script.check_not_empty()
        script.check_pauses()
        return script


def _sentences(parts: list[str], spelt: Iterator[str]) -> Iterator[tuple[str | None, str]]:
    """Each sentence as written and as spelt. A mark that spelling took away, as in "5 ft. tall", ends none."""
    written, spoken = [], []
    for count, part in enumerate(parts, 1):
        written.append(part)
        spoken.append(next(spelt))
        is_last = count == len(parts)
        if is_last or part.rstrip()[-1:] == spoken[-1].rstrip()[-1:] or spoken[-1].count("\n", -4) > 1:
            after = "" if is_last else " x"  # before another sentence, `clean` gives a heading its full stop
            caption, words = (clean("".join(each) + after).removesuffix(after.strip()) for each in (written, spoken))
            yield caption.strip(), words
            written, spoken = [], []
