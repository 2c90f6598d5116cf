"""What each speech model's tokenizer is given for a text. No weights are read."""

import contextlib
import pickle
import re
import shutil
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaudio import JaxAudioError, JaxAudioWarning, SpeechRequest
from jaxaudio.models.registry import open_model
from tests.models.cosyvoice3.support import TINY, random_voice
from tests.support import PACKS, SENTENCES

STARTER, COSY = open_model("starter"), open_model(TINY)
both = pytest.mark.parametrize("model", [STARTER, COSY], ids=["pocket", "cosy"])


def script(model, text, **settings):
    return model.script(SpeechRequest(text, **settings))


def tokenised(model, text):
    """The tokens of a prepared job, decoded."""
    if model is COSY:
        segments = model.prepare(SpeechRequest(text, voice=random_voice())).segments.contents
        return " ".join(model.tokenizer.decode(list(segment.ids)) for segment in segments)
    return " ".join(model.chunker.tokenizer.decode(chunk.tokens) for chunk in model._chunks(SpeechRequest(text))[1])


def words(text):
    return re.sub(r"(?<=\w)-(?=\w)|,", " ", text.lower()).rstrip(".").split()


@both
@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("Room #4", "room number four"),
        ("2*8", "two times eight"),
        ("3×4", "three times four"),
        ("20€", "twenty euros"),
        ("±2 mm", "plus or minus two millimeters"),
        ("§4", "section four"),
        ("−8", "minus eight"),
        ("-$40", "minus forty dollars"),
        ("10–12", "ten to twelve"),
        ("$5-10", "five to ten dollars"),
        ("$3k", "three thousand dollars"),
        ("1,000 coins", "one thousand coins"),
        ("2.10.1", "two point ten point one"),
        ("555-0142", "five five five zero one four two"),
        ("24/7", "twenty four seven"),
        ("the 1980s", "the nineteen eighties"),
        ("5 m of rope", "five meters of rope"),
        ("no 6", "no six"),
        ("~3", "about three"),
        ("103rd", "one hundred third"),
        ("1000th", "one thousandth"),
        ("-5 degrees", "minus five degrees"),
        ("18°C", "eighteen degrees celsius"),
        ("$4.50", "four dollars and fifty cents"),
        ("## Plan\n- **Bring** 2&nbsp;[maps](http://a.example)<br>too\n- item", "plan. bring two maps too. item"),
        ("The ﬁrst ﬂoor, 𝐆𝐨𝐨𝐝 ｍｙ ｆｒｉｅｎｄ 3", "the first floor good my friend three"),
        ("won\ufffederful and won-\nderful", "wonderful and wonderful"),
        ('<speak>Go <prosody rate="slow">on</prosody></speak>', "go on"),
    ],
)
def test_text_reaches_the_tokenizer_as_a_person_reads_it(model, written, spoken):
    assert words(tokenised(model, written)) == words(spoken)


def test_numbers_follow_the_sentences_language():
    assert tokenised(COSY, "Please meet 王 at 3 today.") == "Please meet 王 at three today."
    assert script(COSY, "Es kostet heute <break/> 3").chunks[1] == "3."
    assert script(COSY, "我们有几个？ 3。", split="sentences").chunks[1] == "三。"


@both
@pytest.mark.filterwarnings("ignore:This model's tokenizer lacks")
@given(st.text() | st.text("0123456789$€%°#-–+.,:/×~<>&*_[]()\n mk"), st.sampled_from(["default", "sentences"]))
def test_any_text_is_read_or_refused(model, text, split):
    with contextlib.suppress(JaxAudioError):
        found = script(model, text, split=split)
        assert all(found.chunks) and len(found.chunks) - 1 in found.captions


@both
@pytest.mark.parametrize(
    ("text", "chunks"),
    [
        ('Hello. <!-- <break time="99s"/> cut this --> Goodbye.', ["Hello. Goodbye."]),
        ("See [the <break/> guide](https://example.com/a) now.", ["See the", "guide now"]),
        ("<break/>## Plan\n<break/>\n- **5** <break/> km", ["Plan", "five", "kilometers"]),
        ("Call 415 <break/> 555 <break/> 0132", ["Call four one five", "five five five", "zero one three two"]),
        ("It is $5 <break/> million now", ["It is five", "million dollars now"]),
    ],
)
def test_a_pause_falls_among_the_words_that_are_read_without_it(model, text, chunks):
    found = script(model, text)
    assert list(map(words, found.chunks)) == list(map(words, chunks))
    assert len(found.pauses) == text.count("<break/>")


@both
def test_a_mark_inside_a_term_or_a_unit_ends_no_caption(model):
    found = script(model, "Use Yahoo! Mail. It is 5 ft. tall.", split="sentences", lexicon={"Yahoo! Mail": "the post"})
    assert found.chunks == ["Use the post.", "It is five feet tall."]
    assert found.captions == {0: "Use Yahoo! Mail.", 1: "It is 5 ft. tall."}


