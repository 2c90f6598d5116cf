"""From text as it was written to text as a person would read it aloud, in two stages."""

import itertools
import re
from collections.abc import Iterator

from jaxaudio.text import chinese, english, numbers
from jaxaudio.text.cuts import CUT
from jaxaudio.text.language import language_of
from jaxaudio.text.letters import plain_letters, whole_words
from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.markup import Tags, between_tags, without_markup
from jaxaudio.text.splitting import sentence_parts

_MAY_NEED_SPELLING = re.compile(r"[0-9&²³¼-¾⅐-⅞°℃℉±×÷≈≤≥≠Ⅰ-Ⅻ]|[IVXL]\b(?<![a-z] I(?= [a-z]))|(?i:chapter|war) I\b")
_NO_SIGN = "?"


def visible_text(text: str, keep: Tags = None) -> str:
    """What a reader sees: no markup, plain letters and whole words. `keep` finds a model's own tags, which pass."""
    return plain_letters(without_markup(whole_words(text), keep))


def _spelt(text: str, language: str | None, keep: Tags) -> str:
    if language == "en":
        return between_tags(english.spell, text, keep)
    if language == "zh":
        return between_tags(chinese.spell, text, keep)
    if language in numbers.LANGUAGES:
        return between_tags(lambda part: numbers.spell_plain_numbers(part, language), text, keep)
    return text


def _language(sentence: str, otherwise: str | None, keep: Tags) -> str | None:
    return language_of((keep.sub(" ", sentence) if keep else sentence).replace(CUT, ""), otherwise)


def awaits_language(text: str, keep: Tags, before: str) -> bool:
    """Whether the words that follow `text` may still decide the language of its numbers."""
    if not _MAY_NEED_SPELLING.search(text):
        return False
    *ended, unfinished = sentence_parts(f"{before}{text}x")
    is_shown = any(_language(sentence, _NO_SIGN, keep) != _NO_SIGN for sentence in ended)
    return not is_shown or bool(_MAY_NEED_SPELLING.search(unfinished[-len(text) - 1 :]))


def _languages(sentences: list[str], keep: Tags) -> Iterator[str | None]:
    """A sentence that gives no sign follows the last one that did or, at the start, the first one that does."""
    signs = [_language(sentence, _NO_SIGN, keep) for sentence in sentences]
    last = next((sign for sign in signs if sign != _NO_SIGN), "en")
    for sentence, sign in zip(sentences, signs, strict=True):
        last = last if sign == _NO_SIGN else sign
        yield _language(sentence, last, keep) if sign == _NO_SIGN else sign


def spell(text: str, language: str | None, keep: Tags = None, before: str = "") -> str:
    """Visible text with words for numbers, signs and units.

    With no `language`, each sentence is spelt in its own, which the text that came `before` helps to tell.
    A language that has no rules keeps its digits.
    """
    if not _MAY_NEED_SPELLING.search(text.replace(CUT, "")):
        return text
    if language:
        return _spelt(text, language, keep)
    sentences = sentence_parts(before + text)
    spelt, start = [], -len(before)
    for own, run in itertools.groupby(zip(_languages(sentences, keep), sentences, strict=True), lambda pair: pair[0]):
        end = start + sum(len(sentence) for _, sentence in run)
        spelt.append(_spelt(text[max(0, start) : max(0, end)], own, keep))
        start = end
    return "".join(spelt)


def as_spoken(text: str, language: str | None, lexicon: Lexicon | None = None, keep: Tags = None) -> str:
    text = visible_text(text, keep)
    return spell(lexicon.apply(text, keep) if lexicon else text, language, keep)
