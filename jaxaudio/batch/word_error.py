"""The word error of a take, forgiving the ways in which one utterance can be written."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress

from jaxaudio.errors import JaxAudioError
from jaxaudio.study.listening import extra, words_of
from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.numbers import LANGUAGES, digit_by_digit, in_words
from jaxaudio.text.reading import as_spoken

_NUMBER = (
    "(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen"
    "|(?:twen|thir|for|fif|six|seven|eigh|nine)ty)"
)
_ORDINAL = "(?:first|second|third|[a-z]+th)"
_POWER, _MONEY = "(?:hundred|thousand|[mb]illion)", "(?:dollar|pound|euro)s?"
# English has several wordings for one figure, and the figure does not say which was spoken.
_SAME_WORDS = {
    re.compile(rf"\ba (?={_POWER}\b)"): "one ",
    re.compile(rf"\b({_POWER}|{_MONEY}) and (?=(?:{_NUMBER}|{_ORDINAL})\b)"): r"\1 ",
    re.compile(rf"\b({_MONEY}(?: {_NUMBER}){{1,2}}) (?:cents?|pence)\b"): r"\1",
    re.compile(rf"\boh(?= {_NUMBER}\b)|(?<=\w )oh(?= oh\b)"): "zero",
    re.compile(rf"\b({_NUMBER}) oh\b"): r"\1 zero",
}
_SHORT_FORMS = {"mr": "mister", "mrs": "missus", "dr": "doctor", "ok": "okay"}
_WHOLE = re.compile(r"(?<![\w.,:$£€])[0-9]{1,12}(?![\w%]|[.,:][0-9])")


def _words(text: str, language: str | None, lexicon: Lexicon | None = None) -> list[str]:
    with suppress(JaxAudioError):  # Chinese figures need wetext, which a job with `normalize` off may lack
        text = as_spoken(text, language, lexicon)
    text = " ".join(words_of(text))
    if language == "en":
        for wording, plain in _SAME_WORDS.items():
            text = wording.sub(plain, text)
    return [_SHORT_FORMS.get(word, word) for word in text.split()]


def _readings(transcript: str, language: str | None) -> Iterator[str]:
    """1905 may have been said as the front end would say it, or as a count, a year or four digits."""
    yield transcript
    if language and language in ("en", "zh", *LANGUAGES) and _WHOLE.search(transcript):
        yield _WHOLE.sub(lambda number: in_words(int(number[0]), language), transcript)
        yield _WHOLE.sub(lambda number: in_words(int(number[0]), language, "numbering-year"), transcript)
        yield _WHOLE.sub(lambda number: digit_by_digit(number[0], language), transcript)


def _edits(said: list[str], heard: list[str]) -> int:
    """Words that differ only in their spaces or apostrophes, as "per cent" and "percent" do, are the same."""
    [chunks] = extra("jiwer").process_words(" ".join(said), " ".join(heard)).alignments
    edits = 0
    for is_equal, group in itertools.groupby(chunks, lambda chunk: chunk.type == "equal"):
        run = list(group)
        ours, theirs = (
            said[run[0].ref_start_idx : run[-1].ref_end_idx],
            heard[run[0].hyp_start_idx : run[-1].hyp_end_idx],
        )
        if not is_equal and "".join(ours).replace("'", "") != "".join(theirs).replace("'", ""):
            edits += max(len(ours), len(theirs))
    return edits


def word_errors(text: str, transcript: str, language: str | None, lexicon: Lexicon | None = None) -> tuple[int, int]:
    """The words changed, dropped or added, and the words of `text`, to which any lexicon has been applied already."""
    if not (said := _words(text, language)):
        return 0, 0
    readings = itertools.product(_readings(transcript, language), {None, lexicon})
    return min(_edits(said, _words(reading, language, terms)) for reading, terms in readings), len(said)
