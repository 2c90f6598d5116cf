import contextlib
import itertools
import re
import socket
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio import JaxAudioError, SpeechRequest
from jaxaudio.models.cosyvoice3.text import SEGMENT_TOKENS, default_segments, upstream_segments
from jaxaudio.models.registry import open_model
from jaxaudio.runtime.job import Job
from jaxaudio.text import chinese
from tests.models.cosyvoice3.support import TINY, random_voice

MODEL = open_model(TINY)
TOKENIZER = MODEL.tokenizer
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


def chunks(text, **settings):
    return MODEL.script(SpeechRequest(text, **settings)).chunks


@given(st.lists(st.sampled_from(WORDS), max_size=200))
def test_the_default_split_loses_nothing_and_keeps_to_its_budget(words):
    whole = "So " + "".join(words)
    segments = default_segments(whole, TOKENIZER)
    assert letters("".join(segments)) == letters(whole)
    assert max(len(TOKENIZER.encode(segment)) for segment in segments) <= SEGMENT_TOKENS + 3  # and an end mark


def test_chinese_is_cut_at_its_own_marks():
    segments = default_segments("雨停了，我们沿着河边慢慢走，" * 30, TOKENIZER)
    assert len(segments) > 1 and all(segment.endswith("，") for segment in segments)


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("It holds 12.75 litres", "It holds twelve point seven five litres."),
        ('Say "gate 4" [AH0] <laughter>21</laughter>', 'Say "gate four" [AH0] <laughter>twenty-one</laughter>'),
        ("气温3.5度，[j][ǐ]予", "气温三点五度，[j][ǐ]予。"),
        ("Es kostet 3 Euro für dich.", "Es kostet 3 Euro für dich."),
        ("これは3です。", "これは3です。"),
    ],
)
def test_numbers_are_spelt_out_offline_in_chinese_and_english_only(monkeypatch, written, spoken):
    monkeypatch.delattr(socket.socket, "__init__")  # no socket can be opened
    assert chunks(written) == [spoken]


def test_a_missing_normaliser_is_reported_only_when_it_is_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "wetext", None)
    chinese._normaliser.cache_clear()
    assert chunks("Go to gate 4. 雨停了。") == ["Go to gate four. 雨停了。"]
    with pytest.raises(JaxAudioError, match=r"`cosyvoice` extra.*normalize"):
        chunks("气温3度。")


def test_upstreams_rule_leaves_what_wetext_cannot_read():
    assert chunks("Room #4", split="upstream", normalize=True) == ["Room #four."]


def test_upstreams_rule_spells_a_number_too_long_to_have_a_name():
    assert " ".join(upstream_segments("1" * 40, TOKENIZER, None)).count("one") == 40


@given(st.text() | st.lists(st.sampled_from([*WORDS, "<|endofprompt|>", "[ǜ]"])).map("".join))
def test_tokens_decode_to_what_was_encoded(words):
    ids = TOKENIZER.encode(words)
    assert TOKENIZER.encode(TOKENIZER.decode(ids)) == ids and bool(ids) == bool(words)


def streamed(pieces, **settings):
    segments = MODEL.prepare(SpeechRequest(pieces, voice=random_voice(), **settings)).segments
    segments._read(Job(None))
    if segments.error:
        raise segments.error
    return segments


def streamed_lines(pieces, **settings):
    source = streamed(pieces, **settings)
    segments = [next(source.contents) for _ in range(source.count)]
    assert source.is_whole and all(segment.closed for segment in segments)
    return [list(segment.ids) for segment in segments]


def in_pieces(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


@given(st.lists(st.sampled_from([*WORDS, "x" * 500]), max_size=200))
def test_streamed_text_loses_nothing_and_goes_on_in_new_segments(words):
    lines = streamed_lines(["So ", *words], normalize=False)
    assert TOKENIZER.decode([token for line in lines for token in line]) == "So " + "".join(words)
    assert max(map(len, lines)) <= 5 * SEGMENT_TOKENS


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_streamed_text_is_cut_between_sentences(size):
    lines = streamed_lines(in_pieces("The tank holds 12.75 litres of rain. " * 30, size))
    assert len(lines) > 2 and all(TOKENIZER.decode(line).strip().endswith("rain.") for line in lines)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 11, 1000])
@pytest.mark.parametrize(
    "text",
    [
        "It costs $4.50 for 5 m of rope, or -$40 on March 3, 2020.",
        'Wait for it. <break time="1.5s"/> Now [breath] go to New York.<break time="200ms"/>',
        '<break time="1s"/><break time="2s"/><speak>Say <strong>12</strong> [AH0].</speak>',
        "## Plan\n\n- **Bring** 2 [maps](http://a.example/1)\n- The ﬁrst 🥚 egg\n\nThat is won-\nderful.",
        "Es kostet heute nur 3 Euro. And it is 4 here.",
        "雨停了，气温3.5度。",
    ],
)
def test_streamed_text_is_read_as_the_whole_is_wherever_it_is_cut(text, size):
    lexicon = {"New York": "Noo Yawk"}
    whole, source = MODEL.script(SpeechRequest(text, lexicon=lexicon)), streamed(in_pieces(text, size), lexicon=lexicon)
    assert (" ".join(source.script.chunks), source.script.pauses) == (" ".join(whole.chunks), whole.pauses)


def test_a_tag_that_is_split_across_pieces_is_one_token():
    assert TOKENIZER.encode("[breath]")[0] in streamed_lines(["So [bre", "ath] on."])[0]


@pytest.mark.parametrize("settings", [{}, {"normalize": False}, {"split": "upstream"}])
def test_plain_pieces_are_tokenised_as_they_were_cut(settings, monkeypatch):
    pieces, encoded = ["And", " ", "th", "e", " the", " ", "我们沿着", "河边走", " hill.", " "], []
    source = MODEL.prepare(SpeechRequest(pieces, voice=random_voice(), **settings)).segments
    monkeypatch.setattr(TOKENIZER, "encode", lambda part: encoded.append(part) or [0])
    source._read(Job(None))
    assert list(filter(None, encoded)) == pieces


def test_plain_words_reach_the_model_before_their_sentence_ends():
    def pieces():
        yield "And shadows grow lo"
        seen.append(TOKENIZER.decode(list(next(source.contents).ids)))

    seen, source = [], MODEL.prepare(SpeechRequest(pieces(), voice=random_voice())).segments
    source._read(Job(None))
    assert seen == ["And shadows grow"]


@given(st.lists(st.text() | st.text('0123456789$-.,:<>[]*#\n abreak/="') | st.sampled_from(WORDS)))
def test_any_streamed_text_is_read_or_refused(pieces):
    with contextlib.suppress(JaxAudioError):
        assert all(streamed_lines(pieces))


@pytest.mark.parametrize(
    ("pieces", "settings", "message"),
    [
        (itertools.repeat('<break time="10s"/> '), {}, "pauses add up"),
        (["Hi <break ti", 'me="11s"/>'], {}, "limit of 10 s"),
        (["**", " …"], {}, "nothing to say"),
        (["Hi."], {"split": "sentences"}, "text whole"),
        (["Hi."], {"split": "upstream", "lexicon": {"a": "b"}}, "text whole"),
    ],
)
def test_bad_streamed_text_is_refused(pieces, settings, message):
    with pytest.raises(JaxAudioError, match=message):
        streamed(pieces, **settings)
