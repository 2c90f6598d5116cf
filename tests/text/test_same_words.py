"""Subtitles, pauses and streaming change no word that is spoken. Set TEXT_EXAMPLES for a longer run."""

import os
import re

from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxaudio import SpeechRequest
from jaxaudio.models.cosyvoice3.streamed_text import _Words
from jaxaudio.models.script import FrontEnd
from jaxaudio.server.sentences import Sentences
from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.splitting import clean

LEXICON = Lexicon.of({"Yahoo! Mail": "the post", "New York": "Noo Yawk", "St. Ives": "Saint Ives", "etc.": "and so on"})
TAGS = re.compile(r"\[breath\]")
PLAIN = "the a A I it is we Then tall walk of on in to and or her Go. so! why? Dr. well, 🎉 [breath] &"
TERMS = "Yahoo! Mail New York St. Ives etc."
NUMBERS = (
    "5 1 12 3. 2019 1984. 415 555 0132 000 $5 £3 4.50 -8 1/2 30s 80s 9m² 7-2 3-5 6:15 6:15:30 = + * - × % ft. km m bn "
    "million dollars am p.m. UTC BC March Jan. May No. Call me won Timeout music "
    "Henry Chapter World War VIII V 1.234.567"
)
MARKUP = [
    *("**bold text**", "_so. on_", "`a. b`", "[the guide](https://example.com/a)", "![a. Cat](c.png)", "&amp;", "<br>"),
    *(
        "<!-- cut. This -->",
        "<b>",
        "</b>",
        "<b>big one</b>",
        "<time>",
        "<div>",
        "<script>go. on</script>",
        "won-\nderful",
    ),
    *("**New**", "<i>York</i>", "**5**", "_km_", "**Chapter**", "[12](/a)"),
    *("\n# Plan", "\n- item", "\n1. Mix", "\n> said", "\n| a | b |\n|---|---|\n| 5 | km |\n"),
]
FOREIGN = "Es kostet der Euro Gleis 雨停了。 我们有3个。 好，"


def texts(*more):
    words = st.sampled_from([*f"{PLAIN} {TERMS} {NUMBERS}".split(), *MARKUP, *more])
    gaps = st.sampled_from([" "] * 12 + ["\n", "\n\n", ". ", ", "])
    return st.lists(st.tuples(words, gaps).map("".join), max_size=14).map(lambda parts: f"So {''.join(parts)}".strip())


sizes = st.integers(1, 9)
examples = settings(max_examples=int(os.environ.get("TEXT_EXAMPLES", 100)))


def words(passages):
    return re.findall(r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+", clean(" ".join(passages)))


def front_end(language, **options):
    return FrontEnd(SpeechRequest(lexicon=LEXICON, **options), language, TAGS)


def spoken(text, language, **options):
    return words(front_end(language, **options).script(text, lambda passage: [passage]).chunks)


def with_pauses(text, chosen):
    """A tag follows some of the spaces, but never one inside another tag."""
    gaps = iter(chosen)
    return re.sub(r"<\w[^<>]*>|(\s)", lambda gap: gap[0] + "<break/> " * bool(gap[1] and next(gaps, False)), text)


def in_pieces(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


@examples
@given(texts(*FOREIGN.split()), st.sampled_from(["en", None, "de"]), st.booleans())
@example("Yahoo! Mail is 5 ft. tall.", "en", True)
def test_subtitles_change_no_word(text, language, normalize):
    assert spoken(text, language, split="sentences", normalize=normalize) == spoken(text, language, normalize=normalize)


@examples
@given(
    texts(*FOREIGN.split()), st.lists(st.booleans(), min_size=20), st.sampled_from(["en", None, "de"]), st.booleans()
)
def test_pauses_change_no_word(text, chosen, language, by_sentence):
    split = "sentences" if by_sentence else "default"
    assert spoken(with_pauses(text, chosen), language, split=split) == spoken(text, language)


@examples
@given(texts(*FOREIGN.split()), st.lists(st.booleans()), sizes)
def test_streaming_by_word_changes_no_word(text, chosen, size):
    reader = _Words(front_end(None), TAGS)
    parts = [part for piece in in_pieces(with_pauses(text, chosen), size) for part in reader.take(piece)]
    parts += reader.take("", is_last=True)
    assert words(["".join(part if isinstance(part, str) else " " for part in parts)]) == spoken(text, None)


@examples
@given(texts(), st.lists(st.booleans()), sizes)
def test_streaming_by_sentence_changes_no_word(text, chosen, size):
    sentences = Sentences(LEXICON, by_word=False)
    for piece in in_pieces(with_pauses(text, chosen), size):
        sentences.take(piece)
    sentences.close()
    passages = [front_end("en").read(each.text)[0] for each in iter(sentences.ready.get_nowait, None)]
    assert words([passage for each in passages for passage in each]) == spoken(text, "en")
