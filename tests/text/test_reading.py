import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxaudio import JaxAudioError
from jaxaudio.text import chinese
from jaxaudio.text.pauses import split_at_pauses
from jaxaudio.text.reading import as_spoken, spell, visible_text
from jaxaudio.text.splitting import clean, sentence_parts
from tests.support import SENTENCES

LANGUAGES = st.sampled_from(["en", "en", None, None, "zh", "de", "fr", "es", "it", "nl", "pt"])
SYMBOLS = [*"0123456789" * 3, *"  .,:/-−–+±~#§$€£¥%°×x²½'\"()<>=&*_٣５", "th", "s", "km", "pm", "May ", "年", "9" * 20]
MARKS = [*"*_`[]()<>#-+|~=\\&!:\n\n  ", "**", "```", "1. ", "    ", "<b>", "</p>", "<br>", "&amp;", "|-|\n", "- ", "> "]


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("Please meet 王 at 3 today.", "Please meet 王 at three today."),
        ("我有3个iPhone。I have 3 too.", "我有三个iPhone。I have three too."),
        ("气温−8度，房间#4，3×4，20€。", "气温负八度，房间#四，三乘四，二十欧元。"),
        ("**2024年5月1日**，涨了５０％。", "二零二四年五月一日，涨了百分之五十。"),
        ("会议在14：30开始，2*8。", "会议在十四点三十分开始，二乘八。"),
        ("The ﬁrst 3 ﬂoors", "The first three floors"),
        ("Zoë paid $3 at the café.", "Zoë paid three dollars at the café."),
        ("Es kostet 3 Euro. It costs 3 euros.", "Es kostet 3 Euro. It costs three euros."),
        ("Los Angeles won 6 games.", "Los Angeles won six games."),
        ("Tengo 3 perros.", "Tengo 3 perros."),
        ("これは3です。", "これは3です。"),
        ("У меня 3 кота.", "У меня 3 кота."),
    ],
)
def test_numbers_follow_the_sentences_language(written, spoken):
    assert as_spoken(written, None) == spoken


@pytest.mark.parametrize(
    ("language", "written", "spoken"),
    [
        ("de", "1984 waren es -3,5 Grad.", "neunzehnhundertvierundachtzig waren es minus drei Komma fünf Grad."),
        ("de", "Am 3. Mai um 9:30 kam 1 Frau.", "Am 3. Mai um 9:30 kam 1 Frau."),
        ("fr", "80 % de 1 200 élèves", "quatre-vingts pour cent de mille deux cents élèves"),
        ("fr", "21 filles au 06 12 34 56 78", "21 filles au 06 12 34 56 78"),
        ("es", "Son 1.016 y 200 casas.", "Son mil dieciséis y 200 casas."),
        ("it", "Ho 28 anni.", "Ho ventotto anni."),
        ("nl", "Het zijn 22 boten.", "Het zijn tweeëntwintig boten."),
        ("pt", "São 35 dias e 2 horas.", "São trinta e cinco dias e 2 horas."),
        ("sw", "Watu 3", "Watu 3"),
    ],
)
def test_a_model_of_one_language_gets_its_words_or_the_digits(language, written, spoken):
    assert as_spoken(written, language) == spoken


def test_only_chinese_numbers_need_wetext(monkeypatch):
    monkeypatch.setitem(sys.modules, "wetext", None)
    monkeypatch.setattr(chinese, "_normaliser", chinese._normaliser.__wrapped__)
    assert as_spoken("Gate 4. 你好。", None) == "Gate four. 你好。"
    with pytest.raises(JaxAudioError, match=r"`cosyvoice` extra.*normalize"):
        as_spoken("4号门。", None)


@pytest.mark.parametrize("language", ["en", "fr", None])
def test_plain_text_comes_out_as_it_went_in(language):
    others = [
        "  “Well-known,” she said — (twice)…\r\n\r\nIt's A. K. Rao's!\n",
        "门还开着……",
        "Eggs 🥚\nMilk",
        "?!…",
        "",
    ]
    for text in [*SENTENCES, *others]:
        assert as_spoken(text, language) == text


def test_sentences_keep_their_numbers_and_abbreviations():
    expected = ["Plan", "Dr. Rao paid $4.50 at 6 p.m. on Jan. 5! ...", "雨停了。", "Go"]
    text = visible_text("# Plan\nDr. Rao paid **$4.50** at 6 p.m. on Jan. 5! ...\n雨停了。Go")
    assert list(map(clean, sentence_parts(text))) == expected


def _words_survive(fillers, language):
    """Between the fillers stand words that no rule knows."""
    words = [f"w{letter}rd" for letter in "abcdefghijklmnop"[: len(fillers)]]
    spoken = as_spoken("".join(f"{filler} {word} here " for filler, word in zip(fillers, words, strict=True)), language)
    assert re.findall("w[a-p]rd", spoken) == words


@settings(max_examples=150)
@given(st.lists(st.text(st.characters(), max_size=12), max_size=8), LANGUAGES)
def test_no_character_fails_or_loses_a_word(fillers, language):
    _words_survive(fillers, language)


@settings(max_examples=300)
@given(st.lists(st.lists(st.sampled_from(SYMBOLS), max_size=9).map("".join), max_size=6), LANGUAGES)
def test_no_run_of_digits_and_symbols_fails_or_loses_a_word(fillers, language):
    _words_survive(fillers, language)


@settings(max_examples=200)
@given(st.lists(st.lists(st.sampled_from(MARKS), max_size=7).map("".join), max_size=10))
def test_no_run_of_marks_fails_or_loses_a_word(fillers):
    _words_survive(fillers, "en")


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from(["<break", " time=", '"', "1", ".", "e9", "ms", "s", "/", ">", " "]) | st.text(max_size=2))
)
def test_a_tag_fails_only_with_our_error(parts):
    try:
        (first, *_), pauses = split_at_pauses("".join(["word <break ", *parts]))
    except JaxAudioError:
        return
    assert first.startswith("word") and all(0 <= seconds <= 10 for seconds in pauses)


def test_what_came_before_tells_the_language():
    assert spell("3 Euro", None, before="It is so. Es kostet ") == "3 Euro"
    assert spell("3 euros", None, before="Es ist so. It costs ") == "three euros"
