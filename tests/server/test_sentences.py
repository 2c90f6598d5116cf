import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxaudio.server.sentences import Sentences
from jaxaudio.text.lexicon import Lexicon
from jaxaudio.text.streaming import MAX_HELD

LEXICON = Lexicon.of({"Yahoo! Mail": "the post"})
TEXTS = [
    ["Prof. A. K. Rao left at 6 p.m. on Jan. 5 for No. 6.", "It cost $4.50!", '"Why?"', "So it goes"],
    ["Use Yahoo! Mail now.", "See [this. And that](https://example.com/a. b) too.", "**Go. Now** please."],
    ["Here it is:\n", "## The plan\n", "We leave.\n", "1. A long rope.", "Five metres\n", "2. Bread\n", "- a **map**"],
    ["| a | b |\n|---|---|\n| One. Two | 3 |\n", "Then `a. b` ends."],
    ["雨停了，我们走吧。", "好吗？", "好"],
]


def cut(pieces, by_word=False, split="sentence"):
    sentences = Sentences(LEXICON, by_word, split)
    for piece in pieces:
        sentences.take(piece)
    sentences.close()
    found = list(iter(sentences.ready.get_nowait, None))
    assert all(each.is_whole and "".join(each.pieces()) == each.text for each in found)
    return [each.text for each in found]


@pytest.mark.parametrize("by_word", [False, True])
@pytest.mark.parametrize("size", [1, 4, 1000])
@pytest.mark.parametrize("expected", TEXTS)
def test_the_sentences_do_not_depend_on_the_pieces(expected, size, by_word):
    text = "".join(each + ("\n" if each.endswith("\n") else " " * each.isascii()) for each in expected)
    found = cut([text[start : start + size] for start in range(0, len(text), size)], by_word)
    assert [each.strip() for each in found] == [each.strip() for each in expected]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.text("ab A1.,!\n*[]<>`|-#。雨", max_size=8), max_size=20),
    st.booleans(),
    st.sampled_from(["sentence", "clause", "none"]),
)
def test_no_letter_is_lost_or_repeated(pieces, by_word, split):
    spoken = "".join(cut(pieces, by_word, split))
    assert list(filter(str.isalnum, spoken)) == list(filter(str.isalnum, "".join(pieces)))


@pytest.mark.parametrize("size", [1, 4, 1000])
def test_clauses_are_never_cut_inside_a_number_or_a_link(size):
    expected = ["Well, ", "it was 1,000 years ago; ", "see [this, and that](a.b) too. ", "雨停了，", "我们走吧。"]
    text = "".join(expected)
    assert cut([text[start : start + size] for start in range(0, len(text), size)], split="clause") == expected


def test_text_without_marks_is_cut_between_words():
    found = cut(["the boat drifts on "] * 200)
    assert len(found) > 3 and all(len(each) < MAX_HELD + 20 and each.endswith(" ") for each in found)


def test_by_word_a_sentence_is_ready_while_it_grows():
    sentences = Sentences(None, by_word=True)
    sentences.take("We paid $4")
    sentence = sentences.ready.get_nowait()
    assert (sentence.text, sentence.is_whole) == ("We ", False)
    sentences.take(".50 for it. Then")
    assert (sentence.text, sentence.is_whole) == ("We paid $4.50 for it. ", True)


@pytest.mark.parametrize(("text", "ends"), [("Go.", True), ("Go", False), ("It is 4.", False), ("Ask Dr.", False)])
def test_a_lull_ends_only_what_looks_finished(text, ends):
    sentences = Sentences(None, by_word=False)
    sentences.take(text)
    sentences.take_lull()
    assert sentences.ready.qsize() == ends
