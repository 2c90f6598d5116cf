"""From a request's text to its script: the chunks that a model speaks, the pauses between them, and their captions."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jaxaudio.errors import JaxAudioError
from jaxaudio.models.speech_request import SpeechRequest
from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.pauses import Pause, split_at_pauses
from jaxaudio.text.reading import spell, visible_text
from jaxaudio.text.splitting import check_has_speech, has_speech, sentences
from jaxaudio.text.tags import Tags

UNKNOWN_LANGUAGE = "und"  # ISO 639's code; digits stay as they are
# Pauses may last about as long as the text would at the slowest speed, and ten minutes more.
_FREE_PAUSE_SECONDS, _PAUSE_SECONDS_PER_CHARACTER = 600, 0.25
_LANGUAGE_CONTEXT = 200  # characters


@dataclass
class Script:
    """Streamed text adds to it from another thread, so nothing is ever taken out."""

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
        """With no `language`, each sentence is spelt in its own. `tags` finds the model's own, which pass."""
        self.normalize = request.split != "upstream" if request.normalize is None else request.normalize
        self.lexicon = None if request.lexicon is None else Lexicon.of(request.lexicon)
        self._split, self._language, self._tags = request.split, language, tags
        self._before = ""

    def visible(self, text: str) -> str:
        return visible_text(text, self._tags) if self.normalize else text

    def spelt(self, visible: str) -> str:
        if not self.normalize:
            return self.lexicon.apply(visible, self._tags) if self.lexicon else visible
        before, self._before = self._before, (self._before + visible)[-_LANGUAGE_CONTEXT:]
        return spell(visible, self._language, self.lexicon, self._tags, before)

    def script(self, text: str, cut: Callable[[str], list[str]]) -> Script:
        """Of a whole text. `cut` is the model's rule for making chunks of a passage."""
        script = Script()
        if self._split == "upstream":
            script.add(cut(self.spelt(self.visible(text))))
            return script
        for part in split_at_pauses(text):
            if isinstance(part, Pause):
                script.add_pause(part.seconds)
            elif self._split == "sentences":
                for sentence in sentences(self.visible(part)):
                    if has_speech(spelt := self.spelt(sentence + " ")):
                        script.add(cut(spelt), sentence)
            elif has_speech(spelt := self.spelt(self.visible(part))):
                script.add(cut(spelt))
        script.check_not_empty()
        script.check_pauses()
        return script
