"""From text as it was written to text as a person would read it aloud, in two stages."""

import itertools
import re

from jaxaudio.text import chinese, english, numbers
from jaxaudio.text.language import language_of
from jaxaudio.text.letters import plain_letters, whole_words
from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.markup import without_markup
from jaxaudio.text.splitting import sentence_parts
from jaxaudio.text.tags import Tags, between_tags

_MAY_NEED_SPELLING = re.compile("[0-9&²³¼-¾⅐-⅞°℃℉±×÷≈≤≥≠]")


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


def spell(text: str, language: str | None, lexicon: Lexicon | None = None, keep: Tags = None, before: str = "") -> str:
    """Visible text with the lexicon's spellings, and with words for numbers, signs and units.

    With no `language`, each sentence is spelt in its own, which the text that came `before` helps to tell.
    A language that has no rules keeps its digits.
    """
    if lexicon:
        text = lexicon.apply(text, keep)
    if not _MAY_NEED_SPELLING.search(text):
        return text
    if language:
        return _spelt(text, language, keep)

    def language_in(part: str, otherwise: str | None) -> str | None:
        return language_of(keep.sub(" ", part) if keep else part, otherwise)

    whole = language_in(f"{before} {text}", "en")
    unfinished = sentence_parts(f"{before} x")[-1][:-1]
    parts = sentence_parts(text)
    languages = [language_in(part, whole) for part in [unfinished + parts[0], *parts[1:]]]
    runs = itertools.groupby(zip(languages, parts, strict=True), key=lambda pair: pair[0])
    return "".join(_spelt("".join(part for _, part in run), own, keep) for own, run in runs)


def as_spoken(text: str, language: str | None, lexicon: Lexicon | None = None, keep: Tags = None) -> str:
    return spell(visible_text(text, keep), language, lexicon, keep)
