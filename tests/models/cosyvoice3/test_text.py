import re
import socket
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio import JaxAudioError
from jaxaudio.models.cosyvoice3 import text
from jaxaudio.models.cosyvoice3.text import SEGMENT_TOKENS, StreamedSegments, default_segments, upstream_segments
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.job import Job
from tests.models.cosyvoice3.support import TINY

TOKENIZER = open_model(TINY).tokenizer
WORDS = [
    "the ",
    "boat ",
    "drifts, ",
    "on. ",
    "12.75 ",
    "雨停了，",
    "我们沿着河边慢慢走",
    "。",
    "[breath]",
    "\n",
    "Prof. ",
]


def letters(words):
    return re.sub(r"\W", "", words)


@given(st.lists(st.sampled_from(WORDS), max_size=200))
def test_the_default_split_loses_nothing_and_keeps_to_its_budget(words):
    whole = "So " + "".join(words)
    segments = default_segments(whole, TOKENIZER, normalize=False)
    assert letters("".join(segments)) == letters(whole)
    assert max(len(TOKENIZER.encode(segment)) for segment in segments) <= SEGMENT_TOKENS + 3  # and an end mark


def test_chinese_is_cut_at_its_own_marks():
    segments = default_segments("雨停了，我们沿着河边慢慢走，" * 30, TOKENIZER, normalize=False)
    assert len(segments) > 1 and all(segment.endswith("，") for segment in segments)


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("It holds 12.75 litres", "It holds twelve point seven five litres."),
        ('Say "gate 4" [AH0] <laughter>21</laughter>', 'Say "gate four" [AH0] <laughter>twenty one</laughter>'),
        ("气温3.5度，[j][ǐ]予", "气温三点五度，[j][ǐ]予。"),
        ("Es kostet 3 Euro für dich.", "Es kostet 3 Euro für dich."),
        ("これは3です。", "これは3です。"),
    ],
)
def test_numbers_are_spelt_out_offline_in_chinese_and_english_only(monkeypatch, written, spoken):
    monkeypatch.delattr(socket.socket, "__init__")  # no socket can be opened
    assert default_segments(written, TOKENIZER, normalize=True) == [spoken]


def test_a_missing_normaliser_is_reported_only_when_it_is_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "wetext", None)
    text._normaliser.cache_clear()
    assert default_segments("No numbers.", TOKENIZER, normalize=True) == ["No numbers."]
    with pytest.raises(JaxAudioError, match=r"`cosyvoice` extra.*normalize"):
        default_segments("Gate 4.", TOKENIZER, normalize=True)


def test_upstreams_rule_spells_a_number_too_long_to_have_a_name():
    assert " ".join(upstream_segments("1" * 40, TOKENIZER, None)).count("one") == 40


@given(st.text() | st.lists(st.sampled_from([*WORDS, "<|endofprompt|>", "[ǜ]"])).map("".join))
def test_tokens_decode_to_what_was_encoded(words):
    ids = TOKENIZER.encode(words)
    assert TOKENIZER.encode(TOKENIZER.decode(ids)) == ids and bool(ids) == bool(words)


def streamed_lines(pieces):
    streamed = StreamedSegments(pieces, TOKENIZER, split=True)
    streamed._read(Job(None))
    segments = [next(streamed.contents) for _ in range(streamed.count)]
    assert streamed.is_whole and all(segment.closed for segment in segments)
    return [list(segment.ids) for segment in segments]


@given(st.lists(st.sampled_from([*WORDS, "x" * 500]), max_size=200))
def test_streamed_text_loses_nothing_and_goes_on_in_new_segments(words):
    lines = streamed_lines(["So ", *words])
    assert TOKENIZER.decode([token for line in lines for token in line]) == "So " + "".join(words)
    assert max(map(len, lines)) <= 5 * SEGMENT_TOKENS


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_streamed_text_is_cut_between_sentences(size):
    whole = "The tank holds 12.75 litres of rain. " * 30
    lines = streamed_lines([whole[start : start + size] for start in range(0, len(whole), size)])
    assert len(lines) > 2 and all(TOKENIZER.decode(line).strip().endswith("rain.") for line in lines)
