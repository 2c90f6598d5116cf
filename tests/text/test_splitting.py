import itertools
import unicodedata

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from jaxaudio import JaxAudioError
from jaxaudio.text.splitting import clean, split_text


def _split(text, budget):
    return split_text(text, len, budget)


def _letters(text):
    return [character for character in unicodedata.normalize("NFC", text) if character.isalnum()]


@given(st.text("ab1 .,;!?\"'\n\r雨。，—é\u0301🎉", max_size=200) | st.text(max_size=80), st.integers(2, 40))
def test_no_text_is_lost_and_every_chunk_fits(text, budget):
    assume(_letters(clean(text)))
    chunks = _split(text, budget)
    assert all(len(chunk) <= budget and _letters(chunk) for chunk in chunks)
    assert _letters("".join(chunks)) == _letters(text)


@pytest.mark.parametrize("budget", range(6, 50))
def test_a_number_is_never_cut(budget):
    words = " ".join(_split("The tank holds 12.75 litres and costs 3.5 euros, or 1,200 at 10:30.", budget)).split()
    assert {"12.75", "3.5", "1,200", "10:30."} <= set(words)


def test_an_abbreviation_does_not_end_a_sentence():
    sentence = "Prof. A. K. Rao left St. Ives at 6 p.m. on Friday."
    assert _split(f"He didn't. {sentence} So did I. Good.", len(sentence)) == [
        "He didn't.",
        sentence,
        "So did I. Good.",
    ]


def test_cuts_fall_at_commas_then_spaces_then_characters():
    assert _split("we packed the van, " * 20, 45) == ["we packed the van, we packed the van,"] * 10
    assert _split("the boat drifts on " * 60, 20) == ["the boat drifts on"] * 60
    assert _split("x" * 25, 10) == ["x" * 10, "x" * 10, "x" * 5]
    assert _split("雨停了，我们沿着河边慢慢走，" * 30, 15) == ["雨停了，我们沿着河边慢慢走，"] * 30


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("see you soon", "see you soon"),
        ("门还开着……", "门还开着……"),
        ('."Go."', '"Go."'),
        ("cafe\u0301", "café"),
        (".5 litres", ".5 litres"),
        ("Eggs 🥚\r\n\r\nMilk 👩‍🍳\nBread", "Eggs. Milk Bread"),
        ("\ufeffone\ttwo\x00", "one two"),
    ],
)
def test_what_is_spoken(text, spoken):
    assert _split(text, 50) == [spoken]


@pytest.mark.parametrize("text", ["", "  \n", "?!…", "🎉🎉"])
def test_nothing_to_say_is_an_error(text):
    with pytest.raises(JaxAudioError, match="nothing to say"):
        _split(text, 50)


@pytest.mark.parametrize("unit", ["word ", "x", "A. ", "a" + "." * 30, "1,"])
def test_the_work_grows_with_the_text_and_no_faster(unit):
    def characters_measured(repeats):
        sizes = []
        split_text(unit * repeats, lambda part: sizes.append(len(part)) or len(part), 20)
        return sum(sizes)

    assert characters_measured(20_000) <= 11 * characters_measured(2_000)


@given(st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=60), st.integers(3, 30))
def test_each_chunk_takes_as_many_words_as_fit(words, budget):
    def size(text):  # uneven, so that guesses from the length are wrong
        return text.count("a") // 3 + len(text.split())

    chunks = split_text(" ".join(words), size, budget)
    assert " ".join(chunks).split() == words
    assert all(size(f"{chunk} {after.split()[0]}") > budget for chunk, after in itertools.pairwise(chunks))


def test_a_long_sentence_is_measured_a_few_times_and_not_for_each_word():
    measured = []
    chunks = split_text("so we go on " * 20, lambda part: measured.append(part) or len(part.split()), 50)
    assert [len(chunk.split()) for chunk in chunks] == [50, 30]
    assert len(measured) <= 8