def test_a_message_shows_no_control_character_of_the_text():
    with pytest.raises(JaxAudioError, match="Cannot read the pause") as caught:
        script(STARTER, 'Hi <break time="/a/b\nreq_FAKE POST /x 200\x1b[2J\u2028')
    assert str(caught.value).isprintable()


@both
@pytest.mark.parametrize("settings", [{}, {"lexicon": {"a": "b"}}, {"split": "sentences", "normalize": False}])
def test_a_flood_of_combining_marks_is_refused(model, settings):
    with pytest.raises(JaxAudioError, match="over 200 combining marks"):
        script(model, "a" + "\u0301\u200b\u0316" * 101, **settings)


@pytest.mark.parametrize("split", ["default", "upstream"])
def test_text_that_the_tokenizer_lacks_is_refused_or_warned_of(split):
    for text in ("今天天气很好。", "Привет, мир! OK"):
        with pytest.raises(JaxAudioError, match=f"cannot read the text.*such as {text[0]}"):
            script(STARTER, text, split=split)
    with pytest.warns(JaxAudioWarning, match="lacks 王, so"):
        script(STARTER, "Please meet 王 today.", split=split)
    with warnings.catch_warnings(action="error"):
        script(STARTER, "“Zoë’s café” (open) — yes!", split=split)


def test_letters_that_the_tokenizer_has_only_as_bytes_are_warned_of():
    with pytest.warns(JaxAudioWarning, match="lacks 今, 天"):
        assert open_model("synthetic:pocket-tts").script(SpeechRequest("今天天气很好。")).chunks


def test_the_readers_of_text_can_go_to_another_process():
    for tokenizer in (COSY.tokenizer, pickle.loads(pickle.dumps(STARTER.chunker)).tokenizer):
        assert tokenizer.encode("Go on.") == pickle.loads(pickle.dumps(tokenizer)).encode("Go on.")


@both
def test_plain_sentences_are_not_changed(model):
    text = " ".join(SENTENCES)
    assert script(model, text).chunks == script(model, text, normalize=False).chunks
    assert " ".join(script(model, text).chunks) == text


@both
def test_without_normalize_only_pauses_and_the_lexicon_are_read(model):
    found = script(model, '**Ng** has $4. <break time="1s"/> The ﬁrst.', normalize=False, lexicon={"Ng": "Ing"})
    assert (found.chunks, found.pauses) == (["**Ing** has $4.", "The ﬁrst."], [(1, 1)])


@both
def test_upstreams_rule_reads_no_markup_and_no_pause(model):
    found = script(model, "Say <b>so</b> <break/> now.", split="upstream")
    assert not found.pauses and re.findall("[a-z]+", found.chunks[0].lower()) == ["say", "b", "so", "b", "break", "now"]


@both
def test_upstreams_rule_takes_half_a_surrogate_pair(model):
    assert len(script(model, "Go \ud800 on.", split="upstream").chunks) == 1


@both
def test_a_long_sentence_is_one_caption_as_it_was_written(model):
    long = "We packed 12 **vans**, " * 20 + "and left."
    found = script(model, f"# Dr. Rao\n\n{long} Go.", split="sentences")
    last = len(found.chunks) - 1
    assert last > 3 and found.captions == {0: "Dr. Rao.", last - 1: long.replace("*", ""), last: "Go."}
    assert found.chunks[1].startswith("We packed twelve vans,")


@both
def test_pauses_are_bounded_by_the_length_of_the_text(model):
    assert len(script(model, 'Now say it after me: good morning to you. <break time="10s"/>' * 200).pauses) == 200
    with pytest.raises(JaxAudioError, match="pauses add up"):
        script(model, 'A <break time="10s"/>' * 200)


@pytest.mark.parametrize(
    ("name", "spoken"),
    [
        ("synthetic:pocket-tts", "twelve"),
        ("synthetic:pocket-tts:english_2026-01", "twelve"),
        ("synthetic:pocket-tts:french_24l", "douze"),
        ("synthetic:pocket-tts:german", "zwölf"),
        (PACKS / "pocket_tts" / "tiny", "12"),
    ],
)
def test_pocket_tts_spells_in_its_checkpoints_language(name, spoken):
    assert script(open_model(name), "12").chunks == [spoken]


def test_a_folders_language_is_told_by_its_tokenizer_or_its_paths(tmp_path):
    for name in ("config.yaml", "tokenizer.model"):
        shutil.copy(STARTER.checkpoint.file(name), tmp_path)
    assert script(open_model(tmp_path), "12").chunks == ["twelve"]
    config = tmp_path / "config.yaml"
    config.write_bytes(config.read_bytes().replace(b"path: model.", b"path: languages/italian/model."))
    assert script(open_model(tmp_path), "12").chunks == ["dodici"]


def test_a_lexicon_is_read_when_the_request_is_made(tmp_path):
    (path := tmp_path / "terms.tsv").write_text("SQL\tsequel\n")
    request = SpeechRequest("Use SQL.", lexicon=path)
    path.unlink()
    assert STARTER.script(request.seeded()).chunks == ["Use sequel."]
    with pytest.raises(JaxAudioError, match="A lexicon is"):
        SpeechRequest("Hi.", lexicon=["SQL"])
